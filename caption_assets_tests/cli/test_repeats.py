"""A flag that takes one value, given twice."""

import pytest
import typer

from caption_assets.cli.app import app
from caption_assets.errors import UsageError

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["run", "--prompt", "A", "--prompt=B"], "`try`"),
        (["export", "--out", "o", "--captioner", "a", "--captioner", "b"], "its own folder"),
        (["export", "--out", "o", "--where", "a", "--where", "b"], "`and`"),
        (["prepare", "--subset", "a", "--config", "b"], "[[sources]]"),
        (["prepare", "--size", 1, "--size", 2, "--size", 1], "Give it once"),
        (["prepare", "--crop", "--no-crop"], "--crop and --no-crop"),
        (["status", "--project", "other"], "Give it once"),
    ],
)
def test_two_values_exit_2_with_what_to_do_instead(cli, words, advice):
    assert advice in cli(*words, code=2).err
    assert not cli.project.exists()


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_refuses_two_values(name):
    command = COMMANDS[name]
    option = next(p for p in command.params if p.name in ("project", "json", "json_", "as_json"))
    words = [*option.opts, *option.secondary_opts] if option.is_flag else []
    words = words or ["--project", "a", "--project", "b"]
    for each in command.params:
        if each.required:
            words += [each.opts[0], "x"] if each.opts[0].startswith("-") else ["x"]
    with pytest.raises(UsageError, match=option.opts[0]):
        command.make_context(name, words)


def test_one_value_twice_and_repeatable_flags_are_accepted():
    words = "--size 64 --size=064 --crop --crop --project a --project ./a --model x --model y"
    given = COMMANDS["run"].make_context("run", [*words.split(), "--prompt", "--size"]).params
    assert (given["size"], given["crop"], given["prompt"]) == (64, True, "--size")
    assert list(given["models"]) == ["x", "y"]
