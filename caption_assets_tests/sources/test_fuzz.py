"""Good input gives its own rows. Whatever the bytes, a reader gives rows or a clear error."""

import contextlib
import csv
import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caption_assets.errors import UsageError
from caption_assets.sources.base import printable
from caption_assets.sources.labels import read_labels
from caption_assets_tests.sources.test_archives import PACKED
from caption_assets_tests.sources.test_manifest import CLEAN
from caption_assets_tests.support.sources import (
    JPEGS,
    dataset,
    example,
    load,
    tar_bytes,
    tfrecord_bytes,
    write_files,
    zip_bytes,
)

SAMPLE = {
    "a/0.jpg": b"\xff\xd8\xff",
    "a/0.txt": "text",
    "a/0.json": '{"label": 1}',
    "b" * 120 + ".png": "x",
}
COCO = {
    "images": [{"id": 1, "file_name": "img/a.jpg"}],
    "annotations": [{"image_id": 1, "caption": "x"}],
}
SEEDS = {
    **{name: PACKED[name] for name in ("a.tgz", "a.tar.zst", "a.tfrecord")},
    "a.tar": tar_bytes(SAMPLE)[:6000],
    "a.zip": zip_bytes(SAMPLE),
    "piped.zip": zip_bytes(SAMPLE, 0, piped=True),
    "a.csv": CLEAN.encode(),
    "a.jsonl": b'{"path": "img/a.jpg", "text": ["x"], "label": 1.5}\n' * 3,
    "a.json": json.dumps(COCO).encode(),
}
JSON = st.recursive(
    st.none()
    | st.floats()
    | st.integers()
    | st.sampled_from(["img/a.jpg", "\ud800.jpg", "", "\0"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from([*COCO, "path", "id", "image_id", "caption", "label", "\udc80"]), inner
        )
    ),
    max_leaves=12,
)


def mutate(data, seed):
    rng, data = random.Random(seed), bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(data) + 1)
        patch = rng.choice(
            [rng.randbytes(rng.randint(1, 4)), b"\xff" * 4, b"\0" * 4, b'"', b"\n", b","]
        )
        data[at : at + rng.choice([len(patch)] * 5 + [0, 9, len(data)])] = patch
    return bytes(data)


def survives(path):
    with contextlib.suppress(UsageError):
        found = load(path)
        assert found.data.keys() | found.errors.keys() == found.members.keys()
        for member in found.members.values():
            assert isinstance(json.loads(member.metadata), dict)
            texts = [printable(member.key), member.label, member.source_text, member.metadata]
            pa.array([*texts, member.error], pa.string())  # so it can be stored


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("fuzz"), {"img/a.jpg": JPEGS[0]})


@pytest.mark.parametrize("name", SEEDS)
@settings(max_examples=150)
@given(seed=st.integers(0, 10**9))
def test_mutated_files(folder, name, seed):
    survives(write_files(folder, {name: mutate(SEEDS[name], seed)}) / name)


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    made, where = (
        dataset([b"\xff\xd8\xff"] * 3, label=[0, 1, -1]),
        tmp_path_factory.mktemp("tables"),
    )
    made.to_parquet(where / "a.parquet")
    made.save_to_disk(where)
    return {file.suffix: file.read_bytes() for file in where.iterdir()}


@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
@settings(max_examples=150)
@given(seed=st.integers(0, 10**9))
def test_mutated_tables(folder, tables, suffix, seed):
    survives(write_files(folder, {f"a{suffix}": mutate(tables[suffix], seed)}) / f"a{suffix}")


@settings(max_examples=200)
@given(seed=st.integers(0, 10**9))
def test_mutated_examples_under_good_checksums(folder, seed):
    record = example({"image": b"\xff\xd8\xff", "label": [1, -1], "x": 0.5, "text": "hi"})
    records = [mutate(record, seed), record, mutate(record, seed + 1)]
    survives(write_files(folder, {"a.record": tfrecord_bytes(records)}) / "a.record")


@settings(max_examples=200)
@given(value=JSON)
def test_any_json_as_a_manifest_sidecar_or_labels_file(folder, value):
    text = json.dumps(value)
    survives(write_files(folder, {"b.json": text}) / "b.json")
    survives(write_files(folder / "side", {"a.jpg": "", "a.json": text, "metadata.jsonl": text}))
    with contextlib.suppress(UsageError):
        pa.array(read_labels(str(folder / "b.json")).values(), pa.string())


