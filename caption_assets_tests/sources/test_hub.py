"""The real `datasets` and Hub client, in a process of their own, against a stand-in."""

import io
import itertools
import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import dagster as dg
import pytest

from caption_assets_tests.support import fakes
from caption_assets_tests.support.data import ROOT
from caption_assets_tests.support.hub import Hub
from caption_assets_tests.support.sources import JPEGS, dataset, example, tar_bytes, tfrecord_bytes

pytestmark = pytest.mark.slow
CARD = b"""---
configs:
- config_name: tables
  data_files:
  - {split: train, path: data/train-*}
  - {split: test, path: data/test-*}
- config_name: tars
  data_files:
  - {split: train, path: wds/*.tar}
---
"""
SIZE = 2_000_000


def parquet(images, labels):
    dataset(images, label=labels).to_parquet(out := io.BytesIO(), batch_size=2)
    return out.getvalue()


def pets():
    """Its padding is random, so that each commit of it is a new one."""
    large = [data + os.urandom(SIZE) for data in JPEGS]
    return {
        "README.md": CARD,
        "wds/0.tar": tar_bytes({"0.jpg": JPEGS[0], "0.txt": "Hi"}),
        "data/train-0.parquet": parquet(large, [0, 1, 2] * 4),
        "data/test-0.parquet": parquet(JPEGS[:2], [-1, -1]),
    }


@pytest.fixture
def hub():
    with Hub() as server:
        server.commit(pets())
        yield server


@pytest.fixture
def prepare(cli, hub, tmp_path):
    def call(*words, code=0, **variables):
        environment = hub.environment(tmp_path / "hf") | variables
        process = cli.start("prepare", *words, env=environment, cwd=tmp_path)
        output = process.communicate()[0]
        assert process.returncode == code, output
        assert "Traceback" not in output
        return output

    return call


@pytest.mark.acceptance
def test_a_split_is_streamed_at_a_pinned_commit(cli, hub, prepare, tmp_path):
    out = prepare("owner/pets", "--subset", "tables", "--split", "train", "--limit", 1)
    assert f"commit {hub.main[:12]}" in out
    assert "found 12 images in Parquet files, and selected 1" in out
    assert hub.sent["data/train-0.parquet"] < 4 * SIZE  # one row group of six
    assert "data/test-0.parquet" not in hub.sent

    hub.commit({"README.md": CARD})
    prepare("--limit", 0)
    assert cli.pairs("select label, count(*) from images group by 1") == {
        "ant": 4,
        "bee": 4,
        "cat": 4,
    }
    assert sum(file.stat().st_size for file in (tmp_path / "hf").rglob("*")) < SIZE


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Hub() as server:
        home = tmp_path_factory.mktemp("client")
        environment = server.environment(home) | {fakes.VARIABLE: str(home)}
        environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.getenv("PYTHONPATH", "")])
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        arguments = [sys.executable, "-um", "caption_assets_tests.support.hub_client"]
        with subprocess.Popen(arguments, env=environment, cwd=home, text=True, **pipes) as process:
            yield server, process


@pytest.fixture
def client(shared, cli):
    """Evaluates an expression in that one process, and keeps what it prints."""

    class Client:
        hub, process = shared

        def __call__(self, expression):
            print(expression, file=self.process.stdin, flush=True)
            self.said = ""
            for line in self.process.stdout:
                if line.startswith("RESULT "):
                    return json.loads(line[7:])
                self.said += line
            raise AssertionError(self.said)

        def command(self, *words, code=0):
            assert self(f"command(*{cli.arguments(*words)!r})") == code, self.said
            return self.said

    Client.hub.reset_counts()
    Client.hub.fault = lambda *_: None
    return Client()


