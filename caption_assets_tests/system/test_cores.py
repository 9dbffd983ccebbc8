from caption_assets.system.processes import compute_cores, usable_cores


def test_the_cores_are_those_that_loky_allows(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    assert (usable_cores(), compute_cores()) == (1, 1)
