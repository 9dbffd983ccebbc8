"""Classes, photos, captions and lists that look like a convention's files, and are not."""

import json

import pytest
from PIL import Image

from caption_assets.sources import annotations
from caption_assets_tests.sources.test_layouts import scan
from caption_assets_tests.support.pictures import encode
from caption_assets_tests.support.sources import JPEGS, load, tar_bytes, write_files

PHOTO = encode(Image.linear_gradient("L").convert("RGB"), "PNG")
MASK = encode(Image.linear_gradient("L").point(lambda level: 255 * (level > 99)), "PNG")


def loose_and_packed(folder, files):
    for name, content in (("loose", files), ("packed", {"a.tar": tar_bytes(files)})):
        yield {key.removeprefix("a.tar/") for key in scan(folder / name, [], content).members}


@pytest.mark.parametrize(
    "names",
    [
        ["car", "train"],
        ["test tube"],
        ["Anna", "Dev", "Val"],
        ["painting", "photo"],
        ["2_dollar_bill", "5_dollar_bill"],
        ["18_25_years", "26_35_years"],
        ["0_none", "1_mild"],
    ],
    ids=", ".join,
)
def test_a_real_class_keeps_its_whole_name(tmp_path, names):
    found = scan(tmp_path, [f"{name}/a.jpg" for name in names])
    assert list(found.column("label").values()) == names


def test_splits_with_a_shared_prefix_are_no_labels_beside_other_folders(tmp_path):
    found = scan(tmp_path, ["box_test/a.jpg", "box_train/a.jpg", "probe/a.jpg"])
    assert list(found.column("label").values()) == [None, None, "probe"]


def test_new_folders_leave_the_labels_of_their_siblings(cli, tmp_path):
    folder = write_files(tmp_path / "in", {"a/30_cat/1.jpg": JPEGS[0], "b/train/1.jpg": JPEGS[1]})
    cli("prepare", folder)
    write_files(folder, {f"{p}/{name}/1.jpg": JPEGS[2] for p in "ab" for name in ("bus", "car")})
    said = cli("prepare").err
    assert "4 new, 0 changed" in said
    assert "a/30_cat keeps the label of its first scan, 'cat'" in said


@pytest.mark.parametrize(
    ("picture", "other"),
    [
        ("face.png", "face_mask.png"),
        ("face/1.png", "face_mask/1.png"),
        ("images/1.png", "masks/nucleus.png"),
        ("leftImg8bit/ulm/1_leftImg8bit.png", "gtFine/ulm/1_gtFine_color.png"),
        ("test/broken/1.png", "ground_truth/broken/1_mask.png"),
    ],
)
@pytest.mark.parametrize("is_mask", [True, False])
def test_pixels_decide_where_names_cannot(tmp_path, picture, other, is_mask):
    for keys in loose_and_packed(tmp_path, {picture: PHOTO, other: MASK if is_mask else PHOTO}):
        assert keys == ({picture} if is_mask else {picture, other})


@pytest.mark.parametrize(
    ("picture", "mask"),
    [
        ("segmentation/images/1.png", "segmentation/masks/1.png"),
        ("1_sat.png", "1_mask.png"),
        ("image_1.png", "mask_1.png"),
    ],
)
def test_masks_pair_up_whatever_else_their_paths_say(tmp_path, picture, mask):
    assert list(loose_and_packed(tmp_path, {picture: PHOTO, mask: MASK})) == [{picture}] * 2


@pytest.mark.parametrize(
    ("text", "is_text"),
    [
        ("Calendar 2019 2020 2021 2022", True),
        ("Lottery numbers 4 8 15 16 23 42", True),
        ("(563,478),(630,573),1", False),
        ('38, 43, 920, 215, "Mind the gap here"', False),
        ("Vehicle registration plate 10.5 20.1 30.2 40.9", False),
    ],
)
def test_numbers_in_a_caption_are_told_from_boxes(tmp_path, text, is_text):
    found = scan(tmp_path, ["1.jpg"], {"1.txt": text})
    assert found.members["1.jpg"].source_text == (text if is_text else None)


