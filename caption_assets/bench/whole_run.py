"""Times the `run` command itself, with scoring, in projects that are thrown away."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tomlkit
from pydantic import BaseModel

from caption_assets.bench.heat import Asked, Measurement
from caption_assets.config.schema import CaptionerSettings, Config, SourceSettings
from caption_assets.errors import Unavailable, UsageError
from caption_assets.models.catalog import model_type
from caption_assets.project import CONFIG_NAME, Project
from caption_assets.steps.progress import Progress
from caption_assets.steps.workspace import Workspace
from caption_assets.store.store import Pin
from caption_assets.system.processes import run_module

_LEAST_WORK = 0.25  # of the fixed cost. With less, the rate would be mostly that cost's noise


class PipelineTiming(BaseModel):
    """The rate and the share are None if the run was too short to tell them."""

    images: int
    captions: int  # each is scored
    seconds: float  # from the command's start to its end
    fixed_seconds: float  # of a run of one image and one token
    images_per_second: float | None  # beyond the fixed cost
    engine_share: float | None  # of the engine's rate on the same images

    @classmethod
    def of(
        cls, asked: Asked, seconds: float, fixed_seconds: float, engine_rate: float
    ) -> "PipelineTiming":
        work = seconds - fixed_seconds
        rate = (len(asked) - 1) / work if work >= _LEAST_WORK * fixed_seconds else None
        return cls(
            images=len(asked),
            captions=sum(len(questions) for _, questions in asked),
            seconds=seconds,
            fixed_seconds=fixed_seconds,
            images_per_second=rate,
            engine_share=rate and rate / engine_rate,
        )


def time_pipeline(
    workspace: Workspace,
    captioner: CaptionerSettings,
    asked: Asked,
    engine: Measurement,
    random_weights: bool,
    progress: Progress,
) -> PipelineTiming:
    """`captioner` names a model's folder. Each of an image's questions gets a copy of it."""
    with tempfile.TemporaryDirectory(prefix="caption-assets-bench-") as name:
        folder = Path(name)
        if random_weights:
            progress.begin("Writing random weights for the scorer")
            scorer = _random_scorer(folder / "scorer")
        else:
            progress.begin(f"Fetching {workspace.config.score.model}")
            scorer = _fetch_scorer(workspace, progress)
        # The large run is first, so that a cold cache counts against the rate and not for it.
        progress.begin(f"Timing a whole run of {len(asked):,} images")
        seconds = _time_run(_stage(folder / "all", workspace.config, captioner, scorer, asked))
        progress.begin("Timing a whole run of one image")
        least = [(file, [q._replace(tokens=1) for q in questions]) for file, questions in asked[:1]]
        fixed = _time_run(_stage(folder / "one", workspace.config, captioner, scorer, least))
    return PipelineTiming.of(asked, seconds, fixed, engine.images_per_second)


def _random_scorer(folder: Path) -> str:
    try:
        run_module("caption_assets.bench.random_scorer", str(folder))
    except ChildProcessError as error:
        raise ChildProcessError(
            f"Cannot write a random scorer in {folder}: {error}. It needs 1 GB; TMPDIR moves it."
        ) from None
    return str(folder)


def _fetch_scorer(workspace: Workspace, progress: Progress) -> str:
    """The project's, even if it does not score."""
    keys = workspace.config.score.model_dump(exclude={"enabled"})
    model = workspace.model(CaptionerSettings(name="scores", **keys))
    pin = workspace.store.pinned(model.pin_key()) or model.resolve(progress.note)
    return model.fetch(pin.version, progress.detail)


def _stage(
    folder: Path, config: Config, captioner: CaptionerSettings, scorer: str, asked: Asked
) -> Path:
    """Writes the images and a project with one local worker, and returns the project's folder."""
    (images := folder / "images").mkdir(parents=True)
    with (images / "metadata.jsonl").open("w", encoding="utf-8") as rows:
        for index, (file, questions) in enumerate(asked):
            (images / f"{index}.jpg").write_bytes(Path(file).read_bytes())
            texts = {f"prompt_{n}": question.prompt for n, question in enumerate(questions)}
            print(json.dumps({"file_name": f"{index}.jpg", **texts}), file=rows)
    captioners, schema = [], None
    if captioner.schema is not None:  # in a file, as TOML has no null
        Path(schema := str(folder / "schema.json")).write_text(json.dumps(captioner.schema))
    for n, (template, _, tokens) in enumerate(asked[0][1]):
        # Left as it is where it can be, since Moondream2's mode follows the prompt.
        fixed = all(questions[n].prompt == template for _, questions in asked)
        prompt = template if fixed else f"{{metadata.prompt_{n}}}"
        own: dict[str, object] = {"name": f"prompt_{n}", "prompt": prompt, "max_new_tokens": tokens}
        own |= {"schema": schema, "only": None, "extra_body": None}
        captioners.append(captioner.model_copy(update=own))
    staged = Config(
        shard_size=config.shard_size,
        sources=[SourceSettings(name="sample", path=str(images), format="folder")],
        resize=config.resize.model_copy(update={"min_side": 0, "max_aspect": 0}),
        captioners=captioners,
        compute=config.compute.model_copy(update={"launcher": "local", "workers": 1}),
        checks=config.checks.model_copy(update={"stop_on_garbage": False}),
        score=config.score.model_copy(update={"enabled": True, "model": scorer}),
        flags=config.flags,
        final=config.final,
    )
    (project := folder / "project").mkdir()
    text = tomlkit.dumps(staged.model_dump(exclude_none=True))
    (project / CONFIG_NAME).write_text(text, encoding="utf-8")
    # A run would hash a folder's weights, which it does not for a preset.
    workspace = Workspace(Project.open(project))
    for settings in (captioners[0], workspace.scorer):
        if settings and (model := workspace.model(settings)).kind == "folder":
            workspace.store.pin(model.pin_key(), Pin(model.name, model_type(Path(model.name))))
    return project


def _time_run(project: Path) -> float:
    """Raises unless every image got its captions, and those their scores."""
    command = [sys.executable, "-P", "-m", "caption_assets", "run", "--json"]
    command += ["--project", str(project)]
    started = time.perf_counter()
    ran = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    seconds = time.perf_counter() - started
    if ran.returncode:
        failure = UsageError if ran.returncode == 2 else Unavailable
        raise failure(f"The timed run failed: {_cause(ran)}")
    return seconds


def _cause(ran: subprocess.CompletedProcess[bytes]) -> str:
    try:
        reply = json.loads(ran.stdout)
    except ValueError:
        last = ran.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return last or f"it ended with code {ran.returncode}"
    if "error" in reply:
        return reply["error"]["message"].partition("\n")[0]
    return next(iter(reply["failures"]), f"{reply['unfinished']:,} captions failed")
