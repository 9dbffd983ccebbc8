"""`CaptionProject`: a project's operations, as Python programs and the commands call them.

Each method imports its work when it is called, so that `--help` and `status` start quickly.
"""

import contextlib
import numbers
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from caption_assets.api import results
from caption_assets.api.progress import TerminalProgress, silence_widget_warning
from caption_assets.errors import RunFailed, UsageError
from caption_assets.system.platforms import require_unix

if TYPE_CHECKING:
    import dagster as dg
    import duckdb
    import pyarrow as pa

    from caption_assets.api.estimate import Estimate
    from caption_assets.api.review import Review
    from caption_assets.api.status import Status
    from caption_assets.bench.race import Race
    from caption_assets.evaluation.results import Evaluation
    from caption_assets.evaluation.truth import TruthFiles
    from caption_assets.steps.workspace import Workspace
    from caption_assets.tables.query import Answer

AnyPath = str | os.PathLike[str]
Setting = AnyPath | int | float | bool | Mapping[str, Any] | Sequence[str] | None


class CaptionProject:
    """A project's folder, which need not exist until `configure`. Each call reads it anew.

    The default folder is the CLI's. A wrong call, config or source raises `UsageError`. A method
    does what the command of its name does, and its keywords are that command's flags. With `quiet`
    it shows no progress.
    """

    def __init__(self, folder: AnyPath | None = None) -> None:
        from caption_assets.project import project_folder

        require_unix()
        silence_widget_warning()
        self.folder = project_folder(None if folder is None else _path("folder", folder))

    def __repr__(self) -> str:
        return f"CaptionProject({str(self.folder)!r})"

    def configure(
        self, *sources: AnyPath, models: Sequence[AnyPath] = (), **settings: Setting
    ) -> list[str]:
        """Creates or edits `captions.toml`, keeping its comments, and returns what changed.

        A setting is a key (`size=256`), a section (`flags={"token_window": 77}`), or captioners or
        sources by name (`captioners={"long": {"model": "moondream2"}, "old": None}`). Within a
        dict, None removes the key or the entry. `recipe="lora"` writes a recipe's blocks, and
        `captioner="long"` says whom `models` and a captioner's keys are for.
        """
        from caption_assets.api.configure import configure
        from caption_assets.config.overrides import Overrides

        flags, changes = Overrides.parse(sources, models, settings), list[str]()
        named_model = any("model" in (each or {}) for each in flags.named_captioners.values())
        pin, waiting = bool(flags.models) or named_model, TerminalProgress().note
        configure(self.folder, flags, changes.append, pin_models=pin, waiting=waiting)
        return changes

    def run(self, *, allow_removals: bool = False, quiet: bool = False) -> "Status":
        """Does whatever is missing. Raises `RunFailed`, with the tables built, if any is left."""
        return self._run(True, allow_removals, quiet)

    def prepare(
        self, *, score: bool = False, allow_removals: bool = False, quiet: bool = False
    ) -> "Status":
        """As `run`, but only scans, resizes and filters. With `score` it embeds the images too."""
        return self._run(False, allow_removals, quiet, score=score or None)

    def status(self, *, scan: bool | None = None, quiet: bool = False) -> "Status":
        """What is done, and what the next run would do. `scan` lists the sources too."""
        with TerminalProgress(quiet):
            from caption_assets.api.status import status

            return status(self._workspace(), scan)

    def trial(
        self,
        source: AnyPath | None = None,
        *,
        models: Sequence[AnyPath] = (),
        prompts: Sequence[str] = (),
        images: int = 50,
        sample_seed: int = 0,
        out: AnyPath | None = None,
        references: AnyPath | None = None,
        boxes: AnyPath | None = None,
        synonyms: AnyPath | None = None,
        quiet: bool = False,
        **settings: Setting,
    ) -> results.TrialResult:
        """Runs a recipe, or each model with each prompt, on one sample. `out` names a page for it.

        The settings are those of `configure`. Nothing is saved in the project. With references,
        the source's or those given, the result has an `evaluation`.
        """
        templates = _texts("prompts", prompts)
        count, seed = _integer("images", images, 1, 1000), _integer("sample_seed", sample_seed)
        page = None if out is None else _path("out", out)
        with TerminalProgress(quiet) as progress:
            from caption_assets.api.trial import trial

            workspace = self._unsaved(source, models, settings)
            meant = _texts("captioner", settings.get("captioner"))
            files = _truth_files(references, boxes, synonyms)
            return trial(workspace, templates, meant, count, seed, page, files, progress)

    def estimate(
        self,
        source: AnyPath | None = None,
        *,
        models: Sequence[AnyPath] = (),
        images: int | None = None,
        gpus: int | None = None,
        price_per_hour: float | None = None,
        quiet: bool = False,
        **settings: Setting,
    ) -> "Estimate":
        """Measures a sample on this machine, and gives the hours, cost and disk of what is left.

        `price_per_hour` is that of one GPU. The settings are those of `configure`, and not saved.
        """
        images = None if images is None else _integer("images", images, 1)
        gpus = None if gpus is None else _integer("gpus", gpus, 1)
        price = price_per_hour
        if price is not None and not (isinstance(price, numbers.Real) and float(price) >= 0):
            raise UsageError(f"price_per_hour must be a number of at least 0, not {price!r}.")
        with TerminalProgress(quiet) as progress:
            from caption_assets.api.estimate import estimate

            return estimate(self._unsaved(source, models, settings), images, gpus, price, progress)

    def bench(
        self,
        source: AnyPath | None = None,
        *,
        models: Sequence[AnyPath] = (),
        workload: str | None = None,
        pipeline: bool = False,
        images: int | None = None,
        slow_images: int = 3,
        random_weights: bool = False,
        sweep: Mapping[str, Sequence[int]] | None = None,
        endpoint: str | None = None,
        endpoint_model: str | None = None,
        quiet: bool = False,
        **settings: Setting,
    ) -> list["Race"]:
        """Times the native engine against transformers, or with `pipeline` against a whole run.

        `workload` is short, long or recipe, and `sweep` is like `{"batch_size": [16, 64]}`. The
        settings are those of `configure`. They win over the workload's, and are not saved.
        """
        images = None if images is None else _integer("images", images, 1)
        slow_images = _integer("slow_images", slow_images, 0)
        with TerminalProgress(quiet) as progress:
            from caption_assets.api import bench as api
            from caption_assets.bench.race import Plan
            from caption_assets.config.overrides import Overrides

            # These describe a further contender, and not the project's captioners.
            server = {key: settings.pop(key, None) for key in ("api_key_env", "concurrency")}
            plan = Plan(
                images=images,
                slow_images=slow_images,
                random_weights=bool(random_weights),
                served=api.served(endpoint, endpoint_model, server),
                sweeps=api.checked_sweeps({} if sweep is None else sweep),
                workload=api.named_workload(workload),
                pipeline=bool(pipeline),
            )
            flags = Overrides.parse([] if source is None else [source], models, settings)
            return api.benchmark(self.folder, flags, plan, progress)

    def evaluate(
        self,
        *,
        references: AnyPath | None = None,
        boxes: AnyPath | None = None,
        synonyms: AnyPath | None = None,
        captioner: str | Sequence[str] = (),
        variant: str | Sequence[str] = (),
        baseline: str | None = None,
        where: str | None = None,
        images: int = 2000,
        sample_seed: int = 0,
        image_column: str | None = None,
        text_column: str | None = None,
        encoding: str | None = None,
        quiet: bool = False,
    ) -> "Evaluation":
        """Measures the captions on a seeded sample, and says which captioner is better.

        `references` are by default the source's texts. `boxes` is a COCO instances file, by which
        invented objects are counted. No model is called.
        """
        with TerminalProgress(quiet) as progress:
            from caption_assets.api.evaluate import evaluate
            from caption_assets.evaluation.sample import Choice

            reading = {"image_column": image_column, "text_column": text_column}
            files = _truth_files(references, boxes, synonyms, encoding=encoding, **reading)
            choice = Choice(
                images=_integer("images", images, 1),
                sample_seed=_integer("sample_seed", sample_seed),
                captioners=_texts("captioner", captioner),
                variants=_texts("variant", variant),
                where=None if where is None else _text("where", where),
                baseline=None if baseline is None else _text("baseline", baseline),
            )
            return evaluate(self._workspace(), files, choice, progress)

    def report(
        self,
        out: AnyPath = "report.html",
        *,
        references: AnyPath | None = None,
        boxes: AnyPath | None = None,
        synonyms: AnyPath | None = None,
        quiet: bool = False,
    ) -> results.ReportResult:
        """Writes one offline page: charts, the worst captions, and a form for corrections.

        With references, the source's or those given, it has an evaluation of a small sample.
        """
        with TerminalProgress(quiet) as progress:
            from caption_assets.api.report import write_report

            files = _truth_files(references, boxes, synonyms)
            return write_report(self._workspace(), _path("out", out), files, progress)

    def review(self, *, quiet: bool = False) -> "Review":
        """What the page of `review` does, as calls: find, look at and correct any image.

        Use it in a `with` block, whose end gives the tables the edits.
        """
        with TerminalProgress(quiet) as progress:
            from caption_assets.api.review import Review

            return Review(self.folder, progress)

    def search(self, text: str, *, limit: int = 10, quiet: bool = False) -> list[results.SearchHit]:
        """The images that look most like a text, the best first. It needs embeddings."""
        with TerminalProgress(quiet):
            from caption_assets.api.search import search

            return search(self._workspace(), _text("text", text), _integer("limit", limit, 1))

    def edit(
        self, edits: "AnyPath | Iterable[Mapping[str, object]] | pa.Table", *, quiet: bool = False
    ) -> results.EditResult:
        """Imports corrections and exclusions, all or none, from a CSV file or from rows.

        A row has `key` or `image_id`, and `caption` or `exclude`.
        Its `variant` is by default `main`.
        """
        with TerminalProgress(quiet) as progress:
            from caption_assets.api import edits as api

            if isinstance(edits, str | os.PathLike):
                counts = api.import_edits(self._workspace(), _path("edits", edits), progress)
            else:
                counts = api.apply_edits(self._workspace(), _rows(edits), progress)
        return results.EditResult(**{name.replace(" ", "_"): n for name, n in counts.items()})

    def redo(
        self,
        where: str,
        *,
        model: AnyPath | None = None,
        name: str | None = None,
        quiet: bool = False,
        **settings: Setting,
    ) -> results.RedoResult:
        """Adds a captioner for just the images that meet an SQL condition, and runs it alone.

        The settings are a captioner's keys. Those not given are as in the one that `captioner` or
        `variant` names, which a recipe needs, or else as in the first.
        """
        with TerminalProgress(quiet) as progress:
            from caption_assets.api.run import redo

            given = {"model": model, "name": name, **settings}
            result = redo(self.folder, _text("where", where), given, progress)
        if result.run:
            _require_finished(result.run)
        return result

    def export(
        self,
        out: AnyPath | None = None,
        *,
        format: str | None = None,
        in_place: bool = False,
        overwrite: bool = False,
        variant: str | Sequence[str] = (),
        split: Mapping[str, float] | str | Sequence[str] = (),
        names: str = "id",
        where: str | None = None,
        captioner: str | None = None,
        keep_flagged: bool = False,
        dedupe: bool = False,
        resized: bool = False,
        images: bool = True,
        shuffle: bool | None = None,
        seed: int = 0,
        samples_per_file: int = 0,
        instruction: str = "Describe this image.",
        pack_tokens: int = 0,
        pack_images: int = 3,
        image_tokens: int = 64,
        tokenizer: AnyPath | None = None,
        allow_missing: bool = False,
        quiet: bool = False,
    ) -> results.ExportResult:
        """Writes the final captions and their images into a new folder, as a trainer reads them.

        The default `format` is parquet. `in_place` takes no folder, and writes a .txt beside each
        original. `variant` is one name or several, and `split` is like `{"val": 0.01}`.

        If originals have changed or gone, it writes the rest, and then raises `RunFailed` unless
        `allow_missing` is set.
        """
        with TerminalProgress(quiet) as progress:
            from caption_assets.api.export import export
            from caption_assets.export.base import Options
            from caption_assets.export.choice import Choice
            from caption_assets.export.splits import Splits

            folder = None if out is None else _path("out", out)
            where = None if where is None else _text("where", where)
            variants = tuple(_texts("variant", variant))
            choice = Choice(where, captioner, keep_flagged, dedupe, resized, images, variants)
            if names not in ("id", "original"):
                raise UsageError(f"names must be 'id' or 'original', not {names!r}.")
            options = Options(
                instruction=_text("instruction", instruction),
                pack_tokens=_integer("pack_tokens", pack_tokens, 0),
                pack_images=_integer("pack_images", pack_images, 1),
                image_tokens=_integer("image_tokens", image_tokens, 0),
                tokenizer=None if tokenizer is None else _path("tokenizer", tokenizer),
                shuffle=shuffle,
                seed=_integer("seed", seed),
                samples_per_file=_integer("samples_per_file", samples_per_file, 0),
                splits=Splits.parse(
                    split if isinstance(split, Mapping) else _texts("split", split)
                ),
                original_names=names == "original",
            )
            result = export(
                self._workspace(), folder, format, choice, options, in_place, overwrite, progress
            )
        if result.missing and not allow_missing:
            raise RunFailed(
                f"The export in {result.folder} lacks {result.missing:,} images that have changed "
                "or gone since they were captioned. Call run() and export again"
                + ("." if in_place else ", or pass resized=True.")
            )
        return result

    def gc(
        self,
        *,
        delete: bool = False,
        captions: Sequence[str] = (),
        removed: bool = False,
        quiet: bool = False,
    ) -> results.GcResult:
        """Lists what the configuration no longer reaches.

        `delete` deletes unused pixels and leftovers, the items that `captions` names, and with
        `removed` the pixels of images that were removed or changed, and their traces in the tables.
        """
        with TerminalProgress(quiet) as progress:
            from caption_assets.api import gc

            workspace = self._workspace()
            with gc.undisturbed(workspace, progress.note) if delete else contextlib.nullcontext():
                progress.begin("Listing the store")
                found = gc.find_garbage(workspace)
                chosen = gc.choose(found, _texts("captions", captions), removed)
                if delete:
                    progress.begin("Deleting")
                    gc.delete(workspace, chosen)
            if delete and removed and workspace.project.database.exists():
                from caption_assets.tables.build import rebuild_tables

                rebuild_tables(workspace, progress)
        items = [
            results.GcItem(
                kind=item.kind,
                name=item.name,
                description=item.description,
                bytes=item.bytes,
                files=len(item.files),
                deleted=bool(delete) and item in chosen,
            )
            for item in found
        ]
        return results.GcResult(items=items, bytes=sum(item.bytes for item in chosen))

    def connect(self) -> "duckdb.DuckDBPyConnection":
        """A read-only connection. It blocks no run, and goes on showing the tables as they were."""
        from caption_assets.project import Project
        from caption_assets.steps.progress import Progress
        from caption_assets.tables.build import catch_up
        from caption_assets.tables.query import connect

        catch_up(project := Project.open(self.folder), Progress())
        return connect(project)

    def sql(self, query: str, parameters: Sequence[Any] | Mapping[str, Any] = ()) -> "pa.Table":
        """The rows of a read-only query."""
        import duckdb
        import pyarrow as pa

        with self.connect() as database:
            try:
                rows = database.sql(query, params=parameters)
                return pa.table({}) if rows is None else rows.to_arrow_table()
            except duckdb.Error as error:
                raise UsageError(f'{error}\n"show all tables" lists their columns.') from error

    def table(self, name: str = "final_captions") -> "pa.Table":
        """One of the tables, whole."""
        names = self.sql("show tables")["name"].to_pylist()
        if name not in names:
            raise UsageError(f"There is no table {name!r}. They are {', '.join(names)}.")
        return self.sql("from query_table(?)", [name])

    def definitions(self, name: str = "captions") -> "dg.Definitions":
        """To merge into a Dagster code location. All names in them start with `name`."""
        from caption_assets.defs.definitions import build_definitions
        from caption_assets.defs.specs import Names
        from caption_assets.project import Project

        if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
            raise UsageError(
                f"{name!r} cannot start Dagster's names: use a letter, then letters, digits and _."
            )
        return build_definitions(Project.open(self.folder), names=Names(name))

    def _run(
        self, captions: bool, allow_removals: bool, quiet: bool, **settings: Setting
    ) -> "Status":
        with TerminalProgress(quiet) as progress:
            from caption_assets.api.run import run
            from caption_assets.config.overrides import Overrides

            summary = run(
                self.folder,
                Overrides.pick(settings),
                progress,
                captions=captions,
                allow_removals=allow_removals,
            )
        _require_finished(summary)
        return self.status(scan=False, quiet=quiet)

    def _workspace(self) -> "Workspace":
        from caption_assets.project import Project
        from caption_assets.steps.workspace import Workspace

        return Workspace(Project.open(self.folder))

    def _unsaved(
        self, source: AnyPath | None, models: Sequence[AnyPath], settings: Mapping[str, Setting]
    ) -> "Workspace":
        """The project as `configure` would leave it, with only `source` if that is given."""
        from caption_assets.api.configure import unsaved_project
        from caption_assets.config.overrides import Overrides
        from caption_assets.steps.workspace import Workspace

        flags = Overrides.parse([] if source is None else [source], models, settings)
        return Workspace(unsaved_project(self.folder, flags), read_only=True)


