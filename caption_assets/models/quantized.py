"""What transformers needs for each kind of quantised checkpoint. Imports no torch."""

import importlib.util
from typing import Any

from caption_assets.errors import UsageError

# Expanded to the dtype at load. transformers has kernels for the first four only on the Hub. The
# last would expand itself in the first forward pass, but `generate` runs the tower before that.
EXPANDED = frozenset({"fp8", "mxfp8", "mxfp4", "metal", "compressed-tensors"})
_HUB_KERNELS_ONLY = frozenset({"eetq", "nvfp4"})
# By module. All need accelerate too, and for the rarer methods transformers names the package.
_MODULES = {
    "bitsandbytes": ("bitsandbytes",),
    "compressed-tensors": ("compressed_tensors",),
    "awq": ("gptqmodel",),
    "gptq": ("gptqmodel", "optimum"),
    "auto-round": ("auto_round",),
    "torchao": ("torchao",),
    "hqq": ("hqq",),
}


def quant_method(config: dict[str, Any]) -> str | None:
    """From a config.json. None if the weights are not quantised."""
    parts = (config, config.get("text_config") or {})
    found = next(filter(None, (part.get("quantization_config") for part in parts)), None)
    if not found:
        return None
    if found.get("load_in_4bit") or found.get("load_in_8bit"):
        return "bitsandbytes"
    return str(found.get("quant_method") or "an unnamed method")


def require_method(name: str, method: str, *, packages: bool) -> None:
    """With `packages`, also that this machine has what the method needs."""
    if method in _HUB_KERNELS_ONLY:
        raise UsageError(
            f"{name} is quantised with {method}, which runs only with kernels that are downloaded "
            "from the Hub. Choose another checkpoint, or serve this one and use --endpoint."
        )
    modules = ("accelerate", *_MODULES.get(method, ())) if packages else ()
    if missing := [
        each.replace("_", "-") for each in modules if not importlib.util.find_spec(each)
    ]:
        raise UsageError(
            f"{name} is quantised with {method}, which needs {' and '.join(missing)}. "
            f"Run `pip install {' '.join(missing)}`, or choose an unquantised checkpoint."
        )
