"""What the names of folders and files mean in the datasets that people have."""

import functools
import itertools
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Set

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
    "pred": "test",
    "unlabelled": "unlabeled",
}
IMAGE_WORDS = frozenset(
    {"image", "images", "img", "imgs", "jpegimages", "pngimages", "jpg", "jpgs", "jpeg", "png"}
    | {"photo", "photos", "picture", "pictures", "pics", "frames", "data", "dataset", "files"}
    | {"im", "leftimg"}
)
_PART_WORDS = frozenset({"set", "split", "part", "shard", "chunk", "batch", "fold", "obj", "dir"})
# Beside other classes, these are classes or people's names.
_ALSO_CLASSES = frozenset(
    {"train", "training", "val", "dev", "photo", "photos", "picture", "pictures", "frames"}
)
# These lie beside splits as well as beside classes, so they show neither.
_LEFTOVERS = frozenset(
    {"misc", "extra", "other", "others", "sample", "samples", "examples", "docs", "assets"}
    | {"query", "gallery", "output", "outputs", "results", "reg", "thumbnails"}
)
_THINGS = re.compile(
    r"\b(test tubes?|(bullet|freight|passenger|steam|subway|toy) train"
    r"|train (station|tracks?|interior|railway))\b"
)
TEXT_WORDS = frozenset(
    {"caption", "captions", "text", "texts", "txt", "prompts", "descriptions", "tags"}
)
LIST_WORDS = TEXT_WORDS | {"annotation", "annotations", "labels", "lists", "splits", "meta"}
LIST_WORDS |= {"metadata", "ann", "anns", "anno", "json", "csv"}
# kohya's 30_cat, but not 2_dollar_bill, 18_25_years or 01_January
_REPEATS = re.compile(
    r"[1-9]\d{0,2}_(?=.*[^\W\d_])(?!\d+_|(dollar|cent|euro|pound|rupee|yuan|yen|peso|wheeler"
    r"|finger|star|door|year|month|week|day)s?(\b|_))",
    re.I,
)
_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?"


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
    """Those that a path names. The dev in /home/dev is a user."""
    path = re.sub(r"/(home|Users)/[^/]+", "", path)
    found = frozenset(_SPLITS[word] for word in words(path) if word in _SPLITS)
    return found | {"train", "val"} if "trainval" in found else found


def clash(ours: Set[str], theirs: Set[str]) -> bool:
    """Whether two paths, with these splits, are of different ones."""
    return bool(ours and theirs and ours.isdisjoint(theirs))


def folder_labels(keys: Iterable[str]) -> dict[str, str | None]:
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


def depends_on_siblings(folder: str) -> bool:
    """Whether a new folder could change this one's label."""
    name = posixpath.basename(folder)
    return is_generic(name) or bool(_REPEATS.match(name))


def _counts_files(folder: str, leaf: str) -> bool:
    """As img2dataset's 00012/000120345.jpg and FFHQ's 12000/12345.png do."""
    name, number = posixpath.basename(folder), leaf.partition(".")[0]
    if len(name) < 5 or not (name + number).isdecimal():
        return False
    if len(number) == len(name):
        return name == f"{number[:-3]}000"
    return len(number) >= len(name) + 3 and number.startswith(name)


def _class_names(folders: Collection[str]) -> dict[str, str | None]:
    """A name is judged among its siblings: `train` is a class beside `car`, not beside `val`."""
    counted = _with_repeats(folders)
    families: dict[tuple[str, bool], dict[str, str]] = defaultdict(dict)
    for folder in folders:
        parent, name = posixpath.split(folder)
        has_count = folder in counted
        families[parent, has_count][folder] = name.partition("_")[2] if has_count else name
    labels: dict[str, str | None] = {}
    for family in families.values():
        generic = _generic_among(set(family.values()))
        labels |= {folder: None if name in generic else name for folder, name in family.items()}
    return labels


def _with_repeats(folders: Collection[str]) -> set[str]:
    """Not those whose siblings mostly have no count, or have ranks, as 0_none to 3_severe do."""
    paths = {folder: posixpath.split(folder) for folder in folders}
    ranked = {parent for parent, name in paths.values() if re.match(r"0\d*_", name)}
    counted = {f: p for f, (p, name) in paths.items() if _REPEATS.match(name) and p not in ranked}
    siblings, alike = Counter(parent for parent, _ in paths.values()), Counter(counted.values())
    return {folder for folder, parent in counted.items() if 2 * alike[parent] >= siblings[parent]}


def _generic_among(names: set[str]) -> set[str]:
    """Those of some sibling folders that name no class."""
    bare = {name for name in names if is_generic(name) and not subject(name)}
    qualified = {name for name in names if is_generic(name)} - bare
    classes = {name for name in names - bare - qualified if name.lower() not in _LEFTOVERS}
    # flickr30k_images alone, or seg_train beside seg_test; but not cat_images beside dog_images
    if len(set(map(subject, qualified))) == 1 and (
        not classes or len(set(map(splits, qualified))) > 1
    ):
        return bare | qualified
    lower = {name.lower() for name in bare}
    is_split = "val" in lower and not lower.isdisjoint({"train", "training"})
    return set() if classes and lower <= _ALSO_CLASSES and not is_split else bare


def subject(name: str, role: Set[str] = frozenset()) -> tuple[str, ...]:
    """The words of a folder's name that say more than "images", "train 2" or its `role`."""
    usual = (_SPLITS, IMAGE_WORDS, _PART_WORDS, role)
    return tuple(w for w in words(name) if not (w.isdigit() or any(w in each for each in usual)))


@functools.lru_cache(4096)
def is_generic(name: str) -> bool:
    """Whether a folder's name says that it holds images, a split or a part."""
    every = words(name)
    if _THINGS.search(" ".join(every)):
        return False
    if any(word in _SPLITS or word in IMAGE_WORDS for word in every):
        return True
    return not (_PART_WORDS.isdisjoint(every) or subject(name))  # "chess set" is a class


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


def is_boxes(text: str) -> bool:
    """Whether each line is coordinates and a class, as YOLO, DOTA, KITTI and ICDAR write them."""
    if not re.search(r"\d[\s,;]+[-+.\d]", text):  # quick, for a million captions
        return False
    boxes = False
    for line in text.lower().split("\n"):
        if _is_box(re.findall(r'"[^"]*"|[^\s,;()\[\]]+', line)):
            boxes = True
        elif not re.fullmatch(r"\s*\d*\s*|(imagesource|gsd):.*", line):  # a count, or DOTA's header
            return False
    return boxes


def _is_box(fields: list[str]) -> bool:
    kinds = "".join("n" if re.fullmatch(_NUMBER, field) else "w" for field in fields)
    numbers = [field for field, kind in zip(fields, kinds, strict=True) if kind == "n"]
    if not all(re.fullmatch(r"-?\d{1,9}", number) for number in numbers):
        return bool(re.fullmatch(r"w{0,3}n{4,}w{0,3}n{0,2}|n{8}.*", kinds))
    # Whole numbers are common in captions too: "Calendar 2019 2020 2021 2022"
    counts_up = all(int(b) == int(a) + 1 for a, b in itertools.pairwise(numbers))
    return not counts_up and bool(re.fullmatch(r"w{1,2}n{4}|n{4,}w{0,2}n{0,2}|n{8}.*", kinds))
