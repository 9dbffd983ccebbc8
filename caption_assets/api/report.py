"""Offline HTML pages, and the report: one page whose size does not grow with the dataset.

Users' text in a page stays text.
"""

import base64
import hashlib
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from caption_assets import images
from caption_assets.api.evaluate import evaluate_for_report
from caption_assets.api.marks import Piece, mark, read_claims
from caption_assets.api.results import ReportResult
from caption_assets.api.skipped import Example, count_skipped
from caption_assets.config.schema import FLAGS, SOURCE_TEXT
from caption_assets.errors import UsageError, describe
from caption_assets.evaluation.display import display
from caption_assets.evaluation.truth import TruthFiles
from caption_assets.pipeline.graph import Graph
from caption_assets.sql import read_sql
from caption_assets.steps.progress import Progress
from caption_assets.steps.workspace import Workspace
from caption_assets.store.schemas import RESIZED_GROUP_ROWS
from caption_assets.store.store import Shard
from caption_assets.system.atomic import replacing
from caption_assets.tables.build import require_current_tables
from caption_assets.tables.query import records

Row = dict[str, Any]
_EACH = 80  # cards of each kind
_CARD_BYTES = 7_500_000
_PIECE_BYTES = 25  # of markup, beyond the length of a piece as JSON
_TEXT_CHARS = 2000  # of each text. The queries fetch one more, to show whether there is more
_BINS, _CELLS = 30, 60
_MARK = b'<meta name="generator" content="caption-assets">'
_THUMBNAIL_SIDE, _SKIPPED_SIDE = 320, 160
_PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def _figure(value: float | None, pattern: str = ",") -> str:
    return "\N{EN DASH}" if value is None else format(value, pattern)


def thumbnail(jpeg: bytes, side: int = _THUMBNAIL_SIDE) -> str:
    small = images.thumbnail(jpeg, side, quality=70)
    return f"data:image/jpeg;base64,{base64.b64encode(small).decode()}"


_PAGES.filters["figure"] = _figure


def require_writable(file: Path) -> None:
    """Refuses a file that exists, unless it is an earlier page of ours."""
    if file.exists():
        if file.is_file():
            with file.open("rb") as stream:
                if _MARK in stream.read(1000):
                    return
        raise UsageError(f"{file} exists and is no page of ours. Choose another name with --out.")


def write_page(file: Path, template: str, **values: object) -> None:
    require_writable(file)
    text = _PAGES.get_template(template).render(values)
    try:
        with replacing(file) as draft:
            draft.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"Cannot write {file}: {describe(error)}. Choose another --out.") from None


@dataclass(frozen=True)
class Histogram:
    low: float
    step: float
    shares: dict[str, list[float]]  # by captioner and bin

    @property
    def peak(self) -> float:
        return max(map(max, self.shares.values()))


def write_report(
    workspace: Workspace, out: Path, files: TruthFiles, progress: Progress
) -> ReportResult:
    require_writable(out)
    require_current_tables(workspace, progress)
    evaluation = evaluate_for_report(workspace, files, progress)
    progress.begin("Writing the report")

    def rows(sql: str, **parameters: object) -> list[Row]:
        return records(workspace.project, sql, **parameters)

    def heatmap(name: str) -> dict[str, list[Row]]:
        cells = rows(read_sql(f"api/{name}"), cells=_CELLS)
        return {k: list(group) for k, group in itertools.groupby(cells, lambda c: c["captioner"])}

    histogram = read_sql("api/histogram")
    totals, cards = rows(read_sql("api/totals"))[0], _cards(workspace, rows)
    write_page(
        out,
        "report.html",
        title=", ".join(workspace.sources),
        # Names the drafts that a browser keeps, without giving the project's path away.
        project=hashlib.sha256(os.fsencode(workspace.project.folder)).hexdigest()[:16],
        totals=totals,
        quality=rows("from quality join captioners using (captioner) order by rank"),
        flags=FLAGS,
        verified=bool(workspace.config.verified),
        limits=workspace.config.flags,
        threshold=workspace.config.flags.mismatch_below,
        lengths=_histogram(rows(histogram, bins=_BINS, scores=False)),
        scores=_histogram(rows(histogram, bins=_BINS, scores=True)),
        wins=rows("from win_rates where (win_rate, captioner) > (0.5, against) or win_rate > 0.5"),
        openers=rows(read_sql("api/openers")),
        labels=rows(read_sql("api/labels")),
        packing=heatmap("packing"),
        waiting=heatmap("waiting"),
        reasons=rows(read_sql("api/reasons")),
        rejected=rows(read_sql("api/rejected")),
        variants=rows(read_sql("api/variants")) if workspace.config.variant_names[1:] else [],
        skipped=_skipped(workspace, rows),
        cards=cards,
        evaluation=evaluation and display(evaluation),
    )
    return ReportResult(
        page=out, images=totals["found"], final_captions=totals["final"], cards=len(cards)
    )


