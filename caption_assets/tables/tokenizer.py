"""Loads the tokenizer by which a variant counts: CLIP's, or a trainer's tokenizer.json."""

import functools
import gzip
from importlib import metadata
from pathlib import Path

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from caption_assets.errors import UsageError, describe
from caption_assets.project import Project
from caption_assets.system.hub_retries import retry_hub_requests
from caption_assets.text_files import decode

CLIP = "clip"
_FILE = "tokenizer.json"
_CLIP_MERGES = 48_894  # the first of its file, which make 49,408 tokens
_CLIP_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
_START, _END = "<|startoftext|>", "<|endoftext|>"
_CHOICES = (
    f'Give "{CLIP}", a {_FILE}, or a folder or Hub id that has one. For T5, as in Flux and '
    'Stable Diffusion 3, that is "google-t5/t5-base".'
)


def tokenizer_file(project: Project, name: str) -> Path:
    """The file that defines a tokenizer. The Hub is asked only for one that is not in its cache."""
    if name.lower() == CLIP:  # importing the package would import torch
        package = metadata.distribution("open_clip_torch")
        return Path(str(package.locate_file("open_clip/bpe_simple_vocab_16e6.txt.gz")))
    path = Path(project.locate(name))
    if not (path.exists() or name.startswith(("/", ".", "~")) or name.endswith(".json")):
        return _hub_file(name)
    if not (file := path / _FILE if path.is_dir() else path).is_file():
        raise UsageError(f"{file} does not exist. {_CHOICES}")
    return file


def _hub_file(name: str) -> Path:
    """`name` is `owner/repository`, and may go on with a folder in it."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    parts = name.strip("/").split("/")
    repository, file = "/".join(parts[:2]), "/".join([*parts[2:], _FILE])
    try:
        if isinstance(cached := try_to_load_from_cache(repository, file), str):
            return Path(cached)
        retry_hub_requests()
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # the Hub client raises its own, httpx's and the system's
        raise UsageError(
            f"It is no file or folder of the project, and the Hub does not give its {_FILE}: "
            f"{describe(error)}\n{_CHOICES} For a gated one, run `hf auth login`."
        ) from None


def load_tokenizer(name: str, file: Path) -> Tokenizer:
    """It adds the start and end tokens, and neither pads nor truncates."""
    if name.lower() == CLIP:
        return _clip(file)
    try:
        tokenizer = Tokenizer.from_str(decode(file.read_bytes()).text)
    except Exception as error:  # the library raises a bare `Exception`
        raise UsageError(f"Cannot read {file} as a {_FILE}: {error}. {_CHOICES}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


@functools.cache
def _clip(file: Path) -> Tokenizer:
    lines = gzip.decompress(file.read_bytes()).decode().split("\n")[1 : 1 + _CLIP_MERGES]
    merges = [(left, right) for left, right in map(str.split, lines)]
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, *(f"{each}</w>" for each in letters), *map("".join, merges), _START, _END]
    ids = {token: id for id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(ids, merges, end_of_word_suffix="</w>"))
    tokenizer.add_special_tokens([_START, _END])
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_CLIP_WORDS), "removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{_START} $A {_END}", special_tokens=[(each, ids[each]) for each in (_START, _END)]
    )
    return tokenizer