@settings(max_examples=200)
@given(
    parts=st.lists(st.sampled_from([*',;\t|"\n\r \0', "img/a.jpg", "path", "text", "n01", "sep="]))
)
def test_any_text_as_a_manifest_or_labels_file(folder, parts):
    survives(write_files(folder, {"b.csv": "".join(parts)}) / "b.csv")
    with contextlib.suppress(UsageError):
        assert read_labels(str(folder / "b.csv"))


PIECES = [*',|"\t\n\0 /\\#0', "a.jpg", "img/", "../", "C:", "é", "\udce9", "train", "id", "caption"]


@settings(max_examples=200)
@given(parts=st.lists(st.sampled_from(PIECES), max_size=12))
def test_any_list_beside_images_or_as_a_source(folder, parts):
    text = "".join(parts)
    files = {"img/a.jpg": "", "captions.txt": text.encode(errors="surrogateescape")}
    root = write_files(folder / "lists", files | {"captions.json": json.dumps({text: parts})})
    for name in ("", "captions.txt", "captions.json"):
        survives(root / name)


# Words around what a format must quote. Text is stripped when it is read, so none ends in a space.
WORDS = st.lists(st.sampled_from([*',;|"\t\n\\é猫#', " ", "dog", "1"]), max_size=5)
TEXTS = WORDS.map(lambda parts: f"A {''.join(parts)} b")
ROWS = st.lists(st.tuples(TEXTS, st.sampled_from(["ant", "007", "é"])), min_size=1, max_size=6)


def csv_bytes(rows, encoding, **dialect):
    writer = csv.DictWriter(out := io.StringIO(), rows[0], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue().encode(encoding)


def parquet_bytes(rows):
    pq.write_table(pa.Table.from_pylist(rows), out := io.BytesIO(), row_group_size=2)
    return out.getvalue()


def with_sidecars(rows):
    kinds = {"jpg": "image", "txt": "text", "cls": "label"}
    return {f"{n}.{k}": row[column] for n, row in enumerate(rows) for k, column in kinds.items()}


MANIFESTS = {
    "good.csv": lambda rows: csv_bytes(rows, "utf-8"),
    "excel.csv": lambda rows: csv_bytes(rows, "utf-8-sig", delimiter=";"),
    "good.tsv": lambda rows: csv_bytes(rows, "utf-16", delimiter="\t"),
    "good.jsonl": lambda rows: "\n".join(map(json.dumps, rows)),
    "good.json": json.dumps,
    "paths.parquet": parquet_bytes,
}
CONTAINERS = {
    "good.tar": lambda rows: tar_bytes(with_sidecars(rows)),
    "good.tgz": lambda rows: tar_bytes(with_sidecars(rows), "gz"),
    "good.zip": lambda rows: zip_bytes(with_sidecars(rows)),
    "good-piped.zip": lambda rows: zip_bytes(with_sidecars(rows), piped=True),
    "good.tfrecord": lambda rows: tfrecord_bytes(map(example, rows)),
    "good.parquet": parquet_bytes,
}


@pytest.mark.parametrize("name", MANIFESTS | CONTAINERS)
@settings(max_examples=25)
@given(values=ROWS)
def test_good_input_is_accepted_with_its_own_images_texts_and_labels(folder, name, values):
    images = {f"good/{n}.jpg": JPEGS[n] for n in range(len(values))}
    cells = images if name in MANIFESTS else images.values()
    rows = [
        {"image": cell, "text": text, "label": label}
        for cell, (text, label) in zip(cells, values, strict=True)
    ]
    found = load(write_files(folder, images | {name: (MANIFESTS | CONTAINERS)[name](rows)}) / name)
    assert (list(found.data.values()), found.errors) == (list(images.values()), {})
    assert [(member.source_text, member.label) for member in found.members.values()] == values


@pytest.mark.parametrize("name", [name for name in SEEDS if name != "a.tar"])  # which is cut
def test_the_files_that_are_mutated_are_good(folder, name):
    found = load(write_files(folder, {name: SEEDS[name], "img/b c.jpg": JPEGS[1]}) / name)
    assert found.data
    assert not found.errors