def _histogram(bins: list[Row]) -> Histogram | None:
    counts: dict[str, list[float]] = defaultdict(lambda: [0.0] * _BINS)
    for row in bins:
        counts[row["captioner"]][row["bin"]] = row["count"]
    shares = {name: [count / sum(each) for count in each] for name, each in counts.items()}
    return Histogram(float(bins[0]["low"]), float(bins[0]["step"]), shares) if bins else None


def _cards(workspace: Workspace, rows: Callable[..., list[Row]]) -> list[Row]:
    picks, texts = rows(read_sql("api/picks"), each=_EACH), defaultdict(list)
    ids = [pick["image_id"] for pick in picks]
    claims = read_claims(workspace.project, ids)

    def pieces(image_id: str, writer: str, text: str | None, pruned: str | None) -> list[Piece]:
        text = text or ""
        shown = mark(text[:_TEXT_CHARS], claims[image_id, writer], pruned, workspace.config.flags)
        return [*shown, Piece(" \N{HORIZONTAL ELLIPSIS}")] if text[_TEXT_CHARS:] else shown

    for row in rows(read_sql("api/texts"), ids=ids):
        id = row["image_id"]
        row["pieces"] = pieces(id, row["captioner"], row.pop("caption"), row.pop("pruned"))
        texts[id].append(row)
    shards, cards, room = {shard.key: shard for shard in workspace.shards()}, [], _CARD_BYTES
    for pick in picks:
        jpeg = _pixels(workspace, shards.get(pick["shard"]), id := pick["image_id"])
        source = pieces(id, SOURCE_TEXT, pick.pop("source_text"), pick.pop("source_pruned"))
        card = {
            **pick,
            "texts": texts[id],
            "source_text": source,
            "picture": jpeg and thumbnail(jpeg),
        }
        text = json.dumps(card)
        room -= len(text) + 4 * sum(map(text.count, "<>&'\"")) + 1500  # escapes, and markup
        room -= _PIECE_BYTES * (len(source) + sum(len(row["pieces"]) for row in texts[id]))
        if room < 0:
            break
        cards.append({**card, "places": json.loads(pick["places"])})
    return cards


def _skipped(workspace: Workspace, rows: Callable[..., list[Row]]) -> list[Row]:
    """For each condition, and for the exclusions: its counts, and examples with their values."""
    tallies, where = count_skipped(Graph(workspace)).tallies, workspace.conditions.where
    reads = {part.text: part.names for part in where.parts} if where else {}
    ids = [example.image_id for tally in tallies for example in tally.examples]
    found = {row["image_id"]: row for row in rows(read_sql("api/skipped"), ids=ids)} if ids else {}
    shards = {shard.key: shard for shard in workspace.shards()}

    def shown(example: Example, names: Collection[str]) -> Row:
        jpeg = _pixels(workspace, shards.get(example.shard), example.image_id)
        row = found.get(example.image_id, {})
        return {
            "key": example.key,
            "picture": jpeg and thumbnail(jpeg, _SKIPPED_SIDE),
            "columns": {name: row[name] for name in row if name.lower() in names and name != "key"},
        }

    return [
        {
            "tally": tally,
            "examples": [shown(e, reads.get(tally.condition or "", ())) for e in tally.examples],
        }
        for tally in tallies
    ]


def _pixels(workspace: Workspace, shard: Shard | None, image_id: str) -> bytes | None:
    """An image's resized JPEG, or None if it has gone since the tables were built."""
    if shard is None:
        return None
    try:
        with workspace.files.parquet(workspace.resized_file(shard)) as file:
            row = file.read(["image_id"])["image_id"].to_pylist().index(image_id)
            group, offset = divmod(row, RESIZED_GROUP_ROWS)
            return (file.read(["image"], group)["image"][offset].as_py() or {}).get("bytes")
    except OSError:
        return None
