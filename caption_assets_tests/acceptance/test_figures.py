"""The comparison with the docs. These are ordinary tests."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from caption_assets_tests.acceptance.figures import CPUS, PAGES, Figures, read_cells
from caption_assets_tests.support.data import ROOT

PAGE = """Some text | with a bar.

| | AVX2 | AVX-512 |
|---|---|---|
| Gain | **2.0** | 4.0 |
| Memory | 1,500 MB | |
| New | | |

| Model | Small | Large |
|---|---|---|
| Gain | 10% | 40% |
"""


@pytest.fixture
def pages(tmp_path):
    (page := tmp_path / "page.md").write_text(PAGE)
    return [page]


@pytest.mark.parametrize(
    ("cpu", "method", "arguments", "fails"),
    [
        ("AVX2", "at_least", ("Gain", "1.5"), False),
        ("AVX2", "at_least", ("Gain", "1.49"), True),
        ("AVX2", "at_least", ("Gain", "9.0"), False),
        ("AVX2", "at_least", ("Gain", "nan"), True),
        ("AVX2", "at_least", ("Gain", "-2.0"), True),
        ("AVX-512", "at_least", ("Gain", "2.0"), True),
        ("AVX2", "at_least", ("Gain", "20%", "Small"), False),
        ("AVX2", "at_least", ("Gain", "20%", "Large"), True),
        ("AVX2", "at_most", ("Memory", "2,000 MB"), False),
        ("AVX2", "at_most", ("Memory", "2,001 MB"), True),
        ("AVX2", "at_most", ("Memory", "9 GB"), True),
        ("AVX-512", "at_most", ("Memory", "1,500 MB"), False),
        ("AVX-512", "at_most", ("Memory", "2,001 MB"), True),
        ("AVX2", "at_least", ("New", "1.0"), True),
        ("AVX2", "show", ("Gain", "0.1"), False),
    ],
)
def test_only_a_figure_well_worse_than_its_cell_fails(pages, cpu, method, arguments, fails):
    getattr(figures := Figures(cpu, pages), method)(*arguments)
    assert len(figures.take_failures()) == fails
    assert ("FAILED" in figures.table()[1]) == fails


def test_a_figure_that_the_docs_lack_is_an_error(pages):
    with pytest.raises(AssertionError, match="0 cells for 'Loss'"):
        Figures("AVX2", pages).show("Loss", "1.0")


def test_recording_changes_only_the_measured_cells(pages):
    figures = Figures("AVX2", pages, recording=True)
    figures.at_least("Gain", "2.5")
    figures.at_least("New", "7 times")
    figures.show("Gain", "41%", "Large")
    figures.record()
    assert figures.take_failures() == []
    expected = PAGE.replace("**2.0**", "**2.5**").replace("New | |", "New | 7 times |")
    assert pages[0].read_text() == expected.replace("40%", "41%")


def test_a_fall_fails_its_test_after_all_its_figures_are_measured(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "def test_fall(figures):\n"
        "    figures.at_least('256M: C/B', '0.11')\n"
        "    figures.at_least('256M: C/A', '999')\n"
        "def test_rise(figures):\n"
        "    figures.at_least('500M: C/B', '99')\n"
    )
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", f"{__package__}.conftest"],
        env={**os.environ, "RECORD_FIGURES": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 1
    assert "FAILED test_it.py::test_fall" in ran.stdout
    assert "1 failed, 1 passed" in ran.stdout
    assert re.search(r"256M: C/B +0.11 +\d.*FAILED.*\n256M: C/A +999 +\d.* ok\n", ran.stdout)


def pattern(node):
    """Of a name in the source. What is computed there may be anything."""
    if isinstance(node, ast.JoinedStr):
        return "".join(map(pattern, node.values))
    return re.escape(node.value) if isinstance(node, ast.Constant) else ".+"


def named_figures():
    """The patterns of each one's row and column."""
    for file in set(Path(__file__).parent.glob("test_*.py")) - {Path(__file__)}:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Call) and re.fullmatch(r"figures\.\w+", ast.unparse(node.func)):
                column = [*node.args[2:], *(keyword.value for keyword in node.keywords)]
                default = "|".join([*CPUS, "Measured"])
                yield pattern(node.args[0]), pattern(column[0]) if column else default


def test_the_tests_and_the_docs_name_the_same_figures():
    cells, named = [(cell.row, cell.column) for cell in read_cells(PAGES)], set()
    for row, column in named_figures():
        found = {c for c in cells if re.fullmatch(row, c[0]) and re.fullmatch(column, c[1])}
        assert found, f"the docs have no {row} under {column}"
        named |= found
    measured = [cell for cell in cells if cell[1] in (*CPUS, "Measured")]
    assert measured
    assert [cell for cell in measured if cell not in named or cells.count(cell) > 1] == []


def test_the_readmes_figures_are_in_the_tables():
    quoted = [c.text for c in read_cells([ROOT / "README.md"]) if c.column == "Images/s"]
    assert quoted
    assert set(quoted) <= {cell.text for cell in read_cells(PAGES)}
