"""Labels and text reach the right image in the layouts that datasets and trainers use."""

import json

import pytest

from caption_assets.errors import UsageError
from caption_assets_tests.support import fakes
from caption_assets_tests.support.sources import JPEGS, load, tar_bytes, write_files, zip_bytes

A = JPEGS[0]


def scan(folder, images, files=None, **settings):
    return load(write_files(folder, dict.fromkeys(images, A) | (files or {})), **settings)


def coco(**captions):
    images = [{"id": name, "file_name": f"{name}.jpg"} for name in captions]
    notes = [{"image_id": name, "caption": text} for name, text in captions.items()]
    return json.dumps({"images": images, "annotations": notes})


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    "labels",
    [
        {"train": None, "test": None},
        {"train": None},
        {"Training Set": None, "valid": None, "extra": "extra"},
        {"images/train2017": None, "images/val2017": None},
        {"train/images": None, "val/images": None},
        {"VOC2012/JPEGImages": None},
        {"flickr30k_images": None},
        {"seg_train": None, "seg_test": None},
        {"part-0001": None, "part-0002": None},
        {"train/cat": "cat", "test/dog": "dog"},
        {"cat": "cat", "dog": "dog", "test": None},
        {"train/n01/images": "n01", "train/n02/images": "n02", "val/images": None},
        {"bus": "bus", "car": "car", "train": "train"},
        {"misc": "misc", "train": None},
        {"bullet_train": "bullet_train", "chess set": "chess set", "test tube": "test tube"},
        {"cat_images": "cat_images", "dog_images": "dog_images"},
        {"0": "0", "00014": "00014", "2024_05": "2024_05"},
        {"猫": "猫", "+": "+"},
    ],
    ids=", ".join,
)
def test_a_folder_is_a_label_only_if_it_names_a_class(tmp_path, labels):
    found = scan(tmp_path, [f"{folder}/a.jpg" for folder in labels])
    assert found.column("label") == {f"{folder}/a.jpg": label for folder, label in labels.items()}


def test_folders_that_only_count_files_are_no_labels(tmp_path):
    found = scan(tmp_path, ["00012/000120345.jpg", "13000/13456.png", "00014/00014_00001.ppm"])
    assert [label for label in found.column("label").values() if label] == ["00014"]


@pytest.mark.parametrize(
    "labels",
    [
        {"5_ohwx man": "ohwx man", "120_red fox": "red fox"},
        {"img/10_fox": "fox", "img/10_images": None},
        {"3_wheeler": "3_wheeler", "car": "car", "van": "van"},
    ],
    ids=", ".join,
)
def test_a_repeat_count_is_no_part_of_a_label(tmp_path, labels):
    found = scan(tmp_path, [f"{folder}/a.jpg" for folder in labels])
    assert found.column("label") == {f"{folder}/a.jpg": label for folder, label in labels.items()}


BOXES = {
    "YOLO": "2 0.41 0.5 0.2 0.125\r\n11 .1 0.2 1e-2 0.1\r\n",
    "polygons": "0 0.1 0.1 0.9 0.1 0.9 0.8 0.5 0.95 0.1 0.8",
    "DOTA": "imagesource:GoogleEarth\ngsd:0.14\n10 10 90 10 90 40 10 40 small-vehicle 0\n",
    "KITTI": "Van 0.00 0 -1.2 61.2 18.8 69.2 20.3 1.4 1.3 3.5 5.3 2.5 58.8 -1.7\n",
    "ICDAR": "37,11,46,11,46,13,37,13,Way out, left\n",
    "counted": "1\n10 20 30 40 traffic light\n",
}


@pytest.mark.parametrize("kind", BOXES)
def test_boxes_are_no_text(tmp_path, kind):
    found = scan(tmp_path, ["1.jpg"], {"1.txt": BOXES[kind]})
    assert found.column("source_text") == {"1.jpg": None}
    assert found.findings.skipped == {".txt files that hold boxes": 1}
    assert load(tmp_path, text_column="txt").members["1.jpg"].source_text


@pytest.mark.parametrize(
    "text", ["42", "2 cats, 3 dogs", "1girl, 2024, 4 5", "Blocks that read 1 2 3 4", "1 2 3 4\nGo!"]
)
def test_text_with_numbers_is_text(tmp_path, text):
    assert scan(tmp_path, ["1.jpg"], {"1.txt": text}).members["1.jpg"].source_text == text


