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
        ("One is a dog on a unicorn. Another sign is red.", "One is a dog. Another sign is red."),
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
        ("The room is tidy, which suits the unicorn.", "The room is tidy."),
        ("There is a small, glowing unicorn.", ""),
        ("A cup is on a table, and the fork on the plate has a unicorn.", "A cup is on a table."),
        ("There is a man riding a unicorn in a field.", "There is a man."),
        ("There is a dog, which chases a unicorn", "There is a dog."),
        ("A dog is between a cat and a unicorn.", ""),
        ("A dog has both a collar and a unicorn.", ""),
        ("While a dog is on a sofa, a unicorn sleeps.", ""),
        ("The dog that is on a sofa near a unicorn sleeps.", ""),
        ("There's a lamp above a unicorn.", "There's a lamp."),
        ("There is a horse or a unicorn.", ""),
        ("A man holding what appears to be a phone near a unicorn is smiling.", ""),
        ("- **The floor has a rug and a unicorn.**", "- **The floor has a rug.**"),
        ("It has a variety of trees and unicorns.", "It has a variety of trees."),
        ("It has a bed, which has a quilt and a unicorn.", "It has a bed, which has a quilt."),
        ("It has a bed, which a dog in a unicorn likes.", "It has a bed."),
        (
            "There is a box filled with some items, possibly unicorns and toy unicorns.",
            "There is a box.",
        ),
    ],
)
def test_a_sentence_ends_before_its_doubt_only_if_it_is_whole_by_then(text, expected):
    assert pruned(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Here, there is a bed, a unicorn and a lamp.", "Here, there is a bed and a lamp."),
        (
            "It has a unicorn, a bed, and a small, round rug.",
            "It has a bed and a small, round rug.",
        ),
        (
            "It has a bed, a unicorn on a rug, a cot, and a lamp.",
            "It has a bed, a cot, and a lamp.",
        ),
        ("It has a bed with a unicorn, a cot and a lamp.", "It has a bed, a cot and a lamp."),
        ("It has a unicorn, a bed, a cot, and unicorns.", "It has a bed and a cot."),
        ("A road is lined with unicorns and tall trees.", "A road is lined with tall trees."),
        ("There is a unicorn and a dog. It is red.", "There is a dog."),
        ("There are unicorns and a dog.", ""),
        ("It has a unicorn and saddle.", ""),
        ("It has a unicorn and a dog, which are asleep.", ""),
        ("It has a unicorn and a dog on the mat is asleep.", ""),
        ("It has a unicorn and a dog sleeps.", ""),
        ("It has a unicorn, and a dog in a coat sleeps.", ""),
        ("A man is holding a unicorn and eating grapes.", ""),
        ("A dog is between a unicorn and a cat.", ""),
        ("The barn has unicorns and other animals.", "The barn has animals."),
    ],
)
def test_a_list_loses_just_its_doubted_item_if_the_rest_still_agrees(text, expected):
    assert pruned(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A unicorn is asleep, and there is a dog.", "There is a dog."),
        ("A unicorn is asleep, while the dog is awake!", "The dog is awake!"),
        ("The dog is wet, but a unicorn is dry.", "The dog is wet."),
        ("A dog is on a unicorn, and a cat is on a rug.", "A cat is on a rug."),
        ("There is a dog on a unicorn; the cat is wet.", "There is a dog; the cat is wet."),
        (
            "It has a bed, a cot, a unicorn, and the rug is soft.",
            "It has a bed and a cot, and the rug is soft.",
        ),
        (
            "A dog is wet, and a unicorn is dry, while a cat is asleep.",
            "A dog is wet, while a cat is asleep.",
        ),
        (
            "There is a bench with a unicorn on it, and her bag is on the ground.",
            "There is a bench.",
        ),
        ("The cat is wet, while the unicorn is dry, and the bird is too.", "The cat is wet."),
        ("The cat is awake, and a unicorn is asleep. It is brown.", "The cat is awake."),
        ("A cat sits. A unicorn is asleep, and the bird is", "A cat sits."),
        (
            "It has a unicorn, a lamp, and a chair and the walls are white.",
            "It has a lamp and a chair and the walls are white.",
        ),
        ("It has a unicorn, a fork, and a plate of what appears to be pasta.", ""),
        ("There are two unicorns, and one is wearing a collar.", ""),
        ("The unicorn is red, but the truck is not.", ""),
        ("Perhaps the unicorn is a chef, and the woman is a waitress.", ""),
        ("The image is a drawing of a unicorn, and a cow is in the field.", ""),
        ("A unicorn is asleep, and a dog is beside it.", ""),
        ("A unicorn is asleep, and her dog is awake.", ""),
        ("A unicorn is asleep, and there is also a dog.", ""),
        ("A unicorn is asleep, and the mood is calm.", ""),
        ("The mood is calm, and a unicorn is asleep.", ""),
        ("A unicorn is proof that a bed, a cot, and a rug are old.", ""),
        ("A unicorn, a bed, and a rug are here.", ""),
        ("A unicorn is on a bed, a cot, and a rug that is soft.", ""),
        ('A unicorn is saying "Go, and a dog is free".', ""),
        ("**Left**: A unicorn is asleep, and a dog is awake.", ""),
    ],
)
def test_a_clause_stays_if_it_needs_none_of_the_doubted_one(text, expected):
    assert pruned(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A dog on a sofa with a unicorn is asleep.", "A dog is asleep."),
        ("The legs of the unicorn are long.", ""),
        ("The walls of the unicorn barn are red.", "The walls are red."),
        ("The girl, dressed in a hat and a unicorn, is here.", "The girl is here."),
        ("To the left of the unicorn, there is a dog.", "There is a dog."),
        ("Near the unicorn, a dog is licking it.", ""),
        ("Near the unicorn, there is no dog, only a cat.", ""),
        ("A dog and a unicorn are asleep.", ""),
        ("A dog on a sofa and a unicorn are asleep.", ""),
        ("A dog with a unicorn suggests the farm is near.", ""),
        ("A dog with a unicorn runs while a cat is asleep.", ""),
        ("The gap between a dog and a unicorn is wide.", ""),
        ("A man with a unicorn is petting it.", ""),
        ("A man on a unicorn is raising his hand.", "A man is raising his hand."),
        ("On the unicorn poster, there is a tiger.", ""),
        ("The man in a unicorn is old. The man in a hat is not.", "The man in a hat is not."),
    ],
)
def test_a_clause_loses_a_doubted_phrase_before_its_verb(text, expected):
    assert pruned(text) == expected


