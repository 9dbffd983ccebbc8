"""What is asked about, and what is left alone."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caption_assets.claims import question
from caption_assets.claims.find import find_claims


def things(text):
    """Without the claims of colour, count and text, which hold a thing or a quotation."""
    claims = find_claims(text)
    shortest = {each.end: each.claim for each in claims if not each.claim.startswith('"')}
    return ", ".join(shortest.values())


def cases(table):
    """A line is a text, an arrow, and its claims."""
    rows = [line.strip().partition(" ->") for line in table.strip().split("\n")]
    return pytest.mark.parametrize(("text", "expected"), [(a, b.strip()) for a, _, b in rows])


@cases("""
    An old red fire hydrant stands beside a teddy bear. -> fire hydrant, teddy bear
    A man rides a horse past two traffic lights. -> man, horse, traffic lights
    A hot dog and an orange lie on a wooden cutting board. -> hot dog, orange, cutting board
    An orange and white cat sleeps in the kitchen sink. -> cat, kitchen sink
    Two women stand near a brick building, drinking water. -> women, brick building, water
    A man and a woman stand by the TV stand. -> man, woman, tv stand
    The kitchen features a trash can and a stove. -> kitchen, trash can, stove
    A cat can sit on a remote. -> cat, remote
    A quokka is holding a theremin under palm trees. -> quokka, theremin, palm trees
    The dog's collar has a tag. It's red. -> dog, collar, tag
    A boy throws a Frisbee to an ostrich. -> boy, frisbee, ostrich
    There are some bushes visible behind a moped. -> bushes, moped
    The dining table holds a slice of pizza. -> dining table, pizza
    An ambulance is parked at a train station. -> ambulance, train station
    A camera lies next to a picture frame. -> camera, picture frame
""")
def test_any_noun_is_a_claim_and_a_compound_stays_whole(text, expected):
    assert things(text) == expected


@cases("""
    There are no people, cars or animals on the street. -> street
    A man without a helmet rides a bike. -> man, bike
    Without a helmet, a man rides a bike. -> man, bike
    A room with no windows and a red door. -> room, door
    Neither a cat nor a dog is on the sofa. -> sofa
    The girl isn't wearing a hat, but she has a scarf. -> girl, scarf
    The image does not contain any people or animals. ->
    The driver is not visible. ->
    A bus waits, and the driver cannot be seen. -> bus
    There are no signs of people, only a bench. -> bench
    A bike with a missing wheel and a lack of brakes. -> bike
    The street is devoid of cars. -> street
    The absence of people leaves the beach empty. -> beach
    The sign is not clearly visible. -> sign
    It has not only a sink but also a tub. -> sink, tub
""")
def test_what_is_denied_is_no_claim(text, expected):
    assert things(text) == expected


@cases("""
    The image has a calm atmosphere and a sense of tranquility. ->
    In the foreground, on the left side, is a variety of fruits. -> fruits
    A girl smiles at the camera in a kitchen area. -> girl, kitchen
    The sky is a deep blue, dotted with clouds. -> clouds
    A bird's-eye view of a car show, with some standing. ->
    The tiles are square, which is a sign of age. -> tiles
    A window next to sink allows light to flood in. -> window, sink
    Red cups and blue ones, in a mix of grays. -> cups
    A cake shaped like a heart. -> cake
    A cloud that looks like a dog. -> cloud
    A rock resembling a face is larger than a car. -> rock
    A woman is waiting for a bus. -> woman
    The dog looks up as if it saw a bird. -> dog
    A pigeon sits in Trafalgar Square in London. -> pigeon
    Times Square is full of taxis. -> taxis
    A sign reads "Beware. A dog bites" above a gate. -> sign, gate
    A mug says 'best dog dad' in blue. -> mug
""")
def test_what_is_abstract_compared_named_or_quoted_is_no_claim(text, expected):
    assert things(text) == expected


@cases("""
    There appears to be a knife, or possibly a fork. -> knife, fork
    He holds what looks like a phone. -> phone
    It has fruits like apples and pears. -> fruits, apples, pears
