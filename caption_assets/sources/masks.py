"""Finds the images that are other images' masks. Names decide, and pixels where names cannot."""

import functools
import posixpath
import re
from collections.abc import Callable, Collection

from caption_assets import images
from caption_assets.sources.base import extension
from caption_assets.sources.conventions import address, is_generic, same, stem, subject, words

MAX_BYTES = 8 << 20  # of a file whose pixels are looked at
_WORDS = frozenset(
    {"mask", "masks", "segmentation", "segmentations", "segmentationclass", "segmentationobject"}
    | {"segmentationclassaug", "trimaps", "annotations", "label", "labels", "panoptic"}
)
# These are too short or too common to count unless the pixels agree.
_HINT = re.compile(r"masks?$|annot$|^(gt(fine|coarse)?|ann|anns|seg|truth|groundtruth)$")
_MASK_AFFIX = re.compile(
    r"^mask[-_]|(\.jpe?g|\.png|\.webp)?[-_. ](mask|masklabel|condlabel|seg|segmentation)"
    r"([-_]?\d+)?$",
    re.I,
)
_PICTURE_AFFIX = re.compile(r"^(image|img)[-_]|[-_](image|img|rgb|sat)$", re.I)
_PLAIN_WORDS = re.compile(r"[^\W\d_]{3}\D*[-_ ]mask|mask[-_][^\W\d_]{3}\D*", re.I)  # gas_mask
_LOSSLESS = frozenset({".png", ".tif", ".tiff", ".gif", ".bmp", ".pgm", ".pbm"})


def find_masks(keys: Collection[str], load: Callable[[str], bytes | None]) -> set[str]:
    """Such as 1_mask.png beside 1.jpg, or masks/1.png beside images/1.jpg.

    `load` is asked for only the first image of each `sample_group`, and may give None.
    """
    candidates = list(filter(_is_candidate, keys))
    if not candidates:
        return set()
    samples = {sample_group(key): key for key in reversed(candidates)}
    folders = _mask_folders(keys)
    pictures = [key for key in keys if posixpath.dirname(key) not in folders]
    stems = {same(stem(key)) for key in keys} | {_without(_PICTURE_AFFIX, key) for key in pictures}
    addresses = {address(key, _WORDS)[0] for key in pictures}
    beside_pictures = _parents_of_pictures(pictures)

    @functools.cache
    def pixels_agree(group: str) -> bool | None:
        data = load(samples[group])
        return images.is_flat(data) if data else None

    def is_mask(key: str) -> bool:
        bare, group = _without(_MASK_AFFIX, key), sample_group(key)
        if bare != same(stem(key)) and bare in stems:
            return group != key or pixels_agree(key) is not False
        if not (found := folders.get(posixpath.dirname(key))):
            return False
        parent, name = found
        if address(f"{bare}.png", _WORDS)[0] in addresses and not _WORDS.isdisjoint(words(name)):
            may_be_class = subject(name, _WORDS)  # face_mask/1.png beside face/1.png
            return not (group and may_be_class and pixels_agree(group) is False)
        return bool(group and parent in beside_pictures and pixels_agree(group))

    return set(filter(is_mask, candidates))


def sample_group(key: str) -> str | None:
    """Names the images for which the pixels of one stand. None if its pixels are never needed."""
    if extension(key) not in _LOSSLESS:
        return None
    folder, _, leaf = key.rpartition("/")
    if found := _mask_folder(folder):
        return found[1]
    return key if _PLAIN_WORDS.fullmatch(stem(leaf)) else None


def _is_candidate(key: str) -> bool:
    """A JPEG is a photo, as face_mask.jpg is, unless it lies in a folder of masks."""
    folder, _, leaf = key.rpartition("/")
    found = _mask_folder(folder)
    if extension(leaf) in _LOSSLESS:
        return bool(found or _MASK_AFFIX.search(stem(leaf)))
    return bool(found and "masks" in words(found[1]) and not subject(found[1], _WORDS))


def _mask_folders(keys: Collection[str]) -> dict[str, tuple[str, str]]:
    """`_mask_folder` by folder, but for a dataset's own, as in segmentation/{images,masks}."""
    named = {f: found for f in set(map(posixpath.dirname, keys)) if (found := _mask_folder(f))}
    datasets = {_mask_folder(parent) for parent, _ in named.values()}
    return {folder: found for folder, found in named.items() if found not in datasets}


@functools.lru_cache(4096)
def _mask_folder(folder: str) -> tuple[str, str] | None:
    """The parent and the name of the innermost folder on this path that is named for masks."""
    parts = folder.split("/")
    for depth, name in reversed(list(enumerate(parts))):
        if any(word in _WORDS or _HINT.search(word) for word in words(name)):
            return "/".join(parts[:depth]), name
    return None


def _parents_of_pictures(pictures: Collection[str]) -> set[str]:
    """The folders that hold one such as `images` or `train`, with pictures in or below it."""
    paths = (folder.split("/") for folder in set(map(posixpath.dirname, pictures)))
    return {"/".join(path[:n]) for path in paths for n, name in enumerate(path) if is_generic(name)}


def _without(affix: re.Pattern[str], key: str) -> str:
    """Also without its extension."""
    folder, _, leaf = same(key).rpartition("/")
    return posixpath.join(folder, affix.sub("", stem(leaf)))