def test_each_split_or_subset_is_a_source(cli, client):
    client.hub.commit(pets())
    client.command("prepare", "hf://datasets/owner/pets", "--config", "tables", "--split", "test")
    client.command("prepare", "owner/pets", "--subset", "tars")
    assert cli.sql("select source, key, label, source_text from images order by all") == [
        {"source": "pets", "key": "data/test-0.parquet/0", "label": None, "source_text": None},
        {"source": "pets", "key": "data/test-0.parquet/1", "label": None, "source_text": None},
        {"source": "pets_2", "key": "wds/0.tar/0.jpg", "label": None, "source_text": "Hi"},
    ]


def test_what_is_left_open_is_explained(cli, client):
    def refused(*words):
        said = client.command("prepare", *words, code=2)
        assert "Traceback" not in said
        return said

    client.hub.commit(pets())
    assert "--subset: tables, tars" in refused("owner/pets")
    assert "--split: train, test" in refused("owner/pets", "--subset", "tables")
    assert "If a folder was meant" in refused("owner/pest")
    assert not cli.project.exists()


@pytest.mark.acceptance
def test_a_gated_dataset_needs_a_token(cli, hub, prepare):
    hub.token = "hf_test"
    assert "is gated" in (out := prepare("owner/pets", "--subset", "tars", code=2))
    assert "hf auth login" in out
    assert not cli.project.exists()
    assert "1 ok" in prepare("owner/pets", "--subset", "tars", HF_TOKEN=hub.token)


@pytest.mark.parametrize("images", [[], ["--images", 2]], ids=["default", "two"])
def test_try_fetches_under_a_twentieth_of_200_tars(client, tmp_path, images):
    def tar(number):
        pictures = {f"{n}.jpg": JPEGS[n] + os.urandom(20_000) for n in range(10)}
        return tar_bytes(pictures | {f"{n}.txt": f"tar {number}" for n in range(10)})

    client.hub.commit(files := {f"{number:03}.tar": tar(number) for number in range(200)})
    page = tmp_path / "try.html"
    said = client.command("try", "owner/pets", "--model", fakes.MODEL, "--out", page, *images)
    share = client.hub.served / sum(map(len, files.values()))
    print(f"fetched {share:.2%}")
    assert share < 0.05
    assert page.read_text().count("<img") == (2 if images else 50)
    assert f"listed {2 if images else 5} of its 200 containers" in said


A, B = JPEGS[:2]
SUBSETS = """---
configs:
- {config_name: one, data_files: "one/*.jpg"}
- {config_name: two, data_dir: two}
---
"""
LOOSE = {  # the files, the source's keys, and each image's label and text
    "pairs": (
        {"1.png": A, "1.txt": "An ant.", "2.png": B, "2.txt": "A bee."},
        {},
        {"1.png": [None, "An ant."], "2.png": [None, "A bee."]},
    ),
    "fewer texts": (
        {"README.md": "Hi", "1.png": A, "1.txt": "An ant.", "2.png": B, "2.caption": "A bee."},
        {},
        {"1.png": [None, "An ant."], "2.png": [None, "A bee."]},
    ),
    "json": ({"1.jpg": A, "1.json": '{"caption": "An ant."}'}, {}, {"1.jpg": [None, "An ant."]}),
    "splits of classes, whose commonest files differ": (
        {"train/ant/1.png": A, "train/ant/1.txt": "An ant.", "test/bee/1.png": B},
        {"split": "train"},
        {"train/ant/1.png": ["ant", "An ant."]},
    ),
    "a table for each split": (
        {
            f"{split}/{name}": content
            for split in ("train", "test")
            for name, content in {
                "ant/1.png": A,
                "metadata.jsonl": json.dumps({"file_name": "ant/1.png", "text": split}),
            }.items()
        },
        {"split": "test"},
        {"test/ant/1.png": ["ant", "test"]},
    ),
    "a table above the splits": (
        {"train/ant/1.png": A, "test/ant/1.png": B}
        | {"metadata.csv": "file_name,text\ntrain/ant/1.png,Seen\ntest/ant/1.png,Unseen\n"},
        {"split": "train"},
        {"train/ant/1.png": ["ant", "Seen"]},
    ),
    "a subset that names only images": (
        {"README.md": SUBSETS, "one/1.jpg": A, "one/1.txt": "One", "two/1.jpg": B},
        {"subset": "one", "label_column": "none"},
        {"one/1.jpg": [None, "One"]},
    ),
    "a subset that is a folder": (
        {"README.md": SUBSETS, "one/1.jpg": A, "two/1.jpg": B, "two/1.txt": "Two"},
        {"subset": "two", "label_column": "none"},
        {"two/1.jpg": [None, "Two"]},
    ),
    "containers that datasets cannot read": (
        {"a.tfrecord": tfrecord_bytes([example({"image": A, "caption": "An ant."})])},
        {},
        {"a.tfrecord/0": [None, "An ant."]},
    ),
    "the plain layout": (
        {"1.png": A, "1.txt": "An ant.", "2.png": B},
        {"layout": "plain"},
        {"1.png": [None, None], "2.png": [None, None]},
    ),
}


