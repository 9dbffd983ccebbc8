"""Gives image files, in a folder or an archive, the text and labels that lie beside them."""

import posixpath
from collections.abc import Collection

from caption_assets.sources import masks, rows
from caption_assets.sources.annotations import is_list, is_metadata, is_usual_list, read_lists
from caption_assets.sources.base import Context, Findings, Member, extension, printable, skip_reason
from caption_assets.sources.conventions import depends_on_siblings, folder_labels
from caption_assets.sources.sidecars import (
    KINDS,
    TEXT_EXTENSIONS,
    Load,
    apply_sidecar,
    find_sidecars,
    mention_sidecars,
)

_MOST_REMEMBERED = 2000  # folders' labels, in each scan's record


def is_companion(name: str) -> bool:
    """Whether `annotate` may read it."""
    return extension(name) in KINDS or extension(name) in TEXT_EXTENSIONS or is_list(name)


def is_always_read(name: str) -> bool:
    return extension(name) in KINDS or is_metadata(name)


def byte_limit(name: str, context: Context) -> int:
    return rows.MAX_BYTES if is_usual_list(name) else context.settings.max_record_bytes


def annotate(members: list[Member], others: Collection[str], load: Load, context: Context) -> None:
    """Fills the members, whose keys are their paths, and takes the masks out of the list.

    `others` are the files that are no images. A sidecar overrides a list, and a list the folder.
    """
    findings = context.findings
    _skip_masks(members, load, context)
    if context.settings.label_column != "none":
        _label_by_folder(members, context)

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
        return None if context.plain or key in unreadable else load(key, masks.MAX_BYTES)

    found = masks.find_masks([member.key for member in members], load_sample)
    if found and context.may("skip masks"):
        members[:] = [member for member in members if member.key not in found]
        context.findings.skipped["masks"] += len(found)
        context.findings.note("To caption the masks too, give --layout plain.")


def _label_by_folder(members: list[Member], context: Context) -> None:
    labels = folder_labels([member.key for member in members])
    names = {folder: posixpath.basename(folder) or None for folder in labels}
    if labels != names and not context.may("take no split, count or `images` as a label"):
        labels = names
    elif not context.plain:
        _keep_earlier_labels(labels, context.findings)
    for member in members:
        if label := labels[member.key.rpartition("/")[0]]:
            member.label, member.label_from = printable(label), "folder names"
        elif member.label:
            member.label_from = "the archives' names"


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
