"""Gives image files, in a folder or an archive, the text and labels that lie beside them."""

import posixpath
from collections.abc import Collection

from caption_assets.sources import rows
from caption_assets.sources.annotations import is_list, is_metadata, is_usual_list, read_lists
from caption_assets.sources.base import Context, Member, extension, printable, skip_reason
from caption_assets.sources.conventions import find_masks, folder_labels
from caption_assets.sources.sidecars import (
    KINDS,
    TEXT_EXTENSIONS,
    Load,
    apply_sidecar,
    find_sidecars,
    mention_sidecars,
)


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
    masks = find_masks([member.key for member in members])
    if masks and context.may("skip masks"):
        members[:] = [member for member in members if member.key not in masks]
        findings.skipped["masks"] += len(masks)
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


def _label_by_folder(members: list[Member], context: Context) -> None:
    labels = folder_labels([member.key for member in members])
    names = {folder: posixpath.basename(folder) or None for folder in labels}
    if labels != names and not context.may("take no split, count or `images` as a label"):
        labels = names
    for member in members:
        if label := labels[member.key.rpartition("/")[0]]:
            member.label, member.label_from = printable(label), "folder names"
        elif member.label:
            member.label_from = "the archives' names"
