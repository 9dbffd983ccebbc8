"""The one release of Moondream2 that we run, and its tokenizer. Imports no torch.

Releases share their tensors' names but not their tokenizers and prompts, so a wrong one would
load and write nonsense.
"""

from pathlib import Path

from caption_assets.errors import UsageError, describe
from caption_assets.system.hub_retries import gave_up, retry_hub_requests

REPOSITORY = "vikhyatk/moondream2"
RELEASE = "2025-06-21"
COMMIT = "9a7d4024050840e001defacec2b00727e89149e6"
SOURCE_FILE = "moondream.py"  # names the tokenizer. It is searched as text, never run
_TOKENIZER = "moondream/starmie-v1"
_TOKENIZER_COMMIT = "35192e10a54e36eabe0a7cc57a2c1aab371cafc5"


def wrong_release(what: str) -> UsageError:
    return UsageError(
        f"{what} is not Moondream2's release {RELEASE}, the only one that is supported: the others "
        "have other tokenizers and prompts. Use --model moondream2, with no revision."
    )


def require_release(folder: Path, has_its_tensors: bool = True) -> None:
    source = folder / SOURCE_FILE
    known = _TOKENIZER.encode() in source.read_bytes() if source.exists() else _has_own(folder)
    if not (known and has_its_tensors):
        raise wrong_release(str(folder))


def tokenizer_file(folder: Path) -> Path:
    """The repository's own tokenizer.json is an earlier release's, so the right one is fetched."""
    if _has_own(folder):
        return folder / "tokenizer.json"
    from huggingface_hub import hf_hub_download

    retry_hub_requests()
    try:
        return Path(hf_hub_download(_TOKENIZER, "tokenizer.json", revision=_TOKENIZER_COMMIT))
    except Exception as error:  # the Hub client raises its own, httpx's and the system's
        raise gave_up(error) or UsageError(
            f"Cannot download Moondream2's tokenizer, {_TOKENIZER}: {describe(error)}. Check the "
            f"connection, or put its tokenizer.json in place of the one in {folder}."
        ) from None


def _has_own(folder: Path) -> bool:
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception:  # tokenizers raises nothing narrower
        return False
    return tokenizer.token_to_id("<|endoftext|>") != 50256  # where GPT-2's has it
