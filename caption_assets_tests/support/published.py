"""Small random checkpoints that transformers builds and saves, shaped as the makers publish theirs.

Their templates are ours, and give the makers' text for a system turn and one user's turn.
"""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

_WORDS = "Say what this is, please. You are a helpful image captioner.\n\nsystem user assistant"
_TEXT = {
    "num_hidden_layers": 3,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "vocab_size": 400,  # more than the tokenizer has, as in Qwen's
}
_ENDS = list(range(40, 400, 24))  # so that replies differ in length
# A context this short puts the head's frequencies into all three bands of the scaling.
_LLAMA_3_1 = {
    **_TEXT,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 128,
    },
}

QWEN3_TEMPLATE = """\
{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}
{{- '<|im_start|>assistant\n' }}
{%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}"""
QWEN3_VL_TEMPLATE = """\
{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}
{%- for part in ([{'text': m.content}] if m.content is string else m.content) %}
{{- '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}
{%- endfor %}{{ '<|im_end|>\n' }}{% endfor %}{{ '<|im_start|>assistant\n' }}"""
_LLAMA_TURNS = """\
{% macro head(role) %}{{ '<|start_header_id|>' + role + '<|end_header_id|>\n\n' }}{% endmacro %}
{% set system = messages[0].content if messages[0].role == 'system' else '' %}
{% set user = messages[-1].content %}
{{ START + head('system') + 'Cutting Knowledge Date: December 2023\nToday Date: ' + DATE + '\n\n' }}
{{- SYSTEM }}{{ '<|eot_id|>' + head('user') + USER + '<|eot_id|>' + head('assistant') }}"""
_PICTURE = [f"<|reserved_special_token_{n}|>" for n in (70, 69, 71)]


def _llama_template(**parts):
    template = _LLAMA_TURNS
    for name, expression in parts.items():
        template = template.replace(name, expression)
    return template


# Given a list of parts, this one prints the list, and JoyCaption's fails.
LLAMA_TEMPLATE = _llama_template(
    START="bos_token", DATE="'26 Jul 2024'", SYSTEM="system | trim", USER="user | trim"
)
JOYCAPTION_TEMPLATE = _llama_template(
    START="''",  # the tokenizer adds the first token
    DATE="'26 July 2024'",
    SYSTEM="system",
    USER=f"'{''.join(_PICTURE)}' + user.replace('{_PICTURE[1]}', '').lstrip()",
)


def _byte_pairs(special=()):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=list(special), initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([_WORDS], trainer)
    return tokenizer


def _qwen_tokenizer(template):
    pairs = json.loads(_byte_pairs().to_str())["model"]
    marks = ("im_start", "vision_start", "vision_end", "image_pad", "video_pad")
    tokenizer = transformers.Qwen2Tokenizer(
        vocab=pairs["vocab"],
        merges=list(map(tuple, pairs["merges"])),
        eos_token="<|im_end|>",
        extra_special_tokens=[f"<|{mark}|>" for mark in marks],
        chat_template=template,
    )
    tokenizer.add_tokens(["<think>", "</think>"])  # which are not special
    return tokenizer


