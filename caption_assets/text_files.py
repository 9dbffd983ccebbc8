"""Text as editors and spreadsheets save and read it."""

import math
import re
from typing import NamedTuple

from charset_normalizer import from_bytes

_FORMULA = re.compile(r"'*\s*[=+\-@]")
# The candidates, the likelier first, with the codec that reads each. A caption is too short to tell
# code pages apart ("Müller" is good GBK), so cp437, which fits any bytes, stands for them all.
_CODECS = {"ascii": "utf-8", "utf_8": "utf-8", "cp437": "cp1252"} | {
    name: name.replace("_", "-")
    for name in ("utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be")
}
_CANDIDATES = list(_CODECS)


class Decoded(NamedTuple):
    text: str  # with `\n` line ends
    encoding: str


def decode(data: bytes, encoding: str | None = None) -> Decoded:
    """Bytes that the encoding does not have become U+FFFD."""
    encoding = encoding or _CODECS[_detect(data)]
    text = data.decode(encoding, errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    return Decoded(text.lstrip("\ufeff").rstrip("\x1a\0"), encoding)


def _detect(data: bytes) -> str:
    # `best()` would read "café" and "5€" as two Chinese characters of UTF-16. Real UTF-16 without
    # a mark is half zeros, so its text is shorter than its file.
    matches = from_bytes(
        data,
        steps=1,
        chunk_size=32,
        threshold=math.inf,
        cp_isolation=_CANDIDATES,
        preemptive_behaviour=False,  # a caption may mention a charset
    )
    return min(
        matches, key=lambda m: (min(len(m.output()), len(data)), _CANDIDATES.index(m.encoding))
    ).encoding


def guarded(text: str) -> str:
    """For a CSV cell: with a quote before what a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def unguarded(text: str) -> str:
    return text.removeprefix("'") if _FORMULA.match(text) else text
