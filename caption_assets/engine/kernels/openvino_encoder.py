"""Runs int8 encoder blocks as one OpenVINO graph, which fuses GELU and rounding into products."""

import functools
import importlib.util
import os
import platform
import sys
import threading
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from caption_assets.engine.kernels.static_int8 import Int8Block, Layer, Product

Node = Any


def why_unavailable() -> str | None:
    if platform.machine() != "x86_64":
        return "it needs an x86 CPU"
    return None if importlib.util.find_spec("openvino") else "openvino is not installed"


@functools.cache
def import_openvino() -> ModuleType:
    """With telemetry off. A plain import writes an id into the home folder, and reports itself."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    # Not every release reads that variable. If this import fails, OpenVINO and NNCF use stubs.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


class OpenVinoEncoder:
    def __init__(
        self,
        blocks: Iterable[Int8Block],
        last_norm: Layer | None,
        *,
        shape: tuple[int, int],
        heads: int,
        eps: float,
        int8_scores: bool,
    ) -> None:
        """`shape` is a tile's [tokens, width].

        OpenVINO runs what is not int8 in bfloat16 where the CPU has it, whose rounding is far
        finer than that of the int8 products around it.
        """
        self._openvino = import_openvino()
        self._core = self._openvino.Core()
        graph = _Graph(shape, heads, eps, int8_scores)
        x = tile = graph.ops.parameter([1, *shape], np.float32)
        for block in blocks:
            x = graph.block(x, block)
        self._model = self._openvino.Model([graph.norm(x, last_norm) if last_norm else x], [tile])
        self._threads = torch.get_num_threads()
        self._compiled: dict[int, Any] = {}
        self._lock = threading.Lock()
        self._lane = threading.local()  # keeps its request: a new one's first tile is 40% slower

    def __call__(self, x: Tensor) -> Tensor:
        """[tiles, tokens, width], one tile at a time, on as many cores as torch has here."""
        lane, threads = self._lane, torch.get_num_threads()
        if getattr(lane, "threads", None) != threads:
            lane.request, lane.threads = self.compiled(threads).create_infer_request(), threads
        request, out = lane.request, torch.empty_like(x)
        for index, tile in enumerate(x.float().contiguous().numpy()):
            request.start_async(tile[None], share_inputs=True)  # takes whichever stream is free
            request.wait()
            out[index] = torch.from_numpy(request.get_output_tensor().data[0])
        return out

    def compiled(self, threads: int) -> Any:
        """A stream of `threads` for each lane. Streams share weights, but their size is fixed."""
        with self._lock:
            if threads not in self._compiled:
                streams = max(1, self._threads // threads)
                settings = {
                    "NUM_STREAMS": str(streams),
                    "INFERENCE_NUM_THREADS": str(streams * threads),
                    "ENABLE_HYPER_THREADING": "YES",  # or it may use fewer threads than asked
                    "ENABLE_CPU_PINNING": "NO",  # every rank would take the same cores
                }
                self._compiled[threads] = self._core.compile_model(self._model, "CPU", settings)
            return self._compiled[threads]


class _Graph:
    """Only the patterns that OpenVINO's CPU plug-in turns into integer kernels."""

    def __init__(self, shape: tuple[int, int], heads: int, eps: float, int8_scores: bool) -> None:
        self.ops = import_openvino().opset13
        self._shape, self._heads, self._eps, self._int8_scores = shape, heads, eps, int8_scores

    def block(self, x: Node, block: Int8Block) -> Node:
        mixed = self._attention(self._unsigned(self.norm(x, block.norm1)), block)
        x = self.ops.add(x, self._product(self._unsigned(mixed), block.out))
        hidden = self._product(self._unsigned(self.norm(x, block.norm2)), block.up)
        # Within 0.0005 of the model's tanh form, far under one int8 step, and its kernel is faster.
        hidden = self._round(self.ops.gelu(hidden, "erf"), *block.gelu_range, first=0)
        return self.ops.add(x, self._product(hidden, block.down))

    def norm(self, x: Node, layer: Layer) -> Node:
        x = self.ops.mvn(x, np.array([-1]), True, self._eps, "inside_sqrt")
        return self.ops.add(self.ops.multiply(x, self._row(layer.weight)), self._row(layer.bias))

    def _attention(self, x: Node, block: Int8Block) -> Node:
        """Softmax's weights stay in floats: among 1,024 keys, most would round to zero."""
        ops, (tokens, width) = self.ops, self._shape

        def by_head(x: Node) -> Node:
            x = ops.reshape(x, np.array([1, tokens, self._heads, width // self._heads]), False)
            return ops.transpose(x, np.array([0, 2, 1, 3]))

        q, k, v = (self._product(x, each) for each in (block.query, block.key, block.value))
        if self._int8_scores:
            q, k = (self._round(each, -128, 127, first=-128) for each in (q, k))
        scores = ops.matmul(by_head(q), by_head(k), False, True)
        weights = ops.softmax(ops.multiply(scores, self._row(block.score_scale)), 3)
        mixed = ops.matmul(weights, by_head(v), False, False)
        mixed = ops.transpose(mixed, np.array([0, 2, 1, 3]))
        return ops.reshape(mixed, np.array([1, tokens, width]), False)

    def _product(self, x: Node, product: Product) -> Node:
        ops = self.ops
        weight = ops.convert(ops.constant(product.weight.contiguous().numpy()), "f32")
        weight = ops.multiply(weight, ops.constant(product.scales.numpy()))
        return ops.add(ops.matmul(x, weight, False, True), self._row(product.bias))

    def _unsigned(self, x: Node) -> Node:
        return self._round(x, -128, 127, first=0)

    def _round(self, x: Node, low: Tensor | float, high: Tensor | float, first: int) -> Node:
        """Maps `low` to `high` onto the 256 whole numbers from `first`, and clips the rest."""
        return self.ops.fake_quantize(x, *map(self._row, (low, high, first, first + 255)), 256)

    def _row(self, values: Tensor | float) -> Node:
        """A number, or one for each channel."""
        array = np.asarray(torch.as_tensor(values, dtype=torch.float32))
        return self.ops.constant(array[None, None] if array.ndim else array)
