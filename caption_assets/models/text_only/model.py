"""A Llama or Qwen3 decoder with its chat template, and no tower."""

from torch import Tensor

from caption_assets.config.schema import CaptionerSettings
from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.engine.model import Footprint, Picture, Prompt
from caption_assets.errors import UsageError
from caption_assets.models.chat import Chat
from caption_assets.models.checkpoint import Checkpoint
from caption_assets.models.family import OLD_BUFFERS, plain_prompt
from caption_assets.models.layers import Weights
from caption_assets.models.llama import LLAMA_DEFAULTS, QWEN3_DEFAULTS, LlamaDecoder
from caption_assets.models.text_only import NO_IMAGES


class TextModel:
    banned_ids: frozenset[int] = frozenset()
    unused_tensors = OLD_BUFFERS
    patch_size = 1

    def __init__(
        self, checkpoint: Checkpoint, kernels: KernelConfig, settings: CaptionerSettings
    ) -> None:
        if settings.image:
            raise UsageError(NO_IMAGES)
        config = checkpoint.json("config.json")
        qwen = config["model_type"] == "qwen3"
        config = (QWEN3_DEFAULTS if qwen else LLAMA_DEFAULTS) | config
        self._chat = Chat(checkpoint, None)
        self.tokenizer = self._chat.tokenizer
        self.decoder = LlamaDecoder(Weights(checkpoint, kernels), "model", config, qk_norm=qwen)
        self.footprint = Footprint(1, self.decoder.footprint, self.decoder.vocabulary)
        self.end_ids = checkpoint.end_ids()
        self.max_tokens = self.decoder.max_tokens

    def preprocess(self, pixels: Tensor) -> Picture:
        raise UsageError(NO_IMAGES)

    def lay_out(
        self, picture: Picture | None, question: str, settings: CaptionerSettings
    ) -> Prompt:
        if picture:
            raise UsageError(NO_IMAGES)
        ids = self._chat.encode(None, question, settings.system_prompt)
        return plain_prompt(ids, self._chat.image_id, None)

    def text(self, token_ids: list[int]) -> str:
        return self._chat.decode(token_ids)

    def encode(self, tiles: list[Tensor]) -> list[Tensor]:
        raise UsageError(NO_IMAGES)

    def join(self, picture: Picture, features: list[Tensor]) -> Tensor:
        raise UsageError(NO_IMAGES)

    def vision_flops(self, picture: Picture) -> float:
        raise UsageError(NO_IMAGES)
