"""`evaluate` on projects whose captioners say what a script gives them."""

import dataclasses
import json
import re
from collections import defaultdict

import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider

from caption_assets import CaptionProject, UsageError
from caption_assets_tests.support import fakes, inline
from caption_assets_tests.support.commands import Cli
from caption_assets_tests.support.data import shared
from caption_assets_tests.support.pictures import write_photos
from caption_assets_tests.support.projects import script_captioner
from caption_assets_tests.support.sources import write_files

ANIMALS = ["dog", "cat", "horse", "cow"]
PLACES = ["lawn", "beach", "road", "bridge", "hill", "porch"]
SCENES = {f"{animal}_{place}.jpg": (animal, place) for animal in ANIMALS for place in PLACES}
REFERENCES = {
    key: [f"A {animal} stands on the {place}.", f"The {place}, with one {animal} on it."]
    for key, (animal, place) in SCENES.items()
}
FLAGS = "[flags]\ntoken_window = 0\nduplicate_images = 1000\n"


def build(folder, captions, more=(), texts=None, failures=0):
    """`captions` has what each captioner says, by key. `more` has their keys, by name."""
    keys = list(dict.fromkeys(key for said in captions.values() for key in said))
    rows = [
        {"file_name": key, "text": (texts or {}).get(key)}
        | {name: said.get(key, "")[::-1] for name, said in captions.items()}
        for key in keys
    ]
    write_photos(folder / "in", *keys)
    config = f'[[sources]]\nname = "s"\npath = "../in"\n{FLAGS}'
    config += "[compute]\nprice_per_hour = 3.6\n"
    config += "".join(script_captioner(name, dict(more).get(name, "")) for name in captions)
    lines = "\n".join(map(json.dumps, rows))
    write_files(folder, {"in/metadata.jsonl": lines, "project/captions.toml": config})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(fakes.VARIABLE, str(folder))
        assert len(inline.run(folder / "project", patch)) == failures
    return CaptionProject(folder / "project")


def says(template):
    return {key: template.format(*scene) for key, scene in SCENES.items()}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    captions = {
        "good": says("A {} stands on a {}."),
        "twin": says("A {} stands on a {}."),
        "poor": says("Two bears eat hot dogs near a puppy by the {1}."),
        "few": says("A {} stands on the {} now."),
        "long": says("A {} is on a {}. " + " ".join(f"word{n}" for n in range(40))),
    }
    more = {"few": "where = \"key like 'dog_b%'\"", "long": 'variant = "long"'}
    return build(tmp_path_factory.mktemp("scenes"), captions, more, texts=REFERENCES)


def by_name(evaluation):
    return {row.name: row for row in evaluation.rows}


def coco(references=REFERENCES):
    images = [{"id": id, "file_name": key} for id, key in enumerate(references)]
    notes = [
        {"image_id": id, "caption": text}
        for id, texts in enumerate(references.values())
        for text in texts
    ]
    return json.dumps({"images": images, "annotations": notes})


def instances(keys=SCENES):
    classes = [*ANIMALS, "bear", "hot dog", "bridge"]
    return json.dumps(
        {
            "images": [{"id": id, "file_name": key} for id, key in enumerate(keys)],
            "categories": [{"id": id, "name": name} for id, name in enumerate(classes)],
            "annotations": [
                {"image_id": id, "category_id": classes.index(SCENES[key][0])}
                for id, key in enumerate(keys)
            ],
        }
    )


