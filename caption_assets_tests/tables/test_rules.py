"""A variant's rules on single captions: wording, trimming and tokenizers."""

import json
import random
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from caption_assets.config.parse import parse_document, validate
from caption_assets.config.schema import Config
from caption_assets.errors import UsageError
from caption_assets.project import Project
from caption_assets.tables.tokenizer import load_tokenizer, tokenizer_file
from caption_assets.tables.variants import Rules, rules_version

LOOP = "A dog lies on a rug. It has a red collar. " + "The dog is very happy to be there. " * 8


def project(folder=Path("/"), **settings):
    return Project(folder, Config.model_validate({"variants": {"main": settings}}))


def final(text, flags=(), **settings):
    [result] = Rules(project(**settings), "main").apply([text], [list(flags)])
    return tuple(result)


def clip(text):
    return load_tokenizer("clip", tokenizer_file(project(), "clip")).encode(text).ids


def word_tokenizer():
    """One token for each word, and one to end. It pads and truncates, as published ones may."""
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "</s>": 1}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=50)
    return tokenizer.to_str()


@pytest.mark.parametrize(
    ("text", "settings", "expected"),
    [
        ("A dog.", {"prefix": "ohwx, ", "suffix": " 4k"}, "ohwx, A dog. 4k"),
        ("OHWX,  ohwx, a dog. 4K", {"prefix": "ohwx, ", "suffix": " 4k"}, "ohwx, a dog. 4k"),
        ("ohwx,", {"prefix": "ohwx, "}, "ohwx,"),
        ("ohwx, a dog", {"prefix": "ohwx "}, "ohwx, a dog"),
        ("Ohwx's dog", {"prefix": "ohwx "}, "ohwx's dog"),
        ("an ant", {"prefix": "a "}, "a an ant"),
        ("a dog", {"prefix": "ohwx", "suffix": "g"}, "ohwx a dog g"),
        ("-a", {"prefix": "ohwx", "suffix": "-b"}, "ohwx -a-b"),
        ("一只狗", {"prefix": "照片"}, "照片一只狗"),
        ("(a) dog", {"prefix": "(a+) "}, "(a+) (a) dog"),
        ("Dog, hotdog, dogs", {"replace": {"dog": "ohwx dog"}}, "ohwx dog, hotdog, dogs"),
        ("An ohwx dog's dog", {"replace": {"dog": "ohwx dog"}}, "An ohwx dog's ohwx dog"),
        (
            "Dog on grass",
            {"prefix": "ohwx dog ", "replace": {"dog": "ohwx dog"}},
            "ohwx dog on grass",
        ),
        ("a dog", {"prefix": "dog, ", "replace": {"dog": "pet"}}, "dog, a pet"),
        ("man, woman, man-made", {"replace": {"man": "guy"}}, "guy, woman, man-made"),
        ("Don and don't", {"replace": {"don": "x"}}, "x and don't"),
        ("A man, a\nman", {"replace": {"a man": "a person"}}, "A person, a person"),
        ("US flag for us", {"replace": {"US": "American"}}, "American flag for us"),
        ("a hot dog, a dog", {"replace": {"dog": "pet", "hot dog": "snack"}}, "a snack, a pet"),
        ("a.c abc $1", {"replace": {"a.c": r"\1", "$1": r"\g<0>"}}, r"\1 abc \g<0>"),
        ("cafe\u0301 cafe", {"replace": {"cafe": "bar"}}, "cafe\u0301 bar"),
        ("一只狗在跑", {"replace": {"狗": "小狗"}}, "一只小狗在跑"),
        ("solo, dog, solo, solo, sky, solo", {"replace": {"solo": ""}}, "dog, sky"),
        ("A very big dog, very. Yes", {"replace": {"very": ""}}, "A big dog. Yes"),
    ],
)
def test_the_wording_is_applied_once(text, settings, expected):
    assert final(text, **settings) == (expected, [])
    assert final(expected, **settings) == (expected, [])


