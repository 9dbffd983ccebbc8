"""Runs any model through transformers: the fallback, and the reference in tests.

transformers downloads kernels from the Hub, and runs them, if the `kernels` package is installed.
Its quantisers and its stand-ins for flash-attn do not all heed USE_HUB_KERNELS, so the package is
also hidden from this process before anything can look for it.
"""

import os
import sys

os.environ["USE_HUB_KERNELS"] = "NO"
if "transformers" not in sys.modules:
    sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]
