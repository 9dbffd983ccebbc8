"""A model as its maker's example runs it: transformers' own classes, one prompt at a time."""

import io
from typing import NamedTuple

import torch
import transformers
from PIL import Image


class Reply(NamedTuple):
    prompt: list[int]
    tokens: tuple[int, ...]
    first_logits: torch.Tensor
    text: str


class Stock:
    def __init__(self, folder):
        config = transformers.AutoConfig.from_pretrained(folder)
        self._sees = hasattr(config, "vision_config")
        self._takes_parts = self._sees and config.model_type != "llava"
        auto = "AutoModelForImageTextToText" if self._sees else "AutoModelForCausalLM"
        self._model, loaded = getattr(transformers, auto).from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        assert not loaded["missing_keys"]
        auto = transformers.AutoProcessor if self._sees else transformers.AutoTokenizer
        self._processor = auto.from_pretrained(folder)

    def reply(self, jpeg, question, system=None, max_new_tokens=16, **image_options):
        """`jpeg` is None for a prompt of only text."""
        messages = [self._turn("system", system)] if system else []
        messages.append(self._turn("user", question, [{"type": "image"}] if jpeg else []))
        thinking = {} if self._sees else {"enable_thinking": False}
        text = self._processor.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, **thinking
        )
        options = {} if self._sees else {"add_special_tokens": False}
        if jpeg:
            options = {"images": [Image.open(io.BytesIO(jpeg)).convert("RGB")], **image_options}
        inputs = self._processor(text=[text], return_tensors="pt", **options)
        out = self._model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=max_new_tokens,
            output_logits=True,
            return_dict_in_generate=True,
        )
        prompt = inputs["input_ids"][0].tolist()
        tokens = out.sequences[0, len(prompt) :].tolist()
        said = self._processor.decode(tokens, skip_special_tokens=True)
        return Reply(prompt, tuple(tokens), out.logits[0][0], said.strip())

    def _turn(self, role, text, before=()):
        parts = [*before, {"type": "text", "text": text}]
        return {"role": role, "content": parts if self._takes_parts else text}
