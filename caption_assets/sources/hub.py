"""A dataset on the Hugging Face Hub. `datasets` names its files, which are then read in ranges."""

import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from caption_assets.config import schema
from caption_assets.errors import UsageError, describe
from caption_assets.sources.base import Context, is_image
from caption_assets.sources.companions import is_always_read, is_companion
from caption_assets.sources.containers import kind_by_name
from caption_assets.sources.tree import Entry, Tree
from caption_assets.system.hub_retries import gave_up, retry_hub_requests
from caption_assets.system.urls import as_os_errors

PREFIX = "hf://datasets/"


@dataclass(frozen=True)
class Split:
    files: list[str]  # relative to the repository
    others: set[str]  # the files of the other splits
    features: dict[str, Any]
    description: str


def dataset_id(path: str) -> str | None:
    """None unless the path names a whole dataset."""
    match = re.fullmatch(rf"{PREFIX}([\w.-]+/[\w.-]+)/?", path)
    return match[1] if match else None


def resolve_commit(name: str, revision: str) -> str:
    from huggingface_hub import HfApi

    with explaining(name):
        return str(HfApi().dataset_info(name, revision=revision, timeout=20).sha)


def find_split(name: str, commit: str, settings: schema.SourceSettings) -> Split:
    """`datasets` keeps only the commonest kind of file, which may be the captions, or one that it
    cannot read. Unless that leaves containers, the split is all that its patterns match.
    """
    import datasets

    datasets.disable_progress_bars()
    datasets.config.USE_PARQUET_EXPORT = False  # that service knows only the latest commit
    splits: Mapping[str, list[str]] = {}
    features: dict[str, Any] = {}
    with explaining(name):
        try:
            builder = datasets.load_dataset_builder(name, settings.subset, revision=commit)
        except (ValueError, datasets.exceptions.DataFilesNotFoundError):
            pass  # the patterns settle it, or give the reason
        else:
            subset, splits = builder.config.name, _relative(builder.config.data_files, commit)
            features = builder.info.features.to_dict() if builder.info.features else {}
        kept = list(itertools.chain(*splits.values()))
        with_images = any(map(is_image, kept))
        # The plain layout has no use for more than `datasets` takes with the images.
        if not (settings.layout == "plain" if with_images else any(map(_is_container, kept))):
            subset, splits = _match_patterns(name, commit, settings.subset)
    split = settings.split or (next(iter(splits)) if len(splits) == 1 else None)
    if split is None or split not in splits:
        raise UsageError(f"Choose a split of {name} with --split: {', '.join(splits)}.")
    return Split(
        splits[split],
        set(itertools.chain(*splits.values())).difference(splits[split]),
        features,
        f"subset {subset}, split {split}, commit {commit[:12]}",
    )


def split_entries(tree: Tree, split: Split, context: Context) -> list[Entry]:
    """The split's files and, for loose images, whatever else may describe them."""
    if not any(map(is_image, split.files)):
        folders = sorted({posixpath.join(posixpath.dirname(file), "") for file in split.files})
        with as_os_errors(tree.fs):
            known = {entry.name: entry for folder in folders for entry in tree.children(folder)}
        return [known[file] for file in split.files]
    own, entries = set(split.files), list(tree.entries(Counter()))
    strangers = [e.name for e in entries if is_image(e.name) and e.name not in own]
    if unclaimed := len(set(strangers) - split.others):
        context.findings.skipped["images in no split of this subset"] += unclaimed
    # The text beside another subset's images is theirs. A list at the top may be for all.
    theirs = _folders(strangers) - _folders(filter(is_image, own)) - {""}

    def is_nearby(name: str) -> bool:
        data = is_image(name) or _is_container(name) or name in split.others
        return not data and posixpath.dirname(name) not in theirs

    nearby = {entry.name for entry in entries if is_nearby(entry.name)} - own
    if any(map(is_always_read, nearby)):
        context.may("read the text beside the images")
    return [e for e in entries if e.name in own or (e.name in nearby and not context.plain)]


def _match_patterns(name: str, commit: str, subset: str | None) -> tuple[str, dict[str, list[str]]]:
    """The subset's name, and each split's files of any kind."""
    from datasets.data_files import DataFilesDict, get_data_patterns, sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard, hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    subsets = MetadataConfigs()
    with suppress(RemoteEntryNotFoundError):
        card = hf_hub_download(name, "README.md", repo_type="dataset", revision=commit)
        subsets = MetadataConfigs.from_dataset_card_data(DatasetCard.load(card).data)
    subsets = subsets or MetadataConfigs({"default": {}})
    if (subset := subset or subsets.get_default_config_name()) not in subsets:
        raise UsageError(f"Choose a subset of {name} with --subset: {', '.join(subsets)}.")
    folder, given = subsets[subset].get("data_dir"), subsets[subset].get("data_files")
    base = f"{PREFIX}{name}@{commit}/{folder or ''}".rstrip("/")
    patterns = sanitize_patterns(given) if given else get_data_patterns(base)
    return str(subset), _relative(DataFilesDict.from_patterns(patterns, base), commit)


def _relative(splits: Mapping[Any, list[str]] | None, commit: str) -> dict[str, list[str]]:
    def relative(url: str) -> str:
        return re.sub(rf"^.*?@{commit}/", "", url.rpartition("::")[2])

    return {str(k): list(dict.fromkeys(map(relative, urls))) for k, urls in (splits or {}).items()}


def _is_container(name: str) -> bool:
    return bool(kind_by_name(name)) and not is_companion(name)


def _folders(names: Iterable[str]) -> set[str]:
    return set(map(posixpath.dirname, names))


@contextmanager
def explaining(name: str) -> Iterator[None]:
    retry_hub_requests()
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # the Hub's clients raise their own, httpx's and the system's
        raise gave_up(error) or refusal(name, describe(error)) from None


def refusal(name: str, reason: str) -> UsageError:
    if re.search(r"GatedRepoError|is a gated|access gated|is restricted", reason):
        return UsageError(
            f"{name} is gated. Accept its terms at https://huggingface.co/datasets/{name}, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    return UsageError(
        f"Cannot get the dataset {name} from the Hugging Face Hub: {reason[:500]}\n"
        "Check its name and --revision; for a private one, run `hf auth login`. "
        "If a folder was meant, it does not exist."
    )