CLAUSES = ["a {} is asleep", "there is a {}", "the {} has a hat", "two {}s are on a rug"]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(CLAUSES), st.booleans()), min_size=1, max_size=4))
def test_a_pruned_sentence_is_that_of_its_sound_clauses(parts):
    def sentence(clauses):
        return f"{', and '.join(clauses).capitalize()}." if clauses else ""

    clauses = [
        clause.format(animal if is_sound else "unicorn")
        for (clause, is_sound), animal in zip(parts, ["dog", "cat", "hen", "pig"], strict=False)
    ]
    assert pruned(sentence(clauses)) == sentence([c for c in clauses if "unicorn" not in c])


def test_a_pronoun_does_not_pass_from_a_doubted_person_to_another():
    text = "A woman is asleep, and a man is awake. She has a hat."
    claims = [c._replace(support=float(c.claim != "woman")) for c in find_claims(text)]
    assert prune(text, claims, 0.5) == "A man is awake."


def without_modifiers(text):
    """Here only "pink" and "three" are doubted."""
    claims = find_claims(text)
    doubts = [c._replace(support=0.1) for c in claims if re.search("pink|three", c.claim)]
    sound = [c._replace(support=0.9) for c in claims if not re.search("pink|three", c.claim)]
    return prune(text, sorted(doubts + sound, key=lambda c: (c.start, c.end)), 0.5)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A pink elephant sits. It is wet.", "An elephant sits. It is wet."),
        ("There is an orange and pink bus by a red car.", "There is a bus by a red car."),
        ("There is a pink SUV.", "There is an SUV."),
        ("There is a large, bright pink bus.", "There is a large bus."),
        ("On the left, pink roses grow.", "On the left, roses grow."),
        ("Three pink dogs sit on a rug.", "Dogs sit on a rug."),
        ("pink dog, grass, tree", "dog, grass, tree"),
        ("There are two or three dogs.", ""),
        ("There are three dogs, one on the left.", ""),
        ("It has a red car and a pink car.", "It has a red car."),
    ],
)
def test_a_thing_that_is_there_loses_just_its_doubted_colour_or_count(text, expected):
    assert without_modifiers(text) == expected


THINGS = ["a dog", "a unicorn", "an old bed", "two cups", "a unicorn with a hat", "a big, soft rug"]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(THINGS), min_size=1, max_size=5), st.booleans())
def test_a_pruned_list_is_the_list_of_its_sound_items(items, serial_comma):
    def sentence(items):
        last = ", and " if serial_comma and len(items) > 2 else " and "
        return f"The room has {last.join(filter(None, [', '.join(items[:-1]), items[-1]]))}."

    sound = [item for item in items if "unicorn" not in item]
    result = pruned(sentence(items)).replace(", and", " and")
    assert result == (sentence(sound).replace(", and", " and") if sound else "")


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
    "By a unicorn, there is a cat on a unicorn, and the dog in a unicorn is wet.",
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
