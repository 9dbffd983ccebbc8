"""Refuses what a worker would refuse at load, before any weights are fetched or ranks started."""

import functools

from caption_assets.config.schema import CaptionerSettings, Compute
from caption_assets.engine.requirements import OR_THE_CPU, require_quantize
from caption_assets.errors import UsageError
from caption_assets.execution.devices import Gpu, lay_out
from caption_assets.models.locate import ModelName
from caption_assets.models.options import effective
from caption_assets.system.processes import run_module

_ALL_IMAGES = 1 << 30  # so that every GPU gets a rank


def require_runnable(captioner: CaptionerSettings, model: ModelName, compute: Compute) -> None:
    """A cluster's nodes are out of reach here, so their workers check the rest."""
    if model.kind in ("plugin", "endpoint"):  # neither need use torch
        return
    int8 = captioner.quantize == "int8"
    if int8:  # unless this model or engine ignores it, which keeps it out of the fingerprint
        model_type = model.known_type() or model.resolve().model_type
        int8 = effective(captioner, model_type).quantize == "int8"
    if compute.launcher != "local":
        if int8:
            require_quantize("int8", _device_of_nodes(compute), captioner.dtype)
        return
    layout = lay_out(compute, _ALL_IMAGES)
    if int8:
        require_quantize("int8", layout.device, captioner.dtype)
        _ask_torch(layout.gpus, layout.device, captioner.dtype)
    elif layout.device == "cuda":
        _ask_torch(layout.gpus, "cuda")


def gpu_problem(compute: Compute) -> str | None:
    """Why torch cannot use the GPUs that a run here would take. None if it can, or takes none."""
    try:
        if gpus := lay_out(compute, _ALL_IMAGES).gpus:
            _ask_torch(gpus, "cuda")
    except UsageError as error:
        return str(error)
    return None


def _device_of_nodes(compute: Compute) -> str:
    by_default = compute.launcher == "slurm" and compute.gpus_per_node is None
    asked = compute.gpus_per_node or by_default or compute.slurm_asks_for_gpus
    return "cuda" if asked and compute.device == "auto" else compute.device


@functools.cache  # importing torch takes seconds. A refusal is not kept, as it may be mended
def _ask_torch(gpus: tuple[Gpu, ...], *arguments: str) -> None:
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in gpus)} if gpus else {}
    try:
        output = run_module(
            "caption_assets.execution.worker.preflight", *arguments, environment=visible
        )
        refusal = output.decode().splitlines()[-1]
    except ChildProcessError as error:  # a bad driver can crash it
        refusal = f"torch does not start: {error}. Check the driver, and reinstall torch."
        refusal += f" {OR_THE_CPU}" if gpus else ""
    if refusal and gpus:
        names = " and ".join(dict.fromkeys(gpu.name for gpu in gpus))
        raise UsageError(f"nvidia-smi shows {names}, but torch cannot use it. {refusal}")
    if refusal:
        raise UsageError(refusal)
