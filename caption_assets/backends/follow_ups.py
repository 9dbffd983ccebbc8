"""What our engine is to ask when a sequence ends, and the results that the answers make."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from caption_assets.backends.base import Result
from caption_assets.claims import Claim, answered, questions
from caption_assets.claims.find import find_claims
from caption_assets.engine.model import Prompt

_NO_ANSWER = (
    "the model's numbers overflowed, or it ran out of memory; use --dtype bfloat16 or float32, "
    "or a smaller size"
)


@dataclass
class Asked:
    """Requests that are yes-or-no questions about one picture."""

    ids: list[int]
    prompts: list[Prompt]

    def __call__(self, _: list[int]) -> list[Prompt]:
        return self.prompts

    def results(self, first: Result, supports: list[float | None]) -> list[Result]:
        if first.error or None in supports:
            return [Result(id, error=first.error or _NO_ANSWER) for id in self.ids]
        return [Result(id, support=each) for id, each in zip(self.ids, supports, strict=True)]


@dataclass
class Verified:
    """A reply's own claims. Whatever goes wrong with them, the reply is kept, unverified."""

    caption: Callable[[list[int]], str]
    lay_out: Callable[[str], Prompt]
    claims: list[Claim] | None = None

    def __call__(self, tokens: list[int]) -> list[Prompt] | None:
        try:
            claims = find_claims(self.caption(tokens))
            prompts = [self.lay_out(each) for each in questions(claims)]
        except Exception:  # the step that verifies stored captions tries again, and reports it
            return None
        self.claims = claims
        return prompts

    def results(self, reply: Result, supports: list[float | None]) -> list[Result]:
        if self.claims is None or None in supports:
            return [reply]
        return [dataclasses.replace(reply, claims=answered(self.claims, supports))]
