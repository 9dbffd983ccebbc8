"""Takes the caption out of a model's reply. The store keeps the reply, and its readers clean it.

A true caption may quote any of what is removed here, so each rule asks where its text stands.
"""

import re
from collections.abc import Iterable, Iterator

_TAGS = ("think", "thinking", "thought", "reasoning", "seed:think", "mm:think")
# What opens and closes reasoning.
_REASONING = {
    **{f"<{tag}>": f"</{tag}>" for tag in _TAGS},
    "◁think▷": "◁/think▷",  # Kimi
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel>": "<channel|>",  # Gemma 4
    "<unused94>": "<unused95>",  # MedGemma
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command A
    "<|begin_of_thought|>": "<|end_of_thought|>",  # OpenThinker
    "<|channel|>analysis": "<|channel|>final<|message|>",  # gpt-oss
    "Here are my reasoning steps:": "[BEGIN FINAL RESPONSE]",  # Apriel
}
_END_TOKENS = (
    *("<eos>", "</s>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|end|>", "<|return|>"),
    *("<end_of_utterance>", "<end_of_turn>", "<turn|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>"),
    *("<|eos|>", "<|user|>", "<|END_OF_TURN_TOKEN|>", "<seed:eos>", "[END FINAL RESPONSE]"),
    *("<|end_of_turn|>", "<|end_of_sentence|>", "<|endofchunk|>", "[EOS]", "</answer>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
_QUOTED = r'```(?s:.*?)```|`[^`\n]+`|(?<![\w.!?])"[^"\n]*+"'


def _any_of(spellings: Iterable[str]) -> str:
    """`[THINK]` is a marker only in capitals, as `[Think]` may be a caption's own."""
    return "|".join(f"(?-i:{re.escape(s)})" if s[0] == "[" else re.escape(s) for s in spellings)


def _unquoted(marker: str) -> re.Pattern[str]:
    """Quotations and code match too, so that a search passes over the markers in them."""
    return re.compile(f"(?P<marker>{marker})|{_QUOTED}", re.I)


_OPENER = re.compile(_any_of(_REASONING), re.I)
_CLOSER = re.compile(_any_of(_REASONING.values()), re.I)
_THOUGHT = _unquoted(f"{_OPENER.pattern}|{_CLOSER.pattern}")
_END_TOKEN = _unquoted(rf"(?:{_any_of(_END_TOKENS)})(?!<\|start\|>)")  # there, gpt-oss goes on
_ANSWER = _unquoted("<(?:final_)?answer>")
_BOX = _unquoted(r"<\|(?:(?:begin|end)_of_(?:box|solution)|(?:start|end)_response)\|>")
_WRAPPED = re.compile(
    r"<(caption|description|output|response|s)>([^<]*)</\1>"
    r"|\\boxed\{(?:\\text\{([^{}]*)\}|([^{}]*))\}",
    re.I,
)
_START_TOKEN = re.compile(
    r"(?:<bos>|<\|begin_of_text\|>|<\|assistant\|>|<\|im_start\|>assistant|<start_of_turn>model)"
)
_FENCE = re.compile(r"(`{3,}+|~{3,}+(?=\w*+\r?\n))(?: ?[\w+-]*+[ \t\r]*+\n)?")

# Around a marker that a caption speaks of.
_NAMED_BEFORE = re.compile(
    r"\b(?:the|an?|and|is|with|tags?|tokens?|text|word|reads|says|labell?ed|marked):? \Z"
)
_NAMED_AFTER = re.compile(r" (?:tags?|tokens?|markers?|elements?|and|or|is|appears)\b")
_SENTENCE_BEFORE = re.compile(r"""(?:[\w,:] |(?<![\w.!?])['\u201c\u2018(])\Z""")
_SENTENCE_AFTER = re.compile(r"""[.,;:!?)'\u201d\u2019]| (?!an? |the )[a-z(]""")
_BLOCK_BEFORE = re.compile(r"(?:\A|[\n.!?>\u3002])[ \t]*\Z")

_ASSENT = r"(?:sure(?: thing)?|certainly|of course|absolutely|okay|alright)"
_HERE = r"(?:here(?: is| are|['\u2019]s)|below is)"
_TEXT = r"(?:caption|description|alt[ -]text|summary|sentence)s?\b"
_A_TEXT = rf"(?:(?:an?|the|your|my|one|some|two|three) (?:[\w,-]+ ){{0,4}}?)?{_TEXT}"
_THE_IMAGE = r"(?:the|this|your) (?:\w+ )?(?:image|picture|photo(?:graph)?)"
_OF_THE_IMAGE = rf"(?:of|for|describing|(?:that )?describes|based on) {_THE_IMAGE}"
_PREAMBLE = (
    rf"{_ASSENT}[!,.]|based on {_THE_IMAGE}[\w ]{{0,20}},|i'd be (?:happy|glad) to[\w ]{{0,30}}[!.]"
)
_A_CAPTION = rf"(?:(?:{_PREAMBLE})\s+)?{_HERE} {_A_TEXT}"
_LEAD_INS = (
    rf"(?:{_ASSENT}|ok)[!,.]\s+{_HERE}[^:\n]{{0,160}}:",  # Sure, here is what I see:
    rf"{_ASSENT}[!,.]\s+(?:(?:the|a|my) (?:\w+ )?{_TEXT}|i(?:'d|'ll| would| will| can) "
    r"(?:describe|caption))[^:.\n]{0,60}:",
    r"here (?:you go|it is):",
    rf"{_A_CAPTION}(?: for you|,? as requested| \([^()\n]{{1,40}}\))?:",
    rf"{_A_CAPTION} (?:you|that (?:describes|captures|fits|sums)|in (?:one|under|\d+))\b"
    r"[^:.\n]{0,60}:",
    rf"{_A_TEXT}(?: {_OF_THE_IMAGE})? (?:would|could|might) be:",
    r"the (?:caption|answer)(?: is)?:(?=\s*(?:```|<answer>))",
    r"(?:the |my )?final (?:answer|caption)(?: is)?:",
    rf"{_A_CAPTION}[\w ,-]{{0,30}}? {_OF_THE_IMAGE}\b[^:.\n]{{0,80}}:",
    rf"{_A_CAPTION} {_OF_THE_IMAGE}[.!](?=\s+\S)",
    rf"{_A_CAPTION}[^:.\n]{{0,160}}:(?=\**[ \r]*\n)",  # on a line of its own
    rf"{_HERE} what (?:i (?:can )?see(?: in {_THE_IMAGE})?|{_THE_IMAGE} shows):",
    # A label, unless it is the first of several
    r"(?:(?<=\*\*)caption|(?:image|short|suggested) caption|assistant)(?::|\*\*:)"
    r"(?!(?s:.*)\n\W*\w[\w ]{0,30}\**:)",
    r"""caption:(?=\s*["\u201c][^"\u201d]*["\u201d]\Z)""",  # else it is an opener, in openers.sql
)
_LEAD_IN = re.compile(rf"(\*\*)?(?:{'|'.join(_LEAD_INS)})(?(1)(?:\*\*)?)", re.I)
_PLEASANTRY = re.compile(
    rf"{_ASSENT}(?:[!.]|[!,.] i(?: can|'d be (?:happy|glad) to) (?:help|do that)[\w ]{{0,30}}[!.])"
    r"\s++(?-i:(?![a-z]))(?=\S)",
    re.I,
)
_OFFER = (
    r"(?:(?:Please l|Just l|L)et me know if (?:you(?:['\u2019]d| would) like|you (?:need|want))"
    r"|(?:Would you like|Do you want) me to|(?:I h|H)ope th(?:is|at) helps|Feel free to (?:ask|let)"
    r"|Is there anything else (?:I|you)|If you[^\n]{0,80}let me know)"
)
_CLOSING_OFFER = re.compile(rf"\n\r?\n{_OFFER}[^\n]*\Z")
# After a lead-in or a fence, less is enough to tell that the model speaks to the user.
_SIGN_OFF = re.compile(
    rf"(?:\n(?:Let me know|Would you like|Do you want|I hope th)|\s{_OFFER})[^\n]*\Z"
)
_REMARK = re.compile(r"\s*\nThis (?:caption|description|describes|captures)\b[^\n]*")
_QUOTES = {"\u201c": "\u201d"} | {mark: mark for mark in ('"', "'", "**", "*", "_", "---")}
# How reasoning starts where the server's chat template has opened it, and so hides the marker.
_MUSING = re.compile(
    r"\s*(?:(?:okay|ok|alright|so|got it|hmm|well|first)[,.!]? )*"
    r"(?:let(?:'s| me| us)|(?:i|we) (?:need|have) to|the user (?:wants|is asking|asks|has))\b",
    re.I,
)

# A full stop ends a sentence only if space follows it, which "3.5" and "example.com" lack.
_SENTENCE_END = re.compile(
    r"""[.!?](?<![.!?].)[.!?]*+["')\]\u201d\u2019]*+(?=\s)|[\u3002\uff01\uff1f](?=.)""", re.DOTALL
)
_ABBREVIATION = re.compile(
    r"(?:\b(?:Mr|Mrs|Ms|Dr|Prof|St|Mt|Ft|Jr|Sr|No|vs|approx|[A-Z]|(?:[A-Za-z]\.)+[A-Za-z])"
    r"|^\s*\d+)$"
)
_NEAR = 16  # characters before a marker or a full stop that say what it is
_MOST_LAYERS = 12  # a reply with more is a loop, and is left for the flags


def clean_reply(reply: str, *, one_sentence: bool = False) -> str:
    """The caption alone. A reply that holds nothing else comes back as it is, white space too."""
    text = reply
    for _ in range(_MOST_LAYERS):
        outer = text.strip()
        inner = _without_markers(outer) if "<" in outer or "[" in outer or "◁" in outer else outer
        if inner == outer:
            inner = _unwrapped(outer)
        if inner == outer and one_sentence:
            inner = first_sentence(outer) or outer
        if inner == outer:
            return text
        text = inner.strip()
    return reply


def first_sentence(text: str) -> str | None:
    """The first sentence, once something follows it."""
    return next((text[:end] for end in sentence_ends(text)), None)


def sentence_ends(text: str) -> Iterator[int]:
    """Where each sentence ends that something follows."""
    for end in _SENTENCE_END.finditer(text):
        if end[0] != "." or not _precedes(_ABBREVIATION, end):
            yield end.end()


def is_complete(reply: str, *, one_sentence: bool) -> bool:
    """Whether a reply that is cut off here already holds its whole caption."""
    if _end_token(reply):
        return True
    caption = clean_reply(f"{reply}X" if reply[-1:].isspace() else reply)  # X: the next word
    return one_sentence and first_sentence(caption) is not None and not _MUSING.match(caption)


def is_marker(token: str) -> bool:
    """Whether `clean_reply` needs this special token, which decoding must therefore keep."""
    return bool(_OPENER.fullmatch(token) or _CLOSER.fullmatch(token))


def opened_reasoning(prompt: str) -> str:
    """The marker with which a rendered chat template ends, if the reply starts as reasoning."""
    return next((opener for opener in _REASONING if prompt.rstrip().endswith(opener)), "")


def _without_markers(text: str) -> str:
    """Removes one kind of marker, with the text that it sets apart."""
    if end := _end_token(text):
        return text[: end.start()]
    if start := _START_TOKEN.match(text):
        return text[start.end() :]
    if (rest := _without_reasoning(text)) != text:
        return rest
    for tag in _markers(_ANSWER, text):
        if _precedes(_BLOCK_BEFORE, tag):
            return text[tag.end() :].partition(tag[0].replace("<", "</"))[0]
    return _BOX.sub(lambda match: "" if match["marker"] else match[0], text)


def _end_token(text: str) -> re.Match[str] | None:
    """The first after any reasoning that opens the text."""
    paired = [f"</{tag}>" for tag in ("s", "answer") if f"<{tag}>" in text.lower()]
    start = _end_of_reasoning(text, opener.end()) if (opener := _OPENER.match(text)) else 0
    ends = _markers(_END_TOKEN, text, start)
    return next((end for end in ends if end[0].lower() not in paired), None)


def _without_reasoning(text: str) -> str:
    kept, start = list[str](), 0
    while marker := next(_markers(_THOUGHT, text, start), None):
        if _CLOSER.match(marker[0]):  # the prompt opened it
            if _OPENER.search(text, start, marker.start()):
                break  # no: it closes one that the caption speaks of
            kept, start = [], marker.end()
        elif _precedes(_BLOCK_BEFORE, marker) or marker.start() == start:
            kept.append(text[start : marker.start()])
            start = _end_of_reasoning(text, marker.end())
        else:
            break
    return " ".join(filter(None, map(str.strip, [*kept, text[start:]])))


def _end_of_reasoning(text: str, start: int) -> int:
    """Reasoning may speak of its own closer. Unclosed, it runs to the answer or the end."""
    answer = text.rfind("<answer>", start) if text.endswith("</answer>") else -1
    end = answer if answer >= 0 else len(text)
    for closer in _CLOSER.finditer(text, start):
        if not _is_spoken_of(closer):
            return closer.end()
        if not _NAMED_AFTER.match(text, closer.end()):
            end = closer.end()  # unless a surer one follows
    return end


def _markers(pattern: re.Pattern[str], text: str, start: int = 0) -> Iterator[re.Match[str]]:
    return (m for m in pattern.finditer(text, start) if m["marker"] and not _is_spoken_of(m))


def _is_spoken_of(marker: re.Match[str]) -> bool:
    text, end = marker.string, marker.end()
    if _precedes(_NAMED_BEFORE, marker) or _NAMED_AFTER.match(text, end):
        return True
    return _precedes(_SENTENCE_BEFORE, marker) and bool(_SENTENCE_AFTER.match(text, end))


def _precedes(pattern: re.Pattern[str], match: re.Match[str]) -> bool:
    return bool(pattern.search(match.string, max(0, match.start() - _NEAR), match.start()))


def _unwrapped(text: str) -> str:
    """Removes one fence, pair of tags, lead-in or closing offer."""
    if fence := _FENCE.match(text):
        return _inside(text, fence.end(), fence[1])
    if wrapped := _WRAPPED.fullmatch(text):
        return wrapped[wrapped.lastindex or 0]
    if lead_in := _LEAD_IN.match(text) or _PLEASANTRY.match(text):
        rest = _SIGN_OFF.sub("", text[lead_in.end() :].lstrip()).rstrip()
        return _without_quotes(rest if "\n" in rest else rest.removeprefix("> "))
    return _CLOSING_OFFER.sub("", text)


def _without_quotes(text: str) -> str:
    """Or without the Markdown that stands for them."""
    for _ in range(2):  # as in **"A dog."**
        opener = next((mark for mark in _QUOTES if text.startswith(mark)), None)
        if opener and not text.startswith("* "):
            text = _inside(text, len(opener), _QUOTES[opener])
    return text


def _inside(text: str, start: int, closer: str) -> str:
    """What lies between `start` and `closer` or the end, if only talk about it follows."""
    inside, _, after = text[start:].partition(closer)
    after = _SIGN_OFF.sub("", after).rstrip()
    return inside if not after or _REMARK.fullmatch(after) else text
