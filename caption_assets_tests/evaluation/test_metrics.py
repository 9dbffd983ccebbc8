"""Tokens, the objects that a text names, and how often the bootstrap tells captioners apart."""

import numpy as np
import pytest

from caption_assets.evaluation import bootstrap
from caption_assets.evaluation.metrics import BLEU, CHAIR_I, CHAIR_S, CIDER
from caption_assets.evaluation.objects import Vocabulary, phrase
from caption_assets.evaluation.overlap import tokenize

CLASSES = "person, dog, hot dog, bear, teddy bear, toilet, chair, train, elephant, knife, bus, "
CLASSES += "skis, wine glass, mouse, plate, strawberry, tomato"
SYNONYMS = {"baby": "person", "passenger": "person", "man": "person", "seat": "chair"}


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("A man's T-shirt, and two dogs' toys.", "a man 's t-shirt and two dogs toys"),
        ("It isn\u2019t 10:30; they're 1,000.5 m off!", "it is n't 10:30 they 're 1,000.5 m off"),
        ('A "U.S." flag (red/white) -- 50% & $5...', "a u.s. flag red/white 50 % & $ 5"),
        ("See www.example.com.", "see www.example.com"),
        ("Café\nनमस्ते 黑猫", "café नमस्ते 黑 猫"),
        ("...", ""),
    ],
)
def test_tokens_are_those_of_the_treebank_without_punctuation(text, tokens):
    assert tokenize(text) == tokens


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("Two hot dogs, a Hot-Dog and a dog's toy.", ["hot dog", "hot dog", "dog"]),
        ("It is hot. Dogs sleep.", ["dog"]),
        ("Teddy bears and a bear.", ["teddy bear", "bear"]),
        ("A toilet seat.", ["toilet"]),
        ("The toilet has its seat up.", ["toilet"]),
        ("A seat.", ["chair"]),
        ("A baby elephant by a passenger train.", ["elephant", "train"]),
        ("A baby, dog and passenger.", ["person", "dog", "person"]),
        ("Train tracks lead to home plate.", []),
        ("People, men, knives, buses, mice.", ["person", "person", "knife", "bus", "mouse"]),
        ("Wine glasses, strawberries, tomatoes.", ["wine glass", "strawberry", "tomato"]),
        ("A dogma about business under blue skies.", []),
    ],
)
def test_the_objects_that_a_text_names(text, named):
    synonyms = {phrase(word): name for word, name in SYNONYMS.items()} | {("ski",): "skis"}
    assert Vocabulary(CLASSES.split(", "), synonyms).mentions(text) == named


def counts(metric, rng, hardness, skill=1.0):
    """One captioner's. Images differ in `hardness`, which is what pairing cancels."""
    ones = np.ones_like(hardness)
    if metric is CIDER:
        return np.column_stack([rng.gamma(2, hardness * skill), ones])
    if metric is BLEU:
        length = rng.integers(8, 14, len(hardness))
        totals = [length - n for n in range(4)]
        hits = [rng.binomial(t, hardness * skill * 0.7**n) for n, t in enumerate(totals)]
        return np.column_stack([length, 10 * ones, *hits, *totals])
    named = rng.poisson(4, len(hardness))
    invented = rng.binomial(named, hardness * 0.3 / skill**3)
    return np.column_stack([invented > 0, ones] if metric is CHAIR_S else [invented, named * ones])


def winners(metric, images, trials, skill=1.0):
    rng = np.random.default_rng(images)
    for seed in range(trials):
        hardness = rng.uniform(0.2, 0.7, images)
        pair = counts(metric, rng, hardness, skill), counts(metric, rng, hardness)
        yield bootstrap.difference(metric, ("new", "old"), *pair, seed).better


@pytest.mark.parametrize(
    ("metric", "images", "trials"),
    [(CIDER, 12, 400), (CIDER, 60, 400), (CHAIR_S, 60, 400), (CHAIR_I, 30, 400), (BLEU, 30, 150)],
    ids=lambda value: getattr(value, "name", value),
)
def test_equal_captioners_are_told_apart_about_one_time_in_twenty(
    metric, images, trials, monkeypatch
):
    monkeypatch.setattr(bootstrap, "_RESAMPLES", 400)
    rate = np.mean([better is not None for better in winners(metric, images, trials)])
    assert abs(rate - 0.05) < 3 * np.sqrt(0.05 * 0.95 / trials)
    assert rate > 0


@pytest.mark.parametrize("metric", [CIDER, BLEU, CHAIR_S, CHAIR_I], ids=lambda each: each.name)
def test_a_better_captioner_wins_but_never_on_a_tiny_sample_or_against_itself(metric):
    assert set(winners(metric, 400, 2, skill=1.4)) == {"new"}
    assert set(winners(metric, 9, 20, skill=1.4)) == {None}
    same = counts(metric, np.random.default_rng(0), np.full(50, 0.5))
    found = bootstrap.difference(metric, ("a", "b"), same, same.copy(), 0)
    assert (found.difference, found.low, found.high, found.better) == (0, 0, 0, None)


@pytest.mark.parametrize(("differing", "better"), [(5, None), (6, "clean")])
def test_a_few_images_that_differ_make_no_winner(differing, better):
    clean = np.column_stack([np.zeros(200), np.ones(200)])
    (other := clean.copy())[:differing, 0] = 1
    assert bootstrap.difference(CHAIR_S, ("clean", "other"), clean, other, 0).better == better
    clean[:, 1] += 1  # it names more objects everywhere, and invents none of them
    assert bootstrap.difference(CHAIR_I, ("clean", "other"), clean, other, 0).better == better
