"""Imports corrections and exclusions from a CSV or from Python: all of the rows, or none."""

import contextlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from caption_assets.config.schema import MAIN, Config
from caption_assets.errors import UsageError
from caption_assets.sources.rows import read_rows
from caption_assets.sql import read_sql
from caption_assets.steps.progress import Progress
from caption_assets.steps.workspace import Workspace
from caption_assets.store.edits import Edit, next_edits_file, no_edit, save_edits
from caption_assets.tables.build import build_tables, editing, require_current_tables
from caption_assets.tables.query import records
from caption_assets.tables.wording import Wording
from caption_assets.text_files import unguarded

Effect = Literal["corrected", "excluded", "taken back", "unchanged"]
Rows = list[tuple[str, dict[str, str]]]  # each with its place for errors, such as "line 3"

_YES, _NO = {"true", "yes", "y", "1", "x"}, {"false", "no", "n", "0", ""}
_COLUMNS = ("key", "image_id", "source", "content_hash", "variant", "caption", "exclude")
_SURROGATE = re.compile("[\ud800-\udfff]")
_MOST_PROBLEMS = 10  # that one error lists


class Image(NamedTuple):
    image_id: str
    content_hash: str
    shard: str
    skipped: str | None


class Change(NamedTuple):
    """What one row asks for. A column that the row lacks is None, and stays as it was."""

    caption: str | None
    exclude: bool | None


Changes = Mapping[tuple[Image, str], Change]  # by image and variant


def import_edits(workspace: Workspace, file: Path, progress: Progress) -> Counter[Effect]:
    """Stores a CSV's edits and updates the tables. Returns how many rows had each effect."""
    return _apply(workspace, _read_csv(file), str(file), progress)


def apply_edits(
    workspace: Workspace, rows: Iterable[Mapping[str, object]], progress: Progress
) -> Counter[Effect]:
    """As `import_edits`, for rows such as `{"key": "a.jpg", "exclude": True}`.

    None and NaN are blank cells, which take an earlier edit back. A missing key leaves it.
    """
    cells = []
    for number, row in enumerate(rows, 1):
        place = f"row {number}"
        try:
            cells.append((place, _cells(row)))
        except ValueError as error:
            raise _refusal("the rows", [f"{place}: {error}"]) from None
    return _apply(workspace, cells, "the rows", progress)


def _apply(workspace: Workspace, rows: Rows, origin: str, progress: Progress) -> Counter[Effect]:
    require_current_tables(workspace, progress)
    changes = _match_images(workspace, rows, origin)
    with editing(workspace.project, progress):
        counts = None
        while counts is None:
            with contextlib.suppress(FileExistsError):  # another machine has just edited the store
                counts = _store(workspace, changes)
    build_tables(workspace, progress)
    columns = rows[0][1] if rows else {}
    exported = (f"caption_{name}".lower() for name in workspace.config.variant_names)
    if unread := [name for name in exported if name in columns]:
        progress.note(
            f"The columns {', '.join(unread)} are not imported: only `caption` is. To correct "
            "another variant, export it alone, with --variant."
        )
    corrected = {image for (image, _), change in changes.items() if change.caption}
    if filtered := sum(image.skipped == "filter" for image in corrected):
        progress.note(
            f"[filter] skips {filtered:,} of the corrected images. Their edits are kept, and "
            "become final captions when it lets them in."
        )
    return counts


def _match_images(workspace: Workspace, rows: Rows, origin: str) -> Changes:
    """Finds each row's image, and raises `UsageError` if any row is wrong."""
    ids = [row["image_id"] for _, row in rows if row.get("image_id")]
    keys = [row.get("key", "") for _, row in rows if not row.get("image_id")]
    known = defaultdict(list)
    for column, names in (("image_id", ids), ("key", keys)):
        if spellings := sorted({each for name in names for each in _spellings(name)}):
            sql = read_sql("api/named").format(column=column)
            for image in records(workspace.project, sql, names=spellings):
                known[column, image[column]].append(image)

    changes: dict[tuple[Image, str], Change] = {}
    excluded: dict[Image, bool] = {}  # as cells that are not blank say
    config, problems = workspace.config, []
    variants = {name.lower(): name for name in config.variant_names}  # a spreadsheet capitalises
    wordings = {name: Wording(rules) for name, rules in config.variants.items()}
    instead_of_main = _instead_of_main(config)
    for place, row in rows:
        column = "image_id" if row.get("image_id") else "key"
        name, exclude = row.get(column, ""), row.get("exclude", "").strip().lower()
        found = next(filter(None, (known[column, each] for each in _spellings(name))), [])
        found = [image for image in found if row.get("source") in (None, "", image["source"])]
        given, caption = row.get("variant", "").strip(), row.get("caption", "").strip()
        variant = variants.get(given.lower() or MAIN)
        if len(found) != 1:
            why = "no ok image has it; write it as the `images` table does, folders included"
            why = "several sources have it; add a `source` column" if found else why
            problems.append(f"{place}: {column} {name!r}: {why}")
        elif exclude not in _YES | _NO:
            problems.append(f"{place}: exclude is {exclude!r}; write true or false")
        elif variant is None:
            choices = ", ".join(config.variant_names)
            problems.append(f"{place}: variant is {given!r}; write one of {choices}")
        elif caption and not given and instead_of_main:
            problems.append(
                f"{place}: no captioner writes main, which a row without a `variant` is for; "
                f"write in that column one of {', '.join(instead_of_main)}, or main"
            )
        elif row.get("content_hash") not in (None, "", found[0]["content_hash"]):
            problems.append(f"{place}: {found[0]['key']} has changed since; remove this row")
        else:
            if variant in wordings:  # or it would keep today's prefix beside a later one
                caption = wordings[variant].bare(caption) or caption
            change = Change(
                caption if "caption" in row else None,
                exclude in _YES if "exclude" in row else None,
            )
            target = Image(*(found[0][field] for field in Image._fields))
            if changes.setdefault((target, variant), change) != change or (
                exclude and excluded.setdefault(target, exclude in _YES) != change.exclude
            ):
                problems.append(f"{place}: an earlier row says otherwise of {name!r}")
    if problems:
        raise _refusal(origin, problems)
    return changes


