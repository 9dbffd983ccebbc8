"""From requests to a model's input tensors, and from its tokens to text. Holds no weights."""

import abc
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from jinja2 import TemplateError
from tokenizers import Tokenizer

from caption_assets import images
from caption_assets.backends.base import Request
from caption_assets.backends.fallback.loading import LOCAL_ONLY, explaining_failure, read_config
from caption_assets.config.schema import DEFAULT_PROMPT, CaptionerSettings
from caption_assets.errors import UsageError
from caption_assets.models.catalog import MOONDREAM, model_type
from caption_assets.models.chat import hidden_ids
from caption_assets.models.tasks import TASK_MODELS
from caption_assets.replies import opened_reasoning

Inputs = dict[str, Any]
Messages = list[dict[str, Any]]
# A template that prints a list where it expects a str escapes the NUL, and so loses these.
_QUESTION, _SYSTEM = "\0question\0", "\0system\0"


class Preprocessor(abc.ABC):
    """Loader processes each build their own."""

    ignored: Sequence[str] = ()  # settings that are given, and that its processor lacks
    answers_questions = True

    @abc.abstractmethod
    def __call__(self, batch: list[Request]) -> Inputs:
        """On the CPU, with `input_ids` and `attention_mask`. All rows have a picture, or none."""

    @abc.abstractmethod
    def require_settings(self, settings: CaptionerSettings) -> None: ...

    @abc.abstractmethod
    def text(self, token_ids: list[int]) -> str: ...

    @abc.abstractmethod
    def fast_tokenizer(self) -> Tokenizer | None: ...

    def reply(self, prompt: str, token_ids: list[int]) -> str:
        return self.text(token_ids).strip()

    def doubt(self, prompt: str) -> str | None:
        """A warning, if the model may not take this prompt as the user means it."""
        return None


def open_preprocessor(folder: str, settings: CaptionerSettings) -> Preprocessor:
    """Needs only the model's small files."""
    if (kind := model_type(Path(folder))) == MOONDREAM:
        from caption_assets.backends.fallback.moondream import MoondreamPreprocessor

        return MoondreamPreprocessor(folder, settings)
    sees = type(read_config(folder)) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    with explaining_failure(folder):
        auto = transformers.AutoProcessor if sees else transformers.AutoTokenizer
        processor = auto.from_pretrained(folder, **LOCAL_ONLY)
        if sees and not hasattr(processor, "image_processor"):
            raise ValueError("it has no processor for images")
    template = processor.chat_template or (sees and processor.tokenizer.chat_template)
    if template:
        processor.chat_template = template
        return ChatPreprocessor(processor, settings)
    if kind in TASK_MODELS:
        return _TASK_PREPROCESSORS[kind](processor, settings)
    known = ", ".join(each.name for each in TASK_MODELS.values())
    raise UsageError(
        f"The model in {folder} has no chat template, and is none of {known}. "
        "Choose its instruction-tuned version, or add a chat_template.jinja."
    )


class AutoPreprocessor(Preprocessor):
    """Around one of transformers' processors, or for a text-only model its tokenizer."""

    def __init__(self, processor: Any, settings: CaptionerSettings) -> None:
        self._processor = processor
        self._settings = settings
        self.tokenizer = tokenizer = getattr(processor, "tokenizer", processor)
        tokenizer.padding_side = "left"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        self._image_processor: Any = getattr(processor, "image_processor", None)
        self.ignored = _configure(self._image_processor, settings)
        self._options: dict[str, Any] = {"padding": True}
        if hasattr(self._image_processor, "crop_to_patches"):
            self._options["crop_to_patches"] = settings.tiling  # InternVL overrides the attribute
        special = {t.content: id for id, t in tokenizer.added_tokens_decoder.items() if t.special}
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        named = dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True))
        self._hidden = hidden_ids(special | named)

    def text(self, token_ids: list[int]) -> str:
        return self.tokenizer.decode([id for id in token_ids if id not in self._hidden])

    def fast_tokenizer(self) -> Tokenizer | None:
        return getattr(self.tokenizer, "backend_tokenizer", None)

    def _as_text(self, prompt: str) -> str:
        # A processor tokenizes template and prompt as one string. A zero-width space keeps text
        # that spells a special token from becoming one.
        return self._special.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", prompt)


