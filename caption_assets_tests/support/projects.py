"""Projects written as a file, and what their tables hold."""

import json

import duckdb

from caption_assets.steps.progress import Progress
from caption_assets_tests.support import fakes
from caption_assets_tests.support.pictures import write_photos
from caption_assets_tests.support.sources import write_files

TABLE = """select key, images.status, label, source_text, content_hash, captions.status, caption
    from images left join captions using (image_id, key) order by key, captioner"""


def project(folder, source, prompt="a {label}", more="", top="shard_size = 3"):
    text = f'{top}\n[[sources]]\nname = "s"\npath = "{source}"\n{more}\n'
    text += f'[[captioners]]\nname = "echo"\nmodel = "{fakes.MODEL}"\nprompt = "{prompt}"\n'
    return write_files(folder, {"captions.toml": text})


def table(folder, sql=TABLE):
    with duckdb.connect(folder / "captions.duckdb", read_only=True) as database:
        return database.sql(sql).fetchall()


def statuses(folder):
    return dict(table(folder, "select status, count(*) from captions group by 1"))


class Notes(Progress):
    def __init__(self):
        self.text = ""

    def note(self, text):
        self.text += f"{text}\n"


def script_captioner(name, more=""):
    """One that says what the metadata has under its name, spelt backwards there."""
    text = f'[[captioners]]\nname = "{name}"\nmodel = "{fakes.SCRIPT}"\n{more}\n'
    return text + f'prompt = "{name} {{metadata.{name}}}"\nfallback_prompt = "nothing"\n'


def scripted(folder, source, rows, more=""):
    """Captioners `a` and `b` say what `rows` give for each file: (a's, b's, the source text)."""
    write_photos(source, *(key for key in rows if not (source / key).exists()))
    lines = [
        json.dumps({"file_name": key, "a": a[::-1], "b": b[::-1], "text": next(iter(text), None)})
        for key, (a, b, *text) in rows.items()
    ]
    write_files(source, {"metadata.jsonl": "\n".join(lines)})
    text = f'shard_size = 3\n[[sources]]\nname = "s"\npath = "{source}"\n'
    text += f'[score]\nenabled = true\nmodel = "{fakes.JUDGE}"\n{more}\n'
    text += script_captioner("a") + script_captioner("b")
    return write_files(folder, {"captions.toml": text})
