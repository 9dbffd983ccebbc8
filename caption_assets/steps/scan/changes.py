"""Compares the sources with the store, and refuses what looks like a mistake. Commits nothing."""

import contextlib
import functools
import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from caption_assets.config import schema
from caption_assets.errors import UsageError
from caption_assets.sources.base import MISSING, Findings, Member, printable
from caption_assets.sources.containers import container_name
from caption_assets.sources.packed import PackedFiles, Summary
from caption_assets.sources.source import Source
from caption_assets.sources.spill import Spool
from caption_assets.steps.progress import Progress
from caption_assets.steps.scan.diff import COMPARED, Diff, Listing
from caption_assets.steps.scan.index import ContainerIndex, pending_ids, source_shards
from caption_assets.steps.scan.selection import ContainerSample, choose, lot_of
from caption_assets.steps.workspace import Workspace
from caption_assets.store.files import DamagedFile
from caption_assets.store.fingerprints import image_id
from caption_assets.store.parquet import tuples
from caption_assets.store.store import shard_file

# Above this, listing the sources would make `status` slow, so it is done only when asked for.
QUICK_SCAN_IMAGES = 50_000

_FEW_CONTAINERS = 3
_REPORT_SECONDS, _PREVIEW_NOTE_SECONDS = 1, 8


class _IndexOutdated(Exception):
    """A shard that holds images of a skipped container has turned out to be damaged."""


@dataclass
class Changes:
    """How one source differs from what the store has of it. Numbers count images."""

    source: str
    findings: Findings
    listed: int = 0  # so far
    unchanged: int = 0
    removed: int = 0
    unselected: int = 0  # found, but outside the sample
    vanished: int = 0  # gone with no file of that size arriving, so not merely moved
    known: int = 0  # live before this scan
    incoming: Listing = field(default_factory=Listing)  # the new and the changed
    outgoing: Spool = field(default_factory=Spool)  # the rows of scan_retired.sql
    dropped: list[str] = field(default_factory=list)  # shards whose file is damaged or lost
    labels: set[str] = field(default_factory=set)  # filled only if there is a labels file
    unreadable: int = 0  # rejected by the scan itself
    first_unreadable: Member | None = None
    sample: ContainerSample | None = None  # if only some remote containers may have been listed
    unchecked: int = 0  # known, and in one that was not listed and still has its size
    index: ContainerIndex | None = None  # if unchanged containers could be skipped
    skipped: dict[str, Summary] = field(default_factory=dict)  # those containers, by name
    postponed: set[str] = field(default_factory=set)  # containers with images that must wait

    @property
    def partial(self) -> ContainerSample | None:
        """The sample, if it left containers unopened. The counts are then of the others."""
        return self.sample if self.sample and self.sample.unopened else None

    @property
    def changed(self) -> int:
        return int(np.count_nonzero(self.incoming.is_changed))

    @property
    def new(self) -> int:
        return len(self.incoming) - self.changed

    @property
    def found(self) -> int:
        return len(self.incoming) + self.unchanged + self.unselected

    @property
    def retired(self) -> dict[str, list[str]]:
        """The ids to retire, by shard. They are loaded into memory only by this call."""
        ids = defaultdict(list)
        for shard, id in self._retired_ids():
            ids[shard].append(id)
        return dict(ids)

    @property
    def has_changes(self) -> bool:
        return bool(self.incoming or self.dropped or any(self._retired_ids()))

    def _retired_ids(self) -> Iterator[tuple[str, str]]:
        """A changed image stays live while its new version is postponed."""
        for table in self.outgoing:
            for shard, id, successor in tuples(table):
                if successor < 0 or self.incoming.is_incoming[successor]:
                    yield shard, id

    def postpone(self, waits: np.ndarray) -> None:
        """Leaves images to a later scan. `waits` has a bool for each incoming image."""
        if not waits.any():
            return
        start = 0
        for table in self.incoming.tables():
            names = table["container"].filter(waits[start : start + len(table)]).unique()
            self.postponed.update(name.decode(errors="surrogatepass") for name in names.to_pylist())
            start += len(table)
        positions = np.flatnonzero(self.incoming.is_incoming)[waits]
        self.incoming.is_incoming[positions] = self.incoming.is_changed[positions] = False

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
            lines.append(f"  skipped {_summarize(found.skipped)}")
        if example := self.first_unreadable:
            first = f"{printable(example.key)}: {example.error}"
            lines.append(f"  {self.unreadable:,} cannot be read, such as {first}")
        return lines + [f"  {printable(note)}" for note in found.notes[:10]]


