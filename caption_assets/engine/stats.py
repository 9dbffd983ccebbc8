"""Where a captioner's time and batch space went."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

PHASES = ("data", "vision", "prefill", "decode")


@dataclass
class Stats:
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    pictures: int = 0  # that went through the native engine's vision tower
    prefill_tokens: int = 0  # computed, padding included
    padding_tokens: int = 0
    decode_rows: int = 0  # computed, idle ones included
    idle_rows: int = 0  # computed for no running sequence
    flops: float = 0.0  # useful ones; 0 where the captioner cannot count them
    synchronize: Callable[[], None] | None = None

    def reset(self, synchronize: Callable[[], None] | None = None) -> None:
        """With `synchronize`, each phase waits for the device, which makes the split exact."""
        vars(self).update(vars(Stats(synchronize=synchronize)))

    def clock(self) -> float:
        if self.synchronize:
            self.synchronize()
        return time.perf_counter()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = self.clock()
        try:
            yield
        finally:
            self.seconds[name] += self.clock() - start
