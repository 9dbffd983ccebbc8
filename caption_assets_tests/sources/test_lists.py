"""Lists of images as datasets and trainers write them, named as the source."""

import base64
import json
import unicodedata

import pytest

from caption_assets.errors import UsageError
from caption_assets_tests.support.sources import JPEGS, load, write_files

OWL, HEN = JPEGS[:2]


def listed(folder, name, content, images, **settings):
    content = content if isinstance(content, str | bytes) else json.dumps(content)
    return load(write_files(folder, images | {name: content}) / name, **settings)


def pairs(found, column):
    """Each picture that was read, with its value."""
    assert not found.errors
    return {data: getattr(found.members[key], column) for key, data in found.data.items()}


def turns(reply):
    return [{"from": "human", "value": "<image>\nDescribe it."}, {"from": "gpt", "value": reply}]


TEXTS = {"owl": "An owl, grey .", "hen 2": '"Henny" the hen .'}
CAPTIONS = {
    "captions.txt": 'image,caption\nowl.jpg,"An owl, grey ."\nowl.jpg,No\n'
    'hen 2.jpg,"""Henny"" the hen ."',
    "Flickr8k.token.txt": "".join(
        f"{n}.jpg#{i}\t{t * (i + 1)}\n" for n, t in TEXTS.items() for i in (0, 1)
    ),
    "results.token": "".join(f"{n}.jpg#0\t{t}\n" for n, t in TEXTS.items()),
    "results.csv": "image_name| comment_number| comment\n"
    + "".join(f"{n}.jpg| 0| {t}\n" for n, t in TEXTS.items()),
    "spaced.txt": "".join(f"{n}.jpg {t}\n" for n, t in TEXTS.items()),
    "by_name.json": {f"{n}.jpg": t for n, t in TEXTS.items()},
    "by_name_several.json": {f"{n}.jpg": [t, "Another"] for n, t in TEXTS.items()},
    "meta_cap.json": {f"{n}.jpg": {"caption": t, "tags": "bird"} for n, t in TEXTS.items()},
    "meta_by_stem.json": {n: {"tags": t} for n, t in TEXTS.items()},
    "meta_full_path.json": {f"E:\\lora\\{n}.jpg": {"caption": t} for n, t in TEXTS.items()},
    "llava.json": [
        {"id": n, "image": f"{n}.jpg", "conversations": turns(t)} for n, t in TEXTS.items()
    ],
    "wrapped.json": {"annotations": [{"image_id": n, "caption": t} for n, t in TEXTS.items()]},
}


@pytest.mark.parametrize("name", CAPTIONS)
def test_each_list_of_captions_finds_its_images(tmp_path, name):
    found = listed(tmp_path, name, CAPTIONS[name], {"Images/owl.jpg": OWL, "Images/hen 2.jpg": HEN})
    assert pairs(found, "source_text") == dict(zip((OWL, HEN), TEXTS.values(), strict=True))
    assert found.findings.columns["folder"] == "Images"


def test_karpathys_splits_join_folder_and_name(tmp_path):
    said = [{"raw": text, "tokens": text.split()} for text in ("An owl.", "A bird.")]
    image = {"filepath": "train2014", "filename": "1.jpg", "split": "restval", "sentences": said}
    images = {"train2014/1.jpg": OWL, "val2014/1.jpg": HEN}
    found = listed(tmp_path, "dataset_coco.json", {"dataset": "coco", "images": [image]}, images)
    assert pairs(found, "source_text") == {OWL: "An owl."}
    assert found.metadata("train2014/1.jpg")["sentences"] == ["An owl.", "A bird."]


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ("a/owl.JPEG 0\nb/hen.JPEG 17\n", ["0", "17"]),
        ("# name class\n\na/owl.JPEG   n01\r\nb/hen.JPEG n02", ["n01", "n02"]),
        ("a/owl.JPEG\towl\nb/hen.JPEG\then\n", ["owl", "hen"]),
        ("a/owl.JPEG 1,2,30,40,0\nb/hen.JPEG 5,6,70,80,1\n", [None, None]),
        ("a/owl.JPEG m/owl.png\nb/hen.JPEG m/hen.png\n", [None, None]),
    ],
)
def test_a_name_and_a_class_on_each_line(tmp_path, content, labels):
    found = listed(tmp_path, "val.txt", content, {"val/a/owl.JPEG": OWL, "val/b/hen.JPEG": HEN})
    assert pairs(found, "label") == dict(zip((OWL, HEN), labels, strict=True))
    assert set(found.column("source_text").values()) == {None}


