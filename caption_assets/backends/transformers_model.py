"""Any image-text-to-text model as transformers loads it, behind one small interface."""

import functools
import re
from typing import Any, Protocol

import torch
import transformers
from PIL import Image

from caption_assets import images
from caption_assets.backends.base import Request
from caption_assets.config import schema
from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.errors import UsageError, describe
from caption_assets.models.chat import Turns, hidden_ids

# By default, transformers fetches GPU kernels from the Hub and runs them.
NO_REMOTE_CODE = {"trust_remote_code": False, "use_kernels": False}


class Stock(Protocol):
    model: Any  # has `generate`
    tower: Any  # the vision tower, or None if it cannot be told apart
    end_ids: list[int]
    pad_id: int
    banned_ids: list[int]  # after the first token
    max_tokens: int
    ignored: list[str]  # settings that are given, and that its processor lacks

    def inputs(self, batch: list[Request]) -> Any:
        """Preprocesses. Has `input_ids` and `attention_mask`, and is on the model's device."""

    def arguments(self, inputs: Any) -> Any:
        """For `generate`. May do model work that `generate` cannot."""

    def text(self, token_ids: list[int]) -> str: ...


class AutoStock:
    def __init__(
        self, folder: str, kernels: KernelConfig, settings: schema.CaptionerSettings
    ) -> None:
        self._kernels = kernels
        self._processor, self.model = _load(folder, kernels)
        self.ignored = _configure(self._processor.image_processor, settings)
        self._options = {"padding": True}
        if hasattr(self._processor.image_processor, "crop_to_patches"):
            self._options["crop_to_patches"] = settings.tiling  # InternVL overrides the attribute
        self._tokenizer = tokenizer = self._processor.tokenizer
        tokenizer.padding_side = "left"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        special = {t.content: id for id, t in tokenizer.added_tokens_decoder.items() if t.special}
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        named = dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True))
        self._hidden = hidden_ids(special | named)
        render = functools.partial(
            self._processor.apply_chat_template, add_generation_prompt=True, tokenize=False
        )
        system = settings.system_prompt
        turns = Turns(render, system is not None)
        self._system = [turns.system(self._as_text(system))] if system else []
        self._reply_start = turns.reply_start

        tower = self.model.get_encoder(modality="image")
        self.tower = None if tower is self.model else tower
        ends = self.model.generation_config.eos_token_id
        ends = tokenizer.eos_token_id if ends is None else ends
        self.end_ids: list[int] = ends if isinstance(ends, list) else [ends]
        self.pad_id: int = tokenizer.pad_token_id
        self.banned_ids: list[int] = []
        text_config = self.model.config.get_text_config()
        self.max_tokens: int = getattr(text_config, "max_position_embeddings", 1 << 30)

    def inputs(self, batch: list[Request]) -> Any:
        inputs = self._processor.apply_chat_template(
            [self._conversation(images.decode(r.image), r.prompt) for r in batch],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=dict(self._options),
        )
        return inputs.to(self._kernels.device, dtype=self._kernels.dtype)

    def arguments(self, inputs: Any) -> Any:
        return inputs

    def text(self, token_ids: list[int]) -> str:
        shown = [id for id in token_ids if id not in self._hidden]
        return self._reply_start + self._tokenizer.decode(shown)

    def _conversation(self, picture: Image.Image, prompt: str) -> list[dict[str, Any]]:
        text = self._as_text(prompt)
        content = [{"type": "image", "image": picture}, {"type": "text", "text": text}]
        return [*self._system, {"role": "user", "content": content}]

    def _as_text(self, prompt: str) -> str:
        # A processor tokenizes template and prompt as one string. A zero-width space keeps text
        # that spells a special token from becoming one.
        return self._special.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", prompt)


def _load(folder: str, kernels: KernelConfig) -> tuple[Any, Any]:
    flash = (
        kernels.device.type == "cuda"
        and kernels.dtype != torch.float32
        and torch.cuda.get_device_capability(kernels.device) >= (8, 0)
        and transformers.utils.is_flash_attn_2_available()
    )

    def load_model(attention: str | None) -> Any:
        return transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=kernels.dtype, attn_implementation=attention, **NO_REMOTE_CODE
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
    return processor, model.to(kernels.device).eval()


def _configure(image_processor: Any, settings: schema.CaptionerSettings) -> list[str]:
    """Returns the settings that it cannot apply."""
    switches = [s for s in ("do_image_splitting", "crop_to_patches") if hasattr(image_processor, s)]
    for switch in switches:
        setattr(image_processor, switch, settings.tiling)
    if not settings.tiling and isinstance(getattr(image_processor, "max_image_size", None), dict):
        # Otherwise SmolVLM's processor enlarges the picture fourfold and shrinks it again.
        image_processor.size.longest_edge = image_processor.max_image_size["longest_edge"]
    counts_pixels = hasattr(image_processor, "merge_size") and image_processor.size.shortest_edge
    if settings.pixel_budget and counts_pixels:
        size = image_processor.size  # for Qwen's processors, these count pixels
        size.longest_edge = settings.pixel_budget
        size.shortest_edge = min(size.shortest_edge, settings.pixel_budget)
    applies = {"tiling": switches, "pixel_budget": counts_pixels}
    return [key for key in applies if getattr(settings, key) and not applies[key]]
