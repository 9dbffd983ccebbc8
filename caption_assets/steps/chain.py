"""What a captioner reads of earlier ones, and so which images it is asked about, and how."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc

from caption_assets import answers, prompts
from caption_assets.config.schema import DEFAULT_PROMPT, CaptionerSettings
from caption_assets.errors import UsageError
from caption_assets.steps.conditions import Condition
from caption_assets.steps.image_conditions import image_schema
from caption_assets.steps.workspace import Workspace
from caption_assets.store.captions import Row
from caption_assets.store.fingerprints import fingerprint
from caption_assets.store.parquet import tuples
from caption_assets.store.store import Shard, shard_file


@dataclass(frozen=True)
class Plan:
    """What one captioner is asked about one shard. Exclusions are not taken out."""

    images: dict[int, tuple[str, str]]  # by row, the id and content hash
    waiting: list[str] = field(default_factory=list)  # ids that lack an answer which it reads
    prompts: dict[int, str] | None = None  # rendered, by row, if they can change

    @property
    def ids(self) -> list[str]:
        return [id for id, _ in self.images.values()]

    def valid(self, stored: Mapping[str, Row]) -> dict[str, Row]:
        """The stored rows that answer what is asked today."""
        return {
            id: stored[id]
            for row, (id, _) in self.images.items()
            if id in stored and (self.prompts is None or stored[id]["prompt"] == self.prompts[row])
        }


class Tally(NamedTuple):
    """A plan beside what is stored."""

    ids: list[str]  # that count: all that are asked about, but for the skipped
    rows: dict[str, Row]  # of those that have one
    waiting: list[str]
    skipped: list[str]  # excluded, and with no caption to keep

    @classmethod
    def of(cls, plan: Plan, stored: Mapping[str, Row], excluded: frozenset[str]) -> Self:
        rows = plan.valid(stored)
        skipped = {id for id in excluded if rows.get(id, {}).get("status") != "ok"}
        return cls(
            [id for id in plan.ids if id not in skipped],
            {id: row for id, row in rows.items() if id not in skipped},
            [id for id in plan.waiting if id not in skipped],
            [id for id in (*plan.ids, *plan.waiting) if id in skipped],
        )

    @property
    def failed(self) -> list[Row]:
        return [row for row in self.rows.values() if row["status"] != "ok"]

    def require_rows(self) -> None:
        if missing := len(self.ids) - len(self.rows):
            raise OSError(f"{missing} of {len(self.ids)} captions were not committed")

    @property
    def version(self) -> str:
        """A hash of what is asked and answered, or "" if nothing is asked."""
        told = ("content_hash", "status", "prompt", "caption", "error")
        rows = [[id, *map(self.rows.get(id, {}).get, told)] for id in self.ids]
        return fingerprint([rows, self.waiting]) if rows or self.waiting else ""


class Replies(NamedTuple):
    """An earlier captioner's, for one shard. It is not asked about an image in neither."""

    texts: dict[str, str]  # by image id
    lacking: frozenset[str]  # failed or pending


