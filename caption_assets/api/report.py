"""One page on a project's captions, whose size does not grow with the dataset."""

import hashlib
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from caption_assets.api.pages import require_writable, thumbnail, write_page
from caption_assets.sql import read_sql
from caption_assets.steps.flags import FLAGS
from caption_assets.steps.workspace import Workspace
from caption_assets.store.schemas import RESIZED_GROUP_ROWS
from caption_assets.store.store import Shard
from caption_assets.tables.query import records

Row = dict[str, Any]
_EACH = 80  # cards of each kind
_CARD_BYTES = 7_500_000
_BINS, _CELLS = 30, 60


@dataclass(frozen=True)
class Histogram:
    low: float
    step: float
    shares: dict[str, list[float]]  # by captioner and bin

    @property
    def peak(self) -> float:
        return max(map(max, self.shares.values()))


def write_report(workspace: Workspace, out: Path) -> None:
    require_writable(out)

    def rows(sql: str, **parameters: object) -> list[Row]:
        return records(workspace.project, sql, **parameters)

    def heatmap(name: str) -> dict[str, list[Row]]:
        cells = rows(read_sql(f"api/{name}"), cells=_CELLS)
        return {k: list(group) for k, group in itertools.groupby(cells, lambda c: c["captioner"])}

    histogram = read_sql("api/histogram")
    write_page(
        out,
        "report.html",
        title=", ".join(workspace.sources),
        # Names the drafts that a browser keeps, without giving the project's path away.
        project=hashlib.sha256(os.fsencode(workspace.project.folder)).hexdigest()[:16],
        totals=rows(read_sql("api/totals"))[0],
        quality=rows("from quality join captioners using (captioner) order by rank"),
        flags=FLAGS,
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
        cards=_cards(workspace, rows),
    )


def _histogram(bins: list[Row]) -> Histogram | None:
    counts: dict[str, list[float]] = defaultdict(lambda: [0.0] * _BINS)
    for row in bins:
        counts[row["captioner"]][row["bin"]] = row["count"]
    shares = {name: [count / sum(each) for count in each] for name, each in counts.items()}
    return Histogram(float(bins[0]["low"]), float(bins[0]["step"]), shares) if bins else None


def _cards(workspace: Workspace, rows: Callable[..., list[Row]]) -> list[Row]:
    picks, texts = rows(read_sql("api/picks"), each=_EACH), defaultdict(list)
    for row in rows(read_sql("api/texts"), ids=[pick["image_id"] for pick in picks]):
        texts[row["image_id"]].append(row)
    shards, cards, room = {shard.key: shard for shard in workspace.shards()}, [], _CARD_BYTES
    for pick in picks:
        jpeg = _pixels(workspace, shards.get(pick["shard"]), pick["image_id"])
        card = {**pick, "texts": texts[pick["image_id"]], "picture": jpeg and thumbnail(jpeg)}
        text = json.dumps(card)
        room -= len(text) + 4 * sum(map(text.count, "<>&'\"")) + 1500  # escapes, and markup
        if room < 0:
            break
        cards.append({**card, "places": json.loads(pick["places"])})
    return cards


def _pixels(workspace: Workspace, shard: Shard | None, image_id: str) -> bytes | None:
    """None if they have gone since the tables were built."""
    if shard is None:
        return None
    try:
        with workspace.files.parquet(workspace.resized_file(shard)) as file:
            row = file.read(["image_id"])["image_id"].to_pylist().index(image_id)
            group, offset = divmod(row, RESIZED_GROUP_ROWS)
            return (file.read(["image"], group)["image"][offset].as_py() or {}).get("bytes")
    except OSError:
        return None
