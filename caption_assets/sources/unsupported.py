"""Archives that are not read as they are, known by their names, and what to do about each."""

import re

JOIN_ZIP = "join it with `zip -s 0 NAME.zip --out joined.zip`"

_PART = r"\.(zip|tar(\.(gz|bz2|xz|zst))?|tgz)[._-]?(part[._-]?\w+|\d+|a[a-z]{1,2})$"
_ADVICE = {
    r"\.(7z|rar|cb[7r])(\.\d+)?$|\.r\d\d$": "7z or RAR files (unpack them, and give the folder)",
    r"\.z\d{2,}$": f"parts of a split zip ({JOIN_ZIP})",
    _PART: "parts of a split archive (join them in order with `cat`)",
}


def advice(name: str) -> str | None:
    """What such files are, in the plural, with the fix."""
    return next((text for names, text in _ADVICE.items() if re.search(names, name, re.I)), None)