@pytest.mark.parametrize(
    ("picture", "mask"),
    [
        ("x.jpg", "x-masklabel.png"),
        ("x.jpg", "x-condlabel.png"),
        ("a/x.tif", "a/x_mask.tif"),
        ("x.jpg", "x.jpg.mask.png"),
        ("images/x.jpg", "masks/x.jpg"),
        ("train/x.jpg", "train_masks/x_mask.gif"),
        ("VOC/JPEGImages/x.jpg", "VOC/SegmentationClass/x.png"),
        ("images/training/x.jpg", "annotations/training/x.png"),
    ],
)
def test_a_mask_is_skipped_and_counted(tmp_path, picture, mask):
    files = {picture: A, mask: A}
    for found in (
        scan(tmp_path / "loose", files),
        scan(tmp_path / "z", [], {"a.zip": zip_bytes(files)}),
    ):
        assert [key.removeprefix("a.zip/") for key in found.members] == [picture]
        assert found.findings.skipped == {"masks": 1}


@pytest.mark.parametrize(
    "images",
    [
        ["face.jpg", "face_mask.jpg"],
        ["gas_mask.png", "helmet.png"],
        ["mask/1.png", "no_mask/1.png"],
        ["masks/1.png", "hats/1.png"],
    ],
)
def test_pictures_of_masks_are_kept(tmp_path, images):
    assert set(scan(tmp_path, images).members) == set(images)


def test_coco_captions_stay_in_their_split(tmp_path):
    files = {
        "annotations/captions_train.json": coco(f0="An owl.", f1="Its image is gone."),
        "annotations/captions_val.json": coco(f0="A hen."),
    }
    found = scan(tmp_path, ["images/train/f0.jpg", "images/val/f0.jpg", "images/val/f1.jpg"], files)
    assert list(found.column("source_text").values()) == ["An owl.", "A hen.", None]
    assert found.findings.skipped == {"metadata rows that match no image": 1}


def test_coco_captions_follow_a_subset_of_any_name_or_their_own_folder(tmp_path):
    files = {f"a/annotations/captions_{day}.json": coco(f=day) for day in ("monday", "friday")}
    images = ["a/images/friday/f.jpg", "a/images/monday/f.jpg", "b/images/monday/f.jpg"]
    found = scan(tmp_path, images, files)
    assert list(found.column("source_text").values()) == ["friday", "monday", None]


def test_a_row_that_could_mean_two_images_goes_to_neither(tmp_path):
    found = scan(tmp_path, ["owl/f.jpg", "hen/f.jpg"], {"captions_all.json": coco(f="A bird.")})
    assert set(found.column("source_text").values()) == {None}
    assert found.findings.skipped == {"metadata rows that match several images": 1}


def test_a_row_whose_file_is_gone_does_not_take_its_namesake(tmp_path):
    table = lines({"file_name": "a.jpg", "text": "Here"}, {"file_name": "b.jpg", "text": "Gone"})
    found = scan(tmp_path, ["a.jpg", "other/b.jpg"], {"metadata.jsonl": table})
    assert found.column("source_text") == {"a.jpg": "Here", "other/b.jpg": None}


BESIDE = {
    "captions.txt": "image,caption\nowl.jpg,An owl .\nowl.jpg,A bird .\n",
    "text/Flickr8k.token.txt": "owl.jpg#0\tAn owl .\nowl.jpg#1\tA bird .\n",
    "results.csv": "image_name| comment_number| comment\nowl.jpg| 0| An owl .\n",
    "meta_cap.json": json.dumps({"/home/someone/set/owl.jpg": {"caption": "An owl ."}}),
    "captions.json": json.dumps({"owl": "An owl ."}),
    "metadata.csv": "file_name,text\nD:\\set\\Images\\OWL.JPG,An owl .\n",
    "captions/owl.txt": "An owl .",
    "text/owl.caption": "An owl .",
}


@pytest.mark.parametrize("name", BESIDE)
def test_the_usual_lists_and_folders_of_captions_are_read(tmp_path, name):
    found = scan(tmp_path, ["Images/hen.jpg", "Images/owl.jpg"], {name: BESIDE[name]})
    assert found.column("source_text") == {"Images/hen.jpg": None, "Images/owl.jpg": "An owl ."}
    assert not found.findings.skipped
    assert not found.findings.notes


