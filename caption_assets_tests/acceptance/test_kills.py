import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import pytest

from caption_assets.execution.worker.committer import INTERVAL_SECONDS
from caption_assets_tests.support import fakes
from caption_assets_tests.support.commands import Cli
from caption_assets_tests.support.kills import survive

pytestmark = pytest.mark.acceptance
KILLS, IMAGES = 100, 1000


def survive_apart(folder, kills, images, seed):
    """In a process of its own, as it changes the environment."""
    (folder / "control").mkdir(parents=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(fakes.VARIABLE, str(folder / "control"))
        cli, control = Cli(folder / "project", None), fakes.Control(folder / "control")
        return survive(cli, control, patch, kills, images, seed)


def test_100_kills_change_nothing(tmp_path, figures):
    # In two halves side by side: most of the time goes to restarts, which use one core.
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        halves = [
            pool.submit(survive_apart, tmp_path / str(seed), KILLS // 2, IMAGES, seed)
            for seed in range(2)
        ]
        done, lost = zip(*(half.result() for half in halves), strict=True)
    figures.show("The most finished work that one of 100 SIGKILLs cost", f"{max(lost):.1f} s")
    assert sum(done, Counter()).total() == KILLS
    assert max(lost) <= 5 * INTERVAL_SECONDS
