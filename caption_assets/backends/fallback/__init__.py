"""Runs any model through transformers: the fallback, and the reference in tests.

transformers, bitsandbytes and gptqmodel download GPU and CPU kernels from the Hub, and run them,
whenever the `kernels` package is installed. Some of their paths heed no switch, so the package is
hidden from this process before they can look for it.
"""

import sys

if "transformers" not in sys.modules:
    sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]