def test_cider_and_bleu_agree_with_cocos_own_code(tmp_path):
    """One of each photo's captions is judged by the others. Words alone leave the same tokens."""
    whole = json.loads(shared("coco/captions_val2017.json").read_text())
    names, texts = {each["id"]: each["file_name"] for each in whole["images"]}, defaultdict(list)
    for note in whole["annotations"]:
        texts[names[note["image_id"]]].append(
            " ".join(re.findall(r"[a-z]+", note["caption"].lower()))
        )
    said = {
        "human": {key: f"{each[0].capitalize()}." for key, each in texts.items()},
        "brief": {key: " ".join(each[0].split()[:5]) for key, each in texts.items()},
    }
    truth = {key: each[1:] for key, each in texts.items()}
    write_files(tmp_path, {"truth.json": coco(truth)})
    rows = by_name(build(tmp_path, said).evaluate(references=tmp_path / "truth.json", quiet=True))
    for name, captions in said.items():
        tokens = {key: [captions[key].lower().rstrip(".")] for key in truth}
        assert rows[name].images == len(truth) >= 50
        assert rows[name].cider == pytest.approx(Cider().compute_score(truth, tokens)[0], abs=1e-6)
        bleu = Bleu(4).compute_score(truth, tokens, verbose=0)[0][3]
        assert rows[name].bleu == pytest.approx(bleu, abs=1e-6)
        assert rows[name].cider > 0.2


def test_it_says_who_is_better_and_what_it_cannot_tell(project):
    found = project.evaluate(quiet=True)
    rows, verdicts = by_name(found), {each.name: each.verdict for each in found.comparisons}
    assert (found.images, found.references.images, found.references_per_image) == (24, 24, 2)
    assert [row.images for row in found.rows[:5]] == [24, 24, 24, 2, 24]
    assert (rows["few"].missing, rows["good"].words) == (22, 6)
    assert rows["few"].cider > rows["good"].cider > rows["poor"].cider > rows["long"].cider
    assert rows["good"].cost_per_1000 == pytest.approx(1 / rows["good"].images_per_second)
    assert verdicts["poor"] == "On 24 images, good is better than poor in CIDEr and BLEU-4."
    assert verdicts["twin"] == "twin and good have the same caption for each of their 24 images."
    assert verdicts["few"] == "few and good share only 2 images, too few to tell them apart."
    assert "long" not in verdicts
    notes = " ".join(found.notes)
    assert "The captions of long are far longer than the references" in notes
    assert "few has captions for 2 of the sample's images" in notes
    advised = re.search(r'--where "(.*?)"', notes)[1]
    assert {row.images for row in project.evaluate(where=advised, quiet=True).rows} == {2}


def test_flags_narrow_the_rows_and_the_sample(project):
    def names(**keywords):
        return list(by_name(project.evaluate(quiet=True, **keywords)))

    assert names(variant="long") == ["long"]
    assert names(variant="long", baseline="poor") == ["poor", "long"]
    pair = project.evaluate(captioner=["good", "long"], quiet=True)
    assert list(by_name(pair)) == ["good", "long"]
    assert pair.comparisons[0].verdict.endswith("(CIDEr and BLEU-4 mostly reflect their lengths).")
    first, again, other = (
        project.evaluate(images=12, sample_seed=seed, baseline="poor", quiet=True)
        for seed in (0, 0, 1)
    )
    assert (first.images, first.drawn_from) == (12, 24)
    assert first == again
    assert first.rows != other.rows
    assert {each.baseline for each in first.comparisons} == {"poor"}
    alone = project.evaluate(images=1, captioner="good", quiet=True)
    assert (alone.rows[0].cider, alone.rows[0].bleu > 0) == (None, True)
    assert "one image gives none" in alone.notes[0]


PAIRS = [(key, text) for key, texts in REFERENCES.items() for text in texts]
KARPATHY = [
    {"filepath": "in", "filename": key, "sentences": [{"raw": text} for text in texts]}
    for key, texts in REFERENCES.items()
]
LISTS = {
    "coco.json": coco(),
    "dataset_coco.json": json.dumps({"images": KARPATHY, "dataset": "coco"}),
    "flickr.token": "".join(f"{key}#{n % 2}\t{text}\n" for n, (key, text) in enumerate(PAIRS)),
    "excel.csv": "".join(f"{k};{t}\r\n" for k, t in [("Image", "Caption"), *PAIRS]).encode(
        "utf-16"
    ),
    "ids.jsonl": "\n".join(json.dumps({"image_id": k[:-4], "caption": t}) for k, t in PAIRS),
}


