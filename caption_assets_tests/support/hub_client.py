"""Evaluates each line of its input. The Hub's clients take their address at import, and slowly."""

import importlib
import json
import sys
import time

import pytest

from caption_assets.cli.app import main
from caption_assets.models.locate import ModelName
from caption_assets.system.hub_retries import announcing_waits
from caption_assets_tests.support import inline, speed
from caption_assets_tests.support.sources import load


def command(*words):
    sys.argv = ["caption-assets", *words]
    with pytest.raises(SystemExit) as stop:
        main()
    return stop.value.code or 0


def texts(**settings):
    found = load("hf://datasets/owner/pets", **settings)
    assert not found.errors
    return {key: [member.label, member.source_text] for key, member in found.members.items()}


def model_folder():
    model = ModelName("hub", "owner/pets")
    version = model.resolve(print).version
    with announcing_waits(print):
        return model.fetch(version)


if __name__ == "__main__":
    inline.use(pytest.MonkeyPatch())
    importlib.import_module("dagster")
    speed.spare_fixed_costs()
    sleep, time.sleep = time.sleep, lambda seconds: sleep(min(seconds, 0.01))
    for line in sys.stdin:
        try:
            result = eval(line)
        except Exception as error:
            result = f"{type(error).__name__}: {error}"
        print(f"\nRESULT {json.dumps(result)}", flush=True)
