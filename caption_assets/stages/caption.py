"""Captions many shards with one model load, and retries each shard by itself."""

import datetime
from collections import Counter, deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field

from caption_assets.config.schema import Captioner, Compute
from caption_assets.errors import Unavailable, UsageError
from caption_assets.launch.devices import Layout, lay_out, reserve
from caption_assets.launch.local import Torchrun
from caption_assets.models.catalog import effective, ignored_options
from caption_assets.stages.inventory import usable_rows
from caption_assets.stages.progress import Outcome, Progress, failure
from caption_assets.stages.recipe import Recipe
from caption_assets.stages.reuse import Reuse
from caption_assets.store.captions import ShardCaptions
from caption_assets.store.fingerprints import fingerprint
from caption_assets.store.store import Shard, shard_file
from caption_assets.worker.job import Job, ShardWork, to_ranges

_SHOWN = ("engine", "device", "dtype", "endpoint", "workers")


@dataclass
class _Aftermath:
    """What a launch left undone."""

    left: dict[str, int]  # images, by shard
    claimed: set[str] = field(default_factory=set)
    errors: dict[str, str] = field(default_factory=dict)  # by shard
    crash: str | None = None


class Captioning:
    """One captioner's work on a list of resized shards."""

    def __init__(
        self, recipe: Recipe, captioner: Captioner, compute: Compute, progress: Progress
    ) -> None:
        self._recipe = recipe
        self._captioner = captioner
        self._compute = compute
        self._progress = progress
        self._shards: dict[str, Shard] = {}
        self._attempts: Counter[str] = Counter()
        self._model: str | None = None
        self._warned: set[str] = set()
        self._reuse: Reuse
        self._parked: list[str] = []  # shards that lack only copies from others

    def run(self, shards: list[Shard]) -> Iterator[Outcome]:
        """One outcome for each shard, as it lands."""
        self._shards = {shard.key: shard for shard in shards}
        unreported = dict(self._shards)
        try:
            pin = self._recipe.pin(self._captioner, self._progress.note)
            for sentence in ignored_options(self._captioner, pin.model_type):
                self._progress.note(sentence)
            settings = effective(self._captioner, pin.model_type)
            # A further round is for shards that waited for a copy from one that failed.
            while unreported:
                self._reuse = Reuse(self._recipe, settings, list(unreported.values()))
                self._parked = []
                groups = deque([list(unreported)])
                while groups:
                    for outcome in self._attempt(groups.popleft(), groups):
                        del unreported[outcome.shard]
                        yield outcome
                if self._reuse.count:
                    reused = f"{self._reuse.count:,} captions of identical images and prompts"
                    self._progress.note(f"{self._captioner.name}: reused {reused}")
        except (UsageError, Unavailable) as error:
            yield from (self._failure(key, error) for key in unreported)

    def _attempt(self, keys: list[str], groups: deque[list[str]]) -> Iterator[Outcome]:
        """Launches once for these shards. Adds the groups that deserve another launch."""
        work = []
        for key in keys:
            try:
                missing = self._missing(self._shards[key])
            except OSError as error:
                yield self._failure(key, error)
                continue
            if missing.count:
                work.append(missing)
            else:
                yield from self._settle(key)
        if not work:
            return
        after = yield from self._launch(work)

        # A crash is the fault of a shard that was in flight. If several were, each goes alone
        # next time, at no cost to its attempts. If none was, it is the model that cannot run.
        reason = after.crash or "the captioner gave no result for some images"
        unexplained = [key for key in after.left if key not in after.errors]
        suspects = [key for key in unexplained if key in after.claimed]
        alone = suspects if after.crash and len(suspects) > 1 else []
        if not alone:
            after.errors |= dict.fromkeys(suspects or unexplained, reason)
        together = []
        for key in after.left:
            self._attempts[key] += key in after.errors
            if self._attempts[key] >= self._compute.max_attempts:
                yield self._failure(key, after.errors[key])
            elif key in alone or (after.crash and key in suspects):
                groups.append([key])
            else:
                together.append(key)
        if together:
            groups.appendleft(together)
        if after.left and groups:
            first = next(iter(after.errors.values()), reason)
            self._progress.note(f"{self._captioner.name}: {first}. Trying again.")

    def _missing(self, shard: Shard) -> ShardWork:
        recipe = self._recipe
        spec = recipe.spec(self._captioner, shard.source)
        assert spec is not None  # the model is pinned
        recipe.store.save_spec("captions", spec)
        rows = sorted(self._reuse.lacking(shard).keys() - self._reuse.following[shard.key])
        stored = self._captions(shard).read().rows if rows else {}
        return ShardWork(
            key=shard.key,
            source=shard.source,
            fingerprint=fingerprint(spec),
            rows=to_ranges(rows),
            failed=frozenset(id for id, row in stored.items() if row["status"] != "ok"),
        )

    def _launch(self, work: list[ShardWork]) -> Generator[Outcome, None, _Aftermath]:
        name, progress = self._captioner.name, self._progress
        after = _Aftermath({shard.key: shard.count for shard in work})
        total = sum(after.left.values())
        # A server does the work, and one rank keeps `concurrency` a bound.
        layout = Layout("cpu", 1, 1) if self._captioner.endpoint else lay_out(self._compute, total)
        job = self._job(work, layout)
        log = self._recipe.project.logs / f"{datetime.datetime.now():%Y%m%d-%H%M%S-%f}-{name}.log"
        loaded = False
        with reserve(layout, progress.note), Torchrun(job, layout.environment(), log) as torchrun:
            progress.begin(f"Loading {name}")
            for event in torchrun.events():
                if event.kind == "loaded" and not loaded:
                    loaded = True
                    how = ", ".join(f"{k} {v}" for k, v in event.details.items() if k in _SHOWN)
                    progress.note(f"{name}: loaded ({how})")
                    progress.begin(f"Captioning with {name}", total)
                elif event.kind == "claimed":
                    after.claimed.add(event.shard)
                elif event.kind == "committed":
                    progress.advance(event.count)
                    after.left[event.shard] -= event.count
                    if not after.left[event.shard]:
                        del after.left[event.shard]
                        yield from self._settle(event.shard)
                elif event.kind == "shard_error":
                    after.errors.setdefault(event.shard, event.message)
                elif event.kind == "crashed":
                    after.crash = after.crash or event.message
                elif event.kind == "refused":
                    raise UsageError(event.message)
                elif event.kind == "unavailable":
                    raise Unavailable(event.message)
                elif event.kind == "warning" and event.message not in self._warned:
                    self._warned.add(event.message)
                    progress.note(f"{name}: {event.message}")
            if crash := after.crash or torchrun.failure():
                after.crash = f"{crash} (see {log})"
        return after

    def _job(self, work: list[ShardWork], layout: Layout) -> Job:
        recipe, captioner = self._recipe, self._captioner
        pin = recipe.pin(captioner)
        if self._model is None:
            self._progress.begin(f"Fetching {captioner.model}")
            self._model = recipe.model(captioner).fetch(pin.version, self._progress.detail)
        return Job(
            store=recipe.files.url,
            resize=recipe.resize,
            model=self._model,
            settings=effective(captioner, pin.model_type),
            labels=recipe.labels,
            shards=work,
            device=layout.device,
            ranks=layout.ranks,
            threads=layout.threads,
            sharing=layout.sharing,
        )

    def _settle(self, key: str) -> Iterator[Outcome]:
        """For a shard whose model work is done. Finishes those that now have all their rows."""
        try:
            self._reuse.share(key)
            self._parked.append(key)
        except OSError as error:
            yield self._failure(key, error)
        for ready in [each for each in self._parked if not self._reuse.following[each]]:
            self._parked.remove(ready)
            yield self._finish(ready)

    def _finish(self, key: str) -> Outcome:
        """Folds the chunks of a shard that has all its rows."""
        shard = self._shards[key]
        captions = self._captions(shard)
        try:
            self._reuse.commit(key)
            ids = list(usable_rows(self._recipe, shard).values())
            stored = captions.read()
            if stored.chunks or captions.footer() is None:
                captions.fold(ids, stored)
            rows = [stored.rows[id] for id in ids]
            footer = captions.footer() or {}
            members = self._recipe.files.read_table(shard_file(key), ["image_id", "key"])
        except KeyError:
            return self._failure(key, f"{captions.file} is damaged. Delete it and run again")
        except OSError as error:
            return self._failure(key, error)
        keys = dict(zip(*members.to_pydict().values(), strict=True))
        if failed := [row for row in rows if row["status"] != "ok"]:
            example = f"{keys[failed[0]['image_id']]}: {failed[0]['error']}"
            return self._failure(key, f"{len(failed)} of {len(rows)} images failed, as {example}")
        timed = [row["seconds"] for row in rows if row["seconds"] is not None]
        seconds = sum(timed)
        return Outcome(
            "caption",
            key,
            self._captioner.name,
            version=footer.get("commit", ""),
            rows=len(rows),
            figures={
                "truncated": sum(row["finish_reason"] == "length" for row in rows),
                "reused": len(rows) - len(timed),
                "output_tokens": sum(row["output_tokens"] or 0 for row in rows),
                "images_per_second": round(len(timed) / seconds, 3) if seconds else 0.0,
                "file": f"{self._recipe.files.url}/{captions.file}",
                **(stored.provenance[-1] if stored.provenance else {}),
            },
            preview=[{"key": keys[row["image_id"]], "caption": row["caption"]} for row in rows[:5]],
        )

    def _captions(self, shard: Shard) -> ShardCaptions:
        captions = self._recipe.captions(self._captioner, shard)
        assert captions is not None  # the model is pinned
        return captions

    def _failure(self, key: str, error: Exception | str) -> Outcome:
        return failure("caption", key, error, self._captioner.name)