@pytest.mark.parametrize("name", LISTS)
def test_each_kind_of_list_gives_all_of_an_images_references(project, tmp_path, name):
    write_files(tmp_path, {name: LISTS[name]})
    found = project.evaluate(references=tmp_path / name, captioner="good", quiet=True)
    assert (found.references_per_image, found.references.unmatched) == (2, 0)
    assert found.rows == project.evaluate(captioner="good", quiet=True).rows


def test_a_folder_of_texts_counts_the_files_that_match_nothing(project, tmp_path):
    texts = {"dog_lawn.txt": "A dog stands on a lawn.", "cat_road.txt": "A cat stands\non a road."}
    write_files(tmp_path, texts | {"gone.txt": "A bird.", "cow_hill.txt": " \n"})
    found = project.evaluate(references=tmp_path, captioner="good", quiet=True)
    assert (found.images, found.references.unmatched) == (2, 1)
    assert found.rows[0].bleu == pytest.approx(1)
    assert "several lines" in found.notes[0]


def test_chair_counts_what_is_in_neither_the_boxes_nor_the_references(project, tmp_path):
    write_files(tmp_path, {"boxes.json": instances(), "names.txt": "dog, puppy\nyak, dzo\n"})
    plain = by_name(project.evaluate(boxes=tmp_path / "boxes.json", quiet=True))
    # The four bridges have no box, and are in the references.
    assert (plain["good"].chair_s, plain["good"].chair_i, plain["good"].recall) == (0, 0, 1)
    assert (plain["poor"].chair_i, plain["poor"].recall) == (48 / 52, 4 / 28)
    assert plain["poor"].invented == {"bear": 24, "hot dog": 24}
    found = project.evaluate(
        boxes=tmp_path / "boxes.json", synonyms=tmp_path / "names.txt", quiet=True
    )
    poor = by_name(found)["poor"]
    assert (poor.chair_s, poor.chair_i, poor.recall) == (1, 66 / 76, 10 / 28)
    assert "line 2 ('yak')" in found.notes[0]
    [verdict] = (each.verdict for each in found.comparisons if each.name == "poor")
    assert verdict.endswith("good is better than poor in CIDEr, BLEU-4, CHAIRs, CHAIRi and recall.")


def test_boxes_alone_judge_whole_pruned_and_final_captions(tmp_path):
    said = says("A {} is here. A unicorn rides a bear.") | {"cow_hill.jpg": "A unicorn is a bear."}
    more = {"a": f'verify = "prune"\nverify_with = "{fakes.DOUBTER}"'}
    project = build(tmp_path, {"a": said}, more)
    with pytest.raises(UsageError, match=r"No image has a reference caption.*--references"):
        project.evaluate(quiet=True)
    project.edit([{"key": "cow_hill.jpg", "caption": "A cow."}], quiet=True)
    write_files(tmp_path, {"boxes.json": instances()})
    found = project.evaluate(boxes=tmp_path / "boxes.json", quiet=True)
    whole, pruned, final = found.rows
    assert [row.name for row in found.rows] == ["a", "a (pruned)", "main (final)"]
    assert (whole.chair_s, whole.cider, whole.bleu) == (1, None, None)
    assert (pruned.chair_s, pruned.recall, pruned.images, pruned.empty) == (0, 23 / 24, 24, 1)
    assert (final.chair_s, final.recall) == (0, 1)
    assert found.comparisons[0].verdict == (
        "On 24 images, a (pruned) is better than a in CHAIRs and CHAIRi; this sample cannot tell "
        "them apart in recall."
    )


