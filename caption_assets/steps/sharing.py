"""Which steps one loaded model can serve, so that it looks at each picture once."""

import contextlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from caption_assets.backends.base import PER_REQUEST
from caption_assets.errors import Unavailable, UsageError
from caption_assets.store.fingerprints import Spec

if TYPE_CHECKING:
    from caption_assets.steps.requests import RequestStep

S = TypeVar("S", bound="RequestStep")


class _Use(NamedTuple):
    """How a step uses its model."""

    at_load: dict[str, Any]  # the pinned weights, and the settings that loading settles
    specs: list[Spec | None]  # of its results, by source


def sharing_a_model(step: S, others: Iterable[S], note: Callable[[str], None]) -> list[S]:
    """The step, with those of the others that can run in its launch."""
    if (use := _use(step, note)) is None:
        return [step]
    together, specs = [step], [use.specs]
    for other in others:
        theirs = _use(other, note)
        # Equal specs mean one folder in the store. The later step finds its work done there.
        if theirs and theirs.at_load == use.at_load and theirs.specs not in specs:
            together.append(other)
            specs.append(theirs.specs)
    return together


def _use(step: "RequestStep", note: Callable[[str], None]) -> _Use | None:
    """None for a plug-in or an endpoint, and for a model that its own run will report missing."""
    workspace, asks = step.workspace, step.asks
    with contextlib.suppress(UsageError, Unavailable, OSError):
        model = workspace.model(asks)
        if model.kind == "plugin" and workspace.is_trial:  # `try` loads it once for its prompts
            at_load = asks.model_dump(exclude={"name", "prompt"})
        elif model.kind in ("hub", "folder") and not model.is_missing():
            pin = workspace.pinned(asks) or workspace.pin(asks, note)
            settings = workspace.effective(asks, pin.model_type)
            at_load = settings.model_dump(exclude={*PER_REQUEST, "revision"})
            at_load["model"] = pin.version
        else:
            return None
        return _Use(at_load, [step.spec(source) for source in workspace.sources])
    return None
