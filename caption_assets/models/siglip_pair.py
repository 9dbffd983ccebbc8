"""SigLIP's two towers, which embed pictures and texts in one space."""

import functools
import re
from collections.abc import Callable

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.errors import UsageError
from caption_assets.models.chat import read_tokenizer
from caption_assets.models.checkpoint import Checkpoint
from caption_assets.models.layers import Norm, Weights
from caption_assets.models.pixels import Normalizer, to_tensor
from caption_assets.models.siglip import Encoder, Names, SiglipTower

# A saved config leaves out the values that equal its class's defaults.
_DEFAULTS = {
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "patch_size": 16,
    "layer_norm_eps": 1e-6,
}
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])|\n+")
_MOST_PIECES = 16


def _sizes(checkpoint: Checkpoint, tower: str) -> dict:
    config = checkpoint.json("config.json")
    if config.get("model_type") != "siglip":
        raise UsageError(
            f"{checkpoint.folder} is no SigLIP model, so it cannot score. "
            "Correct `model` under [score], or use --no-score."
        )
    return _DEFAULTS | config.get(f"{tower}_config", {})


class PictureEmbedder:
    def __init__(self, checkpoint: Checkpoint, kernels: KernelConfig) -> None:
        config, settings = _sizes(checkpoint, "vision"), checkpoint.image_settings()
        weights, eps = Weights(checkpoint, kernels) / "vision_model", config["layer_norm_eps"]
        self._heads, patch = config["num_attention_heads"], config["patch_size"]
        layers = config["num_hidden_layers"]
        self._tower = SiglipTower(
            weights, Names(), patch=patch, layers=layers, heads=self._heads, eps=eps
        )
        self._side = settings["size"]["height"]
        self._filter = Image.Resampling(settings.get("resample", Image.Resampling.BICUBIC))
        self._normalize = Normalizer(kernels, settings["image_mean"], settings["image_std"])
        head = weights / "head"
        matrix, bias = (head.tensor(f"attention.in_proj_{kind}") for kind in ("weight", "bias"))
        width = matrix.shape[1]
        self._query = F.linear(head.tensor("probe"), matrix[:width], bias[:width])
        self._keys_and_values = matrix[width:], bias[width:]
        self._out, self._norm = head.linear("attention.out_proj"), Norm(head / "layernorm", eps)
        self._up, self._down = head.linear("mlp.fc1", gelu=True), head.linear("mlp.fc2")

    def prepare(self, picture: Image.Image) -> Tensor:
        return to_tensor(picture.resize((self._side, self._side), self._filter))

    def __call__(self, tiles: list[Tensor]) -> Tensor:
        """Of length 1, in float32. One learnt query pools the patches."""
        x = F.linear(self._tower(self._normalize(tiles)), *self._keys_and_values)
        k, v = x.unflatten(-1, (2, self._heads, -1)).permute(2, 0, 3, 1, 4)
        q = self._query.view(1, self._heads, 1, -1).expand(len(x), -1, -1, -1)
        x = self._out(F.scaled_dot_product_attention(q, k, v).flatten(1))
        return F.normalize((x + self._down(self._up(self._norm(x)))).float())


class TextEmbedder:
    def __init__(
        self, checkpoint: Checkpoint, kernels: KernelConfig, streamed: bool = False
    ) -> None:
        """`streamed` is for a few texts on the CPU: the same results, without 440 MB of weights."""
        config, weights = _sizes(checkpoint, "text"), Weights(checkpoint, kernels) / "text_model"
        self._kernels, words = kernels, "embeddings.token_embedding.weight"
        self._embed_words: Callable[[Tensor], Tensor]
        if streamed:
            self._embed_words = lambda ids: kernels.place(weights.stored(words)[ids])
        else:
            self._embed_words = functools.partial(F.embedding, weight=weights.tensor(words))
        self._positions = weights.tensor("embeddings.position_embedding.weight")
        sizes = (
            config[key] for key in ("num_hidden_layers", "num_attention_heads", "layer_norm_eps")
        )
        names = Names(last_norm="final_layer_norm")
        self._encoder = Encoder(weights, names, *sizes, streamed=streamed)
        self._head = weights.linear("head")
        self._tokenizer = read_tokenizer(checkpoint, checkpoint.folder / "tokenizer.json")
        special = checkpoint.json("tokenizer_config.json")
        self._end, self._pad = (
            self._tokenizer.token_to_id(special[f"{n}_token"]) for n in ("eos", "pad")
        )

    def pieces(self, text: str) -> list[list[int]]:
        """The text's tokens if they fit the window, else those of each sentence, cut to fit."""
        room = len(self._positions) - 1
        if len(whole := self._tokens(text)) <= room:
            return [whole]
        sentences = filter(None, map(self._tokens, _SENTENCE_END.split(text)))
        pieces = [ids[at : at + room] for ids in sentences for at in range(0, len(ids), room)]
        return pieces[:_MOST_PIECES]

    def __call__(self, pieces: list[list[int]]) -> Tensor:
        """Of length 1, in float32. It was trained on padded text, and reads the last place."""
        rows = [
            [*ids, self._end] + [self._pad] * (len(self._positions) - len(ids) - 1)
            for ids in pieces
        ]
        x = self._embed_words(self._kernels.send(torch.tensor(rows))) + self._positions
        return F.normalize(self._head(self._encoder(x)[:, -1].contiguous()).float())

    def _tokens(self, text: str) -> list[int]:
        return self._tokenizer.encode(text.lower(), add_special_tokens=False).ids
