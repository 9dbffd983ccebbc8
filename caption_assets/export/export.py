"""Writes an export whole, or not at all. A new format is a writer and a line in `FORMATS`."""

import contextlib
import dataclasses
import hashlib
import os
import pickle
import pkgutil
import struct
import tempfile
from collections.abc import Container, Generator, Iterable, Iterator
from pathlib import Path
from typing import IO

from caption_assets.errors import UsageError
from caption_assets.export.base import Options, Writer
from caption_assets.export.card import dataset_card
from caption_assets.export.destination import filling, require_free
from caption_assets.export.formats import FORMATS
from caption_assets.export.samples import REASONS, Choice, Counts, Sample, choose, fullest, samples
from caption_assets.steps.progress import Progress
from caption_assets.steps.workspace import Workspace
from caption_assets.tables.build import require_current_tables
from caption_assets.tables.query import connect

_PILES = 128  # all are open at once, and macOS allows a process 256 files
_HEADER = struct.Struct("16sQ")  # a sample's place, and its size in bytes


def shuffled(
    samples: Iterable[Sample], seed: int, first: Container[str], folder: Path, progress: Progress
) -> Generator[Sample, None, None]:
    """The ids in `first` lead. The piles lie in `folder`, and each is freed once it is read."""
    with contextlib.ExitStack() as stack:
        piles = [stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(_PILES)]
        count = 0
        for sample in samples:
            hashed = hashlib.sha256(f"{seed} {sample.id}".encode()).digest()
            place, data = bytes(16) if sample.id in first else hashed, pickle.dumps(sample)
            piles[place[0] * _PILES // 256].writelines([_HEADER.pack(place, len(data)), data])
            count += 1
        progress.begin("Shuffling", count)
        for pile in piles:
            for sample in _in_order(pile):
                progress.advance(1)
                yield sample
            pile.close()


def _in_order(pile: IO[bytes]) -> Iterator[Sample]:
    """Holds the pile's index in memory, and one sample."""
    index = []
    pile.seek(0)
    while header := pile.read(_HEADER.size):
        place, size = _HEADER.unpack(header)
        index.append((place, pile.tell()))
        pile.seek(size, os.SEEK_CUR)
    for _, offset in sorted(index):
        pile.seek(offset)
        yield pickle.load(pile)


def export(
    workspace: Workspace,
    format: str,
    out: Path,
    choice: Choice,
    options: Options,
    progress: Progress,
) -> tuple[Counts, list[str]]:
    """Writes the dataset and its card. Returns the counts, and the writer's notes for the user."""
    if format not in FORMATS:
        raise UsageError(f"There is no format {format!r}. Choose from {', '.join(FORMATS)}.")
    out, counts = out.resolve(), Counts()
    if options.shuffle is None:
        options = dataclasses.replace(options, shuffle=FORMATS[format].streamed)
    _check(workspace, format, out, choice, options)
    require_current_tables(workspace, progress)
    with connect(workspace.project) as database, contextlib.ExitStack() as stack:
        if not (total := choose(workspace, database, choice, counts)):
            raise _nothing(counts)
        draft = stack.enter_context(filling(out))
        progress.begin("Exporting", total)
        stream = samples(workspace, database, choice, counts, progress)
        if options.shuffle:
            mixed = shuffled(stream, options.seed, fullest(database), draft, progress)
            stream = stack.enter_context(contextlib.closing(mixed))
        write: Writer = pkgutil.resolve_name(f"{__package__}.{FORMATS[format].writer}")
        notes = write(stream, draft, dataclasses.replace(options, total=total)) or []
        if not counts.exported:
            raise _nothing(counts)
        card = dataset_card(workspace, format, choice, counts, notes)
        (draft / "README.md").write_text(card, encoding="utf-8")
    return counts, notes


def _check(workspace: Workspace, format: str, out: Path, choice: Choice, options: Options) -> None:
    if not choice.images and FORMATS[format].needs_images:
        others = ", ".join(name for name, each in FORMATS.items() if not each.needs_images)
        raise UsageError(f"{format} needs its images. --no-images is for {others}.")
    if options.pack_tokens and format != "conversations":
        raise UsageError(
            "Only conversations can be packed. Drop --pack-tokens, or change --format."
        )
    if options.samples_per_file and not FORMATS[format].streamed:
        others = ", ".join(name for name, each in FORMATS.items() if each.streamed)
        raise UsageError(f"{format} is not cut into files. --samples-per-file is for {others}.")
    if options.seed and not options.shuffle:
        raise UsageError("--seed seeds the shuffle, which is off. Add --shuffle, or drop --seed.")
    require_free(out)
    project = workspace.project
    for source in workspace.sources.values():
        root = Path(project.locate(source.path))
        scanned = not (
            out.is_relative_to(project.folder)
            and project.folder.is_relative_to(root)
            and project.folder != root
        )
        if out.is_relative_to(root) and scanned:
            raise UsageError(
                f"{out} lies in the source {source.name}, and would be scanned. Give another."
            )


def _nothing(counts: Counts) -> UsageError:
    reasons = ", ".join(f"{count:,} {why}" for why, count in counts.left_out.most_common() if count)
    lines = [f"There is nothing to export. Left out: {reasons or 'nothing'}.", *counts.flag_advice]
    if set(+counts.left_out) != {REASONS["flagged"]}:
        lines[0] += " Run `caption-assets run`, or widen --where."
    return UsageError("\n".join(lines))
