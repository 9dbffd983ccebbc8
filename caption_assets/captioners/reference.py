"""Captions with transformers' batched `generate`: the reference, and the fallback for any model."""

import itertools
import random
import re
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

from caption_assets import images
from caption_assets.captioners.base import Placement, Request, Result
from caption_assets.captioners.sentences import Replies
from caption_assets.config import schema
from caption_assets.engine.hardware import Hardware, choose_hardware
from caption_assets.engine.sampling import Sampler
from caption_assets.engine.stats import Stats
from caption_assets.errors import UsageError, describe


class TransformersCaptioner:
    def __init__(self, model: str, settings: schema.Captioner, placement: Placement) -> None:
        torch.set_num_threads(placement.threads)
        self.stats = Stats()
        self.hardware = choose_hardware(placement.device, settings.dtype, placement.rank)
        self.processor, self.model = _load(model, self.hardware)
        self._settings = settings
        self._batch_size = settings.batch_size or 16
        self._sampler = Sampler(settings.temperature, settings.top_p)

        tokenizer = self.processor.tokenizer
        tokenizer.padding_side = "left"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        ends = self.model.generation_config.eos_token_id
        ends = tokenizer.eos_token_id if ends is None else ends
        self._end_ids = ends if isinstance(ends, list) else [ends]
        self._replies = Replies(
            lambda ids: tokenizer.decode(ids, skip_special_tokens=True), settings.first_sentence
        )
        special = [t.content for t in tokenizer.added_tokens_decoder.values() if t.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        text_config = self.model.config.get_text_config()
        self._max_tokens = getattr(text_config, "max_position_embeddings", 1 << 30)
        _time_vision(self.model, self.stats)
        _set_tiling(self.processor.image_processor, settings.tiling)
        self.provenance = {
            "engine": "transformers",
            "torch": str(torch.__version__),
            "transformers": transformers.__version__,
            "batch_size": str(self._batch_size),
            "attention": self.model.config._attn_implementation,
            **{key: self.hardware.describe()[key] for key in ("device", "dtype")},
        }

    def caption(self, requests: Iterable[Request]) -> Iterator[Result]:
        source = iter(requests)
        while batch := list(itertools.islice(source, self._batch_size)):
            yield from self._caption_batch(batch)

    def _caption_batch(self, batch: list[Request]) -> list[Result]:
        try:
            with self.stats.phase("data"):
                inputs = self.inputs(batch)
        except (OSError, ValueError) as error:
            if len(batch) == 1:
                return [Result(batch[0].id, error=describe(error))]
            return [result for request in batch for result in self._caption_batch([request])]

        mask = inputs["attention_mask"]
        steps = _Steps(batch, self._sampler, self._replies, self._end_ids)
        started, vision = self.stats.clock(), self.stats.seconds["vision"]
        self.model.generate(
            **inputs,
            max_new_tokens=min(self._settings.max_new_tokens, self._max_tokens - mask.shape[1]),
            do_sample=False,
            num_beams=1,
            use_cache=True,
            eos_token_id=self._end_ids,
            pad_token_id=self.processor.tokenizer.pad_token_id,
            logits_processor=[steps.choose],
            stopping_criteria=[steps.record],
        )
        vision = self.stats.seconds["vision"] - vision
        self.stats.seconds["prefill"] += steps.first_token_at - started - vision
        self.stats.seconds["decode"] += self.stats.clock() - steps.first_token_at
        lengths = [len(output) for output in steps.outputs]
        self.stats.prefill_tokens += mask.numel()
        self.stats.padding_tokens += mask.numel() - int(mask.sum())
        self.stats.decode_rows += len(batch) * (max(lengths) - 1)
        self.stats.idle_rows += len(batch) * max(lengths) - sum(lengths)
        return [
            Result(
                request.id,
                self._replies.caption(output),
                "stop" if stopped else "length",
                int(row.sum()),
                len(output),
                tuple(output),
            )
            for request, output, stopped, row in zip(
                batch, steps.outputs, steps.stopped, mask, strict=True
            )
        ]

    def inputs(self, batch: list[Request]) -> Any:
        """The arguments of the model's forward pass, on its device."""
        conversations = [self._conversation(images.decode(r.image), r.prompt) for r in batch]
        inputs = self.processor.apply_chat_template(
            conversations,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True},
        )
        if (length := inputs["input_ids"].shape[1]) >= self._max_tokens:
            raise ValueError(
                f"the prompt has {length} tokens and the model takes {self._max_tokens}; shorten it"
            )
        return inputs.to(self.hardware.device, dtype=self.hardware.dtype)

    def _conversation(self, picture: Image.Image, prompt: str) -> list[dict[str, Any]]:
        # A processor tokenizes template and prompt as one string. A zero-width space keeps text
        # that spells a special token from becoming one.
        text = self._special.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", prompt)
        content = [{"type": "image", "image": picture}, {"type": "text", "text": text}]
        return [{"role": "user", "content": content}]