def test_failed_captions_are_counted_and_json_is_left_out(tmp_path):
    texts = dict.fromkeys(("1.jpg", "2.jpg", "3.jpg"), "A dog.")
    captions = {"a": texts | {"2.jpg": "A dog. " * 9}, "facts": dict.fromkeys(texts, "{}")}
    more = {
        "a": "max_prompt_chars = 40",
        "facts": 'schema = { type = "object", properties.n.type = "integer" }',
    }
    project = build(tmp_path, captions, more, texts=texts, failures=2)
    [row] = (found := project.evaluate(quiet=True)).rows
    assert (row.name, row.images, row.failed, row.missing) == ("a", 2, 1, 0)
    assert "2 captions of a are a reference word for word" in " ".join(found.notes)
    assert project.evaluate(captioner="a", quiet=True).images == 3
    with pytest.raises(UsageError, match="facts writes JSON"):
        project.evaluate(captioner="facts", quiet=True)


def test_a_sources_list_gives_every_row_and_a_prompt_that_reads_it_is_warned_of(
    tmp_path, control, monkeypatch
):
    keys = list(SCENES)[:4]
    write_photos(tmp_path / "in", *keys)
    config = f'[[sources]]\nname = "s"\npath = "../in"\n{FLAGS}'
    prompts = {"copy": "say {source_text}", "second": "say {captions.copy}", "blind": "say it"}
    for name, prompt in prompts.items():
        config += f'[[captioners]]\nname = "{name}"\nmodel = "{fakes.MODEL}"\nprompt = "{prompt}"\n'
    lines = "image,caption\n" + "".join(f'{key},"{text}"\n' for key, text in PAIRS)
    others = coco({key: ["Quite another text."] for key in keys})
    files = {"in/captions.txt": lines, "project/captions.toml": config, "other.json": others}
    write_files(tmp_path, files)
    assert not inline.run(tmp_path / "project", monkeypatch)
    project = CaptionProject(tmp_path / "project")
    found = project.evaluate(quiet=True)
    assert found.references_per_image == 2
    assert re.findall(r"The prompt of (\w+) reads (\S+),", " ".join(found.notes)) == [
        ("copy", "{source_text}"),
        ("second", "{captions.copy}"),
    ]
    unseen = project.evaluate(references=tmp_path / "other.json", quiet=True)
    assert "The prompt of" not in " ".join(unseen.notes)
    (tmp_path / "in/captions.txt").unlink()
    assert "only reference is its source text" in project.evaluate(quiet=True).notes[0]


def test_two_sources_with_the_same_names_are_kept_apart(tmp_path, control, monkeypatch):
    config = ""
    for name in ("train", "val"):
        write_photos(tmp_path / name, "1.jpg", f"{name}.jpg")
        config += f'[[sources]]\nname = "{name}"\npath = "../{name}"\n'
    write_files(tmp_path, {"project/captions.toml": config + script_captioner("a")})
    write_files(tmp_path, {"a.csv": "file,caption\nval/1.jpg,A cat.\nother/1.jpg,A dog.\n"})
    write_files(tmp_path, {"b.csv": "file,caption\n1.jpg,A cat.\nval.jpg,A dog.\n"})
    assert not inline.run(tmp_path / "project", monkeypatch)
    project = CaptionProject(tmp_path / "project")
    for name, counts in (("a.csv", (1, 1, 0)), ("b.csv", (1, 0, 1))):
        found = project.evaluate(references=tmp_path / name, where="source = 'val'", quiet=True)
        assert (found.images, found.references.unmatched, found.references.ambiguous) == counts


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"references": "none.csv"}, "does not exist.*--references"),
        ({"references": "bare.csv"}, "holds no references"),
        ({"references": ""}, "references is empty"),
        ({"references": "other.csv"}, "none of the images: its 'x.jpg' fits no image"),
        ({"references": "odd.csv"}, "no column of captions, only file, words.*--text-column"),
        ({"references": "boxes.json"}, "no captions.*--boxes"),
        ({"references": "."}, "give its path to --references"),
        ({"boxes": "coco.json"}, "lacks 'categories'"),
        ({"boxes": "other.csv"}, "Cannot read other.csv.*instances"),
        ({"boxes": "."}, "not one file"),
        ({"synonyms": "twice.txt"}, "give --boxes too"),
        ({"boxes": "boxes.json", "synonyms": "twice.txt"}, "Line 2.*'pet' to cat.*to dog"),
        ({"boxes": "boxes.json", "synonyms": "other.csv"}, "no synonym for any class"),
        ({"references": "odd.csv", "encoding": "runes"}, "--encoding"),
        ({"captioner": "nobody"}, "no captioner 'nobody'"),
        ({"variant": "tags"}, "no variant 'tags'"),
        ({"baseline": "nobody"}, "--baseline one of: good, twin"),
        ({"where": "colour = 1"}, "--where"),
        ({"where": "false"}, "Loosen --where"),
        ({"images": 0}, "at least 1"),
    ],
)
def test_a_wrong_call_names_its_fix(project, tmp_path, monkeypatch, keywords, message):
    files = {
        "other.csv": "file,caption\nx.jpg,A dog.",
        "odd.csv": "file,words\ncat_hill.jpg,A cat.",
    }
    files |= {"coco.json": coco(), "boxes.json": instances(), "twice.txt": "dog, pet\ncat, pet"}
    monkeypatch.chdir(write_files(tmp_path, files | {"bare.csv": "file,caption\n"}))
    with pytest.raises(UsageError, match=message):
        project.evaluate(quiet=True, **keywords)