@contextlib.contextmanager
def stream_query(folder: Path, query: str) -> Iterator["Answer"]:
    """The rows of a read-only query one by one, for results that need not fit in memory."""
    from caption_assets.project import Project
    from caption_assets.tables import query as tables

    if tables.behind(project := Project.open(folder)):
        from caption_assets.tables.build import catch_up

        with TerminalProgress() as progress:
            catch_up(project, progress)
    with tables.query(project, query) as answer:
        yield answer


def _require_finished(summary: results.RunSummary) -> None:
    if summary.failures:
        raise (UsageError if summary.usage_error else RunFailed)("\n".join(summary.failures))
    if changed := summary.unfinished and summary.images["pending"]:
        raise RunFailed(f"{changed:,} images changed while they were read. Run again.")
    if summary.unfinished:
        raise RunFailed(f"{summary.unfinished:,} captions are failed or pending. Run again.")


def _truth_files(
    references: object, boxes: object, synonyms: object, **reading: object
) -> "TruthFiles":
    from caption_assets.evaluation.truth import TruthFiles
    from caption_assets.project import locate

    given = {name: _text(name, value) for name, value in reading.items() if value is not None}
    for name, value in (("references", references), ("boxes", boxes), ("synonyms", synonyms)):
        if value == "":  # as an unset variable of the shell gives
            raise UsageError(f"{name} is empty. Give a path, or leave it out.")
        if value is not None:
            path = value if isinstance(value, str) else str(_path(name, value))  # a URL stays one
            given[name] = locate(path, Path.cwd())
    return TruthFiles(**given)


