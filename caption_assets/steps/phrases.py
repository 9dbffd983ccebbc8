"""The embeddings of texts: a search's, and the phrases under `[similarity]`, which are stored."""

import contextlib
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from caption_assets.steps.workspace import Workspace
from caption_assets.store.fingerprints import fingerprint
from caption_assets.store.scores import text_id
from caption_assets.system.processes import run_module


def embed_texts(workspace: Workspace, texts: list[str]) -> np.ndarray:
    """A float32 row for each. A process of its own makes them, as that needs torch."""
    assert workspace.scorer
    model = workspace.model(workspace.scorer).fetch(workspace.pin(workspace.scorer).version)
    joined = "\0".join(text.replace("\0", " ") for text in texts).encode(errors="replace")
    try:
        embeddings = run_module("caption_assets.backends.embed_texts", model, input=joined)
    except ChildProcessError as error:
        raise ChildProcessError(f"Cannot embed the text: {error}") from None
    return np.frombuffer(embeddings, np.float32).reshape(len(texts), -1)


def stored_phrase(workspace: Workspace, phrase: str) -> np.ndarray | None:
    """It lies in a footer, which a store reads only once."""
    with contextlib.suppress(OSError):
        if (name := _file(workspace, phrase)) and (footer := workspace.files.footer(name)):
            return np.frombuffer(bytes.fromhex(footer["embedding"]), np.float32)
    return None


def missing_phrases(workspace: Workspace) -> list[str]:
    phrases = dict.fromkeys(workspace.config.similarity.values())
    return [phrase for phrase in phrases if stored_phrase(workspace, phrase) is None]


def store_phrases(workspace: Workspace, note: Callable[[str], None]) -> None:
    """Embeds those that are new. The scoring model must be pinned."""
    if phrases := missing_phrases(workspace):
        note(f"Embedding {', '.join(map(repr, phrases))}")
        for phrase, vector in zip(phrases, embed_texts(workspace, phrases), strict=True):
            name, footer = _file(workspace, phrase), {"embedding": vector.tobytes().hex()}
            assert name
            workspace.files.write_table(name, pa.table({"phrase": [phrase]}), footer)


def phrases_folder(workspace: Workspace) -> str | None:
    spec = workspace.score_spec()
    return f"steps/phrases/{fingerprint(spec['scorer'])}" if spec else None


def _file(workspace: Workspace, phrase: str) -> str | None:
    folder = phrases_folder(workspace)
    return folder and f"{folder}/{text_id(phrase)}.parquet"
