"""Moondream2 from transformers' SigLIP and Phi, as transformers has no class for it."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer
from torch import Tensor

from caption_assets import images
from caption_assets.backends.base import Request
from caption_assets.backends.fallback.inputs import Inputs, Preprocessor
from caption_assets.config.schema import CaptionerSettings
from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.models import pixels
from caption_assets.models.checkpoint import Checkpoint
from caption_assets.models.layers import Weights
from caption_assets.models.moondream.inputs import ANSWER_ID, EDGE_ID, MoondreamInputs
from caption_assets.models.moondream.model import EPS, THETA

# From transformers' names to the checkpoint's, applied in order.
_RENAMES = (
    (r"^(vision_)?model\.", ""),
    (r"^(encoder\.)?layers", "blocks"),
    ("embeddings.patch_embedding", "patch_emb"),
    ("embeddings.position_embedding.weight", "pos_emb"),
    ("embed_tokens.weight", "wte"),
    ("(post|final)_layernorm", "post_ln"),
    ("input_layernorm|layer_norm", "ln"),
    ("self_attn.(out_proj|dense)", "attn.proj"),
    ("self_attn.[qkv]_proj", "attn.qkv"),
)


class MoondreamPreprocessor(Preprocessor):
    def __init__(self, folder: str, settings: CaptionerSettings) -> None:
        self._settings = settings
        self.inputs = MoondreamInputs(Checkpoint(Path(folder)), settings)

    def __call__(self, batch: list[Request]) -> Inputs:
        """Padding goes between the image and the text, so that all images start at 0."""
        decoded = (pixels.to_tensor(images.decode(request.image)) for request in batch)
        pictures = list(map(self.inputs.preprocess, decoded))
        prompts = [
            self.inputs.lay_out(picture, request.prompt, request.settings or self._settings)
            for picture, request in zip(pictures, batch, strict=True)
        ]
        longest, front = max(len(p.token_ids) for p in prompts), 1 + self.inputs.grid**2
        ids = torch.full((len(batch), longest), EDGE_ID)
        mask = torch.ones_like(ids)
        for row, prompt in enumerate(prompts):
            start = front + longest - len(prompt.token_ids)
            ids[row, start:] = torch.tensor(prompt.token_ids[front:])
            mask[row, front:start] = 0
        return {
            "input_ids": ids,
            "attention_mask": mask,
            "tiles": torch.stack([tile for picture in pictures for tile in picture.tiles]),
            "crops": [(len(picture.tiles), picture.grid) for picture in pictures],
        }

    def require_settings(self, settings: CaptionerSettings) -> None:
        if not settings.image:
            self.inputs.lay_out(None, "", settings)  # which refuses that

    def text(self, token_ids: list[int]) -> str:
        return self.inputs.text(token_ids)

    def fast_tokenizer(self) -> Tokenizer:
        return self.inputs.tokenizer


class MoondreamWrapper:
    def __init__(
        self,
        folder: str,
        kernels: KernelConfig,
        preprocessor: MoondreamPreprocessor,
        warn: Callable[[str], None],
    ) -> None:
        checkpoint = Checkpoint(Path(folder))
        self._inputs = preprocessor.inputs
        self._normalize = pixels.Normalizer(kernels, [0.5] * 3, [0.5] * 3)
        vision, text = self._inputs.vision, self._inputs.language
        weights = Weights(checkpoint, kernels) / "model"

        def shapes(part: str) -> dict[str, Any]:
            inner, width = weights.stored(f"{part}.blocks.0.mlp.fc1.weight").shape
            return {"hidden_size": width, "intermediate_size": inner, "layer_norm_eps": EPS}

        tower = transformers.SiglipVisionConfig(
            **shapes("vision"),
            num_hidden_layers=vision["enc_n_layers"],
            num_attention_heads=vision["enc_n_heads"],
            image_size=vision["crop_size"],
            patch_size=vision["enc_patch_size"],
            vision_use_head=False,
        )
        decoder = transformers.PhiConfig(
            **shapes("text"),
            vocab_size=len(weights.stored("text.wte")),
            num_hidden_layers=text["n_layers"],
            num_attention_heads=text["n_heads"],
            num_key_value_heads=text["n_kv_heads"],
            hidden_act="gelu_pytorch_tanh",
            rope_parameters={"rope_theta": THETA, "partial_rotary_factor": 0.5},
        )
        self.tower = _build(transformers.SiglipVisionModel, tower, weights / "vision")
        self.model = _build(transformers.PhiForCausalLM, decoder, weights / "text")
        self._up, self._down = (
            [weights.tensor(f"vision.proj_mlp.{name}.{kind}") for kind in ("weight", "bias")]
            for name in ("fc1", "fc2")
        )
        self.end_ids, self.pad_id, self.banned_ids = [EDGE_ID], EDGE_ID, [ANSWER_ID]
        self.max_tokens: int = text["max_context"]

    @torch.inference_mode()
    def arguments(self, inputs: Inputs) -> Inputs:
        """Runs the first token and the image, which all see each other, into the cache."""
        ids, crops = inputs["input_ids"], inputs["crops"]
        features = self.tower(self._normalize(list(inputs["tiles"]))).last_hidden_state
        each = features.split([count for count, _ in crops])
        pairs = [self._inputs.pair(list(f), grid) for f, (_, grid) in zip(each, crops, strict=True)]
        hidden = F.gelu(F.linear(torch.stack(pairs), *self._up), approximate="tanh")
        first = self.model.get_input_embeddings()(ids[:, :1])
        x = torch.cat([first, F.linear(hidden, *self._down)], 1)
        mask = x.new_zeros((len(x), 1, x.shape[1], x.shape[1]))
        cache = self.model.model(inputs_embeds=x, attention_mask=mask, use_cache=True)
        return {
            "input_ids": ids,
            "attention_mask": inputs["attention_mask"],
            "cache": cache.past_key_values,
        }


def _build(model_class: Any, config: Any, weights: Weights) -> Any:
    with torch.device("meta"):
        wanted = model_class(config).state_dict()
    state: dict[str, Tensor] = {}
    for key, blank in wanted.items():
        name = key
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        tensor = weights.stored(name)
        if part := re.search(r"\.([qkv])_proj", key):
            sizes = [len(wanted[key.replace(part[0], f".{letter}_proj")]) for letter in "qkv"]
            tensor = tensor.split(sizes)["qkv".index(part[1])]
        state[key] = tensor.reshape(blank.shape)
    kernels = weights.kernels
    model = model_class.from_pretrained(
        None, config=config, state_dict=state, dtype=kernels.dtype, use_kernels=False
    )
    return model.to(kernels.device).eval()