def _path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{name} must be a str or a path, not {value!r}.")
    return Path(os.path.expanduser(value))


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{name} must be a str, not {value!r}.")
    return value


def _texts(name: str, values: object) -> list[str]:
    """A list of str. One str stands for a list of it, and None for an empty one."""
    if isinstance(values, Iterable) and not isinstance(values, str):
        return [_text(f"Each of {name}", value) for value in values]
    return [] if values is None else [_text(name, values)]


def _integer(name: str, value: object, least: int | None = None, most: int | None = None) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise UsageError(f"{name} must be a whole number, not {value!r}.")
    if least is not None and int(value) < least:
        raise UsageError(f"{name} must be at least {least:,}, not {value}.")
    if most is not None and int(value) > most:
        raise UsageError(f"{name} must be at most {most:,}, not {value}.")
    return int(value)


def _rows(edits: Any) -> list[Mapping[str, object]]:
    """From an Arrow table, or from dicts."""
    rows = edits.to_pylist() if hasattr(edits, "to_pylist") else edits
    listed = list(rows) if isinstance(rows, Iterable) else [rows]
    if not all(isinstance(row, Mapping) for row in listed):
        raise UsageError(
            "edit takes a CSV file's path, an Arrow table or a list of dicts, such as "
            '[{"key": "a.jpg", "caption": "A cat."}]. Of a DataFrame, pass to_dict("records").'
        )
    return listed
