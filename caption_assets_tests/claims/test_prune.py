"""A caption without its doubted sentences still reads as one. Here only unicorns are doubted."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caption_assets.claims.find import find_claims
from caption_assets.claims.prune import prune


def judged(text, unicorn=0.1):
    claims = find_claims(text)
    return [c._replace(support=unicorn if "unicorn" in c.claim else 0.9) for c in claims]


def pruned(text):
    return prune(text, judged(text), 0.5)


@pytest.mark.parametrize("support", [None, 0.5])
def test_a_claim_without_support_or_at_the_threshold_is_not_doubted(support):
    text = " A dog.  A unicorn.\n"
    assert prune(text, judged(text, support), 0.5) == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A dog. A unicorn. A cat.", "A dog. A cat."),
        ("A dog. A unicorn.\n\nA unicorn. A cat.", "A dog.\n\nA cat."),
        ("A dog.\r\n\r\nA unicorn.\r\nA cat.", "A dog.\r\n\r\nA cat."),
        ('A dog. A unicorn says "Go. Now." to us. A cat.', "A dog. A cat."),
        ("unicorn, dog, unicorn horn, grass, unicorn.", "dog, grass."),
    ],
)
def test_white_space_and_paragraphs_stay(text, expected):
    assert pruned(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A dog. A unicorn. It is red. Its tail is long. A cat.", "A dog. A cat."),
        ("A dog. Two unicorns graze. One of them is red.", "A dog."),
        (
            "A dog. A unicorn. This suggests a farm. This image has a cat.",
            "A dog. This image has a cat.",
        ),
        ("A dog. A unicorn. Next to it is a cat.", "A dog."),
        ("A dog. A man rides a unicorn. He has a hat.", "A dog."),
        ("A man sits. He has a unicorn. He has a hat.", "A man sits. He has a hat."),
        ("A dog sits. The dog has a unicorn. It is wet.", "A dog sits. It is wet."),
        ("A unicorn. Additionally, there is a cat.", "There is a cat."),
        ("One sign has a unicorn. Another sign has a cat.", "One sign has a cat."),
        ("A unicorn. There is also a cat.", "There is a cat."),
        ("A dog. A unicorn. There is also a cat.", "A dog. There is also a cat."),
        ("A dog. It is red. Also, a cat. A unicorn.", "A dog. It is red. Also, a cat."),
    ],
)
def test_nothing_refers_to_what_is_gone(text, expected):
    assert pruned(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "1. A dog\n2. A unicorn\n3. A cat\n\nOr:\n1. A hen",
            "1. A dog\n2. A cat\n\nOr:\n1. A hen",
        ),
        ("A dog. We see:\n- A unicorn\n\nA cat.", "A dog.\n\nA cat."),
        ("We see:\n- A unicorn\n- A cat", "We see:\n- A cat"),
        ("# All\n## Left\nA unicorn.\n## Right\nA cat.", "# All\n## Right\nA cat."),
        ("**Left:**\n- A unicorn\n\n**Right:**\n- A cat", "**Right:**\n- A cat"),
        ("1. **Unicorn**:\n   - A horn\n2. **Cat**:\n   - A tail", "1. **Cat**:\n   - A tail"),
        ("1. **Left**:\n   - A unicorn\n2. **Right**:\n   - A cat", "1. **Right**:\n   - A cat"),
    ],
)
def test_lists_are_renumbered_and_lose_their_empty_headings(text, expected):
    assert pruned(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A bed is in a room with a unicorn.", "A bed is in a room."),
        ("The room has a bed, a lamp, and a unicorn.", "The room has a bed and a lamp."),
        ("Here, there is a bed, a unicorn and a lamp.", "Here, there is a bed."),
        ("A cup is on a table, and the fork on the plate has a unicorn.", "A cup is on a table."),
        ("There is a man riding a unicorn in a field.", "There is a man."),
        ("There is a dog, which chases a unicorn", "There is a dog."),
        ("A dog is between a cat and a unicorn.", ""),
        ("A dog has both a collar and a unicorn.", ""),
        ("While a dog is on a sofa, a unicorn sleeps.", ""),
        ("The dog that is on a sofa near a unicorn sleeps.", ""),
        ("A dog on a sofa with a unicorn is asleep.", ""),
    ],
)
def test_a_sentence_ends_before_its_doubt_only_if_it_is_whole_by_then(text, expected):
    assert pruned(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "A unicorn.",
        "A unicorn grazes. The mood is calm.",
        "### Animals\n- A unicorn",
        "A unicorn grazes. The grass is",
        "A unicorn grazes.\n\nThe grass is",
    ],
)
def test_nothing_of_substance_is_nothing(text):
    assert pruned(text) == ""


SENTENCES = [
    "A dog runs.",
    "A unicorn runs.",
    "It is red.",
    "Also, a cat sits.",
    "We see:",
    "A hen",
]
MARKS = ["", "", "- ", "   - ", "1. ", "2. ", "## "]
LINES = st.tuples(
    st.sampled_from(MARKS),
    st.lists(st.sampled_from(SENTENCES), max_size=3).map(" ".join),
    st.sampled_from(["\n", "\n\n", "\r\n"]),
).map("".join)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(LINES, max_size=6).map("".join))
def test_pruning_only_removes_and_leaves_nothing_doubted(text):
    result = pruned(text)
    if not any("unicorn" in claim.claim for claim in find_claims(text)):
        assert result == text
        return
    assert not any("unicorn" in claim.claim for claim in find_claims(result))
    words = iter(re.findall("[a-z]+", text.lower()))
    assert all(word in words for word in re.findall("[a-z]+", result.lower()))
    assert result == result.strip()
    assert not re.search(r"\S  |\n\s*(-|\d\.|##) *(\r?\n|$)", result)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["A dog runs.", "A unicorn runs.", "The cat is wet."])))
def test_sentences_that_stand_alone_are_dropped_only_if_doubted(sentences):
    expected = " ".join(each for each in sentences if "unicorn" not in each)
    assert pruned(" ".join(sentences)) == expected
