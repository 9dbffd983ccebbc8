"""How ranks share work, with a captioner that only waits."""

from collections import Counter

import pytest

from caption_assets_tests.support.pictures import write_photos
from caption_assets_tests.support.projects import project

pytestmark = pytest.mark.acceptance
DELAY = 0.1
EACH = 200  # images for each rank


def test_eight_ranks_are_eight_times_one_and_a_slow_one_holds_up_none(
    cli, control, tmp_path, figures
):
    def rate(name, ranks, **rules):
        """From when all have loaded to the last result."""
        count = EACH * ranks
        source = write_photos(tmp_path / f"in{ranks}", *(f"a/{n}.jpg" for n in range(count)))
        cli.project = project(tmp_path / name, source, top="shard_size = 500")
        control.set(delay=DELAY, gather=ranks, **rules)
        cli("run", "--workers", ranks)
        control.take("loads")
        calls = control.take("calls")
        assert len(calls) == count
        times = [call["time"] for call in calls]
        return count / (max(times) - min(times) + DELAY), Counter(call["pid"] for call in calls)

    one, eight = rate("one", 1)[0], rate("eight", 8)[0]
    uneven, shares = rate("uneven", 8, slow_rank=3)
    figures.at_least("8 ranks against 1, with a captioner that only waits", f"{eight / one:.1f}")
    figures.at_least("The same with one at half speed, of a possible 7.5", f"{uneven / one:.1f}")
    assert min(shares.values()) < 0.6 * max(shares.values())
