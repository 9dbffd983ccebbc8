"""`python -m caption_assets.execution.worker.preflight DEVICE [INT8_DTYPE]` loads no model.

Its last line is what a worker would refuse there, or empty. It takes no memory on a GPU, where
another run may be at work.
"""

import sys

from caption_assets.engine.kernels.config import choose_device, require_cuda
from caption_assets.engine.kernels.selector import KernelSelector
from caption_assets.errors import UsageError


def refusal(device: str, int8_dtype: str | None = None) -> str:
    try:
        if device == "cuda":
            require_cuda()
        if int8_dtype:
            KernelSelector(choose_device(device, int8_dtype)).choose("int8")
    except UsageError as error:
        return str(error)
    return ""


if __name__ == "__main__":
    print(f"\n{refusal(*sys.argv[1:])}")