def _instead_of_main(config: Config) -> list[str]:
    """The other variants, if they alone have captions."""
    has_main = config.final.use_source_text or MAIN in (c.competes_in for c in config.captioners)
    return [] if has_main else config.variant_names[1:]


def _refusal(origin: str, problems: list[str]) -> UsageError:
    lines = [f"Nothing was imported. Fix {origin}:", *problems[:_MOST_PROBLEMS]]
    if len(problems) > _MOST_PROBLEMS:
        lines.append(f"and {len(problems) - _MOST_PROBLEMS:,} more")
    return UsageError("\n  ".join(lines))


def _store(workspace: Workspace, changes: Changes) -> Counter[Effect]:
    """Applies the changes to the edits that are stored at this moment, and saves what differs."""
    name = next_edits_file(workspace.store)  # before they are read, so that a later one is noticed
    workspace.reload_decisions()
    earlier = {
        (edit["image_id"], edit["content_hash"], edit["variant"]): edit
        for edit in workspace.decisions.edits
    }

    def stored(image: Image, variant: str) -> Edit:
        id, content = image.image_id, image.content_hash
        return earlier.get((id, content, variant), no_edit(id, content, variant))

    # Of an image's rows, one for each variant, any may exclude it.
    excluded = {image for (image, _), change in changes.items() if change.exclude}
    counts, edited = Counter[Effect](), dict[tuple[Image, str], Edit]()
    for (image, variant), change in changes.items():
        old = Change(stored(image, variant)["caption"], stored(image, MAIN)["exclude"])
        caption = old.caption if change.caption is None else change.caption or None
        exclude = image in excluded or bool(old.exclude and change.exclude is None)
        counts[_effect(Change(caption, exclude), old)] += 1
        if caption != old.caption:
            edited.setdefault((image, variant), stored(image, variant).copy())["caption"] = caption
        if exclude != old.exclude:
            edited.setdefault((image, MAIN), stored(image, MAIN).copy())["exclude"] = exclude
    if edited:
        shards = {image.image_id: image.shard for image, _ in edited}
        save_edits(workspace.store, name, list(edited.values()), shards, workspace.resize)
    return counts


def _effect(new: Change, old: Change) -> Effect:
    if new == old:
        return "unchanged"
    return "excluded" if new.exclude else "corrected" if new.caption else "taken back"


def _spellings(name: str) -> list[str]:
    return [name, name.strip(), name.strip().replace("\\", "/")]


def _check_columns(names: Iterable[str]) -> None:
    """Raises `ValueError` unless the columns name an image and a change."""
    given = dict.fromkeys(names).keys()
    if not (given & {"key", "image_id"} and given & {"caption", "exclude"}):
        raise ValueError(
            f"has the columns {', '.join(given) or 'none'}. It needs `key` or `image_id`, and "
            "`caption` or `exclude`."
        )


def _cells(row: object) -> dict[str, str]:
    """A row from Python as a CSV would hold it. Raises `ValueError` if none could."""
    if not isinstance(row, Mapping):
        raise ValueError(
            f"is a {type(row).__name__}; give a list of dicts, such as "
            '[{"key": "a.jpg", "caption": "An ant."}]'
        )
    values = {str(name).strip().lower(): value for name, value in row.items()}
    _check_columns(values)
    cells = {}
    for name in filter(values.__contains__, _COLUMNS):
        value = values[name]
        if value is None or (isinstance(value, float) and math.isnan(value)):
            value = ""
        if name == "caption" and not isinstance(value, str):
            raise ValueError(f"caption is {value!r}; give text, or None to take an edit back")
        if _SURROGATE.search(str(value)):
            raise ValueError(f"{name} is not valid Unicode; remove its lone surrogates")
        cells[name] = str(value)
    return cells


def _read_csv(file: Path) -> Rows:
    try:
        data = file.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}. Check its path.") from None
    table = read_rows(file.name, data, headers={"key", "image_id"})
    try:
        _check_columns(table.names)
    except ValueError as error:
        raise UsageError(f"{file} {error}") from None
    if table.damaged:
        raise UsageError(
            "Nothing was imported. Fix {}: line {}: {}".format(file, *table.damaged[0])
        )
    return [
        (
            f"line {line}",
            {name: unguarded("" if value is None else str(value)) for name, value in row.items()},
        )
        for line, row in table.rows
    ]
