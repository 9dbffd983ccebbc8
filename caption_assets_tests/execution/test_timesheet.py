import pytest

from caption_assets.config.schema import CaptionerSettings
from caption_assets.execution.worker.timesheet import Timesheet


def test_a_look_is_split_evenly_and_decoding_by_length_and_nothing_is_lost():
    phases = {"data": 0, "vision": 0, "decode": 0}
    captioners = [
        CaptionerSettings(name=name, model="m", max_new_tokens=tokens)
        for name, tokens in (("short", 10), ("long", 30), ("idle", 99))
    ]
    sheet = Timesheet(captioners, lambda: phases, clock=lambda: sum(phases.values()))
    sheet.asked("short")
    sheet.asked("long")
    phases.update(data=2, vision=6, decode=4)
    assert sheet.answered("short", 10) == pytest.approx((4 + 1, 1))
    phases.update(decode=9)
    assert sheet.answered("long", 30) == pytest.approx((4 + 3 + 5, 1))
    sheet.asked("short")
    phases.update(vision=7)
    assert sheet.answered("short", None) == pytest.approx((1, 0))
