"""Imports a CSV of corrections and exclusions: all of it, or none."""

import contextlib
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from caption_assets.errors import UsageError
from caption_assets.sources.rows import read_rows
from caption_assets.sql import read_sql
from caption_assets.steps.progress import Progress
from caption_assets.steps.workspace import Workspace
from caption_assets.store.edits import Edit, next_edits_file, save_edits
from caption_assets.tables.build import build_tables, editing, require_current_tables
from caption_assets.tables.query import records
from caption_assets.text_files import unguarded

_YES, _NO = {"true", "yes", "y", "1", "x"}, {"false", "no", "n", "0", ""}


class Change(NamedTuple):
    """One row. What the file has no column for is None, and stays as it was."""

    caption: str | None
    exclude: bool | None


Changes = dict[tuple[str, str], Change]  # by image id and content hash


def import_edits(workspace: Workspace, file: Path, progress: Progress) -> Counter[str]:
    """Stores the edits and builds the tables. Returns how many rows did what."""
    rows = _read(file)
    require_current_tables(workspace, progress)
    changes = _changes(workspace, file, rows)
    with editing(workspace.project, progress):
        counts = None
        while counts is None:
            with contextlib.suppress(FileExistsError):  # another machine has just edited the store
                counts = _store(workspace, changes)
    build_tables(workspace, progress)
    return counts


def _changes(workspace: Workspace, file: Path, rows: list[tuple[int, dict[str, str]]]) -> Changes:
    """Finds each row's image, and raises `UsageError` if any row is wrong."""
    ids = [row.get("image_id", "") for _, row in rows]
    keys = [spelling for _, row in rows for spelling in _spellings(row.get("key", ""))]
    known = defaultdict(list)
    for image in records(workspace.project, read_sql("api/named"), ids=ids, keys=keys):
        known["image_id", image["image_id"]].append(image)
        known["key", image["key"]].append(image)

    changes: Changes = {}
    problems = []
    for line, row in rows:
        column = "image_id" if row.get("image_id") else "key"
        name, exclude = row.get(column, ""), row.get("exclude", "").strip().lower()
        found = next(filter(None, (known[column, each] for each in _spellings(name))), [])
        found = [image for image in found if row.get("source") in (None, "", image["source"])]
        if len(found) != 1:
            why = "no ok image has it; write it as the `images` table does, folders included"
            why = "several sources have it; add a `source` column" if found else why
            problems.append(f"line {line}: {column} {name!r}: {why}")
        elif exclude not in _YES | _NO:
            problems.append(f"line {line}: exclude is {exclude!r}; write true or false")
        elif row.get("content_hash") not in (None, "", found[0]["content_hash"]):
            problems.append(f"line {line}: {found[0]['key']} has changed since; remove this row")
        else:
            change = Change(
                row["caption"].strip() if "caption" in row else None,
                exclude in _YES if "exclude" in row else None,
            )
            if (
                changes.setdefault((found[0]["image_id"], found[0]["content_hash"]), change)
                != change
            ):
                problems.append(f"line {line}: an earlier row says otherwise of {name!r}")
    if problems:
        more = f"\n  and {len(problems) - 10:,} more" if len(problems) > 10 else ""
        raise UsageError("\n  ".join([f"Nothing was imported. Fix {file}:", *problems[:10]]) + more)
    return changes


def _store(workspace: Workspace, changes: Changes) -> Counter[str]:
    """Lays the changes over the edits that are stored at this moment."""
    name = next_edits_file(workspace.store)  # before they are read, so that a later one is noticed
    workspace.reload_decisions()
    earlier = {(edit["image_id"], edit["content_hash"]): edit for edit in workspace.decisions.edits}
    counts, edits = Counter[str](), []
    for (id, content), change in changes.items():
        old = earlier.get((id, content))
        edit = (
            old.copy()
            if old
            else Edit(image_id=id, content_hash=content, caption=None, exclude=False)
        )
        if change.caption is not None:
            edit["caption"] = change.caption or None
        if change.exclude is not None:
            edit["exclude"] = change.exclude
        counts[effect := _effect(edit, old)] += 1
        if effect != "unchanged":
            edits.append(edit)
    if edits:
        save_edits(workspace.store, name, edits)
    return counts


def _effect(edit: Edit, earlier: Edit | None) -> str:
    blank = not (edit["caption"] or edit["exclude"])
    if edit == earlier or (blank and earlier is None):
        return "unchanged"
    return "taken back" if blank else "excluded" if edit["exclude"] else "corrected"


def _spellings(key: str) -> list[str]:
    return [key, key.strip(), key.strip().replace("\\", "/")]


def _read(file: Path) -> list[tuple[int, dict[str, str]]]:
    try:
        data = file.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}. Check its path.") from None
    table = read_rows(file.name, data, headers={"key", "image_id"})
    names = set(table.names)
    if not (names & {"key", "image_id"} and names & {"caption", "exclude"}):
        raise UsageError(
            f"{file} has the columns {', '.join(table.names) or 'none'}. It needs `key` or "
            "`image_id`, and `caption` or `exclude`."
        )
    if table.damaged:
        raise UsageError(
            "Nothing was imported. Fix {}: line {}: {}".format(file, *table.damaged[0])
        )
    return [
        (
            line,
            {name: unguarded("" if value is None else str(value)) for name, value in row.items()},
        )
        for line, row in table.rows
    ]
