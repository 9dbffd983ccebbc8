"""What verifying catches and costs, with real weights.

The question, the rules and `prune_below` were chosen on photos 0, 2, 4... by name, and pruning is
judged on the others. For `invented_below`, each half is judged by the other's threshold.
"""

import itertools
import json
import math
import re
import shutil
import statistics
import time
from collections import Counter, defaultdict
from typing import NamedTuple

import pytest

from caption_assets import CaptionProject
from caption_assets.backends.base import Request
from caption_assets.config.schema import Flags
from caption_assets.engine.generate import Engine
from caption_assets.execution.worker.verify import verify
from caption_assets_tests.support import inline
from caption_assets_tests.support.captioning import load
from caption_assets_tests.support.data import real_model, resized, shared
from caption_assets_tests.support.projects import table

pytestmark = pytest.mark.acceptance

MODEL = "smolvlm2-500m"
PROMPTS = {
    "detail": "Describe this image in detail.",
    "everything": "Give a detailed description of everything in this photo.",
}
DENIAL = re.compile(r"\b(?:no|not contain|without|devoid of) [^.]*?(?=\.|, (?:and|but|\w+ing) |$)")
IRREGULAR = {"men": "man", "women": "woman", "knives": "knife", "mice": "mouse", "calves": "calf"}


class Caption(NamedTuple):
    key: str
    captioner: str
    whole: str
    pruned: str


class Chair:
    """COCO's objects in a text, and in a photo's boxes and five captions."""

    def __init__(self):
        lines = shared("truth/coco_synonyms.txt").read_text().lower().splitlines()
        rows = [[word.strip() for word in line.split(",")] for line in lines]
        self._classes = {word: row[0] for row in rows for word in row}
        self._classes |= {"toilet bowl": "toilet", "train track": "", "baby animal": ""}
        boxes = json.loads(shared("truth/instances_val2017.json").read_text())
        names = {each["id"]: self._classes[each["name"]] for each in boxes["categories"]}
        keys = {each["id"]: each["file_name"] for each in boxes["images"]}
        self._truth = defaultdict(set)
        for box in boxes["annotations"]:
            self._truth[keys[box["image_id"]]].add(names[box["category_id"]])
        for note in json.loads(shared("coco/captions_val2017.json").read_text())["annotations"]:
            self._truth[keys[note["image_id"]]] |= self.objects(note["caption"])

    def objects(self, text):
        words, found = re.findall(r"[a-z]+(?:(?:'s)?-[a-z]+)*", text.lower()), set()
        has_toilet = "toilet" in words
        while words:
            word = words.pop(0)
            if words and (pair := self._class(f"{word} {words[0]}")) is not None:
                found.add(pair)
                words.pop(0)
            elif word in ("baby", "adult", "passenger") and words and self._class(words[0]):
                continue  # a baby elephant is no person
            elif not (has_toilet and word == "seat"):
                found.add(self._class(word))
        return found - {None, ""}

    def _class(self, word):
        forms = (word, IRREGULAR.get(word), *(re.sub(end, "", word) for end in ("s$", "es$")))
        forms += (re.sub("ies$", "y", word),)
        return next((self._classes[form] for form in forms if form in self._classes), None)

    def count(self, texts):
        """Of (key, text): the invented objects and the true ones, each once for a text."""
        named = [(self.objects(text), self._truth[key]) for key, text in texts]
        return sum(len(a - b) for a, b in named), sum(len(a & b) for a, b in named)


@pytest.fixture(scope="module")
def photos():
    return sorted(shared("coco/val2017").iterdir())[1::2]


@pytest.fixture(scope="module")
def run(photos, two_cores, tmp_path_factory):
    """The captions, and the engine's seconds for asking and for all else."""
    folder, seconds = tmp_path_factory.mktemp("verify"), Counter()
    (folder / "in").mkdir()
    for photo in photos:
        shutil.copy(photo, folder / "in")
    captioners = {name: {"model": real_model(MODEL), "prompt": p} for name, p in PROMPTS.items()}
    project = CaptionProject(folder / "project")
    project.configure(
        folder / "in", captioners=captioners, max_new_tokens=200, score=False, check=False
    )
    project.configure(verify="prune")

    def timed(method):
        def call(*arguments):
            start = time.perf_counter()
            result = method(*arguments)
            seconds[method.__name__] += time.perf_counter() - start
            return result

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "_ask", timed(Engine._ask))
        patch.setattr(Engine, "_step", timed(Engine._step))
        assert inline.run(project.folder, patch) == []
    rows = table(
        project.folder,
        "select key, captioner, caption, coalesce(pruned, caption) from captions order by 2, 1",
    )
    assert len(rows) == len(PROMPTS) * len(photos)
    return [Caption(*row) for row in rows], seconds


def cut_short(text, characters):
    """The first sentence, and those after it that fit."""
    ends = [end.end() for end in re.finditer(r"[.!?](?=\s)|\Z", text)]
    return text[: max(end for end in ends if end <= max(characters, ends[0]))]


@pytest.fixture(scope="module")
def versions(run):
    """By their rows in the docs: the captions' keys and texts."""
    chair, captions = Chair(), run[0]
    pruned = [(each.key, each.pruned) for each in captions]
    kept = chair.count(pruned)[1]
    cuts = ([(c.key, cut_short(c.whole, n)) for c in captions] for n in itertools.count(0, 5))
    return {
        "As written": [(each.key, each.whole) for each in captions],
        "Pruned": pruned,
        "Cut short": next(cut for cut in cuts if chair.count(cut)[1] >= kept),
    }


