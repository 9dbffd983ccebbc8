"""Small random checkpoints of the models that only transformers runs, saved by its own classes.

The templates are short, and lay one turn out as the makers' templates do.
"""

import string

import torch
import transformers as tf
from tokenizers.pre_tokenizers import ByteLevel

_SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_HEADS = {**_SHAPE, "num_attention_heads": 2}
_DECODER = {**_HEADS, "num_key_value_heads": 1, "head_dim": 16}

# Thinks unless it is told not to, as from 4B up.
QWEN3_5_TEMPLATE = """{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.content is string %}{{ m.content | trim }}{% else %}{% for part in m.content %}
{{- '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text -}}
{% endfor %}{% endif %}<|im_end|>
{% endfor %}<|im_start|>assistant
{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}"""
# Takes a user's turn in parts, and the system's only as a str.
GEMMA4_TEMPLATE = """{{ bos_token }}{% for m in messages %}<|turn>{{ m.role }}
{% if m.role == 'system' or m.content is string %}{{ m.content | trim }}{% else %}
{% for part in m.content %}
{{ '\\n\\n<|image|>\\n\\n' if part.type == 'image' else part.text | trim }}
{%- endfor %}{% endif %}<turn|>
{% endfor %}<|turn>model
{{ '' if enable_thinking else '<|channel>thought\\n<channel|>' }}"""
# Fails on a list, as JoyCaption's does. IMAGE is what stands before a user's text.
STRING_TEMPLATE = """{% for m in messages %}<|im_start|>{{ m.role }}
{{ ('IMAGE' if m.role == 'user' else '') + m.content.lstrip() }}<|im_end|>
{% endfor %}<|im_start|>assistant
{{ '' }}"""


def _numbered(*tokens):
    return {token: id for id, token in enumerate(tokens)}


def _byte_tokenizer(kind, first, special, **named):
    vocabulary = _numbered(*first, *sorted(ByteLevel.alphabet()))
    tokenizer = kind(vocab=vocabulary, merges=[], **named)
    tokenizer.add_tokens(special, special_tokens=True)
    return tokenizer


def _qwen_tokenizer(kind, *special):
    ends = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    return _byte_tokenizer(kind, ["<|endoftext|>"], ["<|im_start|>", *special], **ends)


def _gemma_tokenizer(**named):
    first = ("<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "\u2581")
    vocabulary = _numbered(*first, *string.printable)
    return tf.GemmaTokenizer(vocab=vocabulary, merges=[], extra_special_tokens=named)


def _save(folder, model_class, config, processor):
    """Its weights are large enough for every token and pixel to count."""
    torch.manual_seed(0)
    model = model_class(config)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # or a recurrent layer would forget all but the last tokens
            torch.nn.init.constant_(weight, -6)
        if weight.dim() > 1:
            torch.nn.init.normal_(weight, std=1.5 / weight[0].numel() ** 0.5)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def qwen3_5(folder):
    """It has no generation_config.json, and config.json lacks the token that ends a turn."""
    names = ("vision_start", "vision_end", "image_pad", "video_pad")
    tokenizer = _qwen_tokenizer(tf.Qwen3_5Tokenizer, *(f"<|{name}|>" for name in names))
    tokenizer.add_tokens(["<think>", "</think>"])
    ids = {
        f"{name.removesuffix('_pad')}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>")
        for name in names
    }
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.5}
    text = {
        **_DECODER,
        **{f"linear_{part}_head_dim": 8 for part in ("key", "value")},
        **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
        "num_hidden_layers": 4,  # three recurrent ones, and one with attention
        "rope_parameters": {**rope, "mrope_section": [2, 1, 1], "mrope_interleaved": True},
        "vocab_size": len(tokenizer),
        "eos_token_id": tokenizer.pad_token_id,
    }
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "num_position_embeddings": 16}
    pixels = tf.Qwen2VLImageProcessor(
        patch_size=16, size={"shortest_edge": 1024, "longest_edge": 16384}
    )
    processor = tf.Qwen3VLProcessor(
        pixels, tokenizer, tf.Qwen3VLVideoProcessor(), chat_template=QWEN3_5_TEMPLATE
    )
    config = tf.Qwen3_5Config(text_config=text, vision_config=vision, **ids)
    _save(folder, tf.Qwen3_5ForConditionalGeneration, config, processor)
    (folder / "generation_config.json").unlink()


def gemma4(folder):
    """Sliding and global layers, shared keys and values, and per-layer embeddings."""
    named = {"image": "<|image|>", "boi": "<|image>", "eoi": "<image|>", "audio": "<|audio|>"}
    named |= {"boa": "<|audio>", "eoa": "<audio|>", "sot": "<|turn>", "eot": "<turn|>"}
    named |= {"soc": "<|channel>", "eoc": "<channel|>"}
    tokenizer = _gemma_tokenizer(**{f"{name}_token": token for name, token in named.items()})
    processor = tf.Gemma4Processor(
        tf.Gemma4AudioFeatureExtractor(),
        tf.Gemma4ImageProcessor(max_soft_tokens=70, patch_size=4),
        tokenizer,
        tf.Gemma4VideoProcessor(),
        chat_template=GEMMA4_TEMPLATE,
    )
    text = {
        **_DECODER,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "sliding_window": 24,
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 8,
        "vocab_size": len(tokenizer),
        "vocab_size_per_layer_input": len(tokenizer),
    }
    vision = {**_DECODER, "num_key_value_heads": 2, "patch_size": 4, "position_embedding_size": 630}
    ids = {
        f"{name}_token_id": getattr(processor, f"{name}_token_id")
        for name in ("image", "video", "audio")
    }
    config = tf.Gemma4Config(text_config=text, vision_config=vision, **ids)
    _save(folder, tf.Gemma4ForConditionalGeneration, config, processor)


