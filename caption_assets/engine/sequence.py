"""A prompt on its way through the engine."""

import hashlib

import numpy as np

from caption_assets.engine.block_manager import Match, Prefix
from caption_assets.engine.model import Prompt
from caption_assets.engine.questions import Questions
from caption_assets.engine.sampling import Completion, SamplingParams

BLOCK_SIZE = 32  # tokens. Smaller blocks slow a CPU's decode attention
_SHORTEST_PREFIX = 8  # fewer tokens cost less to compute than to copy


class Sequence(Completion):
    def __init__(
        self,
        id: int,
        prompt: Prompt,
        params: SamplingParams,
        seed: int = 0,
        failed_before: bool = False,
        questions: Questions | None = None,
    ) -> None:
        super().__init__(prompt.token_ids, params, seed)
        self.id = id
        self.prompt = prompt
        self.failed_before = failed_before
        self.questions = questions
        self.log_odds: list[float] | None = None  # of Yes against No, for each question
        self.max_length = len(prompt.token_ids) + params.max_new_tokens
        self.last_position = int(prompt.positions[-1, 0])  # of the prompt
        rows = prompt.image_rows.numpy()
        self.image_end = int(rows[-1]) + 1 if len(rows) else 0
        self.prefixes = _prefixes(prompt, rows)
        self.block_table: list[int] = []
        self.cached = Match()  # what its latest prefill did not have to compute
        for token in params.opening:  # and so they are prefilled with the prompt
            self.append(token)

    @property
    def look(self) -> bytes | None:
        """Equal for the prompts that are the same up to the end of their picture."""
        return next((digest for length, digest in self.prefixes if length == self.image_end), None)


def _prefixes(prompt: Prompt, image_rows: np.ndarray) -> list[Prefix]:
    """Where another prompt may part from this one: at each block, and around the picture.

    None has the last token, whose logits are needed.
    """
    content = np.array(prompt.token_ids)
    lengths = set(range(BLOCK_SIZE, len(content), BLOCK_SIZE))
    if prompt.picture:
        content[image_rows] = -prompt.picture.serial
        lengths.add(int(image_rows[-1]) + 1)
        if image_rows[0] >= _SHORTEST_PREFIX:
            lengths.add(int(image_rows[0]))
    # Tokens that see each other depend on later ones too.
    digest = hashlib.blake2b(content[: prompt.bidirectional_prefix].tobytes(), digest_size=16)
    prefixes, done = [], 0
    for length in sorted(lengths - {len(content)}):
        digest.update(content[done:length].tobytes())
        prefixes.append(Prefix(done := length, digest.digest()))
    return prefixes
