"""Refuses two values for a flag that takes one, where Typer would keep the last in silence."""

import copy
from typing import Any

from typer.core import TyperCommand, TyperOption

from caption_assets.errors import UsageError

_EACH_SOURCE = "For several, give each its own [[sources]] block in captions.toml."
# What someone who repeats a flag is likely to want.
_INSTEAD = {
    "--prompt": "To compare prompts, repeat it in `try`. To keep the captions of several, give "
    "each its own [[captioners]] block in captions.toml.",
    "--endpoint": "For several, give each its own [[captioners]] block in captions.toml.",
    "--captioner": "Export each to its own folder, or leave the flag out for the best of all.",
    "--where": "Join the conditions with `and` or `or`.",
    "--split": _EACH_SOURCE,
    "--subset": _EACH_SOURCE,
}


class OneValueCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        rest = super().parse_args(ctx, list(args))
        single = [p for p in self.params if isinstance(p, TyperOption) and not p.multiple]
        # Parsed a second time as if all could be repeated, which keeps every value.
        parser = self.make_parser(ctx)
        for repeatable in map(copy.copy, single):
            repeatable.multiple = True
            repeatable.add_to_parser(parser, ctx)
        given, _, _ = parser.parse_args(args)
        for option in single:
            values = given.get(option.name or "", [])
            if len(values) > 1 and len({option.process_value(ctx, each) for each in values}) > 1:
                raise _conflict(option, values)
        return rest


def _conflict(option: TyperOption, values: list[object]) -> UsageError:
    flag = option.opts[0]
    if option.secondary_opts:
        return UsageError(f"{flag} and {option.secondary_opts[0]} are opposites. Give one.")
    listed = " and ".join(map(repr, dict.fromkeys(values)))
    advice = f"Give it once. {_INSTEAD.get(flag, '')}".rstrip()
    return UsageError(f"{flag} takes one value, and was given {listed}. {advice}")
