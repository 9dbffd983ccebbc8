"""Lays out one question, with or without an image, by the checkpoint's own chat template."""

import contextlib
import datetime
import functools
import itertools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer, pre_tokenizers

from caption_assets.errors import UsageError
from caption_assets.models.catalog import read_chat_template
from caption_assets.models.checkpoint import Checkpoint
from caption_assets.replies import is_marker, opened_reasoning

_QUESTION, _SYSTEM = "\0question\0", "\0system\0"
_PLACEHOLDER = re.compile(f"{_QUESTION}|{_SYSTEM}")
# What Llama 3's templates say with no clock. The real date would change captions from day to day.
_TODAY = datetime.date(2024, 7, 26)
Messages = list[dict[str, Any]]


class Turns:
    """What a chat template makes of a conversation. `render` applies it to messages.

    A template takes a turn's content as a list of parts or as a str, and does not say which. So
    both are tried. One that takes the user's turn as a str places the image itself.
    """

    def __init__(
        self, render: Callable[[Messages], str], has_system: bool, has_image: bool = True
    ) -> None:
        self._has_image = has_image
        self.layout = self._find_forms(render, _SYSTEM if has_system else None)
        self.reply_start = opened_reasoning(self.layout)

    def system(self, text: str) -> dict[str, Any]:
        content = [{"type": "text", "text": text}] if self._system_in_parts else text
        return {"role": "system", "content": content}

    def messages(self, question: str, system: str | None) -> Messages:
        image = [{"type": "image"}] if self._has_image else []
        parts = [*image, {"type": "text", "text": question}]
        user = {"role": "user", "content": parts if self.user_in_parts else question}
        return [self.system(system), user] if system else [user]

    def _find_forms(self, render: Callable[[Messages], str], system: str | None) -> str:
        for forms in itertools.product((True, False), repeat=2):
            self.user_in_parts, self._system_in_parts = forms
            with contextlib.suppress(TemplateError, TypeError):
                layout = render(self.messages(_QUESTION, system))
                if _QUESTION in layout and (system is None or system in layout):
                    return layout
        if system:
            raise UsageError(
                "The model's chat template has no system turn. Move the text of system_prompt "
                'into the prompt, and drop it with --system-prompt "".'
            )
        self.user_in_parts = self._has_image
        return render(self.messages(_QUESTION, None))  # shows the caller how it fails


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
    def __init__(self, checkpoint: Checkpoint, image_token: str | int | None) -> None:
        """`image_token` is its spelling or its id, and None for a model that reads only text."""
        self._checkpoint = checkpoint
        file = checkpoint.folder / "tokenizer.json"
        self.tokenizer = self._continuing = tokenizer = read_tokenizer(checkpoint, file)
        words = tokenizer.pre_tokenizer
        if isinstance(words, pre_tokenizers.Metaspace) and words.prepend_scheme == "first":
            # SentencePiece puts a space before the prompt, but not before each part of it.
            self._continuing = read_tokenizer(checkpoint, file)
            self._continuing.pre_tokenizer.prepend_scheme = "never"
        added = tokenizer.get_added_tokens_decoder()
        self._special = {token.content: id for id, token in added.items() if token.special}
        longest_first = sorted(self._special, key=len, reverse=True)
        self._split = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})").split
        self._hidden = hidden_ids(self._special)

        self.image_token, self.image_id = "", -1  # no token's, in a model that reads only text
        self._opening: list[int] = []
        if image_token is not None:
            found = [pair for pair in self._special.items() if image_token in pair]
            if not found:
                raise checkpoint.unsupported(f"a tokenizer without the image token {image_token}")
            [(self.image_token, self.image_id)] = found
            # A vision model's template may leave the first token to the tokenizer, as JoyCaption's
            # does. A text model's never does.
            ids = tokenizer.encode("a").ids
            self._opening = list(itertools.takewhile(self._hidden.__contains__, ids))

        self._render = functools.cache(lambda: _renderer(checkpoint))
        self._turns = functools.cache(self._find_turns)
        self._layout = functools.lru_cache(64)(self._lay_out)
        self._reply_start = self._turns(False, image_token is not None).reply_start
        self.encode = functools.lru_cache(1024)(self._encode)

    def decode(self, ids: list[int]) -> str:
        shown = [id for id in ids if id not in self._hidden]
        return self._reply_start + self.tokenizer.decode(shown, skip_special_tokens=False)

    def _encode(self, image: str | None, question: str, system: str | None) -> list[int]:
        """`image` spells the image's special tokens. In the other two, such spellings are text."""
        texts = {_QUESTION: question.strip(), _SYSTEM: (system or "").strip()}
        layout = self._layout(
            image is not None, _mask(question, _QUESTION), system and _mask(system, _SYSTEM)
        )
        if image is not None:
            layout = layout.replace(self.image_token, image)
        ids: list[int] = []
        for part in self._split(layout):
            if part in self._special:
                ids.append(self._special[part])
            elif part:
                text = _PLACEHOLDER.sub(lambda match: texts[match[0]], part)
                tokenizer = self._continuing if ids else self.tokenizer
                ids += tokenizer.encode(text, add_special_tokens=False).ids
        return ids if ids[: len(self._opening)] == self._opening else self._opening + ids

    def _lay_out(self, has_image: bool, question: str, system: str | None) -> str:
        return self._render()(self._turns(bool(system), has_image).messages(question, system))

    def _find_turns(self, has_system: bool, has_image: bool) -> Turns:
        checkpoint = self._checkpoint
        try:
            turns = Turns(self._render(), has_system, has_image)
        except (TemplateError, TypeError) as error:
            raise checkpoint.unsupported(f"a chat template that fails ({error})") from None
        images = turns.layout.count(self.image_token) if self.image_token else 0
        if images and not has_image:
            raise UsageError(
                "The model's chat template always places a picture. Remove image = false, or "
                "choose a text model."
            )
        if images != has_image or _QUESTION not in turns.layout:
            wanted = "one image and one text" if has_image else "the user's text"
            raise checkpoint.unsupported(f"a chat template without {wanted}")
        return turns


def _mask(text: str, placeholder: str) -> str:
    """Keeps the white space at its ends, which some templates trim and others do not."""
    return text.replace(text.strip(), placeholder, 1) if text.strip() else text


def _renderer(checkpoint: Checkpoint) -> Callable[[Messages], str]:
    """Renders the template with what transformers gives one, and with thinking off."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # These tags only mark the replies for a trainer.
    template = re.sub(r"({%-?\s*)generation\b", r"\1if true", read_chat_template(checkpoint.folder))
    template = re.sub(r"({%-?\s*)endgeneration\b", r"\1endif", template)
    variables = {
        name: value["content"] if isinstance(value, dict) else value
        for file in ("special_tokens_map.json", "tokenizer_config.json")
        for name, value in checkpoint.json(file, required=False).items()
        if name.endswith("_token") and isinstance(value, dict | str)
    }
    variables |= {"add_generation_prompt": True, "enable_thinking": False}
    variables |= {"tools": None, "documents": None}
    variables |= {"raise_exception": _raise_exception, "strftime_now": _TODAY.strftime}
    compiled = environment.from_string(template)
    return lambda messages: compiled.render(messages=messages, **variables)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
