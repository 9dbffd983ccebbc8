"""Compares what a test measures with the tables in the docs, where each figure stands once.

    figures.at_least("256M: C/B", f"{ratio:.2f}")

names the row `| 256M: C/B | 1.42 | ... |`, and gives the figure as its cell would hold it.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from caption_assets_tests.support.data import ROOT

PAGES = [
    ROOT / f"docs/{name}.md"
    for name in (
        *("performance", "quality", "quantization", "structured", "variants", "filtering"),
        *("verify", "evaluate", "review"),
    )
]
CPUS = ("AVX2", "AVX-512")  # a table may have a column for each
WORST = 0.75  # of the documented figure; a cost may rise to its inverse
_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")


@dataclass(frozen=True)
class Cell:
    page: Path
    line: int
    index: int
    row: str
    column: str
    text: str


@dataclass(frozen=True)
class Reading:
    name: str
    cell: Cell  # where it is recorded
    measured: str
    documented: str
    verdict: str  # "" for one that is only shown


def read_cells(pages):
    """Each cell of each table, under its row's first cell and its column's title."""
    for page in pages:
        titles = None
        for number, line in enumerate(page.read_text().split("\n")):
            texts = [text.strip(" *") for text in line.split("|")[1:-1]]
            if not line.startswith("|"):
                titles = None
            elif titles is None:
                titles = texts
            elif not line.startswith("|-"):
                for index, (title, text) in enumerate(zip(titles[1:], texts[1:], strict=False), 1):
                    yield Cell(page, number, index, texts[0], title, text)


class Figures:
    """Without `column`, a figure is in the column of this CPU, or in "Measured"."""

    def __init__(self, cpu, pages=PAGES, recording=False):
        self.readings = []
        self.recording = recording
        self._cpu = cpu
        self._pages = pages
        self._failures = []

    def at_least(self, row, measured, column=None):
        """A ratio or a share, of which more is better."""
        self._add(row, measured, column, lambda new, old: new >= old * WORST)

    def at_most(self, row, measured, column=None):
        """A cost: a ratio, a share or memory."""
        self._add(row, measured, column, lambda new, old: new * WORST <= old)

    def show(self, row, measured, column=None):
        """Seconds and rates, which say as much about the machine as about the code."""
        self._add(row, measured, column, None)

    def take_failures(self):
        failures, self._failures = self._failures, []
        return failures

    def table(self):
        rows = [("Figure", f"Measured ({self._cpu})", "Documented", "")]
        rows += [(r.name, r.measured, r.documented, r.verdict) for r in self.readings]
        widths = [max(map(len, texts)) for texts in zip(*rows, strict=True)]
        return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]

    def record(self):
        """Writes each reading into its cell."""
        for reading in self.readings:
            cell = self._cell(reading.cell.row, [reading.cell.column])  # the page may have changed
            lines = cell.page.read_text().split("\n")
            texts = lines[cell.line].split("|")
            bold = "**" * ("**" in texts[cell.index + 1])
            texts[cell.index + 1] = f" {bold}{reading.measured}{bold} "
            lines[cell.line] = "|".join(texts)
            cell.page.write_text("\n".join(lines))

    def _cell(self, row, columns):
        found = [c for c in read_cells(self._pages) if c.row == row and c.column in columns]
        assert len(found) == 1, f"the docs have {len(found)} cells for {row!r} under {columns}"
        return found[0]

    def _add(self, row, measured, column, holds):
        cell = source = self._cell(row, [column] if column else [self._cpu, "Measured"])
        if not cell.text and cell.column in CPUS:
            source = self._cell(row, set(CPUS) - {self._cpu})
        documented = source.text + f" ({source.column})" * bool(source.text and source != cell)
        name = f"{row}: {column}" if column else row
        if holds is None:
            verdict = ""
        elif not source.text:
            verdict = "new" if self.recording else "FAILED: not documented; use RECORD=1"
        elif _NUMBER.sub("#", measured) != _NUMBER.sub("#", source.text):
            verdict = "FAILED: no number in the docs' unit"
        else:
            verdict = "ok" if holds(_number(measured), _number(source.text)) else "FAILED: worse"
        self.readings.append(Reading(name, cell, measured, documented, verdict))
        if verdict.startswith("FAILED"):
            self._failures.append(f"{name} is {measured}, documented as {documented!r}. {verdict}")


def _number(text):
    return float(_NUMBER.search(text)[0].replace(",", ""))
