"""Better defaults go into new projects, and under no stored caption."""

from caption_assets.api.configure import draft
from caption_assets.config.overrides import Overrides
from caption_assets.steps.workspace import Workspace
from caption_assets_tests.support import fakes


def test_new_projects_stop_the_loops_of_local_models(tmp_path, photos):
    def drafted(*models, **settings):
        return draft(tmp_path / "project", Overrides.parse([photos], models, settings))

    def stops(*models, **settings):
        return [each.stop_loops for each in drafted(*models, **settings).project.config.captioners]

    assert stops("smolvlm2-256m", fakes.MODEL) == [True, False]
    assert stops("smolvlm2-256m", stop_loops=False) == [False]
    assert stops("served", endpoint="http://127.0.0.1:9/v1") == [False]
    new = drafted("smolvlm2-256m")
    Workspace(new.project).store.save_spec("captions", {"model": "made by an earlier release"})
    Workspace(new.project).store.save_spec("captions", {"model": "later", "stop_loops": True})
    assert stops("smolvlm2-256m") == [False]
    new.project.config_file.write_text(new.text)
    assert stops("smolvlm2-500m") == [True]