class Chain:
    """One captioner's links to the captioners that its prompts and its `where` name."""

    def __init__(self, workspace: Workspace, captioner: CaptionerSettings) -> None:
        """Raises `UsageError` for a name, a field or a condition that cannot work."""
        self._workspace, self._captioner = workspace, captioner
        known = {each.name: each for each in workspace.config.captioners}
        self.where = workspace.conditions.routes.get(captioner.name)
        self._tested: list[CaptionerSettings] = []  # those that `where` names
        if self.where:
            columns = image_schema(workspace.config)
            names = self.where.names - {name.lower() for name in columns.names}
            self._tested = [each for each in known.values() if each.name.lower() in names]
            self._meets(self.where, columns.empty_table(), {})
        self.reads: list[str] = list(
            dict.fromkeys([*captioner.quoted, *(c.name for c in self._tested)])
        )
        for template in (captioner.prompt, captioner.fallback_prompt):
            for name, key in prompts.quoted_answers(template):
                self._require_field(known[name], key)

    @property
    def narrows(self) -> bool:
        """Whether it may leave images out, or make them wait."""
        captioner = self._captioner
        needs_text = not _has_fallback(captioner) and prompts.placeholders(captioner.prompt)
        return bool(self.where or self.reads or needs_text)

    def plan(
        self,
        shard: Shard,
        images: dict[int, tuple[str, str]],
        columns: pa.Table | None,
        replies: Mapping[str, Replies],
    ) -> Plan:
        """Narrows `images`. `columns` has those of the table `images` that `where` names."""
        ready, waiting = set(), []
        for id, _ in images.values():
            unanswered = [each for each in replies.values() if id not in each.texts]
            if not unanswered:
                ready.add(id)
            elif all(id in each.lacking for each in unanswered):
                waiting.append(id)
        if self.where and columns is not None:
            rows = columns.filter(pc.field("image_id").isin(pa.array(list(ready), pa.string())))
            met = self._meets(self.where, rows, replies)
            ready = set(rows["image_id"].filter(met).to_pylist())
        ids = {row: id for row, (id, _) in images.items() if id in ready}
        quoted = {
            row: {name: replies[name].texts[id] for name in self._captioner.quoted}
            for row, id in ids.items()
        }
        rendered = render_prompts(self._workspace, self._captioner, shard, ids, quoted)
        return Plan({row: images[row] for row in rendered}, waiting, rendered)

    def _meets(
        self, where: Condition, rows: pa.Table, replies: Mapping[str, Replies]
    ) -> pa.BooleanArray:
        """A caption is a column of text, and an answer is a struct of its properties."""
        for earlier in self._tested:
            texts = [replies[earlier.name].texts[id] for id in rows["image_id"].to_pylist()]
            if schema := self._workspace.answer_schema(earlier):
                column = answers.table(schema, texts).to_struct_array()
            else:
                column = pa.array(texts, pa.string())
            rows = rows.append_column(earlier.name, column)
        return where.holds(rows)

    def _require_field(self, earlier: CaptionerSettings, key: str | None) -> None:
        schema = self._workspace.answer_schema(earlier)
        known = answers.columns(schema).names if schema else []
        if key is not None and key not in known:
            fix = f"Its fields are {', '.join(known)}"
            if not schema:
                fix = f"It has no schema, so write {{captions.{earlier.name}}}"
            raise UsageError(
                f"The prompt of {self._captioner.name} reads {key!r} of {earlier.name}, "
                f"which has no such field. {fix}."
            )


def render_prompts(
    workspace: Workspace,
    captioner: CaptionerSettings,
    shard: Shard,
    rows: Iterable[int],
    replies: Mapping[int, dict[str, str]] | None = None,
) -> dict[int, str]:
    """By row of the shard. A text-only step has none where it would have nothing to read."""
    pin = workspace.pinned(captioner)
    template = workspace.effective(captioner, pin.model_type if pin else None).prompt
    if not (names := prompts.placeholders(template)):
        return dict.fromkeys(rows, template)
    columns = sorted({name.partition(".")[0] for name in names} - {"captions"})
    members = list(tuples(workspace.files.read_table(shard_file(shard.key), ["key", *columns])))
    labels = workspace.labels[shard.source]
    fallback = captioner.fallback_prompt if _has_fallback(captioner) else template
    rendered = {}
    for row in rows:
        image: dict[str, Any] = dict(zip(columns, members[row][1:], strict=True))
        if label := image.get("label"):
            image["label"] = labels.get(label, label)
        image["captions"] = replies[row] if replies else {}
        if captioner.image or prompts.has_a_value(template, fallback, image):
            rendered[row] = prompts.render(template, fallback, image)
    return rendered


def _has_fallback(captioner: CaptionerSettings) -> bool:
    """The default one asks about a picture, which a text-only step would have to invent."""
    return captioner.image or captioner.fallback_prompt != DEFAULT_PROMPT
