"""A variant's rules, applied to batches of captions: its wording, its token limit and its flags."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
from tokenizers import Encoding, Tokenizer

from caption_assets.config.schema import CLIPPED, Variant
from caption_assets.errors import UsageError
from caption_assets.project import Project
from caption_assets.steps.flags import with_flags
from caption_assets.store import schemas
from caption_assets.store.fingerprints import fingerprint
from caption_assets.tables.cuts import Cut, cuts
from caption_assets.tables.tokenizer import load_tokenizer, tokenizer_file
from caption_assets.tables.wording import Wording


class Final(NamedTuple):
    caption: str | None  # None if the rules leave nothing
    flags: list[str]  # those that are true of it now


class Rules:
    """The rules of one variant. Its tokenizer is loaded when a caption first needs it."""

    def __init__(self, project: Project, name: str) -> None:
        self._project, self.name = project, name
        own = project.config.rules_of(name)
        self.rewrites, self._settings = own is not None, own or Variant()
        self.wording = Wording(self._settings)
        self.disqualifying = sorted(self._settings.disqualifying)
        self._heeds_window = self._settings.heeds_token_window(name)

    def tokenizer_digest(self) -> str | None:
        if not self._settings.max_tokens:
            return None
        with self._naming_the_key():
            file = tokenizer_file(self._project, self._settings.tokenizer)
        return hashlib.sha256(file.read_bytes()).hexdigest()

    def require_usable(self) -> None:
        """Raises `UsageError` if the tokenizer does not load, or no caption could fit."""
        if limit := self._settings.max_tokens:
            [least] = self._encode([self.wording.whole("a")])
            if len(least) > limit:
                raise UsageError(
                    f"[variants.{self.name}] has max_tokens = {limit}, but its prefix, suffix and "
                    f"start and end tokens take {len(least)} with a caption of one word. "
                    "Raise it, or shorten them."
                )

    @property
    def token_limit(self) -> int:
        """`max_tokens`, or else the window whose flag it heeds. 0 if it has neither."""
        window = self._project.config.flags.token_window if self._heeds_window else 0
        return self._settings.max_tokens or window

    def count_tokens(self, text: str) -> int:
        """With the start and end tokens."""
        return len(self._encode([text])[0])

    def apply(self, texts: Sequence[str], flags: Sequence[list[str]]) -> list[Final]:
        """Each text as a final caption, with those of its flags that trimming has not mended."""
        bodies = [self.wording.body(text) if text.strip() else None for text in texts]
        present = {row: body for row, body in enumerate(bodies) if body is not None}
        cut_off = {row for row in present if "truncated" in flags[row]}
        shortened = self._trim(present, cut_off)
        looping = {
            row: cut.text for row, cut in shortened.items() if cut and "repetition" in flags[row]
        }
        unlooped = self._without_repetition(looping)

        finals = []
        for row, body in enumerate(bodies):
            mended = set() if self._heeds_window else {"too_long"}
            if body is None:
                caption, gained = None, ["empty"]
            elif row not in shortened:
                caption, gained = self.wording.whole(body), []
            elif cut := shortened[row]:
                caption, gained = self.wording.whole(cut.text), [CLIPPED] if cut.clipped else []
                mended |= {"truncated", "repetition"} if row in unlooped else {"truncated"}
            else:
                caption, gained = None, ["too_long"]
            left = [flag for flag in flags[row] if flag not in mended and flag not in gained]
            finals.append(Final(caption, left + gained))
        return finals

    def _trim(self, bodies: dict[int, str], cut_off: set[int]) -> dict[int, Cut | None]:
        """The best cut of each row that needs one and has one. None where nothing fits."""
        limit, over = self._settings.max_tokens, {}
        if limit:
            encodings = self._encode([self.wording.whole(body) for body in bodies.values()])
            for (row, body), encoding in zip(bodies.items(), encodings, strict=True):
                if len(encoding) > limit:
                    over[row] = min(self._most_characters(encoding), len(body) - 1)
        found: dict[int, Cut | None] = dict.fromkeys(over)
        choices: dict[int, Iterator[Cut]] = {
            row: cuts(bodies[row], over.get(row, len(bodies[row]))) for row in {*over, *cut_off}
        }
        # Tokens merge across a cut, so each is counted again. Nearly all fit at the first try.
        while tries := {row: cut for row, each in choices.items() if (cut := next(each, None))}:
            if not limit:
                return dict(tries)
            encodings = self._encode([self.wording.whole(cut.text) for cut in tries.values()])
            for (row, cut), encoding in zip(tries.items(), encodings, strict=True):
                if len(encoding) <= limit:
                    found[row] = cut
                    del choices[row]
        return found

    def _most_characters(self, encoding: Encoding) -> int:
        """Of a body that is too long, a little more than can stay."""
        last = self._settings.max_tokens - self._closing_tokens  # the first that is too many
        _, end = encoding.token_to_chars(last) or (0, 1 << 62)
        return max(1, end - len(self._settings.prefix.lstrip()))

    @functools.cached_property
    def _closing_tokens(self) -> int:
        [encoding] = self._encode(["a"])
        return encoding.special_tokens_mask[::-1].index(0)

    def _without_repetition(self, texts: dict[int, str]) -> set[int]:
        """Of these rows, whose whole caption loops, those whose loop was cut away."""
        if not texts:
            return set()
        rows = [{"status": "ok", "caption": text} for text in texts.values()]
        table = pa.Table.from_pylist(rows, schemas.CAPTIONS)
        flags = with_flags(table, self._project.config.flags)["flags"].to_pylist()
        return {row for row, each in zip(texts, flags, strict=True) if "repetition" not in each}

    def _encode(self, texts: list[str]) -> list[Encoding]:
        return self._tokenizer.encode_batch(texts)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        name = self._settings.tokenizer
        with self._naming_the_key():
            return load_tokenizer(name, tokenizer_file(self._project, name))

    @contextlib.contextmanager
    def _naming_the_key(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            key = f"tokenizer = {self._settings.tokenizer!r} under [variants.{self.name}]"
            raise UsageError(f"Cannot load {key}. {error}") from None


def variant_rules(project: Project) -> list[Rules]:
    return [Rules(project, name) for name in project.config.variant_names]


def rules_version(project: Project) -> str:
    """A hash of the variants, their rules, and the tokenizers' files."""
    config, rewriting = project.config, [each for each in variant_rules(project) if each.rewrites]
    digests = {each.name: each.tokenizer_digest() for each in rewriting}
    settings = config.model_dump(include={"variants"})
    # A fingerprint sorts keys, and the variants' order is that of the rows.
    return fingerprint([settings, list(digests.items())])


def require_usable_variants(project: Project) -> None:
    for rules in variant_rules(project):
        rules.require_usable()
