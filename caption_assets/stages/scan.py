"""Compares the sources with the store: new and changed images go into new shards."""

import datetime
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import pyarrow as pa

from caption_assets.config import schema
from caption_assets.errors import UsageError
from caption_assets.launch.locks import hold
from caption_assets.sources.base import Member
from caption_assets.sources.detect import open_source
from caption_assets.stages.progress import Outcome, Progress
from caption_assets.stages.recipe import Recipe
from caption_assets.store import schemas
from caption_assets.store.fingerprints import image_id
from caption_assets.store.store import Shard, shard_file, shard_key


@dataclass
class Changes:
    source: str
    unchanged: int = 0
    changed: int = 0
    removed: int = 0
    incoming: list[Member] = field(default_factory=list)  # new or changed
    retired: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by shard
    skipped: Counter[str] = field(default_factory=Counter)
    labels: set[str] = field(default_factory=set)

    @property
    def new(self) -> int:
        return len(self.incoming) - self.changed

    @property
    def found(self) -> int:
        return len(self.incoming) + self.unchanged

    def counts(self) -> dict[str, int]:
        names = ("found", "new", "changed", "removed", "unchanged")
        return {name: getattr(self, name) for name in names}

    def describe(self) -> str:
        text = f"{self.source}: found {self.found:,} images"
        if self.new != self.found or self.removed:
            text += f" ({self.new:,} new, {self.changed:,} changed, {self.removed:,} removed)"
        return text + (f"; skipped {_list(self.skipped)}" if self.skipped else "")


def compare(recipe: Recipe, source: schema.Source) -> Changes:
    """Lists a source and writes nothing."""
    known: dict[str, tuple[str, str]] = {}
    for shard in recipe.shards():
        if shard.source == source.name:
            table = recipe.files.read_table(shard_file(shard.key), ["image_id", "signature"])
            for id, signature in zip(*table.to_pydict().values(), strict=True):
                if id not in shard.retired:
                    known[id] = (shard.key, signature)

    changes = Changes(source.name)
    for member in open_source(recipe.project, source).scan(changes.skipped):
        if member.label is not None:
            changes.labels.add(member.label)
        id = _id(source.name, member)
        key, signature = known.pop(id, ("", ""))
        if key and signature == member.signature:
            changes.unchanged += 1
            continue
        changes.incoming.append(member)
        if key:
            changes.changed += 1
            changes.retired[key].append(id)
    changes.removed = len(known)
    for id, (key, _) in known.items():
        changes.retired[key].append(id)
    return changes


def check(recipe: Recipe, changes: Changes, allow_removals: bool) -> None:
    """Refuses a scan that looks like a mistake."""
    source = recipe.sources[changes.source]
    before = changes.unchanged + changes.changed + changes.removed
    if changes.removed * 2 > before and not allow_removals:
        raise UsageError(
            f"{changes.removed:,} of the {before:,} images in {source.path} are gone. If its disk "
            "is not mounted, mount it. If they were deleted, run again with --allow-removals."
        )
    if not changes.found and not any(s.source == source.name for s in recipe.store.shards()):
        seen = f"only {_list(changes.skipped)}" if changes.skipped else "nothing"
        raise UsageError(
            f"There are no images in {source.path}: it holds {seen}. "
            "Give a folder of JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC files."
        )
    names = recipe.labels[source.name]
    if names and changes.labels and changes.labels.isdisjoint(names):
        raise UsageError(
            f"{source.labels} names none of the labels in {source.path}: it has "
            f"{next(iter(names))!r}, and the images have {_text(min(changes.labels))!r}. Put the "
            'label first on each line, then a tab and its name, or drop the file with --labels "".'
        )


def scan(recipe: Recipe, progress: Progress, allow_removals: bool = False) -> list[Changes]:
    """All sources or none: the scan's record is written last."""
    if not recipe.sources:
        raise UsageError("The project has no source. Add one with `caption-assets run FOLDER`.")
    with hold(recipe.project.scratch / "scan.lock", "another scan", progress.note):
        found = []
        for source in recipe.sources.values():
            progress.begin(f"Scanning {source.name}")
            changes = compare(recipe, source)
            check(recipe, changes, allow_removals)
            progress.note(changes.describe())
            names = recipe.labels[source.name]
            if names and (unnamed := changes.labels - names.keys()):
                progress.note(
                    f"{len(unnamed):,} labels, such as {_text(min(unnamed))!r}, are not in "
                    f"{source.labels}, and stay as they are."
                )
            found.append(changes)
        if any(changes.incoming or changes.retired for changes in found):
            _commit(recipe, found)
    return found


def describe_shard(recipe: Recipe, shard: Shard) -> Outcome:
    with recipe.files.parquet(shard_file(shard.key)) as file:
        preview = next(file.iter_batches(5, columns=["key", "label"])).to_pylist()
    return Outcome(
        "raw",
        shard.key,
        version=f"{shard.key}-{len(shard.retired)}",
        rows=shard.live,
        figures={"source": shard.source, "retired": len(shard.retired)},
        preview=preview,
    )


def _commit(recipe: Recipe, found: list[Changes]) -> None:
    recipe.store.create()
    first, size = len(recipe.store.shards()), recipe.config.shard_size
    added: list[Shard] = []
    for changes in found:
        for start in range(0, len(changes.incoming), size):
            members = changes.incoming[start : start + size]
            shard = Shard(shard_key(first + len(added)), changes.source, len(members))
            rows = [_row(shard.source, member) for member in members]
            table = pa.Table.from_pylist(rows, schemas.SHARD)
            recipe.files.write_table(shard_file(shard.key), table, {"source": shard.source})
            added.append(shard)
    recipe.store.commit_scan(
        added,
        {key: ids for changes in found for key, ids in changes.retired.items()},
        {
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "sources": {c.source: {**c.counts(), "skipped": c.skipped} for c in found},
        },
    )


def _row(source: str, member: Member) -> dict[str, str | bytes | None]:
    return {
        "image_id": _id(source, member),
        "key": _text(member.key),
        "locator": member.locator,
        "signature": member.signature,
        "label": member.label and _text(member.label),
        "source_text": member.source_text,
        "metadata": member.metadata,
    }


def _id(source: str, member: Member) -> str:
    return image_id(source, member.key.encode(errors="surrogateescape"))


def _text(name: str) -> str:
    """A file name as valid UTF-8; other bytes are spelt as `\\xe9`."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _list(skipped: Counter[str]) -> str:
    parts = [f"{count:,} {_text(reason)}" for reason, count in skipped.most_common(6)]
    rest = skipped.total() - sum(count for _, count in skipped.most_common(6))
    return ", ".join(parts + ([f"{rest:,} others"] if rest else []))