def florence2(folder):
    first, named = ("<s>", "<pad>", "</s>", "<unk>"), {"image_token": "<image>"}
    places = [f"<loc_{n}>" for n in range(8)]
    tokenizer = _byte_tokenizer(tf.BartTokenizer, first, places, extra_special_tokens=named)
    pixels = tf.CLIPImageProcessor(size={"height": 32, "width": 32}, do_center_crop=False)
    pixels.image_seq_length = 17  # a grid of 4 by 4, and its mean
    vision = {"depths": [1, 1], "embed_dim": [16, 32], "num_heads": [2, 2], "num_groups": [2, 2]}
    vision |= {"patch_size": [7, 3], "patch_stride": [4, 2], "patch_padding": [3, 1]}
    vision |= {"patch_prenorm": [False, True], "window_size": 4, "projection_dim": 32}
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    text = {f"{side}_{key}": sizes[key] for side in ("encoder", "decoder") for key in sizes}
    text |= {"model_type": "bart", "d_model": 32, "vocab_size": len(tokenizer)}
    config = tf.Florence2Config(
        text_config=text, vision_config=vision, image_token_id=tokenizer.image_token_id
    )
    processor = tf.Florence2Processor(pixels, tokenizer)
    _save(folder, tf.Florence2ForConditionalGeneration, config, processor)
    tf.GenerationConfig(
        bos_token_id=0,
        forced_bos_token_id=0,
        pad_token_id=1,
        eos_token_id=2,
        forced_eos_token_id=2,
        decoder_start_token_id=2,
        num_beams=3,
        no_repeat_ngram_size=3,
    ).save_pretrained(folder)


def blip(folder):
    """Its eos_token_id, 2, is an ordinary token: [SEP] ends a caption."""
    letters = [start + letter for start in ("", "##") for letter in string.ascii_lowercase]
    first = ("[PAD]", "[UNK]", "photo", "[CLS]", "[SEP]", "[MASK]")
    tokenizer = tf.BertTokenizer(vocab=_numbered(*first, *letters))
    text = {**_HEADS, "vocab_size": len(tokenizer) + 2, "bos_token_id": len(tokenizer)}
    config = tf.BlipConfig(
        text_config={**text, "sep_token_id": tokenizer.sep_token_id},
        vision_config={**_HEADS, "image_size": 32, "patch_size": 8},
    )
    processor = tf.BlipProcessor(tf.BlipImageProcessor(size={"height": 32, "width": 32}), tokenizer)
    _save(folder, tf.BlipForConditionalGeneration, config, processor)


def paligemma(folder):
    pixels = tf.SiglipImageProcessor(size={"height": 32, "width": 32})
    pixels.image_seq_length = 16
    processor = tf.PaliGemmaProcessor(pixels, _gemma_tokenizer())
    config = tf.PaliGemmaConfig(
        text_config={**_DECODER, "model_type": "gemma", "vocab_size": len(processor.tokenizer)},
        vision_config={**_HEADS, "image_size": 32, "patch_size": 8, "vision_use_head": False},
        image_token_index=processor.image_token_id,
        projection_dim=32,
        hidden_size=32,
    )
    _save(folder, tf.PaliGemmaForConditionalGeneration, config, processor)


def llava(folder):
    """With a CLIP tower, and a template that takes strings."""
    tokenizer = _qwen_tokenizer(tf.Qwen2Tokenizer, "<image>")
    config = tf.LlavaConfig(
        vision_config=tf.CLIPVisionConfig(**_HEADS, image_size=32, patch_size=8),
        text_config=tf.LlamaConfig(**_DECODER, vocab_size=len(tokenizer), eos_token_id=0),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    processor = tf.LlavaProcessor(
        tf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=STRING_TEMPLATE.replace("IMAGE", "<image>"),
    )
    _save(folder, tf.LlavaForConditionalGeneration, config, processor)


def gpt2(folder):
    """Text only, with learned positions, of which it has 96."""
    tokenizer = _qwen_tokenizer(tf.GPT2Tokenizer)
    tokenizer.chat_template = STRING_TEMPLATE.replace("IMAGE", "")
    shape = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 96}
    config = tf.GPT2Config(**shape, vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0)
    _save(folder, tf.GPT2LMHeadModel, config, tokenizer)


def saved(name, factory, cache={}):  # noqa: B006
    """The folder of one of the above, made once. `factory` is pytest's tmp_path_factory."""
    if name not in cache:
        globals()[name](folder := factory.mktemp(name))
        cache[name] = str(folder)
    return cache[name]
