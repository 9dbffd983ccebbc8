"""What verifying catches and costs, with real weights.

COCO's photos 1, 3, 5... by name are held out. The question, the rules and both thresholds were
chosen on the others, and on 36 of ImageNet's. For those, imagenet_scenes.jsonl has the objects in
CHAIR's words, and true captions beside copies with a wrong object. All of it is model-labelled.
"""

import itertools
import json
import re
import shutil
import statistics
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest

from caption_assets import CaptionProject
from caption_assets.backends.base import Request
from caption_assets.claims.prune import prune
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
    "long": "Write a long and detailed description of this image.",
    "what": "What is in this picture? Describe it in detail.",
}
SCENES = [
    json.loads(line)
    for line in Path(__file__).with_name("imagenet_scenes.jsonl").read_text().splitlines()
]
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
        self._truth = defaultdict(set, {each["photo"]: set(each["objects"]) for each in SCENES})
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


def coco(held_out):
    return sorted(shared("coco/val2017").iterdir())[int(held_out) :: 2]


@pytest.fixture(scope="module")
def model():
    """The thresholds were chosen in float32. The held-out tests use this CPU's default dtype."""
    return load(real_model(MODEL), dtype="float32", warn=print, max_new_tokens=200)


def requests_for(prompts):
    """From (key, prompt). A scene's key is its path."""
    files = {key: shared(key if "/" in key else f"coco/val2017/{key}") for key, _ in prompts}
    pictures = {key: resized(file.read_bytes()).jpeg for key, file in files.items()}
    return [Request(id, pictures[key], prompt) for id, (key, prompt) in enumerate(prompts)]


def claims_of(model, texts):
    """By (key, text)."""
    texts = sorted(set(texts))
    return {texts[result.id]: result.claims for result in verify(model, requests_for(texts))}


def flagged(claims, texts, below):
    return statistics.fmean(any(each.support < below for each in claims[text]) for text in texts)


def test_the_tuning_photos_choose_invented_below(model, figures):
    """The highest that flags at most 8% of true captions, which leaves a margin to 10%."""
    keys = {photo.name for photo in coco(held_out=False)}
    notes = json.loads(shared("coco/captions_val2017.json").read_text())
    names = {each["id"]: each["file_name"] for each in notes["images"]}
    true = [(names[note["image_id"]], note["caption"].strip()) for note in notes["annotations"]]
    true = [text for text in true if text[0] in keys]
    true += [(each["photo"], text) for each in SCENES for text in each["true"]]
    wrong = [*sugarcrepe(keys)["obj"], *((e["photo"], t) for e in SCENES for t in e["wrong"])]
    claims = claims_of(model, true + wrong)
    chosen = max(n / 100 for n in range(100) if flagged(claims, true, n / 100) <= 0.08)
    for row, texts in (("True captions flagged", true), ("Wrong objects flagged", wrong)):
        figures.show(row, f"{flagged(claims, texts, chosen):.0%} of {len(texts)}", "In tuning")
    assert Flags().invented_below == pytest.approx(chosen, abs=0.015)


def test_the_tuning_photos_choose_prune_below(model, figures):
    """That whose smaller margin is widest: over 60% of invented objects removed, or 80% kept."""
    prompts = list(PROMPTS.values())
    asked = [(photo.name, prompt) for photo in coco(held_out=False) for prompt in prompts[:2]]
    asked += zip((each["photo"] for each in SCENES), itertools.cycle(prompts))
    texts = [(asked[each.id][0], each.caption) for each in model.caption(requests_for(asked))]
    chair, claims = Chair(), claims_of(model, texts)
    (invented, true), shares = chair.count(texts), {}
    for below in (n / 20 for n in range(20)):
        left = chair.count((key, prune(text, claims[key, text], below)) for key, text in texts)
        shares[below] = 1 - left[0] / invented, left[1] / true
    chosen = max(shares, key=lambda below: min(shares[below][0] - 0.6, shares[below][1] - 0.8))
    figures.show("Invented objects removed", f"{shares[chosen][0]:.0%} of {invented}", "In tuning")
    figures.show("True objects kept", f"{shares[chosen][1]:.0%} of {true}", "In tuning")
    assert Flags().prune_below == pytest.approx(chosen, abs=0.06)  # another CPU words some anew


@pytest.fixture(scope="module")
def run(two_cores, tmp_path_factory):
    """The held-out photos' captions, and the engine's seconds for asking and for all else."""
    photos = coco(held_out=True)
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


