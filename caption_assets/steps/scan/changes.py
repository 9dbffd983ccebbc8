"""Compares the sources with the store, and refuses what looks like a mistake. Commits nothing."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from caption_assets.config import schema
from caption_assets.errors import UsageError
from caption_assets.sources.base import MISSING, Findings, Member, printable
from caption_assets.sources.containers import container_name
from caption_assets.sources.source import Source
from caption_assets.steps.progress import Progress
from caption_assets.steps.scan.selection import ContainerSample, choose
from caption_assets.steps.workspace import Workspace
from caption_assets.store.files import DamagedFile
from caption_assets.store.fingerprints import image_id
from caption_assets.store.parquet import tuples
from caption_assets.store.store import shard_file

# Above this, listing the sources would make `status` slow, so it is done only when asked for.
QUICK_SCAN_IMAGES = 50_000

COMPARED = ["locator", "signature", "label", "source_text", "metadata", "error"]
_FEW_CONTAINERS = 3


class _Known(NamedTuple):
    """A live image, as the store has it."""

    shard: str
    container: str
    size: str  # of its file
    digest: int | None  # of what a scan found of it; None if it must be taken anew


@dataclass
class Changes:
    source: str
    findings: Findings
    unchanged: int = 0
    changed: int = 0
    removed: int = 0
    unselected: int = 0  # found, but outside the sample
    vanished: int = 0  # gone with no file of that size arriving, so not merely moved
    known: int = 0  # before this scan
    incoming: list[tuple[str, Member]] = field(default_factory=list)  # new or changed, with ids
    retired: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by shard
    dropped: list[str] = field(default_factory=list)  # shards whose list of members is lost
    labels: set[str] = field(default_factory=set)
    faults: Counter[str] = field(default_factory=Counter)  # what the scan itself rejects
    example: Member | None = None  # of those
    sample: ContainerSample | None = None  # if only some remote containers may have been listed
    unchecked: int = 0  # known, and in one that was not listed and still has its size

    @property
    def partial(self) -> ContainerSample | None:
        """The sample, if it left containers unopened. The counts are then of the others."""
        return self.sample if self.sample and self.sample.unopened else None

    @property
    def new(self) -> int:
        return len(self.incoming) - self.changed

    @property
    def found(self) -> int:
        return len(self.incoming) + self.unchanged + self.unselected

    @property
    def matter(self) -> bool:
        return bool(self.incoming or self.retired or self.dropped)

    def postpone(self, ids: set[str]) -> None:
        """Leaves these incoming images to a later scan. Of a changed one, the old stays live."""
        self.incoming = [item for item in self.incoming if item[0] not in ids]
        kept = {key: [id for id in old if id not in ids] for key, old in self.retired.items()}
        self.changed -= sum(map(len, self.retired.values())) - sum(map(len, kept.values()))
        self.retired = {key: old for key, old in kept.items() if old}

    def counts(self) -> dict[str, int]:
        names = ("found", "new", "changed", "removed", "unchanged", "unselected")
        return {name: getattr(self, name) for name in names}

    def describe(self) -> list[str]:
        found = self.findings
        what = " and ".join(found.kinds) or "image"
        text = f"{self.source}: found {self.found:,} images in {what} files"
        if self.unselected:
            text += f", and selected {self.found - self.unselected:,}"
        if self.known:
            text += f" ({self.new:,} new, {self.changed:,} changed, {self.removed:,} removed)"
        lines = [text]
        if self.partial:
            lines.append(f"  {self.partial.describe()}")
        if found.columns:
            lines.append("  using " + ", ".join(f"{k}: {v}" for k, v in found.columns.items()))
        lines += [f"  {line}" for line in found.origins()]
        if found.skipped:
            lines.append(f"  skipped {_list(found.skipped)}")
        if self.example:
            first = f"{printable(self.example.key)}: {self.example.error}"
            lines.append(f"  {self.faults.total():,} cannot be read, such as {first}")
        return lines + [f"  {printable(note)}" for note in found.notes[:10]]


def compare(
    workspace: Workspace,
    *,
    remember: bool = False,
    extrapolate: bool = False,
    progress: Progress | None = None,
) -> list[Changes]:
    """For each source. With `extrapolate`, a few remote containers stand for those never listed."""
    select, progress = workspace.config.select, progress or Progress()
    by_container = bool(select.limit) and select.by_container and not select.stratify
    # A source stays what it was found to be, so that one stray file cannot make it another thing.
    formats = {
        name: noted["format"]
        for name, noted in workspace.store.scanned().items()
        if name in workspace.sources and noted["path"] == workspace.sources[name].path
    }

    def members(changes: Changes) -> Iterator[tuple[str, Member]]:
        """None yet of a source that is drawn by container."""
        progress.begin(f"Scanning {changes.source}")
        scan = workspace.open(changes.source, remember=remember).scan(changes.findings)
        most = _FEW_CONTAINERS if extrapolate else math.inf
        sample = ContainerSample.of(changes.source, scan, select.seed, most)
        if sample is None or not (by_container or extrapolate):
            if sample and select.limit and (size := sample.unremembered_bytes()):
                progress.note(_why_all(changes.source, select, size))
            yield from ((image_id(changes.source, member.key), member) for member in scan)
            return
        changes.sample = sample
        if not by_container:
            sample.open_all()
            yield from sample.finish()

    found = [Changes(name, Findings(formats.get(name, ""))) for name in workspace.sources]
    streams: list[Iterable[tuple[str, Member]]] = [members(changes) for changes in found]
    chosen = None
    if select.limit:
        streams = [list(stream) for stream in streams]
        pairs = [(id, member.label) for id, member in itertools.chain(*streams)]
        samples = [changes.sample for changes in found if changes.sample]
        if by_container:
            chosen = choose(pairs, select, samples)
            streams = [
                c.sample.finish() if c.sample else s for c, s in zip(found, streams, strict=True)
            ]
        else:  # containers that were not listed would have their share of the sample
            unlisted = sum(sample.total() - sample.count() for sample in samples)
            share = round(select.limit * len(pairs) / max(1, len(pairs) + unlisted))
            chosen = choose(pairs, select.model_copy(update={"limit": share}))
    for changes, stream in zip(found, streams, strict=True):
        _compare(workspace, changes, stream, chosen)
    return found


def _why_all(source: str, select: schema.Select, size: int) -> str:
    cause = "--stratify needs every label" if select.stratify else "the sample is of all images"
    fix = "--by-container --no-stratify" if select.stratify else "--by-container"
    return (
        f"{source}: listing all containers, {size / 1e6:,.0f} MB, as {cause}. That reads each tar "
        f"and TFRecord whole. With {fix}, a few are enough, but the sample is drawn anew."
    )


def _compare(
    workspace: Workspace,
    changes: Changes,
    members: Iterable[tuple[str, Member]],
    chosen: set[str] | None,
) -> None:
    known = _known(workspace, changes)
    changes.known = len(known)
    gone: Counter[str] = Counter()  # by file size
    arrived: Counter[str] = Counter()
    for id, member in members:
        if member.label is not None:
            changes.labels.add(member.label)
        old = known.pop(id, None)
        if old is None:
            arrived[member.signature.partition(":")[0]] += chosen is None or id in chosen
        elif member.signature == MISSING and old.size != MISSING:
            gone[old.size] += 1
        if member.error:
            changes.faults[member.error] += 1
            changes.example = changes.example or member
        if chosen is not None and id not in chosen:
            changes.unselected += 1
        elif old and old.digest == hash(tuple(getattr(member, name) for name in COMPARED)):
            changes.unchanged += 1
            continue
        else:
            changes.incoming.append((id, member))
            changes.changed += bool(old)
        if old:
            changes.retired[old.shard].append(id)
    unopened = changes.sample.unopened if changes.sample else {}
    for id, old in known.items():
        changes.retired[old.shard].append(id)
        if old.container in unopened:  # it has only left the sample
            changes.unchecked += old.size == str(unopened[old.container])
        else:
            changes.removed += 1
            gone[old.size] += 1
    changes.vanished = (gone - arrived).total()


def _known(workspace: Workspace, changes: Changes) -> dict[str, _Known]:
    known: dict[str, _Known] = {}
    for shard in (shard for shard in workspace.shards() if shard.source == changes.source):
        try:
            table = workspace.files.read_table(shard_file(shard.key)).select(
                ["image_id", *COMPARED]
            )
        except (DamagedFile, FileNotFoundError):
            changes.dropped.append(shard.key)
            continue
        # What changed while it was read is taken anew, even if it has changed back.
        waiting = set(
            (workspace.files.footer(workspace.resized_file(shard)) or {}).get("pending_ids", ())
        )
        container = container_name(table["locator"][0].as_py())
        for id, *values in tuples(table):
            if id not in shard.retired:
                if id in known:  # the record of the scan that retired it is lost
                    changes.retired[known[id].shard].append(id)
                digest = None if id in waiting else hash(tuple(values))
                known[id] = _Known(shard.key, container, values[1].partition(":")[0], digest)
    return known


def check(workspace: Workspace, changes: Changes, allow_removals: bool) -> None:
    source = workspace.sources[changes.source]
    if changes.vanished * 2 > changes.known and not allow_removals:
        raise UsageError(
            f"{changes.vanished:,} of the {changes.known:,} images in {source.path} are gone. "
            "If its disk is not mounted, mount it. If they were deleted, run again with "
            "--allow-removals."
        )
    if changes.partial:  # other containers may hold readable images, and other labels
        return
    if changes.found == changes.faults.total() and changes.source not in workspace.store.scanned():
        raise _no_images(source, changes)
    names = workspace.labels[source.name]
    if names and changes.labels and changes.labels.isdisjoint(names):
        raise UsageError(
            f"{source.labels} names none of the labels in {source.path}: it has "
            f"{next(iter(names))!r}, and the images have {min(changes.labels)!r}. Put the "
            'label first on each line, then a tab and its name, or drop the file with --labels "".'
        )


def preview(workspace: Workspace, source: schema.SourceSettings) -> None:
    """Refuses a wrong source from its start, where that is enough to tell."""
    names, changes = workspace.labels[source.name], Changes(source.name, Findings())

    def members(changes: Changes, thorough: bool) -> Iterator[tuple[str, Member]]:
        scan = workspace.open(source.name).scan(changes.findings)
        seed = workspace.config.select.seed  # so that the scan has a use for what is fetched here
        if sample := ContainerSample.of(source.name, scan, seed, _FEW_CONTAINERS):
            changes.sample = sample
            next(sample.draw(), None)
            if thorough:
                sample.open_all()
            yield from sample.finish()
        else:
            yield from ((image_id(source.name, member.key), member) for member in scan)

    if not any(
        not m.error and (not names or m.label is None or m.label in names)
        for _, m in members(changes, thorough=False)
    ):
        changes = Changes(source.name, Findings())
        _compare(workspace, changes, members(changes, thorough=True), None)
        check(workspace, changes, allow_removals=True)


def remember_preview(workspace: Workspace, source: schema.SourceSettings) -> None:
    """Stores what `preview` has fetched, once the project exists."""
    if isinstance(opened := workspace.open(source.name), Source):
        opened.remember()


def _no_images(source: schema.SourceSettings, changes: Changes) -> UsageError:
    if example := changes.example:
        fix = "" if "split" in str(example.error) else " Download or copy it again."
        if example.signature == MISSING:
            fix = " If the images lie elsewhere, give their folder with --image-root."
            fix = " ".join([fix, *changes.findings.encoding_notes()])
        return UsageError(
            f"Nothing in {source.path} can be read; {printable(example.key)}: {example.error}.{fix}"
        )
    seen = f"only {_list(changes.findings.skipped)}" if changes.findings.skipped else "nothing"
    return UsageError(
        f"There are no images in {source.path}: it holds {seen}. "
        "Give a folder of images, tar, zip, Parquet or TFRecord files that hold them, "
        "a CSV, JSON Lines or COCO file that names them, or a Hugging Face dataset."
    )


def _list(skipped: Counter[str]) -> str:
    parts = [f"{count:,} {printable(reason)}" for reason, count in skipped.most_common(6)]
    rest = skipped.total() - sum(count for _, count in skipped.most_common(6))
    return ", ".join(parts + ([f"{rest:,} others"] if rest else []))
