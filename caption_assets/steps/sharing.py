"""Which captioners one loaded model can serve, so that it looks at each picture once."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from caption_assets.backends.base import PER_REQUEST
from caption_assets.config.schema import CaptionerSettings
from caption_assets.errors import Unavailable, UsageError
from caption_assets.steps.workspace import Workspace
from caption_assets.store.fingerprints import Spec


class _Use(NamedTuple):
    """How a captioner uses its model."""

    at_load: dict[str, Any]  # the pinned weights, and the settings that loading settles
    specs: list[Spec | None]  # of its captions, by source


def sharing_a_model(
    workspace: Workspace,
    captioner: CaptionerSettings,
    others: Iterable[CaptionerSettings],
    note: Callable[[str], None],
) -> list[CaptionerSettings]:
    """The captioner, with those of the others that can run in its launch."""
    if (use := _use(workspace, captioner, note)) is None:
        return [captioner]
    together, specs = [captioner], [use.specs]
    for other in others:
        theirs = _use(workspace, other, note)
        # Equal specs mean one folder in the store. The later captioner finds its work done there.
        if theirs and theirs.at_load == use.at_load and theirs.specs not in specs:
            together.append(other)
            specs.append(theirs.specs)
    return together


def _use(
    workspace: Workspace, captioner: CaptionerSettings, note: Callable[[str], None]
) -> _Use | None:
    """None for a plug-in or an endpoint, and for a model that its own run will report missing."""
    with contextlib.suppress(UsageError, Unavailable, OSError):
        model = workspace.model(captioner)
        if model.kind == "plugin" and workspace.is_trial:  # `try` loads it once for its prompts
            specs = [workspace.spec(captioner, source) for source in workspace.sources]
            return _Use(captioner.model_dump(exclude={"name", "prompt"}), specs)
        if model.kind in ("hub", "folder") and not model.is_missing():
            pin = workspace.pinned(captioner) or workspace.pin(captioner, note)
            settings = workspace.effective(captioner, pin.model_type)
            at_load = settings.model_dump(exclude={*PER_REQUEST, "revision"})
            specs = [workspace.spec(captioner, source) for source in workspace.sources]
            return _Use(at_load | {"model": pin.version}, specs)
    return None
