"""Asks a freshly loaded model an easy question. Broken numerics write nonsense, not errors."""

import io
import re
from collections.abc import Callable
from typing import Protocol

from PIL import Image, ImageDraw

from caption_assets.backends.base import Captioner, Request, Result
from caption_assets.claims import question
from caption_assets.config.schema import CaptionerSettings
from caption_assets.errors import UsageError
from caption_assets.models.locate import PLUGIN_PREFIX
from caption_assets.replies import clean_reply

_QUESTION = "What colour and shape is this?"
_TOKENS = 32
_SANE = re.compile(
    r"\b(red|orange|circles?|circular|round|dot|dis[ck]|ball|sphere|oval|japan(ese)?)\b", re.I
)
_TEXT_QUESTION = "What is the capital of France?"
_SANE_TEXT = re.compile(r"\bparis\b", re.I)
_LEAST_MARGIN = 0.1  # between the supports of what is there and of what is not
Enough = Callable[[str], bool]


class Answerer(Protocol):
    def ask(
        self, image: bytes, question: str, limit: int, enough: Enough, settings: CaptionerSettings
    ) -> Result:
        """One reply, greedy whatever the settings, which ends when its text is `enough`."""


def test_picture() -> bytes:
    """A red disc on white, as a JPEG."""
    picture = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(picture).ellipse((48, 48, 208, 208), fill=(220, 20, 20))
    out = io.BytesIO()
    picture.save(out, "JPEG", quality=95)
    return out.getvalue()


def require_sanity(
    captioner: Answerer, settings: CaptionerSettings, warn: Callable[[str], None]
) -> None:
    """Reasoning that names the answer is sane too, so the whole reply is judged."""
    asking, sane = (_QUESTION, _SANE) if settings.image else (_TEXT_QUESTION, _SANE_TEXT)
    result = captioner.ask(
        test_picture(), asking, _TOKENS, lambda text: bool(sane.search(text)), settings
    )
    if result.error:
        task = "caption a test picture" if settings.image else "answer a test question"
        raise UsageError(f"{settings.name} cannot {task}: {result.error}.")
    if sane.search(reply := result.caption or ""):
        return
    asked = "shown a red circle" if settings.image else "asked for the capital of France"
    said = f"was {asked} and said {(clean_reply(reply) or reply)[:200]!r}"
    if settings.system_prompt or (reply.strip() and not clean_reply(reply)):
        warn(f"It {said}. Unless its system_prompt or reasoning explains that, check the captions.")
    else:
        raise UsageError(
            f"{settings.name} {said}, so it gets no images. Try --dtype float32, --quantize none "
            "or --engine transformers. If the model is meant to answer like that, use --no-check."
        )


def require_verifier(captioner: Captioner, model: str, settings: CaptionerSettings) -> None:
    """A local model must believe in the test picture's circle more than in an elephant."""
    if settings.endpoint or model.startswith(PLUGIN_PREFIX):
        return
    picture, things = test_picture(), ("red circle", "elephant")
    requests = [
        Request(id, picture, question(thing), settings=settings, yes_no=True)
        for id, thing in enumerate(things)
    ]
    there, absent = sorted(captioner.caption(requests), key=lambda result: result.id)
    if error := there.error or absent.error:
        raise UsageError(f"{settings.model} cannot verify: {error}.")
    if settings.check and (there.support or 0) - (absent.support or 0) < _LEAST_MARGIN:
        raise UsageError(
            f"{settings.model} was shown a red circle, and is about as sure of an elephant, so it "
            "cannot verify. Name another model in verify_with, or use --no-check."
        )