class _Steps:
    """Makes `generate` sample and stop as the native engine does, and notes each row's tokens."""

    def __init__(
        self, batch: list[Request], sampler: Sampler, replies: Replies, end_ids: list[int]
    ) -> None:
        self.outputs: list[list[int]] = [[] for _ in batch]
        self.stopped = [False] * len(batch)
        self.first_token_at = 0.0
        self._streams = [random.Random(request.seed) for request in batch]
        self._sampler = sampler
        self._replies = replies
        self._end_ids = end_ids

    def choose(self, _: Tensor, scores: Tensor) -> Tensor:
        if self._sampler.temperature == 0:
            return scores
        tokens = torch.tensor(self._sampler(scores, self._streams), device=scores.device)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0.0)

    def record(self, tokens: Tensor, *_: object, **__: object) -> Tensor:
        for row, token in enumerate(tokens[:, -1].tolist()):
            if not self.stopped[row]:
                output = self.outputs[row]
                output.append(token)
                self.stopped[row] = token in self._end_ids or self._replies.should_stop(output)
        self.first_token_at = self.first_token_at or time.perf_counter()
        return torch.tensor(self.stopped, device=tokens.device)


def _load(folder: str, hardware: Hardware) -> tuple[Any, Any]:
    flash = (
        hardware.device.type == "cuda"
        and hardware.dtype != torch.float32
        and torch.cuda.get_device_capability(hardware.device) >= (8, 0)
        and transformers.utils.is_flash_attn_2_available()
    )

    def load_model(attention: str | None) -> Any:
        return transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=hardware.dtype, attn_implementation=attention, trust_remote_code=False
        )

    try:
        processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        if not getattr(processor, "chat_template", None):
            raise ValueError("it has no chat template")
        try:
            model = load_model("flash_attention_2" if flash else None)
        except ValueError:
            if not flash:
                raise
            model = load_model(None)  # not every architecture has flash attention
    except (OSError, ValueError, KeyError, ImportError) as error:
        raise UsageError(
            f"transformers cannot load {folder} as an image-text-to-text model: "
            f"{describe(error)[:400]}. Choose a vision-language chat model in safetensors."
        ) from None
    return processor, model.to(hardware.device).eval()


def _time_vision(model: Any, stats: Stats) -> None:
    tower = model.get_encoder(modality="image")
    if tower is model:  # it has none that transformers can name; its time counts as prefill
        return

    def before(*_: object) -> None:
        stats.seconds["vision"] -= stats.clock()

    def after(*_: object) -> None:
        stats.seconds["vision"] += stats.clock()

    tower.register_forward_pre_hook(before)
    tower.register_forward_hook(after)


def _set_tiling(image_processor: Any, tiling: bool) -> None:
    for switch in ("do_image_splitting", "crop_to_patches"):
        if hasattr(image_processor, switch):
            setattr(image_processor, switch, tiling)
    if not tiling and getattr(image_processor, "max_image_size", None):
        # Otherwise SmolVLM's processor enlarges the picture fourfold and shrinks it again.
        image_processor.size.longest_edge = image_processor.max_image_size["longest_edge"]
