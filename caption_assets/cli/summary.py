"""What a run leaves on the screen."""

import shlex
from collections import defaultdict

from caption_assets.cli.output import err, out, table
from caption_assets.cli.progress import TerminalProgress
from caption_assets.export.left_out import REASONS, left_out
from caption_assets.project import Project, project_folder
from caption_assets.sql import read_sql
from caption_assets.tables.query import connect, query, records

_QUALITY = "select captioner, ok, failed, pending, flagged_rate, mean_score from quality"
_REJECTED = "select key, error from images where status = 'rejected'"


def summarize(
    project: Project, progress: TerminalProgress, captions: bool, about: str | None = None
) -> int:
    """Prints the counts, a few captions and a command to try. Returns the exit code.

    If the run was of the captioner `about` alone, the captions shown are of its images, and only
    its work counts as left.
    """

    def rows(sql: str) -> list[tuple]:
        with query(project, sql) as result:
            return list(result.rows)

    def command(*words: str) -> str:
        where = [] if project.folder == project_folder() else ["--project", str(project.folder)]
        quoted = [f'"{word}"' if " " in word else word for word in words]  # our own words
        return " ".join(["caption-assets", *quoted, *map(shlex.quote, where)])

    counts = defaultdict(int, rows("select status, count(*) from images group by status"))
    left = 0 if about else counts["pending"]
    pending = f", {counts['pending']:,} pending" if counts["pending"] else ""
    found = sum(counts.values())
    out(f"\n{found:,} images: {counts['ok']:,} ok, {counts['rejected']:,} rejected{pending}")
    if captions:
        for name, ok, failed, waiting, flagged, score in rows(_QUALITY):
            judged = f"; {flagged:.0%} flagged" if ok else ""
            judged += "" if score is None else f", mean score {score:.3f}"
            out(f"{name}: {ok:,} captioned, {failed:,} failed, {waiting:,} pending{judged}")
            if about in (None, name):
                left += failed + waiting
        [(final,)] = rows("select count(*) from final_captions")
        out(f"{final:,} of the {counts['ok']:,} have a final caption")
        if final < counts["ok"]:
            _explain_missing(project)
        if examples := records(project, read_sql("tables/examples"), about=about):
            out()
            table(["key", "captioner", "caption"], (list(row.values()) for row in examples))
    out()
    causes = progress.causes()
    for line in causes[:10]:
        err(line, style="red")
    if len(causes) > 10:
        err(f"{len(causes) - 10:,} more failures are in the run's log, in `caption-assets ui`.")
    if counts["rejected"]:
        out(f"Why rejected: {command('sql', _REJECTED)}")
    if progress.wrong_call:
        return 2
    if left or progress.failures:
        out(f"To retry only what is left: {command('run' if captions else 'prepare')}")
        return 1
    if not progress.worked:
        out("Everything was already done.")
    following = ("sql", "select key, caption from captions limit 20") if captions else ("run",)
    out(f"Next: {command(*following)}")
    if captions:
        out(f"  or: {command('report')}")
    return 0


def _explain_missing(project: Project) -> None:
    with connect(project) as database:
        database.execute("create temp view final as from final_captions")
        reasons, advice = left_out(database, project.config)
    for reason, count in reasons.most_common():
        if reason not in (REASONS["rejected"], REASONS["pending"]):  # the first line has those
            out(f"  {count:,} {reason}")
    for line in advice:
        out(line)
