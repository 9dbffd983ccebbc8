"""What programs may rely on. Lines are only ever added to surface.txt."""

import inspect
import re
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

import typer
from pydantic import BaseModel

import caption_assets
from caption_assets.cli.app import app
from caption_assets.config.schema import CaptionerSettings, Config, SourceSettings
from caption_assets.store import schemas
from caption_assets_tests.support.projects import table

PINNED = Path(__file__).with_name("surface.txt")


def commands():
    choices = {command.name: choices_of(command.callback) for command in app.registered_commands}
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        for parameter in command.params:
            flags = [*parameter.opts, *parameter.secondary_opts]
            yield from (f"flag {name} {flag}" for flag in flags)
            yield from (f"choice {name} {flags[0]} {c}" for c in choices[name][parameter.name])


def choices_of(function):
    return {
        name: [c for t in (hint, *get_args(hint)) if get_origin(t) is Literal for c in get_args(t)]
        for name, hint in get_type_hints(function).items()
    }


def keys(section=Config, prefix=""):
    lists = {"sources": SourceSettings, "captioners": CaptionerSettings}
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel) or name in lists:
            yield from keys(lists.get(name, type(field.default)), f"{name}.")
        else:
            yield f"key {prefix}{name}" + ("" if field.is_required() else f" = {field.default!r}")


def columns(project):
    listed = "select table_name, column_name, data_type from information_schema.columns"
    listed += " where table_schema = 'main'"
    yield from (f"column {t}.{name} {kind}" for t, name, kind in table(project, listed))
    for name in ("SHARD", "RESIZED", "CAPTIONS", "CLAIMS", "SCORES", "MERGED"):
        yield from (f"stored {name.lower()}.{f.name} {f.type}" for f in getattr(schemas, name))


def python():
    for name in caption_assets.__all__:
        yield f"python {name}"
        public = getattr(caption_assets, name)
        for member, value in vars(public).items():
            if member == "__init__" and name in ("Captioner", "ImageSource"):
                continue  # a protocol's is Python's own
            if name == "Step" and member not in ("__init__", "make", "read"):
                continue  # the rest is for the built-in steps, as docs/python.md says
            if inspect.isfunction(value) and re.fullmatch("__init__|[a-z].*", member):
                parameters = list(inspect.signature(value).parameters.values())[1:]
                yield f"python {name}.{member}"
                for place, each in enumerate(parameters):
                    positional = each.kind == each.POSITIONAL_OR_KEYWORD
                    yield f"python {name}.{member} {each.name}" + f" at {place}" * positional


def surface(project):
    return {*commands(), *keys(), *columns(project), *python()}


def test_nothing_public_is_lost_and_what_is_new_is_pinned(cli, judged):
    judged({"a.jpg": ("An ant.", "A bee.")})
    found, pinned = surface(cli.project), set(PINNED.read_text().splitlines())
    assert not sorted(pinned - found), "These are released, and must keep working."
    assert not (new := "\n".join(sorted(found - pinned))), f"Add to {PINNED.name}:\n{new}"
