import pyarrow as pa

from caption_assets.pipeline.graph import Graph
from caption_assets.project import Project
from caption_assets.steps.workspace import Workspace
from caption_assets_tests.support import inline
from caption_assets_tests.support.projects import project


def test_each_check_fails_on_its_own_fault(tmp_path, photos, control, monkeypatch):
    (photos / "bee/0.jpg").write_bytes(b"junk")
    control.set(refuse="cat", truncate="bee")
    inline.run(folder := project(tmp_path / "project", photos, top="shard_size = 4"), monkeypatch)

    def failing():
        workspace = Workspace(Project.open(folder))
        return {
            (int(shard.key), step.label, check.name)
            for step in Graph(workspace)
            for check in step.checks()
            for shard in workspace.shards()
            if not check.run(shard)[0]
        }

    rates = {
        (1, "resize", "rejected_rate"),
        (1, "merge", "flagged_rate"),
        (2, "echo", "failed_rate"),
    }
    assert failing() == rates
    workspace = Workspace(Project.open(folder))
    for name in ("merged/000000.parquet", workspace.resized_file(workspace.shards()[0])):
        rows = workspace.files.read_table(name)
        doubled = pa.concat_tables([rows[:3], rows[:1]])
        workspace.files.write_table(name, doubled, workspace.files.footer(name))
    assert failing() - rates == {(0, "merge", "rows_reconcile"), (0, "resize", "rows_reconcile")}


def test_a_low_mean_score_fails_its_check(cli, judged):
    judged({f"{n}.jpg": ("A dog.", "A wrong dog." if n == 3 else "A dog.") for n in range(4)})
    workspace = Workspace(Project.open(cli.project))
    [check] = [check for check in Graph(workspace).merge.checks() if check.name == "mean_score"]
    assert [check.run(shard)[0] for shard in workspace.shards()] == [True, False]
