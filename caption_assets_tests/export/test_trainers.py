"""What trainers need of an export: its order, its files, its types and its settings."""

import itertools
import json
import random
import tarfile
import tomllib
import tracemalloc

import datasets
import pyarrow.parquet as pq
import pytest

from caption_assets.export import base
from caption_assets.export.formats import RECORD
from caption_assets.export.samples import Picture, Sample
from caption_assets.export.shuffle import shuffled
from caption_assets.steps.progress import Progress
from caption_assets_tests.export.conftest import KEYS, RARE
from caption_assets_tests.support.commands import Cli


@pytest.fixture
def cli(classes, capfd):
    return Cli(classes, capfd)


@pytest.fixture
def export(exporting):
    return lambda format, *flags: exporting("--format", format, "--keep-flagged", *flags)


def load(path, folder, **options):
    cache = str(folder.parent / "cache")
    return list(datasets.load_dataset(str(path), cache_dir=cache, split="train", **options))


def tars(folder):
    """The keys in each."""
    found = []
    for file in sorted(folder.glob("*.tar")):
        with tarfile.open(file) as tar:
            records = (tar.extractfile(each) for each in tar if each.name.endswith(".json"))
            found.append([json.load(record)["key"] for record in records])
    return found


def order(folder):
    return [key for keys in tars(folder) for key in keys]


def class_changes(keys):
    return sum(a[:3] != b[:3] for a, b in itertools.pairwise(keys))


def test_tars_are_shuffled_by_a_seed(export):
    keys = order(export("webdataset"))
    assert sorted(keys) == KEYS
    assert class_changes(keys) > 20  # 3 in the source's order, and 30 on average in a random one
    assert order(export("webdataset", "--samples-per-file", 7)) == keys
    assert order(export("webdataset", "--seed", 1)) != keys
    assert order(export("webdataset", "--no-shuffle")) == KEYS


def test_streamed_formats_are_shuffled_and_the_others_on_request(cli, export):
    def lines(*flags):
        return [json.loads(line)["key"] for line in (export(*flags) / "captions.jsonl").open()]

    shuffled = lines("jsonl", "--shuffle")
    assert class_changes(shuffled) > 20
    assert lines("jsonl") == KEYS
    assert pq.read_table(export("parquet") / "data")["key"].to_pylist() == shuffled
    names = cli.pairs("select image_id, key from images")
    ids = pq.read_table(export("conversations") / "data")["image_ids"].to_pylist()
    assert [names[id] for [id] in ids] == shuffled


def test_there_is_a_file_for_each_loader_and_open_clip_is_told_the_count(export, exporting):
    folder = export("webdataset")
    assert list(map(len, tars(folder))) == [5] * 8
    assert json.loads((folder / "sizes.json").read_text()) == {f"{n:06}.tar": 5 for n in range(8)}
    assert "--train-data '{000000..000007}.tar' --train-num-samples 40" in exporting.ran.out
    assert len(list(export("conversations").glob("data/*"))) == 8


def test_samples_per_file_is_exact(export, monkeypatch):
    monkeypatch.setattr(base, "FILE_BYTES", 1)
    assert list(map(len, tars(export("webdataset", "--samples-per-file", 15)))) == [15, 15, 10]
    files = sorted(export("parquet", "--samples-per-file", 30).glob("data/*"))
    assert [pq.read_metadata(file).num_rows for file in files] == [30, 10]


@pytest.mark.parametrize(("total", "files"), [(3, 3), (999, 8), (1000, 64), (640_001, 128)])
def test_files_are_equally_full_at_any_size(total, files):
    rows = (base.Row(None, 1) for _ in range(total))
    counts = [sum(1 for _ in file) for file in base.by_file(rows, base.Options(total=total), True)]
    assert (len(counts), sum(counts)) == (files, total)
    assert max(counts) - min(counts) <= 1


def test_a_shuffle_holds_few_pictures_in_memory(tmp_path):
    def data(number):
        return random.Random(number).randbytes(50_000)

    samples = (Sample({"image_id": str(n)}, Picture(data(n), "jpg")) for n in range(600))
    tracemalloc.start()
    try:
        stream = shuffled(samples, 0, set(), tmp_path, Progress())
        ids = [int(s.id) for s in stream if s.picture.data == data(int(s.id))]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sorted(ids) == list(range(600)) != ids
    assert peak < 3e6  # of 30 MB
    assert not any(tmp_path.iterdir())


def check_rare_values(records, flags=("refusal",)):
    found = {record["key"]: record for record in records}
    assert sorted(found) == KEYS
    assert found["dog/06.jpg"]["label"] == "007"
    assert found["dog/07.jpg"]["source_text"] == "NA"
    assert found["dog/08.jpg"]["metadata"].items() >= RARE["dog/08.jpg"].items()
    assert found["dog/09.jpg"]["flags"] == (flags if isinstance(flags, str) else list(flags))
    assert [found["ant/00.jpg"][name] for name in ("label", "source_text", "score")] == [None] * 3


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("format", "small_batches"),
    [("webdataset", {}), ("parquet", {}), ("jsonl", {"chunksize": 500}), ("csv", {"chunksize": 2})],
)
def test_datasets_loads_values_that_the_first_rows_lack(export, format, small_batches, streaming):
    folder = export(format, *["--no-shuffle"] * (format == "webdataset"))
    rows = load(folder, folder, streaming=streaming, **small_batches)
    records = [row.get("json", row) for row in rows]
    if format == "parquet":  # its columns are those of the first release
        records = [record | {"metadata": json.loads(record["metadata"])} for record in records]
    check_rare_values(records, "refusal" if format in ("csv", "parquet") else ["refusal"])


def test_datasets_loads_shuffled_tars_without_their_card(export):
    folder = export("webdataset")
    rows = load("webdataset", folder, data_files=str(folder / "*.tar"))
    check_rare_values([row["json"] for row in rows])


def test_json_holds_json_values(export):
    lines = (export("jsonl", "--no-images") / "captions.jsonl").read_text().splitlines()
    check_rare_values(records := list(map(json.loads, lines)))
    assert records[0]["flags"] == []


def test_numbers_that_would_stop_a_parser_are_written_so_that_they_do_not():
    metadata = json.dumps({"hash": 2**64, "id": 2**63 - 1, "gain": float("nan")})
    record = base.record(Sample(dict.fromkeys(RECORD) | {"metadata": metadata}, None))
    assert record["metadata"] == {"hash": "18446744073709551616", "id": 2**63 - 1, "gain": None}


def test_kohyas_config_sets_nothing_that_its_flags_could_contradict(export):
    assert tomllib.loads((export("sidecar") / "dataset.toml").read_text()) == {
        "general": {"caption_extension": ".txt", "enable_bucket": True},
        "datasets": [{"subsets": [{"image_dir": "images"}]}],
    }


def test_conversations_fit_nanovlms_limits_by_default(export, exporting):
    def images(*flags):
        rows = pq.read_table(export("conversations", *flags) / "data")["image_ids"].to_pylist()
        return max(map(len, rows))

    assert images() == 1
    assert "nanoVLM" not in exporting.ran.out
    tokens_of_a_square = 17 * 65  # 16 tiles and the whole, each of 64 tokens and a marker
    assert 1 < images("--pack-tokens", 2048) <= 4096 // tokens_of_a_square
    assert "nanoVLM packs by itself" in exporting.ran.out