def test_a_replacement_is_not_replaced_again():
    swap = {"left": "right", "right": "left"}
    assert final("left of right", replace=swap) == ("right of left", [])


@pytest.mark.parametrize("text", ["", " ", "Watermark."])
def test_a_prefix_does_not_make_a_caption_of_nothing(text):
    assert final(text, prefix="ohwx, ", replace={"watermark": ""}) == (None, ["empty"])


@pytest.mark.parametrize(
    ("text", "expected", "flags"),
    [
        ("A dog. It runs. And th", "A dog. It runs.", []),
        ("A dog. It runs.", "A dog. It runs.", []),
        ("A dog. It is 3.", "A dog.", []),
        ("A dog. Dr. Who, e.g. in the U.S. Army, has 3.5 ft. of", "A dog.", []),
        ('A sign. It says "Stop!" in', "A sign.", []),
        ('It says "Stop!" A ca', 'It says "Stop!"', []),
        ("A room.\n\n## Things\nThere are:\n1. **A bed**:\n2. A", "A room.", []),
        ("Things:\n- a bed\n- a la", "Things:\n- a bed", []),
        ("他说「你好。」它在", "他说「你好。」", []),
        ("एक कुत्ता है। वह", "एक कुत्ता है।", []),
        ("1girl, solo, long hair, blu", "1girl, solo, long hair", []),
        ("A dog with a red collar, running on", "A dog with a red collar", ["clipped"]),
        ("Here, a crowd of 1,000 runs on the", "Here, a crowd of 1,000 runs on the", ["truncated"]),
    ],
)
def test_a_cut_off_caption_loses_its_unfinished_end(text, expected, flags):
    assert final(text, ["truncated"]) == (expected, flags)


@pytest.mark.parametrize(
    ("text", "limit", "expected", "flags"),
    [
        ("A dog. It runs. It is brown.", 12, "A dog. It runs. It is brown.", []),
        ("A dog. It runs. It is brown.", 11, "A dog. It runs.", []),
        ("A dog. It runs. It is brown.", 7, "A dog.", []),
        ("A dog with no full stop", 8, "A dog with no full stop", []),
        ("dog, grass, blue sky, tall tree", 9, "dog, grass, blue sky", []),
        ("A big dog with a collar, on a green lawn.", 11, "A big dog with a collar", ["clipped"]),
        ("Here, a big dog lies on the green lawn.", 10, "Here, a big dog lies", ["clipped"]),
        ("一只狗。它在草地上奔跑。", 12, "一只狗。", []),
        ("一只狗在草地上奔跑。", 9, "一只狗", ["clipped"]),
        ("👩‍👩‍👧‍👦", 3, None, ["too_long"]),
    ],
)
def test_a_long_caption_keeps_what_fits(text, limit, expected, flags):
    assert final(text, ["too_long"], max_tokens=limit) == (expected, flags)


def test_repetition_is_mended_only_if_the_loop_is_cut_away():
    assert final(LOOP, ["repetition", "mismatch"], max_tokens=25)[1] == ["mismatch"]
    assert final(LOOP, ["repetition"], max_tokens=77)[1] == ["repetition"]


def test_random_captions_keep_the_most_sentences_that_fit_and_are_then_left_alone():
    rng = random.Random(0)
    words = ["dog", "a", "Mr. Li", "naïve", "3.5", "red,", "xqzvw", "狗", "man's", "(big)", "🐶"]
    for _ in range(30):
        limit, suffix = rng.randrange(12, 80), rng.choice(["", " shot on film"])
        settings = {"prefix": "ohwx, ", "suffix": suffix, "replace": {"dog": "sks dog"}}
        rules = Rules(project(max_tokens=limit, **settings), "main")
        captions = [
            [f"The {' '.join(rng.choices(words, k=rng.randrange(9)))} end." for _ in range(count)]
            for count in rng.choices(range(1, 7), k=20)
        ]
        finals = rules.apply([" ".join(each) for each in captions], [[]] * 20)
        for sentences, (caption, flags) in zip(captions, finals, strict=True):
            starts = (" ".join(sentences[:n]) for n in range(len(sentences), 0, -1))
            wholes = (f"ohwx, {start.replace('dog', 'sks dog')}{suffix}" for start in starts)
            best = next((whole for whole in wholes if len(clip(whole)) <= limit), None)
            assert (caption, flags) == ((best, []) if best else (caption, ["clipped"]))
            assert len(clip(caption)) <= limit
            assert caption.startswith("ohwx, The") and caption.endswith(suffix)
        texts = [each.caption for each in finals]
        assert [each.caption for each in rules.apply(texts, [[]] * 20)] == texts


