"""What the benchmark hands to a contender's process, and what comes back."""

from pydantic import BaseModel

from caption_assets.config.schema import Captioner


class Trial(BaseModel):
    name: str
    model: str
    settings: Captioner
    images: list[tuple[str, str]]  # a resized file and its prompt
    device: str
    threads: int


class Measurement(BaseModel):
    name: str
    images: int
    images_per_second: float
    load_seconds: float
    warm_up_seconds: float
    phase_seconds: dict[str, float]  # per image
    prompt_tokens: float  # per image
    output_tokens: float
    padding_share: float  # of the prefill's tokens
    idle_share: float  # of the decode steps' rows
    peak_memory_bytes: int
    peak_device_bytes: int | None
    flops_per_image: float | None
    matmul_flops: float  # per second: the best that this process measured in its dtype
    provenance: dict[str, str]
    captions: list[str]
