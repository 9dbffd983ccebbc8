"""The project's own Dagster instance."""

import pytest

from caption_assets.defs.instance import open_instance
from caption_assets.project import Project
from caption_assets_tests.support import inline
from caption_assets_tests.support.projects import project


@pytest.mark.parametrize("name", ["photos [2024]", "My%20Photos", "what?", "a#b it's *"])
def test_any_folder_has_its_settings_and_its_own_history(tmp_path, photos, name):
    folder = project(tmp_path / "parent" / name, photos)
    with open_instance(Project.open(folder)) as instance:
        assert not instance.telemetry_enabled
        assert instance.get_concurrency_config().pool_config.default_pool_limit == 1
        instance.add_dynamic_partitions("shards", ["000000"])
    assert [path.name for path in folder.parent.iterdir()] == [name]
    with open_instance(Project.open(folder.rename(tmp_path / "plain"))) as instance:
        assert instance.get_dynamic_partitions("shards") == ["000000"]


def test_the_cli_runs_in_a_folder_whose_name_looks_like_a_url(
    cli, echo_flags, tmp_path, monkeypatch
):
    inline.use(monkeypatch)
    cli.project = tmp_path / "parent" / "it's [2024], My%20Photos? a#b"
    cli("run", *echo_flags, "--limit", 2)
    assert len(cli.sql("from final_captions")) == 2
    assert list(cli.project.parent.iterdir()) == [cli.project]
