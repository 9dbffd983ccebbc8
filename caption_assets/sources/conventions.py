"""What the names of folders and files mean in the datasets that people have."""

import functools
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Set

from caption_assets.sources.base import extension

# Each word for a split, with its usual spelling.
_SPLITS = {word: word for word in ("train", "val", "test", "trainval", "unlabeled")} | {
    "training": "train",
    "trainset": "train",
    "traina": "train",
    "trainb": "train",
    "valid": "val",
    "validation": "val",
    "valset": "val",
    "dev": "val",
    "eval": "val",
    "testing": "test",
    "testset": "test",
    "testa": "test",
    "testb": "test",
    "unlabelled": "unlabeled",
}
IMAGE_WORDS = frozenset(
    {"image", "images", "img", "imgs", "jpegimages", "pngimages", "jpg", "jpgs", "jpeg", "png"}
    | {"photo", "photos", "picture", "pictures", "pics", "frames", "data", "dataset", "files"}
)
_PART_WORDS = frozenset({"set", "split", "part", "shard", "chunk", "batch", "fold", "obj"})
_ALSO_CLASSES = frozenset({"train", "photo", "photos", "picture", "pictures", "frames"})
TEXT_WORDS = frozenset(
    {"caption", "captions", "text", "texts", "txt", "prompts", "descriptions", "tags"}
)
_MASK_WORDS = frozenset(
    {"mask", "masks", "segmentation", "segmentations", "segmentationclass", "segmentationobject"}
    | {"segmentationclassaug", "trimaps", "annotations", "label", "labels", "panoptic"}
)
_MASK_SUFFIX = re.compile(r"[-_. ](mask|masklabel|condlabel|seg|segmentation)([-_]?\d+)?$", re.I)
_LOSSLESS = frozenset({".png", ".tif", ".tiff", ".gif", ".bmp", ".pgm", ".pbm"})
_REPEATS = re.compile(r"\d{1,3}_(?=.*[^\W\d_])")  # kohya's 30_cat
_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"


def same(path: str) -> str:
    """Equal however a system composes accents."""
    return path if path.isascii() else unicodedata.normalize("NFC", path)


def stem(path: str) -> str:
    return posixpath.splitext(path)[0]


def words(name: str) -> list[str]:
    """`Train_images2017` is train, images and 2017."""
    return re.findall(r"[^\W\d_]+|\d+", same(name).lower())


@functools.lru_cache(4096)
def splits(path: str) -> frozenset[str]:
    """Those that a path names."""
    found = frozenset(_SPLITS[word] for word in words(path) if word in _SPLITS)
    return found | {"train", "val"} if "trainval" in found else found


def clash(ours: Set[str], theirs: Set[str]) -> bool:
    """Whether two paths, with these splits, are of different ones."""
    return bool(ours and theirs and ours.isdisjoint(theirs))


def folder_labels(keys: Collection[str]) -> dict[str, str | None]:
    """The label of each folder that holds images: its name, if that names a class."""
    numbered: dict[str, bool] = {}
    for key in keys:
        folder, _, leaf = key.rpartition("/")
        numbered[folder] = numbered.get(folder, True) and _counts_files(folder, leaf)
    labels = _class_names([folder for folder in numbered if folder and not numbered[folder]])
    # In cat/images and dog/images, the class is one level up. In VOC2012/JPEGImages there is none.
    unnamed = [folder for folder, label in labels.items() if label is None]
    above = _class_names({posixpath.dirname(folder) for folder in unnamed} - {""})
    if len(set(above.values()) - {None}) > 1:
        labels |= {folder: above.get(posixpath.dirname(folder)) for folder in unnamed}
    return {folder: labels.get(folder) for folder in numbered}


def _counts_files(folder: str, leaf: str) -> bool:
    """As img2dataset's 00012/000120345.jpg and FFHQ's 12000/12345.png do."""
    name, number = posixpath.basename(folder), leaf.partition(".")[0]
    if len(name) < 5 or not (name + number).isdecimal():
        return False
    return number.startswith(name[:-3] if len(number) == len(name) else name)