def test_a_folder_of_captions_mirrors_the_classes(tmp_path):
    files = {"text/hen/1.txt": "A hen.", "text/owl/1.txt": "An owl.", "images/owl/1.txt": "Its own"}
    found = scan(tmp_path, ["images/hen/1.jpg", "images/owl/1.jpg", "images/yak/1.jpg"], files)
    assert list(found.column("source_text").values()) == ["A hen.", "Its own", None]


@pytest.mark.parametrize("path", ["", "*.tar"])
def test_metadata_beside_tars_describes_their_images(tmp_path, path):
    table = "file_name,text\n0/owl.jpg,An owl.\n0.tar/x.jpg,First\n1/x.jpg,Second\n"
    files = {"0.tar": tar_bytes({"owl.jpg": A, "x.jpg": A}), "1.tar": tar_bytes({"x.jpg": A})}
    found = load(write_files(tmp_path, files | {"metadata.csv": table}) / path)
    assert list(found.column("source_text").values()) == ["An owl.", "First", "Second"]


def test_metadata_beside_a_zip_describes_its_images(tmp_path):
    table = lines({"file_name": "owl.jpg", "text": "An owl."})
    found = scan(tmp_path, [], {"all.zip": zip_bytes({"owl.jpg": A}), "metadata.jsonl": table})
    assert found.column("source_text") == {"all.zip/owl.jpg": "An owl."}
    assert not found.findings.skipped


@pytest.mark.parametrize(
    ("files", "said", "settings"),
    [
        ({"out.csv": "file,caption\nowl.jpg,An owl."}, "--annotations", {"annotations": "out.csv"}),
        ({"blip/bird/owl.txt": "An owl."}, "blip/ to --annotations", {"annotations": "blip"}),
        ({"bird/owl.tags": "An owl."}, "--text-column=tags", {"text_column": "tags"}),
        ({"bird/owl_en.txt": "An owl."}, "--text-column=_en.txt", {"text_column": "_en.txt"}),
    ],
)
def test_other_text_is_mentioned_and_a_key_attaches_it(tmp_path, files, said, settings):
    found = scan(tmp_path, ["bird/owl.jpg"], files)
    assert found.members["bird/owl.jpg"].source_text is None
    [note] = found.findings.notes
    assert all(part in note for part in (*files, "like captions", "'An owl.'", said))
    found = load(tmp_path, project=tmp_path, **settings)
    assert found.members["bird/owl.jpg"].source_text == "An owl."
    assert not found.findings.notes


@pytest.mark.parametrize(
    ("name", "content", "given"),
    [("train.csv", "file,caption\nowl.jpg,An owl.", "train.csv"), ("t/owl.txt", "An owl.", "t")],
)
def test_other_text_beside_an_archive_is_mentioned_too(tmp_path, name, content, given):
    found = scan(tmp_path, [], {"a.zip": zip_bytes({"owl.jpg": A}), name: content})
    assert ["--annotations" in note and name in note for note in found.findings.notes] == [True]
    found = load(tmp_path, annotations=str(tmp_path / given))
    assert found.column("source_text") == {"a.zip/owl.jpg": "An owl."}


def test_sidecars_of_a_manifests_images_are_mentioned_and_can_be_attached(tmp_path):
    write_files(tmp_path, {"all.txt": "x/owl.jpg", "x/owl.jpg": A, "x/owl.txt": "An owl."})
    assert "x/owl.txt lie beside the images" in load(tmp_path / "all.txt").findings.notes[0]
    found = load(tmp_path / "all.txt", annotations=str(tmp_path / "x"))
    assert found.column("source_text") == {"x/owl.jpg": "An owl."}


@pytest.mark.parametrize(
    ("name", "content", "label"),
    [
        ("labels.csv", "file,label\n0.jpg,hen", "hen"),
        ("labels.json", '{"0": "hen"}', "owl"),
        ("results.csv", "file,label\n0.jpg,hen", "owl"),
    ],
)
def test_class_names_and_predictions_are_not_taken_unasked(tmp_path, name, content, label):
    found = scan(tmp_path, ["owl/0.jpg"], {name: content})
    assert found.column("label") == {"owl/0.jpg": label}
    assert bool(found.findings.notes) == (label == "owl")


