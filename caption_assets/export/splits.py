"""Puts each group of duplicates into one split, by a draw or as the sources have it."""

import math
import numbers
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

import duckdb
import pyarrow as pa

from caption_assets.config.schema import SourceSettings
from caption_assets.errors import UsageError
from caption_assets.sources import conventions
from caption_assets.sources.containers import kind_by_name
from caption_assets.sql import read_sql
from caption_assets.steps.workspace import Workspace

TRAIN = "train"
_SOURCE = "source"  # in place of NAME=SHARE
_NAME = re.compile(
    r"[a-z][a-z0-9_]{0,49}"
)  # a folder's name on any disk, and a split's in `datasets`
_USAGE = "Give a name and a share, such as --split val=0.01, or --split source."
_DRAWN_FIRST = ("val", "validation", "test")  # so that adding `test` leaves `val` as it is
_FOUND = pa.schema({"source": pa.string(), "folder": pa.string(), "given": pa.string()})
_SHARES = pa.schema(
    {"name": pa.string(), "place": pa.int64(), "rest": pa.float64(), "share": pa.float64()}
)


@dataclass(frozen=True)
class Splits:
    """What `--split` asks for. It is false if that is nothing."""

    shares: dict[str, float] = field(default_factory=dict)  # in the order that they are drawn
    from_sources: bool = False

    def __bool__(self) -> bool:
        return bool(self.shares) or self.from_sources

    @classmethod
    def parse(cls, given: Mapping[str, float] | Iterable[str]) -> Self:
        """From shares by name, or from the flag's values."""
        texts = [] if isinstance(given, Mapping) else list(given)
        pairs = (
            given.items()
            if isinstance(given, Mapping)
            else map(_pair, filter(_SOURCE.__ne__, texts))
        )
        shares: dict[str, float] = {}
        for name, share in pairs:
            if name == TRAIN:
                raise UsageError(f"train is what the other splits leave, so drop it. {_USAGE}")
            if not (isinstance(name, str) and _NAME.fullmatch(name)) or name == "all":
                raise UsageError(
                    f"A split cannot be named {name!r}. Use small letters, digits and _, as in val."
                )
            if not (isinstance(share, numbers.Real) and 0 < float(share) < 1):
                raise UsageError(f"The share of {name} must lie between 0 and 1. {_USAGE}")
            if name in shares:
                raise UsageError(f"--split names {name} twice. Give it once.")
            shares[name] = float(share)
        if math.fsum(shares.values()) >= 1:
            raise UsageError(
                "The splits' shares leave nothing for train. Their sum must be under 1."
            )
        order = [*filter(shares.__contains__, _DRAWN_FIRST), *sorted(shares)]
        return cls({name: shares[name] for name in order}, _SOURCE in texts)


def _pair(text: str) -> tuple[str, float]:
    name, _, share = text.partition("=")
    try:
        return name.strip(), float(share)
    except ValueError:
        raise UsageError(f"Cannot read --split {text!r}. {_USAGE}") from None


def assign_splits(
    workspace: Workspace, database: duckdb.DuckDBPyConnection, splits: Splits, seed: int
) -> tuple[dict[str, int], list[str]]:
    """Adds the column `split` to `chosen`. Returns each split's size, and notes for the user."""
    arrived, left, shares = workspace.store.timeline().arrived, 1.0, []
    for place, (name, share) in enumerate(splits.shares.items()):
        shares.append({"name": name, "place": place, "rest": left, "share": share})
        left -= share
    database.register("shares", pa.Table.from_pylist(shares, _SHARES))
    database.register(
        "arrivals", pa.table({"shard": list(arrived), "time": list(arrived.values())})
    )
    database.register("found", pa.Table.from_pylist(list(_found(workspace, database)), _FOUND))
    database.execute("set variable seed = ?", [str(seed)])
    database.execute("set variable from_sources = ?", [splits.from_sources])
    database.execute(read_sql("export/splits"))

    sizes = dict(
        database.sql("select split, count(*) from chosen group by 1 order by 1").fetchall()
    )
    [(theirs, moved)] = database.sql(read_sql("export/source_splits")).fetchall()
    if splits.from_sources and not theirs:
        raise UsageError(
            "--split source finds no split such as train, val or test in the names of the sources, "
            "their folders or their containers. Give a share instead, as in --split val=0.01."
        )
    for name in splits.shares:
        if name not in sizes:
            raise _empty(database, name, sum(sizes.values()))
    if TRAIN not in sizes and splits.shares:
        raise UsageError(
            f"The splits leave none of the {sum(sizes.values()):,} images for train. Lower their "
            "shares, or give another --seed."
        )
    notes = []
    if splits.from_sources and moved:
        notes.append(
            f"{moved:,} images have a duplicate in another of the sources' splits, and have joined "
            "it on the held-out side."
        )
    elif not splits.from_sources and len(theirs or ()) > 1:
        notes.append(
            f"The sources have splits of their own ({', '.join(theirs)}), which these mix. "
            "`--split source` keeps them."
        )
    return {name: sizes[name] for name in [TRAIN, *splits.shares, *sizes] if name in sizes}, notes


def _empty(database: duckdb.DuckDBPyConnection, name: str, images: int) -> UsageError:
    [(least,)] = database.sql(read_sql("export/least_share"), params={"name": name}).fetchall()
    fix = "Give another --seed, or drop it"
    if least is not None and least < 0.5:
        digits = 1 - math.floor(math.log10(least))
        share = (math.floor(least * 10**digits) + 1) / 10**digits
        fix = f"Give {name}={share:.{digits}f} or more, or another --seed"
    return UsageError(f"The split {name} would get none of the {images:,} images. {fix}.")


def _found(workspace: Workspace, database: duckdb.DuckDBPyConnection) -> Iterator[dict[str, str]]:
    """The split that each folder or container is named for, or else its source."""
    folders = defaultdict(list)
    for source, folder in database.sql(read_sql("export/folders")).fetchall():
        folders[source].append(folder)
    for source, paths in folders.items():
        default = _split_of_source(workspace.sources[source])
        labels = conventions.folder_labels(posixpath.join(folder, "x") for folder in paths)
        for folder in paths:
            parts = folder.split("/")
            if labels.get(folder) and not kind_by_name(folder):  # `train` beside `car` is a class
                parts.pop()
            if given := next(filter(None, map(_split_of, reversed(parts))), default):
                yield {"source": source, "folder": folder, "given": given}


def _split_of_source(source: SourceSettings) -> str | None:
    """As in `--split validation`, `imagenet/val` and `imagenet/val/*.tar`."""
    parts = source.path.rstrip("/").split("/")
    names = [source.split or "", parts[-1], *parts[-2:-1] * bool(re.search(r"[*?{]", parts[-1]))]
    return next(filter(None, map(_split_of, names)), None)


def _split_of(name: str) -> str | None:
    named = conventions.splits(name) if conventions.is_generic(name) else frozenset()
    return TRAIN if "trainval" in named else min(named) if len(named) == 1 else None