def test_clip_gives_the_ids_that_open_clip_does():
    assert clip("A photo of a  Cat.") == [49406, 320, 1125, 539, 320, 2368, 269, 49407]


@pytest.mark.parametrize("name", ["t5", "t5/tokenizer.json"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_trainers_own_tokenizer_counts(tmp_path, name, encoding):
    (tmp_path / "t5").mkdir()
    (tmp_path / "t5/tokenizer.json").write_text(word_tokenizer(), encoding)
    settings = {"folder": tmp_path, "tokenizer": name, "prefix": "x "}
    assert final("A b. C d. E f.", max_tokens=6, **settings) == ("x A b. C d.", [])
    assert final("A b. C d. E f.", max_tokens=5, **settings) == ("x A b.", [])


def test_a_hub_tokenizer_in_the_cache_needs_no_network(tmp_path, monkeypatch):
    cached = tmp_path / "models--owner--flux"
    for name, text in {
        "refs/main": "c0",
        "snapshots/c0/t5/tokenizer.json": word_tokenizer(),
    }.items():
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_text(text)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert final("A b. C d.", max_tokens=3, tokenizer="owner/flux/t5") == ("A b.", [])
    with pytest.raises(
        UsageError, match=r"'owner/other' under \[variants.main\].*the Hub does not"
    ):
        final("A b.", max_tokens=3, tokenizer="owner/other")


def test_another_tokenizer_in_the_same_file_is_a_change_of_rules(tmp_path):
    configured = project(tmp_path, max_tokens=9, tokenizer="t.json")
    (tmp_path / "t.json").write_text(word_tokenizer())
    before = rules_version(configured)
    (tmp_path / "t.json").write_text(word_tokenizer().replace("WhitespaceSplit", "Whitespace"))
    assert rules_version(configured) != before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokenizer": "./gone"}, "gone does not exist"),
        ({"tokenizer": "."}, "tokenizer.json does not exist"),
        ({"tokenizer": "vocab.json"}, "Cannot read .*vocab.json as a tokenizer.json"),
        ({"prefix": "one two three four five six seven "}, "max_tokens = 9, but .* take 10"),
    ],
)
def test_rules_that_cannot_work_say_why(tmp_path, settings, message):
    (tmp_path / "vocab.json").write_text(json.dumps({"a": 0}))
    with pytest.raises(UsageError, match=message):
        Rules(project(tmp_path, max_tokens=9, **settings), "main").require_usable()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[variants.long]", r"no captioner writes for \[variants.long\]"),
        ('variant = "long"\noutput = false\n[variants.long]', "no captioner writes for"),
        ('variant = "all"', "rename the variant `all`"),
        ('variant = "Main"', "main and Main differ only in case"),
        ('[variants.main]\nflags = ["trunc"]', "no flag 'trunc'; choose from empty, truncated"),
        ('schema = "s.json"\nvariant = "v"\n[variants.v]\nmax_tokens = 9', "a writes JSON"),
    ],
)
def test_a_wrong_variant_is_refused(text, message):
    document = parse_document(f'[[captioners]]\nname = "a"\nmodel = "m"\n{text}', "it")
    with pytest.raises(UsageError, match=message):
        validate(document, "it")