def test_files_that_are_no_captions_are_not_mentioned(tmp_path):
    files = {
        "labels/a.txt": BOXES["YOLO"],
        "labels.txt": "cat\ndog\n",
        "train.txt": "images/a.jpg\n",
        "instances.json": json.dumps(
            {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": []}
        ),
        "README.md": "About",
        "results.csv": "epoch,loss\n1,0.5\n",
    }
    found = scan(tmp_path, ["images/a.jpg"], files)
    assert (found.findings.notes, found.findings.origins()) == ([], [])
    assert found.findings.skipped.total() == len(files)


def test_annotations_from_elsewhere_label_images_by_their_ids(tmp_path):
    write_files(tmp_path, {"truth.csv": "id,breed\n07c1,beagle\n"})
    files = {"a.tar": tar_bytes({"unsorted/07c1.jpg": A})}
    found = scan(
        tmp_path / "in", [], files, annotations=str(tmp_path / "truth.csv"), label_column="breed"
    )
    assert found.column("label") == {"a.tar/unsorted/07c1.jpg": "beagle"}


def test_annotations_that_describe_no_image_are_refused(tmp_path):
    with pytest.raises(UsageError, match=r"describes none of the images, such as a\.jpg"):
        scan(tmp_path, ["a.jpg"], {"x.csv": "b.jpg,A cat"}, annotations=str(tmp_path / "x.csv"))


def test_each_origin_is_given_with_an_example(tmp_path):
    files = {"owl/1.txt": "An owl.", "metadata.csv": "file_name,text\nyak/2.jpg,A yak.\n"}
    assert scan(tmp_path, ["owl/1.jpg", "yak/2.jpg"], files).findings.origins() == [
        "label from folder names, such as 'owl' for owl/1.jpg",
        "text from .txt files, such as 'An owl.' for owl/1.jpg",
        "text from 'text' in metadata.csv, such as 'A yak.' for yak/2.jpg",
    ]


OLD = {
    "train/a.jpg": A,
    "train/a.txt": "0 0.5 0.5 0.1 0.1",
    "train/a_mask.png": JPEGS[1],
    "5_fox/b.jpg": JPEGS[2],
    "captions.csv": "image,caption\n5_fox/b.jpg,A fox.\n",
}


def test_the_plain_layout_takes_files_as_they_are_and_says_what_auto_would_do(tmp_path):
    found = scan(tmp_path, [], OLD, layout="plain")
    assert {key: (m.label, m.source_text) for key, m in found.members.items()} == {
        "5_fox/b.jpg": ("5_fox", None),
        "train/a.jpg": ("train", "0 0.5 0.5 0.1 0.1"),
        "train/a_mask.png": ("train", None),
    }
    said = found.findings.origins()[-1]
    assert all(
        part in said for part in ("--layout auto", "masks", "label", "boxes", "captions.csv")
    )


@pytest.mark.acceptance
def test_a_source_whose_first_scan_names_no_layout_keeps_its_rows(cli, control, tmp_path):
    folder, rows = write_files(tmp_path / "in", OLD), "from images order by key"
    cli("run", folder, "--model", fakes.MODEL, "--prompt", "{label}", "--layout", "plain")
    before, captions = cli.sql(rows), cli.stamps("captions/**/*.parquet")
    config, [record] = cli.project / "captions.toml", (cli.project / "store/scans").iterdir()
    config.write_text(config.read_text().replace('layout = "plain"', ""))
    noted = json.loads(record.read_text())
    del noted["sources"]["in"]["layout"]
    record.write_text(json.dumps(noted))

    assert "--layout auto would skip masks" in cli("run").err
    assert (cli.sql(rows), cli.stamps("captions/**/*.parquet")) == (before, captions)
    said = cli("prepare", "--layout", "auto").err
    assert "label from folder names, such as 'fox' for 5_fox/b.jpg" in said
    assert "text from 'caption' in captions.csv, such as 'A fox.' for 5_fox/b.jpg" in said
    assert cli.pairs("select key, label from images") == {"5_fox/b.jpg": "fox", "train/a.jpg": None}
