"""Files that each describe one image: `1.txt` beside `1.jpg`, or in a folder of captions."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from caption_assets.sources import rows
from caption_assets.sources.base import EXAMPLE_CHARS, Context, Member, extension
from caption_assets.sources.columns import as_text, assign, loose_columns, oversized
from caption_assets.sources.conventions import TEXT_WORDS, address, is_boxes, same, stem
from caption_assets.text_files import decode

KINDS = (".json", ".cls", ".txt", ".caption")  # read unasked; a later one overrides
TEXT_EXTENSIONS = (".txt", ".caption", ".captions", ".cap", ".text", ".tags", ".prompt", ".md")
_TAKEOUT = ".supplemental-metadata"  # between 1.jpg and .json
_MOST_MENTIONS = 3

Load = Callable[[str, int], bytes | None]  # a file's bytes; None if it has more than so many
Found = dict[str, str]  # one image's sidecars, by kind


def find_sidecars(
    members: Sequence[Member], others: Collection[str], context: Context
) -> list[Found]:
    """For each member."""
    beside: dict[str, Found] = defaultdict(dict)
    apart: dict[object, Found] = defaultdict(dict)
    for name in sorted(others, key=lambda name: "tags/" in name):  # captions before tags
        if (kind := extension(name)) in KINDS:
            owner = stem(name)
            if owner.endswith(_TAKEOUT) and context.may("read Google Takeout's .json files"):
                owner = stem(owner)
            beside[same(owner)][kind] = name
            at, in_captions = address(name, TEXT_WORDS)
            if in_captions:
                apart[at].setdefault(kind, name)
    asked = _asked_for(others, context)
    if not (beside or asked):
        return [{}] * len(members)
    taken = {stem(member.key) for member in members}
    taken |= {same(name) for name in taken} if apart else set()
    found = []
    for member in members:
        folder, _, leaf = member.key.rpartition("/")
        # WebDataset's own rule cuts a name at its first dot. That may be another image's stem.
        short = posixpath.join(folder, leaf.partition(".")[0])
        stems = [
            same(name) for name in [short] * (short not in taken) + [stem(member.key), member.key]
        ]
        own = {kind: name for each in stems for kind, name in beside.get(each, {}).items()}
        far = apart.get(address(member.key, TEXT_WORDS)[0], {}) if apart else {}
        far = {k: name for k, name in far.items() if k not in own and same(stem(name)) not in taken}
        if far and context.may("read the folders of captions"):
            own = far | own
        own = {kind: own[kind] for kind in KINDS if kind in own}
        found.append(
            own | {kind: name for each in stems for kind, name in asked.get(each, {}).items()}
        )
    return found


def _asked_for(others: Iterable[str], context: Context) -> dict[str, Found]:
    """By stem, the files that `text_column` names by their ending, such as `tags` or `en.txt`."""
    wanted = context.settings.text_column
    if wanted is None or f".{wanted}" in KINDS:
        return {}
    ending = wanted if wanted[0] in "._-" else f".{wanted}"
    names = [n for n in others if n.endswith(ending) and extension(n) in TEXT_EXTENSIONS]
    if not names or not context.may(f"read the {ending} files"):
        return {}
    return {same(name.removesuffix(ending)): {f".{wanted}": name} for name in names}


def apply_sidecar(member: Member, name: str, kind: str, load: Load, context: Context) -> None:
    """`kind` is a dot and the name by which `text_column` knows the file."""
    settings, findings = context.settings, context.findings
    if (data := load(name, settings.max_record_bytes)) is None:
        oversized(member, context)
        return
    text, origin = context.text(name, data), f"{kind.replace('..', '.')} files"
    if kind == ".json":
        try:
            row = rows.parse_json(text)
        except ValueError:
            findings.skipped["damaged .json sidecars"] += 1
            return
        row = row if isinstance(row, dict) else {"json": row}
        columns = loose_columns(context, row)
        findings.columns = columns.describe() | findings.columns
        assign(member, row, columns, context)
    elif kind == ".cls":
        if settings.label_column in (None, "cls"):
            member.label = None if text.strip() == "-1" else as_text(text)
            member.label_from = findings.columns["label"] = origin
    elif settings.text_column in (None, kind[1:]) and (caption := as_text(text)):
        if not settings.text_column and is_boxes(caption) and context.may("take no boxes as text"):
            findings.skipped[f"{origin} that hold boxes"] += 1
        else:
            member.source_text = caption
            member.text_from = findings.columns["text"] = origin


def mention_sidecars(
    members: Sequence[Member], unused: Collection[str], load: Load, context: Context
) -> set[str]:
    """Tells of unread text that is named for images. Gives all the files that are named for one."""
    if not unused:
        return set()
    stems = {stem(member.key) for member in members} | {member.key for member in members}
    folders = {posixpath.basename(path).lower(): posixpath.dirname(path) for path in stems}
    groups = defaultdict(list)  # by the flag that would read them
    for name in unused:
        folder, _, leaf = name.rpartition("/")
        cuts = (len(name) - len(leaf) + cut.start() for cut in re.finditer(r"[._-]\D", leaf))
        if end := max((cut for cut in cuts if name[:cut] in stems), default=0):
            groups[f"give --text-column={name[end:].removeprefix('.')}"].append(name)
        elif (theirs := folders.get(stem(leaf).lower())) is not None:
            while folder and posixpath.basename(folder) == posixpath.basename(theirs):
                folder, theirs = posixpath.dirname(folder), posixpath.dirname(theirs)
            groups[f"give the path of {folder or '.'}/ to --annotations"].append(name)
    texts = {
        how: found
        for how, names in groups.items()
        if (found := [name for name in names if extension(name) in TEXT_EXTENSIONS])
    }
    for how in sorted(texts, key=lambda how: -len(texts[how]))[:_MOST_MENTIONS]:
        names = texts[how]
        text = as_text(decode(load(names[0], 1 << 16) or b"", context.settings.encoding).text)
        if text and not is_boxes(text) and context.settings.annotations is None:
            context.findings.notes.append(
                f"Files such as {names[0]} look like captions ({text[:EXAMPLE_CHARS]!r}). To use "
                f"them, {how}{' and --layout auto' if context.plain else ''}."
            )
    return {name for names in groups.values() for name in names}
