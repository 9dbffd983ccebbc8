"""What a project's configuration means in its store: shards, labels, models and fingerprints."""

import functools
import inspect
from collections.abc import Callable, Collection

from caption_assets import answers, replies, sentences
from caption_assets.backends.grammar import compile_grammar
from caption_assets.claims import clauses, cuts, layout, prune, shorten, vocabulary
from caption_assets.config.schema import ROW_FLAGS, SOURCE_TEXT, CaptionerSettings, VerifierSettings
from caption_assets.models.catalog import PRESETS
from caption_assets.models.locate import ModelName
from caption_assets.models.options import ScorerSettings, effective
from caption_assets.project import Project
from caption_assets.sources.base import Findings
from caption_assets.sources.labels import read_labels
from caption_assets.sources.plugin import PluginSource, plugin_name
from caption_assets.sources.source import Source
from caption_assets.sql import read_sql
from caption_assets.steps import verdicts
from caption_assets.steps.decisions import Decisions
from caption_assets.steps.image_conditions import ImageConditions
from caption_assets.steps.models import identify_model, last_pin, stored_pin
from caption_assets.store.captions import ShardCaptions
from caption_assets.store.claims import ShardClaims
from caption_assets.store.fingerprints import (
    Spec,
    caption_spec,
    claims_spec,
    fingerprint,
    resize_spec,
    score_spec,
)
from caption_assets.store.scores import ShardScores
from caption_assets.store.store import Pin, Shard, Store, resized_file


