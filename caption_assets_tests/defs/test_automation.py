"""Ticks of the schedule and sensors, on a real instance."""

import dagster as dg
import pytest
from dagster._core.test_utils import create_run_for_test

from caption_assets.defs import serve
from caption_assets.defs.definitions import build_definitions
from caption_assets.defs.instance import AUTOMATIC_TAG, open_instance
from caption_assets.defs.planning import range_tags
from caption_assets.project import Project
from caption_assets_tests.support import inline
from caption_assets_tests.support.catalog import shown
from caption_assets_tests.support.pictures import write_photos
from caption_assets_tests.support.projects import project

SCHEDULE = """[compute]
shards_per_run = 3
max_attempts = 1
[schedule]
cron = "0 2 * * *"
watch = true
settle_seconds = 0
"""


class Ticks:
    def __init__(self, folder):
        self.folder = folder
        self.instance = open_instance(Project.open(folder))
        self._cursors = {}

    def definitions(self):
        return build_definitions(Project.open(self.folder))

    def scan(self, request):
        job = self.definitions().resolve_job_def("scan")
        job.execute_in_process(request.run_config, instance=self.instance, tags=request.tags)

    def schedule(self):
        schedule = self.definitions().resolve_schedule_def("scheduled_backfill")
        [request] = schedule.evaluate_tick(self._context(dg.build_schedule_context)).run_requests
        self.scan(request)

    def sensor(self, name):
        context = self._context(dg.build_sensor_context, cursor=self._cursors.get(name))
        result = self.definitions().resolve_sensor_def(name).evaluate_tick(context)
        self._cursors[name] = result.cursor
        return result.run_requests

    def launched(self):
        requests = self.sensor("launch_missing")
        assert all(AUTOMATIC_TAG in request.tags for request in requests)
        return [tuple(int(r.tags[tag]) for tag in range_tags("", "")) for r in requests]

    def _context(self, build, **options):
        return build(instance=self.instance, **options)


@pytest.fixture
def ticks(tmp_path, photos, control):
    with (made := Ticks(project(tmp_path / "project", photos, more=SCHEDULE))).instance:
        yield made


def test_a_tick_launches_ranges_once_and_never_what_is_in_flight(ticks):
    assert ticks.launched() == []
    ticks.schedule()
    assert ticks.launched() == [(0, 2), (3, 3)]
    assert ticks.launched() == []
    run = create_run_for_test(ticks.instance, tags={"dagster/partition": "000001"})
    ticks.schedule()
    assert ticks.launched() == [(0, 0), (2, 3)]
    assert ticks.launched() == []
    ticks.instance.report_run_canceled(run)
    assert [ticks.launched(), ticks.launched()] == [[(1, 1)], []]


def test_a_tick_launches_what_is_stale_and_leaves_what_is_spent(
    ticks, photos, control, monkeypatch
):
    control.set(refuse="cat")
    inline.run(ticks.folder, monkeypatch)
    ticks.schedule()
    assert ticks.launched() == []
    project(ticks.folder, photos, more=SCHEDULE.replace("max_attempts = 1", ""))
    ticks.schedule()
    assert ticks.launched() == [(2, 3)]
    project(ticks.folder, photos, "another prompt", SCHEDULE)
    ticks.schedule()
    assert ticks.launched() == [(0, 2), (3, 3)]


def test_the_sensor_scans_when_a_shard_has_gathered(ticks, photos):
    ticks.scan(*ticks.sensor("new_files"))
    assert ticks.launched() == [(0, 2), (3, 3)]
    create_run_for_test(ticks.instance, tags=range_tags("000000", "000003"))
    write_photos(photos, "dog/0.jpg", "dog/1.jpg")
    assert not ticks.sensor("new_files")
    write_photos(photos, "dog/2.jpg")
    ticks.scan(*ticks.sensor("new_files"))
    assert ticks.launched() == [(4, 4)]
    assert not ticks.sensor("new_files")


def test_nothing_runs_by_itself_unless_it_is_asked_for(tmp_path, photos):
    definitions = build_definitions(Project.open(project(tmp_path / "project", photos)))
    assert not definitions.schedules
    assert not definitions.sensors


@pytest.mark.parametrize("cron", ["nightly", "99 * * * *"])
def test_a_wrong_cron_is_refused_and_not_saved(cli, photos, cron):
    project(cli.project, photos)
    assert '"0 2 * * *"' in cli("ui", "--cron", cron, code=2).err
    assert cron not in (cli.project / "captions.toml").read_text()


def test_ui_takes_the_flags_of_run_and_scans_before_it_serves(
    cli, photos, server, port, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(serve, "_start", interrupt)
    flags = ["--endpoint", server.url, "--model", "served", "--shard-size", 6, "--port", port]
    cli("ui", photos, *flags)
    opened = Project.open(cli.project)
    assert opened.config.captioners[0].endpoint == server.url
    with open_instance(opened) as instance:
        assert (shown(instance, "raw_shards"), shown(instance, "captions/served")) == ("MM", "..")
    photos.rename(photos.with_name("away"))
    assert "The scan failed" in cli("ui", "--port", port).out