class ChatPreprocessor(AutoPreprocessor):
    """Lays prompts out with the chat template, with thinking off where that has a switch."""

    def __init__(self, processor: Any, settings: CaptionerSettings) -> None:
        super().__init__(processor, settings)
        self._switches: dict[str, bool] = {"add_generation_prompt": True}
        if "enable_thinking" in str(processor.chat_template):
            self._switches["enable_thinking"] = False
        self._forms: dict[tuple[bool, bool], tuple[bool, bool, str]] = {}
        sees = self._image_processor is not None
        layout = self._render(self._conversation(_QUESTION, None, sees and _QUESTION))
        self._reply_start = opened_reasoning(layout)

    def require_settings(self, settings: CaptionerSettings) -> None:
        if settings.image and self._image_processor is None:
            raise UsageError(f"{settings.model} takes only text. Set image = false.")
        self._form(settings.image, bool(settings.system_prompt))

    def __call__(self, batch: list[Request]) -> Inputs:
        settings = [request.settings or self._settings for request in batch]
        sees = settings[0].image
        pictures = [images.decode(request.image) if sees else None for request in batch]
        conversations = [
            self._conversation(request.prompt, each.system_prompt, picture)
            for request, each, picture in zip(batch, settings, pictures, strict=True)
        ]
        if sees and all(isinstance(each[-1]["content"], list) for each in conversations):
            return dict(
                self._processor.apply_chat_template(
                    conversations,
                    tokenize=True,
                    return_dict=True,
                    return_tensors="pt",
                    processor_kwargs=dict(self._options),
                    **self._switches,
                )
            )
        texts = [self._render(each) for each in conversations]
        if not sees:
            plain = {"add_special_tokens": self._adds_bos(texts[0]), "return_token_type_ids": False}
            return dict(self.tokenizer(texts, padding=True, return_tensors="pt", **plain))
        options = {**self._options, "add_special_tokens": self._adds_bos(texts[0])}
        nested = [[picture] for picture in pictures]
        return dict(self._processor(text=texts, images=nested, return_tensors="pt", **options))

    def text(self, token_ids: list[int]) -> str:
        return self._reply_start + super().text(token_ids)

    def _adds_bos(self, text: str) -> bool:
        """As `apply_chat_template` does: a tokenizer's never, a processor's if there is none."""
        bos = self.tokenizer.bos_token
        return self._image_processor is not None and not (bos and text.startswith(bos))

    def _conversation(self, prompt: str, system: str | None, picture: Any) -> Messages:
        form = self._form(bool(picture), bool(system))
        return _messages(self._as_text(prompt), system and self._as_text(system), picture, *form)

    def _render(self, messages: Messages) -> str:
        return self._processor.apply_chat_template(messages, tokenize=False, **self._switches)

    def _form(self, sees: bool, has_system: bool) -> tuple[bool, bool, str]:
        if (key := (sees, has_system)) not in self._forms:
            self._forms[key] = self._find_form(*key)
        return self._forms[key]

    def _find_form(self, sees: bool, has_system: bool) -> tuple[bool, bool, str]:
        """The last arguments of `_messages` with which the template shows all that it is given."""
        system, reason = _SYSTEM if has_system else None, "it leaves the prompt out"
        for user_parts, system_parts in itertools.product((True, False), repeat=2):
            try:
                layout = self._render(_messages(_QUESTION, system, sees, user_parts, system_parts))
            except (TemplateError, TypeError, AttributeError) as error:
                reason = str(error)
                continue
            if _QUESTION in layout and (system or "") in layout:
                token = str(getattr(self._processor, "image_token", "")) if sees else ""
                return user_parts, system_parts, "" if token in layout else f"{token}\n"
        if has_system:
            self._form(sees, False)
            raise UsageError(
                "The model's chat template has no system turn. Move the text of system_prompt "
                'into the prompt, and drop it with --system-prompt "".'
            )
        raise UsageError(
            f"The model's chat template takes no prompt {'with' if sees else 'without'} a picture: "
            f"{reason}. Correct the template, or choose another model."
        )


