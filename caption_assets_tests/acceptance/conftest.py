import gc
import os

import psutil
import pytest

from caption_assets.system.heap import trim_heap
from caption_assets_tests.acceptance.figures import Figures

_FIGURES = pytest.StashKey[Figures]()


@pytest.fixture(scope="session")
def figures(pytestconfig):
    import torch

    # Those with bfloat16 have VNNI too. An older AVX-512 CPU is nearer to the other column.
    cpu = "AVX-512" if torch.cpu._is_avx512_bf16_supported() else "AVX2"
    pytestconfig.stash[_FIGURES] = Figures(cpu, recording=bool(os.environ.get("RECORD_FIGURES")))
    return pytestconfig.stash[_FIGURES]


@pytest.fixture(scope="module")
def two_cores():
    """Ratios depend on the count of cores, and the docs' are from two."""
    this = psutil.Process()
    allowed = this.cpu_affinity()
    this.cpu_affinity(allowed[: 2 * psutil.cpu_count() // psutil.cpu_count(logical=False)])
    yield
    this.cpu_affinity(allowed)


@pytest.fixture
def report(capfd):
    def show(text):
        with capfd.disabled():
            print(f"\n{text}")

    return show


def pytest_runtest_setup(item):
    """Frees the earlier tests' models, which cycles hold. Two large ones fill the memory."""
    if item.get_closest_marker("acceptance"):
        gc.collect()
        trim_heap()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A figure fails its test at the end, so that the test's other figures are measured too."""
    figures = item.config.stash.get(_FIGURES, None)
    try:
        yield
    finally:
        failures = figures.take_failures() if figures else []
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


def pytest_terminal_summary(terminalreporter, config):
    if figures := config.stash.get(_FIGURES, None):
        terminalreporter.section("figures")
        terminalreporter.line("\n".join(figures.table()))
        if figures.recording:
            figures.record()
            terminalreporter.line("These are written into the docs; `git diff docs` shows them.")