def _class_names(folders: Collection[str]) -> dict[str, str | None]:
    """A name is judged among its siblings: `train` is a class beside `bus` and `car` alone."""
    families = defaultdict(list)
    for folder in folders:
        families[posixpath.dirname(folder)].append(folder)
    labels: dict[str, str | None] = {}
    for family in families.values():
        names = [posixpath.basename(folder) for folder in family]
        if 2 * sum(bool(_REPEATS.match(name)) for name in names) >= len(names):
            names = [name[m.end() :] if (m := _REPEATS.match(name)) else name for name in names]
        own = {name: _own_words(name) for name in names}
        generic = [name for name in own if own[name] == ()]
        if len(generic) == 1 and len(own) > 2 and generic[0].lower() in _ALSO_CLASSES:
            generic = []
        elif len(set(own.values())) == 1 and None not in own.values():
            generic = names  # flickr30k_images, or seg_train beside seg_test
        labels |= {f: None if n in generic else n for f, n in zip(family, names, strict=True)}
    return labels


def _own_words(name: str) -> tuple[str, ...] | None:
    """Those of a name that say more than "images" or "train 2". None if it says neither."""
    every = words(name)
    own = [w for w in every if w not in _SPLITS and w not in IMAGE_WORDS and w not in _PART_WORDS]
    if len(own) == len(every) or (
        _PART_WORDS.issuperset(set(every) - set(own)) and not all(map(str.isdigit, own))
    ):
        return None  # "chess set" is a class
    return tuple(word for word in own if not word.isdigit())


def is_generic(name: str) -> bool:
    """Whether a folder's name says that it holds images or a split."""
    return _own_words(name) is not None


@functools.lru_cache(4096)
def _place(folder: str, role: Set[str]) -> tuple[tuple[str, ...], bool]:
    """A folder's words without those for what it holds, and whether any of them is of `role`."""
    every = words(folder)
    kept = tuple(word for word in every if word not in role and word not in IMAGE_WORDS)
    return kept, not role.isdisjoint(every)


def address(path: str, role: Set[str]) -> tuple[tuple[tuple[str, ...], str], bool]:
    """Equal for images/cat/1.jpg and captions/cat/1.txt. Also whether it is in a `role` folder."""
    folder, _, leaf = path.rpartition("/")
    place, has_role = _place(folder, role)
    return (place, same(stem(leaf))), has_role


def find_masks(keys: Collection[str]) -> set[str]:
    """Images that are named as another's mask: 1_mask.png beside 1.jpg, or masks/1.png."""
    masks = {}
    for key in keys:
        folder, _, leaf = key.rpartition("/")
        place, in_masks = _place(folder, _MASK_WORDS)
        # face_mask.jpg beside face.jpg is a photo, as those in a class called mask are.
        if (in_masks or _MASK_SUFFIX.search(stem(leaf))) and (
            extension(leaf) in _LOSSLESS or "masks" in words(folder)
        ):
            masks[key] = place, in_masks, same(stem(leaf))
    if not masks:
        return set()
    # 1_mask.png may lie in any folder, also in one called labels, with 1.jpg beside it.
    stems = {same(stem(key)) for key in keys}
    pictures = {at for key in keys for at, masked in [address(key, _MASK_WORDS)] if not masked}

    def has_picture(key: str) -> bool:
        place, in_masks, name = masks[key]
        bare = re.sub(r"\.(jpe?g|png|webp)$", "", _MASK_SUFFIX.sub("", name), flags=re.I)
        beside = bare != name and posixpath.join(same(posixpath.dirname(key)), bare) in stems
        return beside or (in_masks and (place, bare) in pictures)

    return set(filter(has_picture, masks))


def is_boxes(text: str) -> bool:
    """Whether each line is coordinates and a class, as YOLO, DOTA, KITTI and ICDAR write them."""
    if not re.search(r"\d[\s,;]+[-+.\d]", text):  # quick, for a million captions
        return False
    boxes = False
    for line in text.lower().split("\n"):
        fields = re.split(r"[\s,;]+", line.strip(" \t,;"))
        kinds = "".join("n" if re.fullmatch(_NUMBER, field) else "w" for field in fields)
        if re.fullmatch(r"w{0,2}n{4,}w{0,2}n{0,2}|n{8}.*", kinds):
            boxes = True
        elif not re.fullmatch(r"\s*\d*\s*|(imagesource|gsd):.*", line):  # a count, or DOTA's header
            return False
    return boxes