@contextlib.contextmanager
def heartbeat(
    report: Callable[[str], None], state: Callable[[], str], seconds: float | None = None
) -> Iterator[None]:
    """Reports `state` at intervals, from a thread, as one query or one large tar can take long."""
    done, started = threading.Event(), time.monotonic()

    def beat() -> None:
        while not done.wait(seconds or _REPORT_SECONDS):
            report(f"{state()}, {time.monotonic() - started:,.0f} s")

    (thread := threading.Thread(target=beat, name="heartbeat", daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def compare(
    workspace: Workspace,
    *,
    remember: bool = False,
    extrapolate: bool = False,
    progress: Progress | None = None,
) -> list[Changes]:
    """Lists each source and compares it with the store.

    With `remember`, containers' listings are stored. With `extrapolate`, a few remote containers
    stand for those that were never listed.
    """
    run = functools.partial(_compare, workspace, remember, extrapolate, progress or Progress())
    try:
        return run(use_index=not workspace.config.select.limit)
    except _IndexOutdated:
        return run(use_index=False)


def _compare(
    workspace: Workspace, remember: bool, extrapolate: bool, progress: Progress, use_index: bool
) -> list[Changes]:
    select = workspace.config.select
    by_container = bool(select.limit) and select.by_container and not select.stratify
    # A source stays what it was found to be, so that one stray file cannot make it another thing.
    formats = {
        name: noted["format"]
        for name, noted in workspace.store.scanned().items()
        if name in workspace.sources and noted["path"] == workspace.sources[name].path
    }

    def list_source(name: str) -> Changes:
        """A source that is drawn by container gets only its `sample` here."""
        changes = Changes(name, Findings(formats.get(name, "")))
        progress.begin(f"Scanning {name}")
        with heartbeat(progress.detail, lambda: f"listed {changes.listed:,} images"):
            scan = workspace.open(name, remember=remember).scan(changes.findings)
            most = _FEW_CONTAINERS if extrapolate else math.inf
            sample = ContainerSample.of(name, scan, select.seed, most)
            if sample and (by_container or extrapolate):
                changes.sample = sample
                if not by_container:
                    sample.open_all()
                    _spool(workspace, changes, sample.finish())
                return changes
            if sample and select.limit and (size := sample.unlisted_bytes()):
                progress.note(_why_all_are_listed(name, select, size))
            if use_index and isinstance(scan, PackedFiles) and scan.basis:
                changes.index, changes.skipped = ContainerIndex(workspace, name, scan), scan.skipped
            _spool(workspace, changes, ((image_id(name, member.key), member) for member in scan))
        return changes

    found = list(map(list_source, workspace.sources))
    with Diff() as diff, heartbeat(progress.detail, lambda: "comparing with the store"):
        if select.limit:
            _draw_sample(workspace, diff, found, by_container)
        for number, changes in enumerate(found):
            _diff_source(workspace, diff, number, changes)
    return found


def _spool(workspace: Workspace, changes: Changes, members: Iterable[tuple[str, Member]]) -> None:
    """Takes a source's images into `changes` as new ones, and adds what it has skipped."""
    has_labels_file = bool(workspace.sources[changes.source].labels)

    def first_skipped_unreadable() -> Member | None:
        examples = (summary.first_unreadable for summary in changes.skipped.values())
        return next((Member(key, error=error) for key, error in filter(None, examples)), None)

    def counted() -> Iterator[tuple[str, Member]]:
        for id, member in members:
            changes.listed += 1
            if has_labels_file and member.label is not None:
                changes.labels.add(member.label)
            if member.error:
                changes.unreadable += 1
                if changes.first_unreadable is None:
                    changes.first_unreadable = first_skipped_unreadable() or member
            yield id, member

    changes.incoming = Listing(counted())
    changes.first_unreadable = changes.first_unreadable or first_skipped_unreadable()
    for summary in changes.skipped.values():
        changes.known += summary.images
        changes.unchanged += summary.images
        changes.unreadable += summary.unreadable
        changes.labels.update(summary.labels)


def _draw_sample(
    workspace: Workspace, diff: Diff, found: list[Changes], by_container: bool
) -> None:
    """Adds all sources' images to `diff`, and chooses those that `limit` keeps."""
    select = workspace.config.select
    for number, changes in enumerate(found):
        diff.add_listed(number, changes.incoming, functools.partial(lot_of, select.seed))
    samples = [changes.sample for changes in found if changes.sample]
    if by_container:
        choose(diff, select, samples)
        for number, changes in enumerate(found):
            if changes.sample:
                _spool(workspace, changes, changes.sample.finish())
                diff.add_listed(number, changes.incoming)
    else:  # containers that were not listed would have their share of the sample
        listed = sum(changes.listed for changes in found)
        unlisted = sum(sample.total() - sample.count() for sample in samples)
        share = round(select.limit * listed / max(1, listed + unlisted))
        choose(diff, select.model_copy(update={"limit": share}))


def _diff_source(workspace: Workspace, diff: Diff, number: int, changes: Changes) -> None:
    """Works out which of the listed images are new or changed, and which stored ones are gone."""
    take_all = not workspace.config.select.limit
    known = diff.add_known(_known_images(workspace, changes))
    if take_all:
        if not known:  # all are new
            return
        diff.add_listed(number, changes.incoming)
    counts, changes.outgoing = diff.compare(number, changes.incoming, take_all)
    selected = changes.listed if take_all else counts["chosen"]
    changes.known += known
    changes.unchanged += selected - len(changes.incoming)
    changes.unselected = changes.listed - selected
    changes.removed, changes.vanished = counts["removed"], counts["vanished"]
    changes.unchecked = counts["unchecked"]


def _known_images(workspace: Workspace, changes: Changes) -> Iterator[pa.Table]:
    """The source's live images, but for those of skipped containers. Notes damaged shards."""
    skipped = changes.index.skipped_images() if changes.index else Counter()
    unopened = changes.sample.unopened if changes.sample else {}
    for shard in source_shards(workspace, changes.source):
        if skipped[shard.key] == shard.live:
            continue
        try:  # all columns, so that damage in any is found
            table = workspace.files.read_table(shard_file(shard.key))
        except (DamagedFile, FileNotFoundError):
            if skipped[shard.key]:
                raise _IndexOutdated from None
            changes.dropped.append(shard.key)
            continue
        table = table.select(["image_id", *COMPARED])
        if shard.retired:
            table = table.filter(pc.invert(_has_id(table, shard.retired)))
        if skipped[shard.key]:
            table = table.filter([name not in changes.skipped for name in _containers(table)])
        sizes = pa.nulls(len(table), pa.int64())
        if unopened:
            sizes = pa.array(map(unopened.get, _containers(table)), pa.int64())
        yield (
            table.append_column("shard", pa.repeat(shard.key, len(table)))
            .append_column("pending", _has_id(table, pending_ids(workspace, shard)))
            .append_column("unopened_size", sizes)
        )


def _has_id(table: pa.Table, ids: Iterable[str]) -> pa.ChunkedArray:
    return pc.is_in(table["image_id"], pa.array(ids, pa.string()))


def _containers(table: pa.Table) -> Iterator[str]:
    return map(container_name, table["locator"].to_pylist())


def _why_all_are_listed(source: str, select: schema.Select, size: int) -> str:
    cause = "--stratify needs every label" if select.stratify else "the sample is of all images"
    fix = "--by-container --no-stratify" if select.stratify else "--by-container"
    return (
        f"{source}: listing all containers, {size / 1e6:,.0f} MB, as {cause}. That reads each tar "
        f"and TFRecord whole. With {fix}, a few are enough, but the sample is drawn anew."
    )


def check(workspace: Workspace, changes: Changes, allow_removals: bool) -> None:
    """Refuses an unmounted disk, a source with no readable image, and a wrong labels file."""
    source = workspace.sources[changes.source]
    if changes.vanished * 2 > changes.known and not allow_removals:
        raise UsageError(
            f"{changes.vanished:,} of the {changes.known:,} images in {source.path} are gone. "
            "If its disk is not mounted, mount it. If they were deleted, run again with "
            "--allow-removals."
        )
    if changes.partial:  # other containers may hold readable images, and other labels
        return
    if changes.found == changes.unreadable and changes.source not in workspace.store.scanned():
        raise _no_images(source, changes)
    names = workspace.labels[source.name]
    if names and changes.labels and changes.labels.isdisjoint(names):
        raise UsageError(
            f"{source.labels} names none of the labels in {source.path}: it has "
            f"{next(iter(names))!r}, and the images have {min(changes.labels)!r}. Put the "
            'label first on each line, then a tab and its name, or drop the file with --labels "".'
        )


def preview(
    workspace: Workspace,
    source: schema.SourceSettings,
    note: Callable[[str], None] = lambda _: None,
) -> None:
    """Refuses a wrong source before it is added. It stops at the first usable image."""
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

    with heartbeat(note, lambda: f"Looking at {source.path}", _PREVIEW_NOTE_SECONDS):
        if not any(
            not m.error and (not names or m.label is None or m.label in names)
            for _, m in members(changes, thorough=False)
        ):
            changes = Changes(source.name, Findings())
            _spool(workspace, changes, members(changes, thorough=True))
            check(workspace, changes, allow_removals=True)


def remember_preview(workspace: Workspace, source: schema.SourceSettings) -> None:
    """Stores what `preview` has fetched, once the project exists."""
    if isinstance(opened := workspace.open(source.name), Source):
        opened.remember()


def _no_images(source: schema.SourceSettings, changes: Changes) -> UsageError:
    if example := changes.first_unreadable:
        fix = "" if "split" in str(example.error) else " Download or copy it again."
        if example.signature == MISSING:
            fix = " If the images lie elsewhere, give their folder with --image-root."
            fix = " ".join([fix, *changes.findings.encoding_notes()])
        return UsageError(
            f"Nothing in {source.path} can be read; {printable(example.key)}: {example.error}.{fix}"
        )
    seen = f"only {_summarize(changes.findings.skipped)}" if changes.findings.skipped else "nothing"
    return UsageError(
        f"There are no images in {source.path}: it holds {seen}. "
        "Give a folder of images, tar, zip, Parquet or TFRecord files that hold them, "
        "a CSV, JSON Lines or COCO file that names them, or a Hugging Face dataset."
    )


def _summarize(skipped: Counter[str]) -> str:
    parts = [f"{count:,} {printable(reason)}" for reason, count in skipped.most_common(6)]
    rest = skipped.total() - sum(count for _, count in skipped.most_common(6))
    return ", ".join(parts + ([f"{rest:,} others"] if rest else []))