def test_pruning_removes_most_invented_objects(versions, figures):
    chair = Chair()
    for row, texts in versions.items():
        invented, true = chair.count(texts)
        asserted, _ = chair.count((key, DENIAL.sub("", text)) for key, text in texts)
        words = sum(len(text.split()) for _, text in texts) / len(texts)
        figures.show(row, str(invented), "Invented objects")
        figures.show(row, str(asserted), "Less those denied")
        figures.at_least(row, str(true), "True objects")
        figures.show(row, f"{words:.0f}", "Words")
    assert chair.count(versions["Pruned"])[0] <= 0.4 * chair.count(versions["As written"])[0]


def test_pruning_keeps_four_true_objects_in_five(versions):
    chair = Chair()
    assert chair.count(versions["Pruned"])[1] >= 0.8 * chair.count(versions["As written"])[1]


def test_pruning_leaves_fewer_invented_objects_than_cutting_short(versions):
    """The people of "no people" are not invented."""
    pruned, cut = (
        Chair().count((key, DENIAL.sub("", text)) for key, text in versions[row])[0]
        for row in ("Pruned", "Cut short")
    )
    assert pruned <= 0.75 * cut


@pytest.mark.xfail(reason='CHAIR counts the people of "no people"; see docs/verify.md')
def test_pruning_leaves_clearly_fewer_than_cutting_short_by_chairs_own_count(versions):
    chair = Chair()
    assert chair.count(versions["Pruned"])[0] <= 0.75 * chair.count(versions["Cut short"])[0]


def test_asking_adds_little_to_a_long_caption(run, figures):
    ratio = run[1]["_ask"] / run[1]["_step"]
    figures.at_most("Time added to a caption of 200 tokens", f"{ratio:.0%}")
    assert 0 < ratio < 0.35


@pytest.fixture(scope="module")
def halves():
    """For each half of the photos: the least support of SugarCrepe's captions, by what is wrong."""
    files = sorted(shared("coco/val2017").iterdir())
    pictures = {photo.name: resized(photo.read_bytes()).jpeg for photo in files}
    groups = [defaultdict(set), defaultdict(set)]
    for row in map(json.loads, shared("truth/sugarcrepe.jsonl").read_text().splitlines()):
        key = row["filename"]
        half = groups[list(pictures).index(key) % 2]
        half["true"].add((key, row["caption"]))
        half[row["kind"].partition("_")[2]].add((key, row["negative_caption"]))
    texts = sorted({text for half in groups for group in half.values() for text in group})
    requests = [Request(id, pictures[key], text) for id, (key, text) in enumerate(texts)]
    least = {
        texts[result.id]: min((claim.support for claim in result.claims), default=1)
        for result in verify(load(real_model(MODEL), dtype="auto", warn=print), requests)
    }
    return [{kind: [least[text] for text in half[kind]] for kind in half} for half in groups]


def threshold(supports):
    """Midway between that which catches 60% of wrong objects and that with 10% false alarms."""
    wrong, true = sorted(supports["obj"]), sorted(supports["true"])
    return math.sqrt(wrong[math.ceil(0.6 * len(wrong))] * true[len(true) // 10])


def test_wrong_objects_are_told_from_true_captions(halves, figures, report):
    rows = {"true": "True", "obj": "A wrong object", "att": "A wrong attribute"}
    rows["rel"], shares = "A wrong relation", {}
    for kind, row in rows.items():
        even, odd = (
            [support < threshold(other) for support in half[kind]]
            for half, other in (halves, halves[::-1])
        )
        shares[kind] = statistics.fmean(even + odd)
        figures.show(row, str(len(even + odd)), "Captions")
        figures.show(row, f"{shares[kind]:.0%}", "Flagged")
        figures.show(row, f"{statistics.fmean(even):.0%}", "In the first half")
        figures.show(row, f"{statistics.fmean(odd):.0%}", "In the second")
    both = threshold({kind: halves[0][kind] + halves[1][kind] for kind in rows})
    report(f"The halves' thresholds are {list(map(threshold, halves))}, and that of both is {both}")
    assert shares["obj"] >= 0.6
    assert shares["true"] <= 0.1
    assert Flags().invented_below == pytest.approx(both, abs=0.02)


@pytest.mark.xfail(reason="the default is cautious on these photos; see docs/verify.md")
def test_the_default_flags_three_wrong_objects_in_five_on_photos_that_chose_nothing(halves):
    assert statistics.fmean(each < Flags().invented_below for each in halves[1]["obj"]) >= 0.6


def test_pruned_captions_to_read(request, report, pytestconfig):
    """Those that docs/verify.md judges. Another CPU may word a few differently."""
    if "captions_to_read" not in pytestconfig.option.keyword:
        pytest.skip("it prints captions for a reader; ONLY=pruned_captions_to_read runs it")
    changed = [each for each in request.getfixturevalue("run")[0] if each.pruned != each.whole]
    assert len(changed) >= 30
    report("\n".join(json.dumps(each._asdict()) for each in changed[:30]))