def test_sentences_in_an_unusual_column_are_mentioned(tmp_path):
    found = listed(tmp_path, "a.csv", "file,year,blurb\n1.jpg,2020,A wise old owl", {"1.jpg": OWL})
    assert "'blurb' of a.csv looks like captions ('A wise old owl')" in found.findings.notes[0]


def test_single_words_can_be_asked_for_as_text(tmp_path):
    found = listed(tmp_path, "gt.txt", "1.jpg EXIT", {"1.jpg": OWL}, text_column="text")
    assert pairs(found, "source_text") == {OWL: "EXIT"}


@pytest.mark.parametrize(("on_disk", "in_list"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_a_path_may_be_in_another_unicode_form(tmp_path, on_disk, in_list):
    content = unicodedata.normalize(in_list, "file_name,text\nété/chouette é.jpg,An owl.\n")
    images = {unicodedata.normalize(on_disk, "été/chouette é.jpg"): OWL}
    assert pairs(listed(tmp_path, "a.csv", content, images), "source_text") == {OWL: "An owl."}


@pytest.mark.parametrize(
    "root",
    ["/home/nobody/set/", "C:\\Users\\Me\\", "\\\\nas\\share\\", "~/set/", "../input/birds/"],
)
def test_paths_of_another_machine_are_found_beside_the_list(tmp_path, root):
    content = f"path,label\n{root}owl/1.jpg,owl\n{root}HEN/1.JPG,hen\n"
    found = listed(tmp_path, "a.csv", content, {"owl/1.jpg": OWL, "hen/1.jpg": HEN})
    assert pairs(found, "label") == {OWL: "owl", HEN: "hen"}


def test_a_path_is_not_looked_for_in_another_split(tmp_path):
    assert not listed(tmp_path, "a.csv", "/old/train/1.jpg,An owl", {"test/1.jpg": HEN}).data


def test_images_may_lie_in_numbered_parts(tmp_path):
    images = {"images_part_1/a.jpg": OWL, "images_part_2/b.jpg": HEN}
    found = listed(tmp_path, "a.csv", "image_id,label\na,owl\nb,hen", images)
    assert pairs(found, "label") == {OWL: "owl", HEN: "hen"}


@pytest.mark.parametrize(
    "content", ['1.jpg#0\t"A ""wise"" owl"', '"1.jpg#0";"A ""wise"" owl"', 'A "wise" owl\t1.jpg#0']
)
def test_flickrs_list_may_have_been_through_a_spreadsheet(tmp_path, content):
    header = "caption\timage\n" if content.endswith("#0") else ""
    found = listed(tmp_path, "a.txt", header + content, {"1.jpg": OWL})
    assert pairs(found, "source_text") == {OWL: 'A "wise" owl'}


def test_two_paths_that_end_at_one_file_do_not_both_get_it(tmp_path):
    content = "path,label\n/old/owl/1.jpg,owl\n/old/hen/1.jpg,hen\n"
    found = listed(tmp_path, "a.csv", content, {"1.jpg": OWL})
    assert not found.data
    assert all("another row's file" in error for error in found.errors.values())


@pytest.mark.parametrize("named", [True, False])
def test_ids_need_no_extension(tmp_path, named):
    settings = {"image_column": "id", "image_root": str(tmp_path / "train")} if named else {}
    images = {"train/00af.jpg": OWL, "train/7.png": HEN, "test/9.jpg": OWL}
    content = "id,breed\n00af,pug\n7,collie\n"
    found = listed(tmp_path, "labels.csv", content, images, label_column="breed", **settings)
    assert pairs(found, "label") == {OWL: "pug", HEN: "collie"}


def test_images_that_could_be_in_either_folder_need_a_choice(tmp_path):
    images = {"raw/1.jpg": OWL, "edited/1.jpg": HEN}
    with pytest.raises(UsageError, match=r"both in edited and in raw.*--image-root"):
        listed(tmp_path, "a.csv", "1.jpg,An owl", images)


def test_a_list_in_a_folder_of_its_own_finds_the_images_beside_that(tmp_path):
    images = {"Flicker8k_Dataset/1.jpg": OWL}
    found = listed(tmp_path, "Flickr8k_text/a.txt", "1.jpg#0\tAn owl .", images)
    assert pairs(found, "source_text") == {OWL: "An owl ."}


@pytest.mark.parametrize(("column", "start"), [("image", ""), ("x", "data:image/jpeg;base64,")])
def test_base64_is_named_in_a_short_error(tmp_path, column, start):
    content = f"index\t{column}\n1\t{start}{base64.b64encode(OWL).decode()}\n"
    with pytest.raises(UsageError, match=f"base64 text, in the column '{column}'") as raised:
        listed(tmp_path, "a.tsv", content, {})
    assert len(str(raised.value)) < 200