OWL, HEN = {"image": "1.jpg", "caption": "An owl, grey"}, {"image": "2.jpg", "caption": "A hen."}
LISTS = {
    "ids.csv": 'id,image_id,caption\n2,1,"An owl, grey"\n1,2,A hen.\n',
    "splits.json": json.dumps({"train": [OWL], "val": [HEN]}),
    "columns.json": json.dumps({name: [OWL[name], HEN[name]] for name in OWL}),
    "pandas.json": json.dumps({name: {0: OWL[name], 1: HEN[name]} for name in OWL}),
    "cells.csv": "image,captions\n1.jpg,\"['An owl, grey', 'No']\"\n2.jpg,['A hen.']\n",
    "commas.txt": "1.jpg, An owl, grey\n2.jpg, A hen.\n",
    "colons.txt": "1.jpg: An owl, grey\n2.jpg - A hen.\n",
}


@pytest.mark.parametrize("name", LISTS)
def test_each_row_of_a_list_reaches_its_own_image(tmp_path, name):
    found = load(write_files(tmp_path, {"1.jpg": "1", "2.jpg": "2", name: LISTS[name]}) / name)
    texts = {data: found.members[key].source_text for key, data in found.data.items()}
    assert texts == {b"1": OWL["caption"], b"2": HEN["caption"]}


def test_lists_fill_in_for_each_other_and_copies_do_not_override(tmp_path):
    files = {
        "metadata.csv": "file_name,width\n1.jpg,3\n",
        "labels.csv": "image,label\n1.jpg,owl\n",
        "captions.csv": "image,caption\n1.jpg,An owl.\n",
        "blip_captions.csv": "image,caption\n1.jpg,A bird.\n",
        "captions-old.csv": "image,caption\n1.jpg,A hen.\n",
    }
    found = scan(tmp_path, ["1.jpg"], files)
    assert (found.members["1.jpg"].label, found.members["1.jpg"].source_text) == ("owl", "An owl.")
    assert "captions-old.csv looks like captions" in found.findings.notes[0]


@pytest.mark.parametrize(
    ("name", "path"), [("monday/captions.csv", "1.jpg"), ("metadata.csv", "/old/owl/1.jpg")]
)
def test_the_text_of_an_absent_image_stays_off_its_namesake(tmp_path, name, path):
    found = scan(tmp_path, ["hen/1.jpg", "owl/2.jpg"], {name: f"file_name,text\n{path},An owl.\n"})
    assert set(found.column("source_text").values()) == {None}


def test_a_manifest_stays_in_its_split_though_a_file_is_missing(tmp_path):
    files = {"train/1.jpg": "train", "test/1.jpg": "test", "test/2.jpg": "test"}
    write_files(tmp_path, files | {"train.csv": "id,label\n1,owl\n2,hen\n"})
    assert list(load(tmp_path / "train.csv").data.values()) == [b"train"]


def test_a_list_whose_names_each_fit_two_images_is_mentioned(tmp_path):
    found = scan(tmp_path, ["a/1.jpg", "b/1.jpg"], {"captions.csv": "image,caption\n1.jpg,Owl\n"})
    assert "captions.csv fits several images" in found.findings.notes[0]


def test_google_takeouts_descriptions_are_text(tmp_path):
    found = scan(tmp_path, ["1.jpg"], {"1.jpg.supplemental-metadata.json": '{"description": "Hi"}'})
    assert found.column("source_text") == {"1.jpg": "Hi"}


@pytest.mark.parametrize("one_list", [True, False])
def test_a_row_is_not_compared_with_every_frame_of_its_name(tmp_path, monkeypatch, one_list):
    keys, head, compared = [f"v{n}/images/0.jpg" for n in range(40)], "image,caption\n", []
    lists = {f"v{n}/annotations/captions.csv": f"{head}0.jpg,{keys[n]} !" for n in range(40)}
    if one_list:
        lists = {"captions.csv": head + "".join(f"/old/{key},{key} !\n" for key in keys)}
    count = annotations.posixpath.commonprefix
    monkeypatch.setattr(
        annotations.posixpath, "commonprefix", lambda p: compared.append(p) or count(p)
    )
    assert scan(tmp_path, keys, lists).column("source_text") == {key: f"{key} !" for key in keys}
    assert len(compared) < 3 * len(keys)
