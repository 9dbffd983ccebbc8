"""What a run leaves on the screen."""

import shlex
from collections import defaultdict

from caption_assets.cli.output import err, out, table
from caption_assets.cli.progress import TerminalProgress
from caption_assets.project import Project, project_folder
from caption_assets.stages.progress import Outcome
from caption_assets.stages.query import query
from caption_assets.stages.sql import read_sql

_REJECTED = "select key, error from images where status = 'rejected'"


def summarize(project: Project, progress: TerminalProgress, captions: bool) -> int:
    """Prints the counts, a few captions and a command to try. Returns the exit code."""

    def rows(sql: str) -> list[tuple]:
        with query(project, sql) as result:
            return list(result.rows)

    def command(*words: str) -> str:
        where = [] if project.folder == project_folder() else ["--project", str(project.folder)]
        quoted = [f'"{word}"' if " " in word else word for word in words]  # our own words
        return " ".join(["caption-assets", *quoted, *map(shlex.quote, where)])

    counts = defaultdict(int, rows("select status, count(*) from images group by status"))
    left = counts["pending"]
    pending = f", {left:,} pending" if left else ""
    found = sum(counts.values())
    out(f"\n{found:,} images: {counts['ok']:,} ok, {counts['rejected']:,} rejected{pending}")
    if captions:
        for name, ok, failed, waiting in rows("select captioner, ok, failed, pending from quality"):
            out(f"{name}: {ok:,} captioned, {failed:,} failed, {waiting:,} pending")
            left += failed + waiting
        if examples := rows(read_sql("examples")):
            out()
            table(["key", "captioner", "caption"], examples)
    out()
    _print_failures(progress.failures)
    if counts["rejected"]:
        out(f"Why rejected: {command('sql', _REJECTED)}")
    if any(outcome.usage_error for outcome in progress.failures):
        return 2
    if left or progress.failures:
        out(f"To retry only what is left: {command('run' if captions else 'prepare')}")
        return 1
    if not progress.worked:
        out("Everything was already done.")
    following = ("sql", "select key, caption from captions limit 20") if captions else ("run",)
    out(f"Next: {command(*following)}")
    return 0


def _print_failures(failures: list[Outcome]) -> None:
    """Only causes, not the later stages that fail with them, and each cause once."""
    unresized = {outcome.shard for outcome in failures if outcome.stage == "resize"}
    uncaptioned = {outcome.shard for outcome in failures if outcome.stage == "caption"}
    consequences = {"caption": unresized, "merge": unresized | uncaptioned}
    shards = defaultdict(list)
    for outcome in failures:
        if outcome.shard not in consequences.get(outcome.stage, ()):
            shards[outcome.captioner or outcome.stage, outcome.error].append(outcome.shard)
    for (step, error), keys in list(shards.items())[:10]:
        more = f" and {len(keys) - 1:,} more" if len(keys) > 1 else ""
        err(f"{step} failed on shard {keys[0]}{more}: {error}", style="red")
    if len(shards) > 10:
        err(f"{len(shards) - 10:,} more failures are in the run's log, in `caption-assets ui`.")