class Workspace:
    """Reads each labels file once, so that one run sees one configuration."""

    def __init__(
        self, project: Project, *, read_only: bool = False, steps: Collection[str] | None = None
    ) -> None:
        """One that is `read_only` stores no pin. With `steps`, it has no other plug-in's step."""
        self.outside_steps = steps
        self.is_trial = False  # the sample of a `try`
        self._read_only = read_only
        self.project = project
        self.config = project.config
        self.store = Store(project.store_url)
        self.files = self.store.files
        self.resize = fingerprint(resize_spec(self.config.resize))
        self.sources = {source.name: source for source in self.config.sources}
        self._pins: dict[CaptionerSettings, Pin | None] = {}
        self.decisions = Decisions(self.store, self.resize, self.sources)
        self._model = functools.cache(functools.partial(identify_model, self.store))
        self._schemas: dict[CaptionerSettings, answers.Schema] = {}
        self._spec = functools.cache(self._make_spec)
        self._fingerprint = functools.cache(lambda *key: fingerprint(self._spec(*key)))
        self._claims_specs: dict[tuple[str, str], Spec] = {}
        self._opened: dict[tuple[str, bool], Source | PluginSource] = {}
        self.label_findings = {name: Findings() for name in self.sources}  # filled by `labels`

    def __reduce__(self) -> tuple[type["Workspace"], tuple[Project]]:
        """A node that is sent one opens the project's store itself."""
        return Workspace, (self.project,)

    def reload_decisions(self) -> None:
        """For when edits, scans or resized images may have been added."""
        self.decisions = Decisions(self.store, self.resize, self.sources)

    @functools.cached_property
    def labels(self) -> dict[str, dict[str, str]]:
        """By source. Read when first needed, as a node that only resizes may lack the files."""
        return {
            name: read_labels(self.project.locate(file), source.encoding, self.label_findings[name])
            if (file := source.labels)
            else {}
            for name, source in self.sources.items()
        }

    @functools.cached_property
    def label_digests(self) -> dict[str, str]:
        return {name: fingerprint(names) for name, names in self.labels.items()}

    @functools.cached_property
    def conditions(self) -> ImageConditions:
        return ImageConditions(self.config)

    @functools.cached_property
    def scorer(self) -> CaptionerSettings | None:
        """The scoring model. None if nothing is scored."""
        settings = self.config.score
        local = any(self.model(c).kind in ("hub", "folder") for c in self.config.captioners)
        wanted = local or self.config.similarity or self.conditions.need_embeddings
        if not (wanted if settings.enabled is None else settings.enabled):
            return None
        return ScorerSettings(name="scores", **settings.model_dump(exclude={"enabled"}))

    @functools.cached_property
    def merge_version(self) -> str:
        limits = self.config.flags.model_dump(include={*ROW_FLAGS, "prune_below"})
        pruning = (prune, shorten, clauses, cuts, vocabulary, layout, sentences)
        code = list(map(inspect.getsource, (replies, verdicts, *pruning)))
        return fingerprint([read_sql("steps/merge"), read_sql("steps/flags"), code, limits])

    def score_spec(self) -> Spec | None:
        version = self.scorer and self.version(self.scorer)
        return score_spec(version, self.config.resize) if version else None

    def scores(self, shard: Shard) -> ShardScores | None:
        spec = self.score_spec()
        return ShardScores(self.files, fingerprint(spec), shard.key) if spec else None

    def shards(self) -> list[Shard]:
        """Those of the configured sources that still have an image."""
        return [shard for shard in self.store.shards() if self.is_live(shard)]

    def is_live(self, shard: Shard) -> bool:
        return shard.source in self.sources and shard.live > 0

    def open(self, source: str, *, remember: bool = False) -> Source | PluginSource:
        """Once, as finding its root takes an object store a listing."""
        settings = self.sources[source]
        opened = (
            PluginSource(settings, self.config.resize.max_bytes)
            if plugin_name(settings.path)
            else Source(self.project, settings, self.store, remember=remember)
        )
        return self._opened.setdefault((source, remember), opened)

    def resized_file(self, shard: Shard) -> str:
        return resized_file(self.resize, shard.key)

    def model(self, captioner: CaptionerSettings) -> ModelName:
        return self._model(captioner, self.project.folder)

    def answer_schema(self, captioner: CaptionerSettings) -> answers.Schema | None:
        """The JSON Schema of its replies, checked. A file is read once."""
        if captioner.schema is not None and captioner not in self._schemas:
            schema = answers.read_schema(captioner.schema, self.project.folder, captioner.name)
            if self.model(captioner).kind in ("hub", "folder"):
                compile_grammar(schema, captioner.name)  # refuses it before any model loads
            self._schemas[captioner] = schema
        return self._schemas.get(captioner)

    def effective(self, captioner: CaptionerSettings, model_type: str | None) -> CaptionerSettings:
        """Its settings as they act. A folder that has a preset's name goes by its path."""
        if captioner.model.lower() in PRESETS and (model := self.model(captioner)).kind == "folder":
            captioner = captioner.model_copy(update={"model": model.name})
        if schema := self.answer_schema(captioner):
            captioner = captioner.model_copy(update={"schema": schema})
        return effective(captioner, model_type)

    def pin(
        self, captioner: CaptionerSettings, note: Callable[[str], None] = lambda _: None
    ) -> Pin:
        """The model's exact version, which is looked up once in a store's life."""
        model = self.model(captioner)
        if model.is_missing() and (last := self.pinned(captioner)):
            return last
        key = model.pin_key()
        if (pin := self.store.pinned(key)) is None:
            pin = stored_pin(self.store, model) or model.resolve(note)
            pin = pin if self._read_only else self.store.pin(key, pin)
        self._pins[captioner] = pin
        return pin

    def pinned(self, captioner: CaptionerSettings) -> Pin | None:
        """Without the network or the weights: None if it takes those and has never run here."""
        if captioner not in self._pins:
            model = self.model(captioner)
            if model.kind == "hub":
                self._pins[captioner] = self.store.pinned(model.pin_key())
            elif model.is_missing():
                self._pins[captioner] = last_pin(self.store, captioner, model)
            elif model.has_hub_base():
                self._pins[captioner] = stored_pin(self.store, model)
            else:
                return self.pin(captioner)
        return self._pins[captioner]

    def version(self, captioner: CaptionerSettings) -> str | None:
        pin = self.pinned(captioner)
        return pin.version if pin else None

    def spec(self, captioner: CaptionerSettings, source: str) -> Spec | None:
        """By source, as labels are: adding a source changes nothing for the others."""
        pins = self._pins_of(captioner)
        return self._spec(captioner, pins, source) if pins else None

    def fingerprint(self, captioner: CaptionerSettings, shard: Shard) -> str | None:
        pins = self._pins_of(captioner)
        return self._fingerprint(captioner, pins, shard.source) if pins else None

    def _pins_of(self, captioner: CaptionerSettings) -> tuple[Pin, ...]:
        """Its own, then those of all that its prompts quote. Empty if one is not pinned."""
        own, quoted = self.pinned(captioner), [self._pins_of(c) for c in self._quoted(captioner)]
        return sum(quoted, (own,)) if own and all(quoted) else ()

    def _quoted(self, captioner: CaptionerSettings) -> list[CaptionerSettings]:
        named = {each.name: each for each in self.config.captioners}
        return [named[name] for name in captioner.quoted]

    def restore_specs(self) -> None:
        """Writes again each lost spec.json of today's settings. Reuse finds captions by them."""
        captioners = self.config.captioners
        specs: dict[str, list[Spec | None]] = {
            "resized": [resize_spec(self.config.resize)],
            "captions": [self.spec(c, source) for c in captioners for source in self.sources],
            "claims": [
                self.claims_spec(n, source) for n in self.verifiers for source in self.sources
            ],
            "scores": [self.score_spec()],
        }
        for area, todays in specs.items():
            folders = self.files.names(area)
            for spec in todays:
                if spec and f"{area}/{fingerprint(spec)}" in folders:
                    self.store.save_spec(area, spec)

    def captions(self, captioner: CaptionerSettings, shard: Shard) -> ShardCaptions | None:
        folder = self.fingerprint(captioner, shard)
        return ShardCaptions(self.files, folder, shard.key) if folder else None

    @functools.cached_property
    def verifiers(self) -> dict[str, VerifierSettings]:
        """By the name of the captioner whose captions they verify, or `source_text`."""
        return self.config.verifiers

    def claims_spec(self, name: str, source: str) -> Spec | None:
        """None until the verifier is pinned, and the captioner too."""
        if (name, source) not in self._claims_specs:
            verifier, of = self.verifiers[name], SOURCE_TEXT
            if name != SOURCE_TEXT:
                [captioner] = [each for each in self.config.captioners if each.name == name]
                of = fingerprint(spec) if (spec := self.spec(captioner, source)) else ""
            if not of or (pin := self.pinned(verifier)) is None:
                return None
            settings, resize = self.effective(verifier, pin.model_type), self.config.resize
            self._claims_specs[name, source] = claims_spec(settings, pin.version, resize, of)
        return self._claims_specs[name, source]

    def claims(self, name: str, shard: Shard) -> ShardClaims | None:
        spec = self.claims_spec(name, shard.source)
        return ShardClaims(self.files, fingerprint(spec), shard.key) if spec else None

    def _make_spec(self, captioner: CaptionerSettings, pins: tuple[Pin, ...], source: str) -> Spec:
        settings, resize = self.effective(captioner, pins[0].model_type), self.config.resize
        quoted = [fingerprint(self.spec(each, source)) for each in self._quoted(captioner)]
        return caption_spec(settings, pins[0].version, resize, self.labels[source], quoted)
