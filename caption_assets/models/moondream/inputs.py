"""Moondream2's settings, prompts and overlapping crops, for both engines."""

import math

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from caption_assets.config.schema import CaptionerSettings
from caption_assets.engine.model import Picture, Prompt
from caption_assets.errors import UsageError
from caption_assets.models.chat import read_tokenizer
from caption_assets.models.checkpoint import Checkpoint
from caption_assets.models.moondream.release import require_release, tokenizer_file
from caption_assets.models.pixels import resample

# config.json holds only what differs from these, which for the published model is nothing.
_VISION = {
    "enc_patch_size": 14,
    "enc_n_layers": 27,
    "enc_n_heads": 16,
    "crop_size": 378,
    "overlap_margin": 4,
}
_TEXT = {"n_layers": 24, "n_heads": 32, "n_kv_heads": 32, "max_context": 2048}
EDGE_ID, ANSWER_ID = 0, 3  # the first both opens a prompt and ends a reply
_LENGTH_IDS = {"short": 12492, "normal": 6382, "long": 4059}


class MoondreamInputs:
    def __init__(self, checkpoint: Checkpoint, settings: CaptionerSettings) -> None:
        require_release(checkpoint.folder, "model.text.wte" in checkpoint)
        config = checkpoint.json("config.json").get("config") or {}
        self.vision = _VISION | config.get("vision", {})
        self.language = _TEXT | config.get("text", {})
        self.grid: int = self.vision["crop_size"] // self.vision["enc_patch_size"]
        self._max_crops = settings.max_crops
        self.tokenizer = read_tokenizer(checkpoint, tokenizer_file(checkpoint.folder))

    def preprocess(self, pixels: Tensor) -> Picture:
        return Picture(*self._cut(pixels))

    def lay_out(
        self, picture: Picture | None, question: str, settings: CaptionerSettings
    ) -> Prompt:
        if picture is None:
            raise UsageError("This model needs a picture. Remove image = false.")
        if settings.mode in _LENGTH_IDS:
            task = [1, 32708, 2, _LENGTH_IDS[settings.mode], ANSWER_ID]
        else:
            words = self.tokenizer.encode(question, add_special_tokens=False).ids
            task = [1, 15381, 2, *words, ANSWER_ID, ANSWER_ID]
        ids = [EDGE_ID] * (1 + self.grid**2) + task
        rows, positions = torch.arange(1, 1 + self.grid**2), torch.arange(len(ids))[:, None]
        return Prompt(ids, rows, positions, picture, bidirectional_prefix=1 + self.grid**2)

    def text(self, token_ids: list[int]) -> str:
        return self.tokenizer.decode([id for id in token_ids if id != EDGE_ID])

    def _cut(self, pixels: Tensor) -> tuple[Tensor, tuple[int, int]]:
        """The whole picture, then its crops. A lone crop would equal it, and is left out."""
        side = self.vision["crop_size"]
        margins = 2 * self.vision["overlap_margin"] * self.vision["enc_patch_size"]
        stride = side - margins
        inner = [length - margins for length in pixels.shape[1:]]
        rows, columns = crop_grid(inner[0], inner[1], stride, self._max_crops)
        whole = resample(pixels, side, side, Image.Resampling.LANCZOS)[None]
        if rows * columns == 1:
            return whole, (1, 1)
        size = (rows * stride + margins, columns * stride + margins)
        large = resample(pixels, *size, Image.Resampling.LANCZOS)
        crops = large.unfold(1, side, stride).unfold(2, side, stride).permute(1, 2, 0, 3, 4)
        return torch.cat([whole, crops.flatten(0, 1)]), (rows, columns)

    def pair(self, features: list[Tensor], layout: tuple[int, int]) -> Tensor:
        """The whole picture's features beside its crops', pooled: [grid * grid, 2 * width]."""
        whole, *crops = features
        if layout == (1, 1):
            return torch.cat([whole, whole], -1)
        grid, margin = self.grid, self.vision["overlap_margin"]
        x = torch.stack(crops).view(*layout, grid, grid, -1).permute(4, 0, 2, 1, 3)
        x = x.reshape(-1, layout[0] * grid, layout[1] * grid)
        for axis, count in enumerate(layout, 1):
            # Margins go, except along the picture's edges.
            inner = x.unflatten(axis, (count, grid)).narrow(axis + 1, margin, grid - 2 * margin)
            edges = x.narrow(axis, 0, margin), x.narrow(axis, -margin, margin)
            x = torch.cat([edges[0], inner.flatten(axis, axis + 1), edges[1]], axis)
        # MPS pools only by whole factors.
        pooled = F.adaptive_avg_pool2d(x.cpu() if x.is_mps else x, grid).to(x.device)
        return torch.cat([whole, pooled.flatten(1).T], -1)


def crop_grid(height: int, width: int, stride: int, most: int) -> tuple[int, int]:
    """Rows and columns of crops, by the rule that the model was trained with."""
    if min(height, width) <= stride:
        return 1, 1
    rows, columns = math.ceil(height / stride), math.ceil(width / stride)
    if rows * columns > most:
        shrink = math.sqrt(most / (rows * columns))
        rows, columns = (max(1, math.floor(count * shrink)) for count in (rows, columns))
        return min(rows, most), min(columns, most)  # the rule overshoots on very thin pictures
    rows = max(rows, math.floor(math.sqrt(most * height / width)))
    columns = max(columns, math.floor(math.sqrt(most * width / height)))
    if rows * columns <= most:
        return rows, columns
    return (rows, most // rows) if columns > rows else (most // columns, columns)