def versions_of(captions, prompts=None):
    """By their rows in the docs: the keys and texts of the first so many prompts' captions."""
    captions = [each for each in captions if each.captioner in [*PROMPTS][:prompts]]
    chair = Chair()
    pruned = [(each.key, each.pruned) for each in captions]
    kept = chair.count(pruned)[1]
    cuts = ([(c.key, cut_short(c.whole, n)) for c in captions] for n in itertools.count(0, 5))
    return {
        "As written": [(each.key, each.whole) for each in captions],
        "Pruned": pruned,
        "Cut short": next(cut for cut in cuts if chair.count(cut)[1] >= kept),
    }


def test_pruning_removes_most_invented_objects(run, figures):
    chair, versions = Chair(), versions_of(run[0])
    for prompts, column in ((1, "First prompt"), (2, "First two")):
        for row, texts in versions_of(run[0], prompts).items():
            figures.show(row, "{} / {}".format(*chair.count(texts)), f"{column}: invented / true")
    for row, texts in versions.items():
        invented, true = chair.count(texts)
        asserted, _ = chair.count((key, DENIAL.sub("", text)) for key, text in texts)
        words = sum(len(text.split()) for _, text in texts) / len(texts)
        figures.show(row, str(invented), "Invented objects")
        figures.show(row, str(asserted), "Less those denied")
        figures.at_least(row, str(true), "True objects")
        figures.show(row, f"{words:.0f}", "Words")
    assert chair.count(versions["Pruned"])[0] <= 0.4 * chair.count(versions["As written"])[0]


MISSED = pytest.mark.xfail(reason="these prompts miss the target; see docs/verify.md")


@pytest.mark.parametrize("prompts", [*(pytest.param(n, marks=MISSED) for n in (1, 2)), 4])
def test_pruning_clearly_beats_cutting_short(run, prompts):
    chair, invented, true = Chair(), {}, {}
    for row, texts in versions_of(run[0], prompts).items():
        invented[row], true[row] = chair.count(texts)
    assert invented["Pruned"] <= 0.75 * invented["Cut short"]
    assert invented["Pruned"] <= 0.4 * invented["As written"]
    assert true["Pruned"] >= 0.8 * true["As written"]


def test_asking_adds_little_to_a_long_caption(run, figures):
    ratio = run[1]["_ask"] / run[1]["_step"]
    figures.at_most("Time added to a caption of 200 tokens", f"{ratio:.0%}")
    assert 0 < ratio < 0.35


def sugarcrepe(keys):
    """The (key, caption) of these photos, by what is wrong: true, obj, att or rel."""
    groups = defaultdict(set)
    for row in map(json.loads, shared("truth/sugarcrepe.jsonl").read_text().splitlines()):
        if (key := row["filename"]) in keys:
            groups["true"].add((key, row["caption"]))
            groups[row["kind"].partition("_")[2]].add((key, row["negative_caption"]))
    return groups


@pytest.fixture(scope="module")
def shares():
    """By what is wrong: how many held-out captions there are, and the share that is flagged."""
    groups = sugarcrepe({photo.name for photo in coco(held_out=True)})
    model = load(real_model(MODEL), dtype="auto", warn=print, max_new_tokens=200)
    claims = claims_of(model, itertools.chain(*groups.values()))
    below = Flags().invented_below
    return {kind: (len(texts), flagged(claims, texts, below)) for kind, texts in groups.items()}


def test_few_true_captions_are_flagged(shares, figures):
    rows = {"true": "True", "obj": "A wrong object", "att": "A wrong attribute"}
    for kind, row in (rows | {"rel": "A wrong relation"}).items():
        figures.show(row, str(shares[kind][0]), "Captions")
        figures.show(row, f"{shares[kind][1]:.0%}", "Flagged")
    assert shares["true"][1] <= 0.1


def test_three_wrong_objects_in_five_are_flagged(shares):
    assert shares["obj"][1] >= 0.6


def test_pruned_captions_to_read(request, report, pytestconfig):
    """Those that docs/verify.md judges. Another CPU may word a few differently."""
    if "captions_to_read" not in pytestconfig.option.keyword:
        pytest.skip("it prints captions for a reader; ONLY=pruned_captions_to_read runs it")
    changed = [each for each in request.getfixturevalue("run")[0] if each.pruned != each.whole]
    assert len(changed) >= 30
    spread = [changed[index * len(changed) // 30] for index in range(30)]
    report("\n".join(json.dumps(each._asdict()) for each in spread))