@pytest.mark.parametrize("case", LOOSE)
def test_a_repository_of_loose_files_gives_images_with_their_text(client, case):
    files, settings, expected = LOOSE[case]
    client.hub.commit(files)
    assert client(f"texts(**{settings!r})") == expected


def refusing_in_turn(*faults):
    """Answers each request with these statuses and headers before it lets it through."""
    turns = defaultdict(lambda: itertools.cycle([*faults, None]))
    return lambda *request: next(turns[request])


def test_a_busy_hub_is_asked_again_aloud(client, cli):
    client.hub.commit({"train/1.png": A, "train/1.txt": "Busy", "test/1.png": B})
    client.hub.fault = refusing_in_turn((429, {"RateLimit": '"api";r=0;t=240'}), (502, {}))
    output = client.command("prepare", "owner/pets", "--split", "train")
    output = re.sub(r".* elapsed\n", "", output)  # a slow machine's heartbeats name the tasks too
    said = "is limiting our requests (HTTP 429). Trying again in 241 s."
    assert [said in part for part in re.split(r"Scanning|Resizing\.", output)] == [True] * 3
    assert "has a fault (HTTP 502). Trying again in 2 s." in output
    assert cli.pairs("select key, source_text from images") == {"train/1.png": "Busy"}
    with dg.DagsterInstance.from_config(str(cli.project / ".dagster")) as instance:
        logs = [instance.all_logs(run) for run in instance.get_run_ids()]
    assert [any(said in entry.user_message for entry in log) for log in logs] == [True, True]


@pytest.mark.parametrize("route", ["/api/", "/tree/", "0.tar"])
def test_a_hub_that_stays_busy_is_not_taken_for_a_wrong_name(client, route):
    client.hub.commit({"0.tar": tar_bytes({"0.jpg": A, "0.txt": route})})
    client.hub.fault = lambda _, path: (429, {"Retry-After": 7}) if route in path else None
    said = client.command("prepare", "owner/pets", code=1)
    assert "(HTTP 429), after 6 tries. Try again later." in said
    assert said.count("Trying again in 7 s.") == 5


def test_a_model_is_fetched_whole_from_a_busy_hub_and_then_needs_none(client):
    client.hub.commit({"config.json": '{"model_type": "idefics3"}', "model.safetensors": A})
    client.hub.fault = lambda _, path: (503, {}) if "/tree/" in path else None
    assert client("model_folder()").startswith("Unavailable: The Hugging Face Hub has a fault")
    client.hub.fault = refusing_in_turn((429, {}))
    folder = client("model_folder()")
    assert Path(folder, "model.safetensors").read_bytes() == A
    assert "Trying again in 1 s." in client.said
    client.hub.fault = lambda *_: (503, {})
    assert client("model_folder()") == folder