def _llama_tokenizer(template, **named):
    start, end = "<|begin_of_text|>", "<|eot_id|>"
    pairs = _byte_pairs([start, end, "<|start_header_id|>", "<|end_header_id|>", *_PICTURE])
    pairs.post_processor = processors.TemplateProcessing(f"{start} $A", None, [(start, 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=pairs, bos_token=start, eos_token=end, chat_template=template, **named
    )


def _save(folder, model_class, config, processor, **options):
    """With lively weights: no norm is at 1 and no bias at 0, so that a slip changes the tokens."""
    torch.manual_seed(0)
    model = model_class(config)
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            weight.data.normal_(0, 1.5 * weight[0].numel() ** -0.5)
        else:
            weight.data.normal_(0 if name.endswith("bias") else 1, 0.2)
    end = getattr(processor, "tokenizer", processor).eos_token_id
    model.generation_config = transformers.GenerationConfig(eos_token_id=[end, *_ENDS])
    model.save_pretrained(folder, **options)
    processor.save_pretrained(folder)
    return str(folder)


def save_qwen3_vl(folder, tied=True):
    tokenizer = _qwen_tokenizer(QWEN3_VL_TEMPLATE)
    id_of = tokenizer.convert_tokens_to_ids
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [4, 2, 2]}
    config = transformers.Qwen3VLConfig(
        text_config={**_TEXT, "head_dim": 16, "rope_parameters": {**rope, "rope_theta": 50.0}},
        vision_config={
            "depth": 4,
            "deepstack_visual_indexes": [0, 2],
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_heads": 2,
            "num_position_embeddings": 36,
            "out_hidden_size": _TEXT["hidden_size"],
        },
        tie_word_embeddings=tied,
        **{f"{kind}_token_id": id_of(f"<|{kind}_pad|>") for kind in ("image", "video")},
        **{f"vision_{edge}_token_id": id_of(f"<|vision_{edge}|>") for edge in ("start", "end")},
    )
    images = transformers.Qwen2VLImageProcessor(
        size={"shortest_edge": 65_536, "longest_edge": 16_777_216},
        patch_size=16,
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
    )
    processor = transformers.Qwen3VLProcessor(
        images, tokenizer, transformers.Qwen3VLVideoProcessor(), chat_template=QWEN3_VL_TEMPLATE
    )
    return _save(folder, transformers.Qwen3VLForConditionalGeneration, config, processor)


def save_joycaption(folder, layer=-2, strategy="full", **options):
    """Four patches of 14 leave 6 px of 62 over, as JoyCaption's 27 do of 384."""
    named = {"extra_special_tokens": {"image_token": _PICTURE[1]}}
    tokenizer = _llama_tokenizer(JOYCAPTION_TEMPLATE, **named)
    config = transformers.LlavaConfig(
        vision_config=transformers.SiglipVisionConfig(
            num_hidden_layers=3,
            hidden_size=32,
            intermediate_size=48,
            num_attention_heads=2,
            image_size=62,
            patch_size=14,
        ),
        text_config=transformers.LlamaConfig(**_LLAMA_3_1),
        image_token_index=tokenizer.image_token_id,
        vision_feature_layer=layer,
        vision_feature_select_strategy=strategy,
    )
    processor = transformers.LlavaProcessor(
        transformers.SiglipImageProcessor(size={"height": 62, "width": 62}, resample=1),
        tokenizer,
        patch_size=14,
        vision_feature_select_strategy=strategy,
        chat_template=JOYCAPTION_TEMPLATE,
    )
    return _save(folder, transformers.LlavaForConditionalGeneration, config, processor, **options)


def save_llama(folder):
    config = transformers.LlamaConfig(**_LLAMA_3_1)
    return _save(folder, transformers.LlamaForCausalLM, config, _llama_tokenizer(LLAMA_TEMPLATE))


def save_llama_2(folder):
    """With a SentencePiece tokenizer, which puts a space before a prompt's first word."""
    letters = ["<unk>", "<s>", "</s>", "\u2581", *(f"<0x{byte:02X}>" for byte in range(256))]
    template = "{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}ai:"
    tokenizer = transformers.LlamaTokenizer(
        vocab={letter: id for id, letter in enumerate(letters)}, merges=[], chat_template=template
    )
    config = transformers.LlamaConfig(**_TEXT, attention_bias=True, mlp_bias=True)
    return _save(folder, transformers.LlamaForCausalLM, config, tokenizer)


def save_qwen3(folder):
    config = transformers.Qwen3Config(**_TEXT, head_dim=16, tie_word_embeddings=True)
    return _save(folder, transformers.Qwen3ForCausalLM, config, _qwen_tokenizer(QWEN3_TEMPLATE))
