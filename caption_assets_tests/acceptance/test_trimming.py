"""What a variant's rules cost for each caption, and whether CLIP's counts are open_clip's."""

import json
import random
import time
from pathlib import Path

import pytest

from caption_assets.config.schema import Config
from caption_assets.project import Project
from caption_assets.tables.tokenizer import load_tokenizer, tokenizer_file
from caption_assets.tables.variants import Rules
from caption_assets_tests.support.data import shared

pytestmark = [pytest.mark.acceptance, pytest.mark.usefixtures("two_cores")]
BATCH = 2048  # as DuckDB hands them over
WORDING = {"prefix": "ohwx, ", "replace": {"man": "ohwx man"}}


def coco_captions():
    notes = json.loads(shared("coco/captions_val2017.json").read_text())["annotations"]
    return [note["caption"].strip(" .\n") + "." for note in notes]


def project(**settings):
    return Project(Path("/"), Config.model_validate({"variants": {"main": settings}}))


def milliseconds(work):
    """Of CPU time for one caption, the least of five."""
    seconds = []
    for _ in range(5):
        started = time.process_time()
        work()
        seconds.append(time.process_time() - started)
    return min(seconds) / BATCH * 1000


def test_the_cost_of_trimming(figures):
    rng, sentences = random.Random(0), coco_captions()
    short = rng.choices(sentences, k=BATCH)
    long = [" ".join(rng.sample(sentences, 15)) for _ in range(BATCH)]

    def cost(texts, flags=(), **settings):
        rules = Rules(project(**WORDING, **settings), "main")
        return milliseconds(lambda: rules.apply(texts, [list(flags)] * BATCH))

    cut_off, trimmed = cost([text[:-9] for text in long], ["truncated"]), cost(long, max_tokens=77)
    figures.show("One sentence, with no limit", f"{cost(short):.3f} ms")
    figures.show("One sentence that fits 77 tokens", f"{cost(short, max_tokens=77):.3f} ms")
    figures.show("15 sentences, cut off, with no limit", f"{cut_off:.3f} ms")
    figures.show("15 sentences, trimmed to 77 tokens", f"{trimmed:.3f} ms")
    tokenizer = load_tokenizer("clip", tokenizer_file(project(), "clip"))
    alone = milliseconds(lambda: tokenizer.encode_batch(long))
    figures.at_most("That, against tokenizing them once", f"{trimmed / alone:.1f} times")


def test_clip_tokens_are_those_of_open_clip():
    from open_clip.tokenizer import SimpleTokenizer

    theirs, ours = SimpleTokenizer(), load_tokenizer("clip", tokenizer_file(project(), "clip"))
    texts = [*coco_captions(), *shared("imagenet_classes.txt").read_text().splitlines()]
    texts += ["一只狗在草地上奔跑。", "एक कुत्ता है।", "naïve café 🐶 3.14, it's\n\ta"]
    assert [ours.encode(text).ids[1:-1] for text in texts] == list(map(theirs.encode, texts))
