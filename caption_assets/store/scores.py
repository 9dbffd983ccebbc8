"""A shard's embeddings, each with the scores of all the texts that it has been compared with."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np

from caption_assets.replies import clean_reply
from caption_assets.store import schemas
from caption_assets.store.captions import Row, ShardCaptions
from caption_assets.store.files import Files
from caption_assets.store.store import shard_file

EMBED = "image_embeddings"  # the step that makes them


class ShardScores(ShardCaptions):
    area = "scores"
    schema = schemas.SCORES

    @staticmethod
    def _replaces(old: Row, new: Row) -> bool:
        """A later row holds all that the earlier one did."""
        return True


def embedding_matrix(embeddings: Collection[bytes]) -> np.ndarray:
    """In float32, with a row for each. There must be one."""
    matrix = np.frombuffer(b"".join(embeddings), np.float16)
    return matrix.reshape(len(embeddings), -1).astype(np.float32)


def text_id(text: str) -> str:
    """As DuckDB's `md5`, which joins captions to their scores."""
    return hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()


def texts_to_score(
    files: Files, key: str, captions: Mapping[str, bool]
) -> dict[str, dict[str, str]]:
    """By image and `text_id`: the source's text, and the cleaned captions.

    `captions` has each fingerprint's `first_sentence` setting.
    """
    members = files.read_table(shard_file(key), ["image_id", "source_text"]).to_pydict()
    pairs = list(zip(*members.values(), strict=True))
    for fingerprint, one_sentence in captions.items():
        rows = ShardCaptions(files, fingerprint, key).read().rows
        pairs += [
            (id, clean_reply(row["caption"] or "", one_sentence=one_sentence))
            for id, row in rows.items()
        ]
    texts: dict[str, dict[str, str]] = defaultdict(dict)
    for id, text in pairs:
        if text and text.strip():
            texts[id][text_id(text)] = text
    return texts