""")
def test_a_guess_is_still_a_claim(text, expected):
    assert things(text) == expected


@cases("""
    A DOG ON A RED SOFA -> dog, sofa
    Red Leather Sofa With Two Cushions -> sofa, cushions
    woman walking dog on beach stock photo -> woman, dog, beach
    my cat \U0001f431 in a box \U0001f4e6 #cute https://example.com/dog -> cat, box
    There is a sink. Next to it is a refrig -> sink
    There is a sink. Next to it is a large -> sink
""")
def test_alt_text_and_cut_off_replies_are_read_too(text, expected):
    assert things(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "Un chat noir dort sur la table.",
        "Ein Hund spielt mit einem Ball im Park.",
        "Un perro come pan en la playa.",
        "Een man met een hond op het strand.",
        "Pies biegnie po trawie.",
        "\u4e00\u53ea\u72d7\u5728\u8349\u5730\u4e0a\u3002",
        "\u041a\u043e\u0448\u043a\u0430 \u0441\u043f\u0438\u0442.",
        "IMG_2041.JPG",
        "",
    ],
)
def test_text_that_is_not_english_has_no_claims(text):
    assert things(text) == ""


@cases("""
    Two red buses pass. -> two buses, red buses, buses
    A black and white cat has a brown wooden toy. -> black and white cat, cat, brown toy, toy
    It has a red, white, and blue flag. -> red white and blue flag, flag
    A cat and white mice are near two other cats. -> cat, white mice, mice, cats
    There are no red cars. ->
    A sign reads "No Dogs." -> sign, "No Dogs"
    A "happy" dog. -> dog
    A sign says "<image>". -> sign
""")
def test_colours_counts_and_written_text_are_claims_of_their_own(text, expected):
    assert ", ".join(each.claim for each in find_claims(text)) == expected


def sentences(text):
    return [(c.claim, text[c.sentence_start : c.sentence_end]) for c in find_claims(text)]


def test_each_tag_is_a_sentence():
    assert sentences("dog, no humans, tennis ball, outdoors") == [
        ("dog", "dog"),
        ("tennis ball", "tennis ball"),
    ]


def test_markdown_marks_and_headings_are_no_part_of_a_claim():
    text = "### Appliances\r\n\r\n1. **Stove**: It has a kettle. It is hot.\r\n   - A lid"
    first = "**Stove**: It has a kettle."
    assert sentences(text) == [("stove", first), ("kettle", first), ("lid", "A lid")]


PIECES = (
    "a no red two Dog cats is not like can 's n't and , . \" ' : - ** # 1. 3 \u0130 \u00e9 \u72d7"
)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*PIECES.split(), " ", " ", "\n", "\r\n", " a dog ", " of "])))
def test_claims_are_in_order_and_within_their_sentences(pieces):
    for text in ("".join(pieces), " ".join(pieces)):
        claims = find_claims(text)
        assert claims == sorted(claims, key=lambda claim: claim.start)
        for claim in claims:
            assert 0 <= claim.sentence_start <= claim.start < claim.end <= claim.sentence_end
            said = text[claim.start : claim.end].lower()
            assert all(word in said for word in claim.claim.lower().strip('"').split())


def test_a_question_agrees_with_its_claim_and_asks_for_yes_or_no():
    claims = ("bus", "orange", "wine glasses", "people", "green grass", '"STOP"')
    expected = ("a bus", "an orange", "wine glasses", "people", "green grass", 'the text "STOP"')
    assert [question(claim) for claim in claims] == [
        f"Answer Yes or No. Does the image contain {each}?" for each in expected
    ]


def test_a_table_is_not_asked_about_as_a_documents_would_be():
    assert question("coffee table") == "Answer Yes or No. Does the photo show a coffee table?"


def test_things_that_are_side_by_side_are_claims():
    claims = find_claims("Two old buses side by side on the tracks.")
    assert [each.claim for each in claims] == ["two buses", "buses", "tracks"]


def test_only_finding_loads_a_lexicon_and_nothing_loads_nltk():
    code = (
        "import sys, caption_assets.claims.prune, caption_assets.claims.find as find\n"
        "loaded = lambda: print(sorted({'lemminflect', 'nltk', 'textblob'} & set(sys.modules)))\n"
        "loaded(); find.find_claims('A dog.'); loaded()"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.splitlines() == ["[]", "['lemminflect']"], result.stderr
