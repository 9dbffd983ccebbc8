"""What lies beside image files in a folder or an archive: masks, labels, sidecars and lists."""

import functools
import posixpath
import re
from collections.abc import Callable, Collection, Iterable

from caption_assets import images
from caption_assets.sources import rows
from caption_assets.sources.annotations import is_list, is_metadata, is_usual_list, read_lists
from caption_assets.sources.base import (
    Context,
    Findings,
    Member,
    extension,
    is_image,
    printable,
    skip_reason,
)
from caption_assets.sources.conventions import (
    TEXT_WORDS,
    address,
    depends_on_siblings,
    folder_labels,
    is_generic,
    same,
    stem,
    subject,
    words,
)
from caption_assets.sources.sidecars import (
    KINDS,
    TEXT_EXTENSIONS,
    Load,
    apply_sidecar,
    find_sidecars,
    mention_sidecars,
)

MASK_BYTES = 8 << 20  # of a file whose pixels are looked at
_MASK_WORDS = frozenset(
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
    candidates = list(filter(may_be_mask, keys))
    if not candidates:
        return set()
    samples = {sample_group(key): key for key in reversed(candidates)}
    folders = _mask_folders(keys)
    pictures = [key for key in keys if posixpath.dirname(key) not in folders]
    stems = {same(stem(key)) for key in keys} | {_without(_PICTURE_AFFIX, key) for key in pictures}
    addresses = {address(key, _MASK_WORDS)[0] for key in pictures}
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
        if address(f"{bare}.png", _MASK_WORDS)[0] in addresses and not _MASK_WORDS.isdisjoint(
            words(name)
        ):
            may_be_class = subject(name, _MASK_WORDS)  # face_mask/1.png beside face/1.png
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


def may_be_mask(key: str) -> bool:
    """A JPEG is a photo, as face_mask.jpg is, unless it lies in a folder of masks."""
    folder, _, leaf = key.rpartition("/")
    found = _mask_folder(folder)
    if extension(leaf) in _LOSSLESS:
        return bool(found or _MASK_AFFIX.search(stem(leaf)))
    return bool(found and "masks" in words(found[1]) and not subject(found[1], _MASK_WORDS))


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
        if any(word in _MASK_WORDS or _HINT.search(word) for word in words(name)):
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


_MOST_REMEMBERED = 2000  # folders' labels, in each scan's record


def is_companion(name: str) -> bool:
    """Whether `annotate` may read it."""
    return extension(name) in KINDS or extension(name) in TEXT_EXTENSIONS or is_list(name)


def is_always_read(name: str) -> bool:
    return extension(name) in KINDS or is_metadata(name)


def byte_limit(name: str, context: Context) -> int:
    return rows.MAX_BYTES if is_usual_list(name) else context.settings.max_record_bytes


def annotate(
    members: list[Member],
    others: Collection[str],
    load: Load,
    context: Context,
    labels: dict[str, str | None] | None = None,
) -> None:
    """Fills the members, whose keys are their paths, and takes the masks out of the list.

    `others` are the files that are no images. A sidecar overrides a list, and a list the folder.
    If the members are only a part of a tree, `labels` are `label_folders` of all of it.
    """
    findings = context.findings
    _skip_masks(members, load, context)
    if context.settings.label_column != "none":
        if labels is None:
            labels = label_folders((member.key for member in members), context)
        for member in members:
            if label := labels[member.key.rpartition("/")[0]]:
                member.label, member.label_from = printable(label), "folder names"
            elif member.label:
                member.label_from = "the archives' names"

    sidecars = find_sidecars(members, [name for name in others if not is_metadata(name)], context)
    read = {name for found in sidecars for name in found.values()}
    unused = [name for name in others if name not in read]
    named = mention_sidecars(members, [n for n in unused if not is_metadata(n)], load, context)
    lists = context
    if any(kind not in KINDS for found in sidecars for kind in found):
        lists = context.changed(text_column="none")  # it has named sidecars, and is no column
    read |= read_lists([name for name in unused if name not in named], members, load, lists)
    for member, found in zip(members, sidecars, strict=True):
        for kind, name in found.items():
            apply_sidecar(member, name, kind, load, context)
        findings.sample(member)
    findings.skipped.update(skip_reason(name) for name in unused if name not in read)


def _skip_masks(members: list[Member], load: Load, context: Context) -> None:
    unreadable = {member.key for member in members if member.error}

    def load_sample(key: str) -> bytes | None:
        return None if context.plain or key in unreadable else load(key, MASK_BYTES)

    found = find_masks([member.key for member in members], load_sample)
    if found and context.may("skip masks"):
        members[:] = [member for member in members if member.key not in found]
        context.findings.skipped["masks"] += len(found)
        context.findings.note("To caption the masks too, give --layout plain.")


def label_folders(keys: Iterable[str], context: Context) -> dict[str, str | None]:
    """The label of each folder that holds one of these images, under the source's layout."""
    labels = folder_labels(keys)
    names = {folder: posixpath.basename(folder) or None for folder in labels}
    if labels != names and not context.may("take no split, count or `images` as a label"):
        return names
    if not context.plain:
        _keep_earlier_labels(labels, context.findings)
    return labels


def spans_folders(name: str) -> bool:
    """Whether a file may describe, or be the mask of, an image in another folder."""
    if is_image(name):
        return may_be_mask(name)
    return is_usual_list(name) or (extension(name) in KINDS and address(name, TEXT_WORDS)[1])


def _keep_earlier_labels(labels: dict[str, str | None], findings: Findings) -> None:
    """So that a new folder never has the images of its siblings captioned again."""
    kept = {folder: old for folder, old in findings.folder_labels.items() if folder in labels}
    if folder := next((folder for folder in kept if kept[folder] != labels[folder]), None):
        was, fresh = (repr(label) if label else "none" for label in (kept[folder], labels[folder]))
        findings.note(
            f"{folder} keeps the label of its first scan, {was}. A new project would give {fresh}."
        )
    labels |= kept
    new = [folder for folder in labels if folder not in kept and depends_on_siblings(folder)]
    findings.folder_labels = kept | {f: labels[f] for f in new[: _MOST_REMEMBERED - len(kept)]}
