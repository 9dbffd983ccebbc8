"""Takes the caption out of a model's reply. The store keeps the reply, and its readers clean it."""

import re
from collections.abc import Iterable

# What opens and closes reasoning, in each family's spelling.
_REASONING = {
    **{
        f"<{tag}>": f"</{tag}>"
        for tag in ("think", "thinking", "thought", "reasoning", "seed:think", "mm:think")
    },
    "◁think▷": "◁/think▷",  # Kimi-VL
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel>": "<channel|>",  # Gemma 4
    "<unused94>": "<unused95>",  # MedGemma
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command A
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel|>analysis": "<|channel|>final<|message|>",  # gpt-oss
    "Here are my reasoning steps:": "[BEGIN FINAL RESPONSE]",  # Apriel
}
_END_TOKENS = (
    *(
        "<eos>",
        "</s>",
        "<|im_end|>",
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|eot_id|>",
        "<|eom_id|>",
    ),
    *("<end_of_utterance>", "<end_of_turn>", "<turn|>", "<|end|>", "<|return|>", "<|user|>"),
    *("<|eot|>", "<|eos|>", "<|im_start|>", "<|END_OF_TURN_TOKEN|>", "<seed:eos>"),
    *("<\uff5cend\u2581of\u2581sentence\uff5c>", "[END FINAL RESPONSE]"),
)


def _any_of(spellings: Iterable[str]) -> str:
    return "|".join(map(re.escape, spellings))


_OPENS = re.compile(_any_of(_REASONING), re.I)
_THINKS = re.compile(f"(?P<opens>{_OPENS.pattern})|{_any_of(_REASONING.values())}", re.I)
_ENDS = re.compile(rf"(?:{_any_of(_END_TOKENS)})(?!<\|start\|>)", re.I)  # gpt-oss goes on
_BOX = re.compile(r"<\|(?:(?:begin|end)_of_(?:box|solution)|(?:START|END)_RESPONSE)\|>")
_ANSWER = re.compile(r"<(answer|final_answer|caption|conclusion)>", re.I)
_FENCE = re.compile(r"(`{3,}+|~{3,}+(?=\w*\s*?\n))(?:[\w+-]*+[ \t\r]*+\n)?")

# A marker is only spoken of if it stands within a sentence, or in quotes.
_BEFORE_MENTION = re.compile(r"""(?:[\w,:] |(?<!\w)(?<![.!?])["'`\u201c\u2018(])\Z""")
_AFTER_MENTION = re.compile(r"""[.,;:!?)"'`\u201d\u2019]| [a-z(]""")

_ASSENT = r"(?:sure(?: thing)?|certainly|of course|absolutely)"
_HERE = r"(?:here(?: is| are|['\u2019]s)|below is)"
_A_CAPTION = (
    rf"{_HERE} (?:[\w,-]+ ){{1,6}}?(?:caption|description|alt[ -]text|summary|sentence)s?\b"
)
_THE_IMAGE = r"(?:the|this|your) (?:\w+ )?(?:image|picture|photo(?:graph)?)\b"
_LEAD_IN = re.compile(
    rf"""(?:\*\*)?(?:
        (?:{_ASSENT}|okay|ok|alright)[!,.]\s+(?:i[^:\n]{{0,80}}?[.!]\s+)?{_HERE}[^:\n]{{0,160}}:
        |{_A_CAPTION}(?:[^:\n]{{0,40}}?{_THE_IMAGE}[^:\n]{{0,80}})?:
        |{_A_CAPTION}[^:\n]{{0,160}}:(?=\**\s*\n)
    )(?:\*\*(?=\s))?""".replace("\n    ", "").replace("    ", ""),
    re.I,
)
_QUOTES = {'"': '"', "\u201c": "\u201d", "'": "'"}

# A full stop ends a sentence only if space follows it, which "3.5" and "example.com" lack.
_END = re.compile(
    r"""(?<![.!?])[.!?]++["')\]\u201d\u2019]*+(?=\s)|[\u3002\uff01\uff1f](?=.)""", re.DOTALL
)
_ABBREVIATION = re.compile(
    r"(?:\b(?:Mr|Mrs|Ms|Dr|Prof|St|Mt|Ft|Jr|Sr|No|vs|approx|[A-Z]|(?:[A-Za-z]\.)+[A-Za-z])"
    r"|^\s*\d+)$"
)
_MOST_LAYERS = 12


def clean_reply(reply: str, *, one_sentence: bool = False) -> str:
    """The caption alone. A reply that holds nothing else comes back as it is, white space too."""
    text = reply
    for _ in range(_MOST_LAYERS):
        bare = text.strip()
        inner = _peel(bare)
        if inner == bare and one_sentence:
            inner = first_sentence(bare) or bare
        if inner == bare:
            return text
        text = inner.strip()
    return reply


def first_sentence(text: str) -> str | None:
    """The first sentence, once something follows it."""
    for end in _END.finditer(text):
        if end[0] != "." or not _ABBREVIATION.search(text, max(0, end.start() - 16), end.start()):
            return text[: end.end()]
    return None


def _is_mention(text: str, marker: re.Match[str]) -> bool:
    before = _BEFORE_MENTION.search(text, max(0, marker.start() - 2), marker.start())
    return bool(before and _AFTER_MENTION.match(text, marker.end()))


def _peel(text: str) -> str:
    if "<" in text or "[" in text or "◁" in text:
        for end in _ENDS.finditer(text):
            if not _is_mention(text, end) and not (end[0] == "</s>" and "<s>" in text):
                return text[: end.start()]
        if _OPENS.match(text):
            closers = (m for m in _THINKS.finditer(text) if not m["opens"])
            return next((text[m.end() :] for m in closers if not _is_mention(text, m)), "")
        for marker in _THINKS.finditer(text):
            if marker["opens"]:
                break
            if not _is_mention(text, marker):
                return text[marker.end() :]
        if tag := _ANSWER.match(text):
            return text[tag.end() :].removesuffix(f"</{tag[1]}>")
        if _BOX.search(text):
            return _BOX.sub("", text)
    if fence := _FENCE.match(text):
        inside, _, after = text[fence.end() :].partition(fence[1])
        return text if after else inside
    if lead_in := _LEAD_IN.match(text):
        rest = text[lead_in.end() :].lstrip()
        if closer := _QUOTES.get(rest[:1]):
            inside, _, after = rest[1:].partition(closer)
            return rest if after else inside
        return rest
    return text
