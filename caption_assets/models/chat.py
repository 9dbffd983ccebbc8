"""Lays out one image and one question with the checkpoint's own chat template."""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from caption_assets.errors import UsageError
from caption_assets.models.checkpoint import Checkpoint
from caption_assets.replies import is_marker, opened_reasoning

_QUESTION, _SYSTEM = "\0question\0", "\0system\0"
_USER = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _QUESTION}]}
Messages = list[dict[str, Any]]


class Turns:
    """What a chat template makes of a conversation. `render` applies it to messages."""

    def __init__(self, render: Callable[[Messages], str], has_system: bool) -> None:
        self._in_parts = True  # some templates take a system turn only as a str
        self.layout = self._with_system(render) if has_system else render([_USER])
        self.reply_start = opened_reasoning(self.layout)

    def system(self, text: str) -> dict[str, Any]:
        content = [{"type": "text", "text": text}] if self._in_parts else text
        return {"role": "system", "content": content}

    def _with_system(self, render: Callable[[Messages], str]) -> str:
        for in_parts in (True, False):
            self._in_parts = in_parts
            with contextlib.suppress(TemplateError, TypeError):
                layout = render([self.system(_SYSTEM), _USER])
                if _SYSTEM in layout and _QUESTION in layout:
                    return layout
        raise UsageError(
            "The model's chat template has no system turn. Move the text of system_prompt into "
            'the prompt, and drop it with --system-prompt "".'
        )


def hidden_ids(special: Mapping[str, int]) -> set[int]:
    """The special tokens that a reply's text leaves out: all but those that mark reasoning."""
    return {id for token, id in special.items() if not is_marker(token)}


def read_tokenizer(checkpoint: Checkpoint, file: Path) -> Tokenizer:
    """One that reads everything as plain text: only a template places special tokens."""
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # tokenizers raises nothing narrower
        raise checkpoint.damaged(f"cannot read {file.name} ({error})") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True
    return tokenizer


class Chat:
    def __init__(self, checkpoint: Checkpoint, image_token: str) -> None:
        self._checkpoint = checkpoint
        self._image_token = image_token
        self._tokenizer = read_tokenizer(checkpoint, checkpoint.folder / "tokenizer.json")
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {token.content: id for id, token in added.items() if token.special}
        longest_first = sorted(self._special, key=len, reverse=True)
        self._split = re.compile(f"({'|'.join(map(re.escape, longest_first))})").split
        self._hidden = hidden_ids(self._special)

        if image_token not in self._special:
            raise checkpoint.unsupported(f"a tokenizer without {image_token}")
        self.image_id: int = self._special[image_token]
        self._turns = functools.cache(self._render)
        self._reply_start = self._turns(False).reply_start
        self.encode = functools.lru_cache(1024)(self._encode)

    def _render(self, has_system: bool) -> Turns:
        checkpoint = self._checkpoint
        try:
            turns = Turns(_renderer(checkpoint), has_system)
        except TemplateError as error:
            raise checkpoint.unsupported(f"a chat template that fails ({error})") from None
        if turns.layout.count(self._image_token) != 1 or _QUESTION not in turns.layout:
            raise checkpoint.unsupported("a chat template without one image and one text")
        return turns

    def _encode(self, image: str, question: str, system: str | None) -> list[int]:
        """`image` spells the image's special tokens. In the other two, such spellings are text."""
        ids = []
        for part in self._split(self._turns(bool(system)).layout.replace(self._image_token, image)):
            if part in self._special:
                ids.append(self._special[part])
            elif part:
                text = part.replace(_SYSTEM, system or "").replace(_QUESTION, question)
                ids += self._tokenizer.encode(text, add_special_tokens=False).ids
        return ids

    def decode(self, ids: list[int]) -> str:
        shown = [id for id in ids if id not in self._hidden]
        return self._reply_start + self._tokenizer.decode(shown, skip_special_tokens=False)


def _renderer(checkpoint: Checkpoint) -> Callable[[Messages], str]:
    """Renders the template with what transformers gives one."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # These tags only mark the replies for a trainer.
    template = re.sub(r"({%-?\s*)generation\b", r"\1if true", _template(checkpoint))
    template = re.sub(r"({%-?\s*)endgeneration\b", r"\1endif", template)
    tokens = {
        name: value["content"] if isinstance(value, dict) else value
        for name, value in checkpoint.json("tokenizer_config.json", required=False).items()
        if name.endswith("_token") and isinstance(value, dict | str)
    }
    compiled = environment.from_string(template)
    return lambda messages: compiled.render(messages=messages, add_generation_prompt=True, **tokens)


def _template(checkpoint: Checkpoint) -> str:
    if (file := checkpoint.folder / "chat_template.jinja").exists():
        return file.read_text(encoding="utf-8")
    for name in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
        if template := checkpoint.json(name, required=False).get("chat_template"):
            return template
    raise checkpoint.damaged("it has no chat template")
