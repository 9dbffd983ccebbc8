"""The named workloads of `bench`, and how long their replies are when the weights are random."""

import math
import random
from dataclasses import dataclass
from statistics import NormalDist

from caption_assets.config.schema import DEFAULT_PROMPT

TYPICAL_TOKENS = 25  # of one sentence


@dataclass(frozen=True)
class Lengths:
    """A log-normal distribution of the tokens that a model would write if it had no limit."""

    median: float
    sigma: float  # the standard deviation of their logarithm

    def draw(self, count: int, limit: int, seed: int = 0) -> list[int]:
        """Evenly spaced quantiles in a seeded order, so that a small sample has the spread too."""
        logarithm = NormalDist(math.log(self.median), self.sigma)
        wanted = (math.exp(logarithm.inv_cdf((rank + 0.5) / count)) for rank in range(count))
        lengths = [max(1, min(limit, round(tokens))) for tokens in wanted]
        random.Random(seed).shuffle(lengths)
        return lengths


_SIGMA = 0.19  # of SmolVLM2-256M's one-sentence captions of 50 COCO photos
_SENTENCE = Lengths(TYPICAL_TOKENS / math.exp(_SIGMA**2 / 2), _SIGMA)  # so that is their mean
# 86% of SmolVLM2-500M's detailed captions reach 200 tokens.
_DETAILED = Lengths(200 * math.exp(_SIGMA * NormalDist().inv_cdf(0.86)), _SIGMA)


@dataclass(frozen=True)
class Workload:
    name: str
    size: int
    prompt: str
    max_new_tokens: int
    first_sentence: bool
    lengths: Lengths
    more_prompts: tuple[str, ...] = ()  # asked of the same picture


_MORE_SENTENCES = (
    "Write alt text for this image in one short sentence.",
    "Say where this scene is in one short sentence.",
)
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("short", 256, DEFAULT_PROMPT, 128, True, _SENTENCE),
        Workload("long", 512, "Describe this image in detail.", 200, False, _DETAILED),
        Workload("recipe", 256, DEFAULT_PROMPT, 128, True, _SENTENCE, _MORE_SENTENCES),
    )
}