def _messages(
    prompt: str,
    system: str | None,
    picture: Any,
    user_parts: bool,
    system_parts: bool,
    placeholder: str = "",
) -> Messages:
    """Templates take a turn as a list of parts or as a str, in which `placeholder` is the image."""
    shown = [{"type": "image", "image": picture}] if picture else []
    user = [*shown, {"type": "text", "text": prompt}] if user_parts else placeholder + prompt
    messages: Messages = [{"role": "user", "content": user}]
    if system:
        content = [{"type": "text", "text": system}] if system_parts else system
        messages.insert(0, {"role": "system", "content": content})
    return messages


class TaskPreprocessor(AutoPreprocessor):
    """For a model of `TASK_MODELS`."""

    kind: str
    answers_questions = False

    def __init__(self, processor: Any, settings: CaptionerSettings) -> None:
        super().__init__(processor, settings)
        self.task = TASK_MODELS[self.kind].task

    def require_settings(self, settings: CaptionerSettings) -> None:
        TASK_MODELS[self.kind].require_settings(settings)

    def __call__(self, batch: list[Request]) -> Inputs:
        pictures = [images.decode(request.image) for request in batch]
        return self._encode(pictures, [self._as_text(self.task(r.prompt)) for r in batch])

    def _encode(self, pictures: list[Any], texts: list[str]) -> Inputs:
        return dict(self._processor(images=pictures, text=texts, padding=True, return_tensors="pt"))


class PaliGemmaPreprocessor(TaskPreprocessor):
    kind = "paligemma"

    def _encode(self, pictures: list[Any], texts: list[str]) -> Inputs:
        inputs = super()._encode(pictures, [f"<image>{text}" for text in texts])
        inputs.pop("labels", None)  # for training
        return inputs


class FlorencePreprocessor(TaskPreprocessor):
    kind = "florence2"

    def __init__(self, processor: Any, settings: CaptionerSettings) -> None:
        super().__init__(processor, settings)
        self.tokenizer.padding_side = "right"  # its encoder counts positions from the left edge
        # The other special tokens are tasks, boxes and polygons, in a prompt as in an answer.
        framing = [getattr(self.tokenizer, f"{n}_token") for n in ("bos", "eos", "pad", "image")]
        self._special = re.compile("|".join(map(re.escape, framing)))
        self._hidden = set(self.tokenizer.convert_tokens_to_ids(framing))

    def require_settings(self, settings: CaptionerSettings) -> None:
        super().require_settings(settings)
        for token in self._processor.task_prompts_without_inputs:
            if token in settings.prompt and token != settings.prompt.strip():
                raise UsageError(f"Florence-2 takes nothing with {token}. Make that the prompt.")

    def doubt(self, prompt: str) -> str | None:
        """A fine-tuned model may have tasks of its own, so an unknown one is not refused."""
        token = re.match(r"\s*(<\w+>)", prompt)
        if token and token[1] not in self._processor.tasks_answer_post_processing_type:
            return f"{token[1]} is no task of Florence-2. Unless it was tuned for it, correct it."
        return None


class BlipPreprocessor(TaskPreprocessor):
    kind = "blip"

    def doubt(self, prompt: str) -> str | None:
        if prompt == DEFAULT_PROMPT:
            return None
        return "BLIP takes its prompt as the opening words of each caption, not as an instruction."

    def _encode(self, pictures: list[Any], texts: list[str]) -> Inputs:
        """Each row is [CLS] and its opening words. The model swaps in its own first token."""
        words = self.tokenizer(texts, add_special_tokens=False)["input_ids"]
        rows = [[self.tokenizer.cls_token_id, *each] for each in words]
        pixels = self._image_processor(pictures, return_tensors="pt")
        return {**self.tokenizer.pad({"input_ids": rows}, return_tensors="pt"), **pixels}

    def reply(self, prompt: str, token_ids: list[int]) -> str:
        """The opening words as they were typed, and the reply, which may finish their last."""
        opening = self.task(prompt)
        start = self.tokenizer.encode(opening, add_special_tokens=False)
        return (opening + self.text(start + token_ids)[len(self.text(start)) :]).strip()


_TASK_PREPROCESSORS = {
    each.kind: each for each in (FlorencePreprocessor, BlipPreprocessor, PaliGemmaPreprocessor)
}


def to_dtype(inputs: Inputs, dtype: torch.dtype) -> Inputs:
    return {
        key: value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value
        for key, value in inputs.items()
    }


def _configure(image_processor: Any, settings: CaptionerSettings) -> list[str]:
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
