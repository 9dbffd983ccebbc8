"""Lays out one image and one question with the checkpoint's own chat template."""

import re

from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from caption_assets.models.checkpoint import Checkpoint

_QUESTION = "\0question\0"


class Chat:
    def __init__(self, checkpoint: Checkpoint, image_token: str) -> None:
        self._image_token = image_token
        try:
            self._tokenizer = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
        except Exception as error:  # tokenizers raises nothing narrower
            raise checkpoint.damaged(f"cannot read tokenizer.json ({error})") from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        # The tokenizer reads everything as plain text; only the template places special tokens.
        self._tokenizer.encode_special_tokens = True
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {token.content: id for id, token in added.items() if token.special}
        longest_first = sorted(self._special, key=len, reverse=True)
        self._split = re.compile(f"({'|'.join(map(re.escape, longest_first))})").split

        content = [{"type": "image"}, {"type": "text", "text": _QUESTION}]
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        self._layout = environment.from_string(_template(checkpoint)).render(
            messages=[{"role": "user", "content": content}], add_generation_prompt=True
        )
        if self._layout.count(image_token) != 1 or _QUESTION not in self._layout:
            raise checkpoint.unsupported("a chat template without one image and one text")

    def encode(self, image: str, question: str) -> list[int]:
        """`image` spells the image's special tokens. In `question`, such spellings are text."""
        ids = []
        for part in self._split(self._layout.replace(self._image_token, image)):
            if part in self._special:
                ids.append(self._special[part])
            elif part:
                text = part.replace(_QUESTION, question)
                ids += self._tokenizer.encode(text, add_special_tokens=False).ids
        return ids

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)


def _template(checkpoint: Checkpoint) -> str:
    if (file := checkpoint.folder / "chat_template.jinja").exists():
        return file.read_text(encoding="utf-8")
    for name in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
        if template := checkpoint.json(name, required=False).get("chat_template"):
            return template
    raise checkpoint.damaged("it has no chat template")
