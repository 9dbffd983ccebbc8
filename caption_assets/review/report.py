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

from caption_assets.review.pages import require_writable, thumbnail, write_page
from caption_assets.stages.flags import FLAGS
from caption_assets.stages.recipe import Recipe
from caption_assets.stages.sql import read_sql
from caption_assets.stages.tables.query import records
from caption_assets.store.schemas import RESIZED_GROUP_ROWS
from caption_assets.store.store import Shard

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


def write_report(recipe: Recipe, out: Path) -> None:
    require_writable(out)

    def rows(sql: str, **parameters: object) -> list[Row]:
        return records(recipe.project, sql, **parameters)

    def heatmap(name: str) -> dict[str, list[Row]]:
        cells = rows(read_sql(name, __package__), cells=_CELLS)
        return {k: list(group) for k, group in itertools.groupby(cells, lambda c: c["captioner"])}

    histogram = read_sql("histogram", __package__)
    write_page(
        out,
        "report.html",
        title=", ".join(recipe.sources),
        # Names the drafts that a browser keeps, without giving the project's path away.
        project=hashlib.sha256(os.fsencode(recipe.project.folder)).hexdigest()[:16],
        totals=rows(read_sql("totals", __package__))[0],
        quality=rows("from quality join captioners using (captioner) order by rank"),
        flags=FLAGS,
        threshold=recipe.config.flags.mismatch_below,
        lengths=_histogram(rows(histogram, bins=_BINS, scores=False)),
        scores=_histogram(rows(histogram, bins=_BINS, scores=True)),
        wins=rows("from win_rates where (win_rate, captioner) > (0.5, against) or win_rate > 0.5"),
        openers=rows(read_sql("openers", __package__)),
        labels=rows(read_sql("labels", __package__)),
        packing=heatmap("packing"),
        waiting=heatmap("waiting"),
        reasons=rows(read_sql("reasons", __package__)),
        rejected=rows(read_sql("rejected", __package__)),
        cards=_cards(recipe, rows),
    )


def _histogram(bins: list[Row]) -> Histogram | None:
    counts: dict[str, list[float]] = defaultdict(lambda: [0.0] * _BINS)
    for row in bins:
        counts[row["captioner"]][row["bin"]] = row["count"]
    shares = {name: [count / sum(each) for count in each] for name, each in counts.items()}
    return Histogram(float(bins[0]["low"]), float(bins[0]["step"]), shares) if bins else None


def _cards(recipe: Recipe, rows: Callable[..., list[Row]]) -> list[Row]:
    picks, texts = rows(read_sql("picks", __package__), each=_EACH), defaultdict(list)
    for row in rows(read_sql("texts", __package__), ids=[pick["image_id"] for pick in picks]):
        texts[row["image_id"]].append(row)
    shards, cards, room = {shard.key: shard for shard in recipe.shards()}, [], _CARD_BYTES
    for pick in picks:
        jpeg = _pixels(recipe, shards.get(pick["shard"]), pick["image_id"])
        card = {**pick, "texts": texts[pick["image_id"]], "picture": jpeg and thumbnail(jpeg)}
        text = json.dumps(card)
        room -= len(text) + 4 * sum(map(text.count, "<>&'\"")) + 1500  # escapes, and markup
        if room < 0:
            break
        cards.append({**card, "places": json.loads(pick["places"])})
    return cards


def _pixels(recipe: Recipe, shard: Shard | None, image_id: str) -> bytes | None:
    """None if they have gone since the tables were built."""
    if shard is None:
        return None
    try:
        with recipe.files.parquet(recipe.resized_file(shard)) as file:
            row = file.read(["image_id"])["image_id"].to_pylist().index(image_id)
            group, offset = divmod(row, RESIZED_GROUP_ROWS)
            return (file.read(["image"], group)["image"][offset].as_py() or {}).get("bytes")
    except OSError:
        return None
