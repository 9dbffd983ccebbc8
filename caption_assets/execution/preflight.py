"""Refuses what a worker would refuse at load, before any weights are fetched or ranks started."""

import functools
from pathlib import Path

from caption_assets.config.schema import CaptionerSettings, Compute, VerifierSettings
from caption_assets.engine.requirements import OR_THE_CPU, require_quantize
from caption_assets.errors import Unavailable, UsageError
from caption_assets.execution.devices import Gpu, lay_out
from caption_assets.models.catalog import (
    FAMILIES,
    MOONDREAM,
    model_type,
    preset_of,
    read_chat_template,
    read_config,
)
from caption_assets.models.locate import ModelName
from caption_assets.models.options import ScorerSettings, choose_engine, effective
from caption_assets.models.quantized import quant_method, require_method
from caption_assets.system.processes import run_module

_ALL_IMAGES = 1 << 30  # so that every GPU gets a rank
_CHECKER = "caption_assets.execution.worker.preflight"


def require_runnable(captioner: CaptionerSettings, model: ModelName, compute: Compute) -> None:
    """A cluster's nodes are out of reach here, so their workers check the rest."""
    if model.kind in ("plugin", "endpoint"):  # neither need use torch
        return
    quantize = captioner.quantize
    if quantize != "none":  # this model or engine may ignore it, and so does the fingerprint then
        quantize = effective(captioner, model.known_type() or model.resolve().model_type).quantize
    local = compute.launcher == "local"
    layout = lay_out(compute, _ALL_IMAGES) if local else None
    if quantize != "none":
        device = layout.device if layout else _device_of_nodes(compute)
        require_quantize(quantize, device, captioner.dtype)
    if not model.is_missing():  # which fetching it reports
        _require_model(captioner, model, local)
    if layout and quantize == "int8":
        _ask_torch(layout.gpus, layout.device, quantize, captioner.dtype)
    elif layout and layout.device == "cuda":
        _ask_torch(layout.gpus, "cuda", *([quantize] if quantize == "fp8" else []))


def _require_model(captioner: CaptionerSettings, model: ModelName, local: bool) -> None:
    """By its small files. A preset is known to run, and needs none of them."""
    folder = None
    if model.kind == "hub" and (preset := preset_of(model.name)):
        kind = preset.model_type
    else:
        try:
            kind = model_type(folder := model.fetch_small_files())
        except (UsageError, Unavailable):
            if not model.pinned:
                raise
            return  # there may be no work for it. If there is, fetching it says the same
    if isinstance(captioner, ScorerSettings):
        if kind != "siglip":
            raise UsageError(
                f"{captioner.model} is no SigLIP model, so it cannot score. "
                "Correct `model` under [score], or use --no-score."
            )
        return
    if kind in FAMILIES and captioner.image and not FAMILIES[kind].sees_images:
        fix = "Set image = false for it."
        if isinstance(captioner, VerifierSettings):
            fix = "Name a model that sees pictures in verify_with."
        raise UsageError(f"{captioner.model} reads only text. {fix}")
    try:
        native = folder is None or choose_engine(folder, captioner) == "native"
        if (native or kind == MOONDREAM) and not captioner.image and FAMILIES[kind].needs_images:
            raise UsageError(f"{captioner.model} needs a picture. Remove image = false.")
        if folder is None or kind == MOONDREAM:
            return
        if native:
            read_chat_template(folder)
            return
        if method := quant_method(read_config(folder)):
            require_method(captioner.model, method, packages=local)
        # With its weights at hand, a worker says the same as soon.
        if not any(file.suffix in (".safetensors", ".bin") for file in folder.iterdir()):
            _ask_transformers(folder, effective(captioner, kind), local)
    except UsageError as error:  # the user knows it by its name, not by its place in a cache
        raise UsageError(str(error).replace(str(folder), captioner.model)) from None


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
        output = run_module(_CHECKER, *arguments, environment=visible)
        refusal = output.decode().splitlines()[-1]
    except ChildProcessError as error:  # a bad driver can crash it
        refusal = f"torch does not start: {error}. Check the driver, and reinstall torch."
        refusal += f" {OR_THE_CPU}" if gpus else ""
    if refusal and gpus:
        names = " and ".join(dict.fromkeys(gpu.name for gpu in gpus))
        raise UsageError(f"nvidia-smi shows {names}, but torch cannot use it. {refusal}")
    if refusal:
        raise UsageError(refusal)


@functools.cache
def _ask_transformers(folder: Path, settings: CaptionerSettings, local: bool) -> None:
    arguments = ["model", str(folder), *(["here"] if local else [])]
    try:
        output = run_module(_CHECKER, *arguments, input=settings.model_dump_json().encode())
    except ChildProcessError as error:
        raise UsageError(f"transformers cannot read {folder}: {error}.") from None
    if refusal := output.decode().splitlines()[-1]:
        raise UsageError(refusal)
