"""How strongly a model says Yes: by its logits, or else by its words. Imports no torch."""

import math
import re
from collections.abc import Mapping

from tokenizers import Tokenizer

from caption_assets.errors import UsageError
from caption_assets.replies import clean_reply

_ANSWER = re.compile(r"[\W_]*(?:answer\W+)?(yes|no)\b", re.I)


def answer_ids(tokenizer: Tokenizer) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The tokens that spell Yes on their own, and those that spell No."""

    def spelling(word: str) -> tuple[int, ...]:
        forms = (space + form for space in ("", " ") for form in (word, word.lower()))
        encoded = (tokenizer.encode(form, add_special_tokens=False).ids for form in forms)
        return tuple(sorted({ids[0] for ids in encoded if len(ids) == 1}))

    yes, no = spelling("Yes"), spelling("No")
    if not yes or not no or set(yes) & set(no):
        raise UsageError("This model has no tokens for Yes and No. Name another in verify_with.")
    return yes, no


def support_of(log_odds: float) -> float | None:
    """From log P(Yes) - log P(No). None if the model's numbers overflowed."""
    return None if math.isnan(log_odds) else (1 + math.tanh(log_odds / 2)) / 2


def support_among(chosen: str, logprobs: Mapping[str, float]) -> float | None:
    """From the likeliest tokens at one place. An answer that is not among them is less likely."""
    if support_in(chosen) is None:
        return None
    chances = {token: math.exp(min(0, value)) for token, value in logprobs.items()}
    unlisted = max(0, min(*chances.values(), 1 - sum(chances.values())))
    yes, no = (
        sum(chance for token, chance in chances.items() if support_in(token) == answer) or unlisted
        for answer in (1, 0)
    )
    return yes / (yes + no) if yes + no > 0 else None


def support_in(reply: str) -> float | None:
    """1 for a reply that opens with Yes, 0 for No, and else None."""
    answer = _ANSWER.match(clean_reply(reply))
    return float(answer[1].lower() == "yes") if answer else None
