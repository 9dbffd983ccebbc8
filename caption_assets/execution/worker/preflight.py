"""Checks that need torch and no weights, for a process that imports no torch.

    python -m caption_assets.execution.worker.preflight DEVICE [QUANTIZE [DTYPE]]
    python -m caption_assets.execution.worker.preflight model FOLDER [here] < settings.json

Its last line is what a worker would refuse, or empty. It takes no memory on a GPU, where another
run may be at work.
"""

import sys

import torch

from caption_assets.config.schema import CaptionerSettings
from caption_assets.engine.kernels.config import choose_device, require_cuda
from caption_assets.engine.kernels.selector import KernelSelector
from caption_assets.engine.requirements import require_fp8
from caption_assets.errors import UsageError, describe


def require_device(device: str, quantize: str = "none", dtype: str = "auto") -> None:
    if device == "cuda":
        require_cuda()
    if quantize == "fp8":
        for gpu in range(torch.cuda.device_count()):
            require_fp8(torch.cuda.get_device_name(gpu), torch.cuda.get_device_capability(gpu))
    elif quantize == "int8":
        KernelSelector(choose_device(device, dtype)).choose(quantize)


def require_model(folder: str, settings: CaptionerSettings, here: bool) -> None:
    """That the fallback can run it. Unless it is to run `here`, packages are not looked for."""
    from caption_assets.backends.fallback.inputs import open_preprocessor
    from caption_assets.backends.fallback.loading import require_quantizer

    require_quantizer(folder, packages=here)
    open_preprocessor(folder, settings).require_settings(settings)


def refusal(check: str, *arguments: str) -> str:
    try:
        if check == "model":
            settings = CaptionerSettings.model_validate_json(sys.stdin.buffer.read())
            require_model(arguments[0], settings, "here" in arguments[1:])
        else:
            require_device(check, *arguments)
    except UsageError as error:
        return describe(error)
    return ""


if __name__ == "__main__":
    print(f"\n{refusal(*sys.argv[1:])}")
