"""Small random checkpoints, saved by transformers in the real repositories' layout."""

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

_SMOLVLM_TEMPLATE = (
    "<|im_start|>{% for m in messages %}User:{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end_of_utterance>\n"
    "{% endfor %}Assistant:"
)
_SMOLVLM_TOKENS = [
    *("<|im_start|>", "<pad>", "<end_of_utterance>", "<image>", "<global-img>"),
    "<fake_token_around_image>",
    *(f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)),
]
SMALL_SMOLVLM = {
    "vision": {"hidden_size": 32, "num_attention_heads": 2, "image_size": 32, "patch_size": 8},
    "text": {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 2},
    "shuffle": 2,
}
# The 2.2B's shapes: vision heads of 72, a grid of 27 that does not fill 384 px, no grouped heads.
SMOLVLM_2B_GEOMETRY = {
    "vision": {"hidden_size": 144, "num_attention_heads": 2, "image_size": 384, "patch_size": 14},
    "text": {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2},
    "shuffle": 3,
}


def byte_tokenizer(special, **names):
    vocabulary = {letter: i for i, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(token, special=True) for token in special])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names)


def randomize(model):
    """Lively weights, with no norm left at 1 and no bias at 0, so that a slip changes tokens."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.data.normal_(0, 1.5 * weight[0].numel() ** -0.5)
        else:
            weight.data.normal_(0 if name.endswith("bias") else 1, 0.1)
    return model


def some_end_ids(tokenizer):
    """Enough of the vocabulary ends a reply that random replies differ in length."""
    return [tokenizer.eos_token_id, *range(0, 256, 16)]


def save_smolvlm(folder, vision, text, shuffle):
    tokenizer = byte_tokenizer(_SMOLVLM_TOKENS, eos_token="<end_of_utterance>", pad_token="<pad>")
    shared = {"num_hidden_layers": 2, "intermediate_size": 64}
    config = transformers.SmolVLMConfig(
        vision_config={**shared, **vision},
        text_config={
            **shared,
            **text,
            "model_type": "llama",
            "vocab_size": len(tokenizer),
            "rope_theta": 130_000.0,
            "max_position_embeddings": 2048,
        },
        scale_factor=shuffle,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
        tie_word_embeddings=False,
    )
    model = randomize(transformers.SmolVLMForConditionalGeneration(config))
    model.generation_config.eos_token_id = some_end_ids(tokenizer)
    model.save_pretrained(folder)
    side = vision["image_size"]
    transformers.SmolVLMProcessor(
        transformers.SmolVLMImageProcessor(
            size={"longest_edge": 3 * side}, max_image_size={"longest_edge": side}
        ),
        tokenizer,
        transformers.SmolVLMVideoProcessor(),
        image_seq_len=(side // vision["patch_size"] // shuffle) ** 2,
        chat_template=_SMOLVLM_TEMPLATE,
    ).save_pretrained(folder)
    return str(folder)


def save_llava(folder):
    """A family that only transformers runs."""
    tokenizer = byte_tokenizer(_SMOLVLM_TOKENS, eos_token="<end_of_utterance>", pad_token="<pad>")
    shared = {"num_hidden_layers": 2, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            **shared, hidden_size=32, image_size=32, patch_size=8
        ),
        text_config=transformers.LlamaConfig(**shared, hidden_size=32, vocab_size=len(tokenizer)),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    randomize(transformers.LlavaForConditionalGeneration(config)).save_pretrained(folder)
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_SMOLVLM_TEMPLATE,
    ).save_pretrained(folder)
    return str(folder)
