"""Building the DuckDB tables."""

import pytest

from caption_assets.project import Project
from caption_assets.steps.progress import Progress
from caption_assets.steps.workspace import Workspace
from caption_assets.tables import build
from caption_assets.tables.query import connect
from caption_assets.tables.write import TableWriter
from caption_assets_tests.support.machines import duckdb_sees

LIMITS = "select current_setting('threads'), parse_formatted_bytes(current_setting('memory_limit'))"


@pytest.mark.parametrize(
    ("cores", "memory", "threads"), [(2, 16, 2), (64, 512, 8), (192, 2048, 8), (192, 1, 3)]
)
def test_threads_and_memory_fit_each_other_and_the_machine(
    cli, judged, monkeypatch, cores, memory, threads
):
    judged({"a.jpg": ("An ant.", "A bee.")})
    duckdb_sees(monkeypatch, cores, memory)
    (cli.project / "captions.duckdb").unlink()
    seen = []

    def spy(database, *arguments):
        seen.append(database.sql(LIMITS).fetchall()[0])
        return TableWriter(database, *arguments)

    monkeypatch.setattr(build, "TableWriter", spy)
    build.build_tables(Workspace(project := Project.open(cli.project)), Progress())
    with connect(project) as reader:
        seen.append(reader.sql(LIMITS).fetchall()[0])
    assert seen[0][0] == threads
    assert all(used * 250e6 < limit <= memory << 30 for used, limit in seen)