def test_the_command_fits_100_columns_and_its_json_is_the_result(
    project, tmp_path, capfd, monkeypatch
):
    monkeypatch.setenv("COLUMNS", "200")
    write_files(tmp_path, {"boxes.json": instances()})
    cli, boxes = Cli(project.folder, capfd), tmp_path / "boxes.json"
    text, result = cli("evaluate", "--boxes", boxes).out, project.evaluate(boxes=boxes, quiet=True)
    assert max(map(len, text.splitlines())) <= 100
    assert re.search(rf"\ngood +24 +{result.rows[0].cider:.3f} +\S+ +0.0% +0.0% +100.0%\n", text)
    assert "CHAIRs +100.0% (+100.0% to +100.0%)" in text
    assert json.loads(cli("evaluate", "--boxes", boxes, "--json").out) == dataclasses.asdict(result)


def test_the_report_evaluates_by_the_sources_references_and_by_boxes(project, tmp_path, capfd):
    cli, page = Cli(project.folder, capfd), tmp_path / "report.html"
    cli("report", "--out", page)
    assert "good is better than poor in CIDEr and BLEU-4." in page.read_text()
    write_files(tmp_path, {"boxes.json": instances()})
    cli("report", "--out", page, "--boxes", tmp_path / "boxes.json")
    assert "good is better than poor in CIDEr, BLEU-4, CHAIRs" in page.read_text()


def test_try_shows_the_evaluation_and_keeps_text_as_text(cli, control, tmp_path, monkeypatch):
    inline.use(monkeypatch)
    source = write_photos(tmp_path / "in", "1.jpg", "2.jpg")
    flags = ["try", source, "--model", fakes.MODEL, "--out", tmp_path / "try.html"]
    flags += ["--prompt", "A dog on a lawn.", "--prompt", "A <b>cat</b>."]
    assert json.loads(cli(*flags, "--json").out)["evaluation"] is None
    flags += ["--prompt", "A cow. A unicorn.", "--verify", "prune", "--verify-with", fakes.DOUBTER]
    write_files(tmp_path, {"a.csv": "file,caption\n1.jpg,A dog on a lawn.\n2.jpg,Cow.\n3.jpg,Ox."})
    said = cli(*flags, "--references", tmp_path / "a.csv").out
    page = (tmp_path / "try.html").read_text()
    for text in ("References from a.csv: 2 images, 1 for each.", "share only 2 images"):
        assert text in said
        assert text in page
    assert "match no image" not in said
    assert "_3 (pruned)" in said
    assert len(re.findall(r"<del[^>]*>[^<]*<mark[^>]*>unicorn</mark>", page)) == 2
    assert "<b>cat" not in page
    write_files(tmp_path, {"a.csv": "file,caption\n3.jpg,An ox."})
    assert "raise --images" in cli(*flags, "--references", tmp_path / "a.csv", code=2).err
