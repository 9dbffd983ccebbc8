"""One decode step: directly, or through fixed buffers that a CUDA graph can replay."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from caption_assets.engine.kernels.paged_attention import decode_attention
from caption_assets.engine.kv_cache import KVCache
from caption_assets.engine.model import Model

Row = list[int]  # a token, its place in the sequence, its rotary position, and the block table
_SPAN_STEP = 64


class EagerDecode:
    def __init__(self, model: Model, cache: KVCache) -> None:
        self.cache = cache
        self._model = model

    def width(self, rows: int) -> int:
        """How many rows are computed for this many sequences."""
        return rows

    def __call__(self, rows: list[Row], picked: Tensor | None = None) -> Tensor:
        """Each row's next logits. The first rows go on by one token each, from `picked`."""
        return self._step(*self._send(rows, picked))

    def _send(self, rows: list[Row], picked: Tensor | None) -> tuple[Tensor, int]:
        """The rows on the device, and the most tokens that one attends to."""
        longest = max(map(len, rows))
        padded = np.array([row + [0] * (longest - len(row)) for row in rows], np.int64)
        if picked is not None:
            padded[: len(picked), 1:3] += 1
        inputs = self.cache.kernels.send(torch.from_numpy(padded))
        if picked is not None:
            inputs[: len(picked), 0] = picked.clamp(min=0)  # an overflow is no token
        return inputs, int(padded[:, 1].max()) + 1

    def _step(self, inputs: Tensor, span: int) -> Tensor:
        decoder = self._model.decoder
        attention = decode_attention(self.cache, inputs[:, 3:], inputs[:, 1], span)
        return decoder(decoder.embed(inputs[:, 0]), inputs[:, 2:3], attention)


class StaticDecode(EagerDecode):
    """Rounds rows and span up, so that a few graphs serve every step."""

    def __init__(self, model: Model, cache: KVCache, most_rows: int) -> None:
        super().__init__(model, cache)
        kernels, device = cache.kernels, cache.kernels.device
        longest_table = min(cache.blocks, -(-model.max_tokens // cache.block_size))
        self._inputs = torch.zeros((most_rows, 3 + longest_table), dtype=torch.long, device=device)
        vocabulary = model.footprint.vocabulary
        self._logits = torch.empty((most_rows, vocabulary), dtype=kernels.dtype, device=device)
        self._replays: dict[tuple[int, int], Callable[[], object]] = {}
        self._pool = torch.cuda.graph_pool_handle() if kernels.decode == "graphs" else None

    def width(self, rows: int) -> int:
        rounded = 1 << (rows - 1).bit_length() if rows <= 32 else -(-rows // 32) * 32
        return min(rounded, len(self._inputs))

    def __call__(self, rows: list[Row], picked: Tensor | None = None) -> Tensor:
        """The result is overwritten by the next call."""
        width, kernels = self.width(len(rows)), self.cache.kernels
        padding = [[0, 0, 0, self.cache.scratch]] * (width - len(rows))
        inputs, span = self._send(rows + padding, picked)
        needs_span = kernels.decode_attention != "triton"
        shape = (width, -(-span // _SPAN_STEP) * _SPAN_STEP if needs_span else 0)
        self._inputs[:width, : inputs.shape[1]] = inputs
        if shape not in self._replays:
            step = functools.partial(self._fill, *shape)
            self._replays[shape] = step if self._pool is None else self._capture(step)
        self._replays[shape]()
        return self._logits[: len(rows)]

    def _fill(self, width: int, span: int) -> None:
        self._logits[:width] = self._step(self._inputs[:width], span)

    def _capture(self, step: Callable[[], None]) -> Callable[[], object]:
        """A step writes the same keys each time, so the warm-up does no harm."""
        stream = _capture_stream(self.cache.kernels.device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # libraries allocate on first use, which a capture forbids
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        # thread_local: the loader threads go on pinning memory meanwhile.
        with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
            step()
        return graph.replay


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, as cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


def decode_step(model: Model, cache: KVCache, most_rows: int) -> EagerDecode:
    if cache.kernels.decode == "eager":
        return EagerDecode(model, cache)
    return StaticDecode(model, cache, most_rows)
