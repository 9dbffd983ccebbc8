"""From images to requests for captions, and from the results to rows."""

import numbers
import time
from collections.abc import Iterable, Iterator
from typing import Any

from caption_assets import prompts
from caption_assets.backends.base import Captioner, Request, Result, token_count, valid_text
from caption_assets.execution.worker.feed import Breaker, Feed
from caption_assets.execution.worker.job import ShardWork
from caption_assets.replies import clean_reply
from caption_assets.store.captions import Row
from caption_assets.store.fingerprints import fingerprint


def engine_stats(model: object) -> Any:
    """The phases' times, if it keeps them as our engines do. A plug-in's `stats` are its own."""
    stats = getattr(model, "stats", None)
    return stats if type(stats).__module__ == "caption_assets.engine.stats" else None


def _checked(result: Result) -> Result:
    """A plug-in's slip fails that image, and not the chunk that it would spoil."""
    counts = (result.prompt_tokens, result.output_tokens)
    if result.error is not None:
        return Result(result.id, error=valid_text(str(result.error) or repr(result.error)))
    if not isinstance(result.caption, str):
        fault = f"a caption of type {type(result.caption).__name__}, not str"
    elif result.finish_reason not in (None, "stop", "length"):
        fault = f'the finish_reason {result.finish_reason!r}, not "stop" or "length"'
    elif not all(count is None or isinstance(count, numbers.Integral) for count in counts):
        fault = "a count of tokens that is no integer"
    else:
        reply, finish = valid_text(result.caption), result.finish_reason
        return Result(result.id, reply, finish, token_count(counts[0]), token_count(counts[1]))
    return Result(result.id, error=f"the captioner gave {fault}")


class CaptionFeed(Feed[Captioner, Request]):
    def _work(self, model: Captioner, requests: Iterable[Request]) -> None:
        stats, breaker = engine_stats(model), Breaker()
        share = 1 / (self._job.ranks * self._job.nodes)

        def clocks() -> tuple[float, float]:
            return time.monotonic(), stats.seconds["data"] if stats else 0

        last = clocks()
        for result in self._results(model, requests):
            now = clocks()
            seconds, waited = (now[0] - last[0]) * share, (now[1] - last[1]) * share
            if self._finish(result, seconds, waited if stats else None):
                breaker.add(result.error)
            last = now

    def _results(self, model: Captioner, requests: Iterable[Request]) -> Iterator[Result]:
        """One that can be stored, for each request that the model takes."""
        for result in map(_checked, self._answers(model.caption, requests)):
            cut = result.caption if result.finish_reason == "length" else None
            if cut and not clean_reply(cut):
                self._note(
                    "A reply used all its tokens before its caption, as a reasoning model does. "
                    "Raise max_new_tokens, or turn reasoning off with extra_body or system_prompt."
                )
            yield result
        while self._unanswered:
            yield Result(self._unanswered.pop(), error="the captioner gave no result for it")

    def _request(self, shard: ShardWork, member: Row, image: Row) -> Request | None:
        settings = self._job.settings
        member["label"] = self._job.labels[shard.source].get(member["label"], member["label"])
        prompt = prompts.render(settings.prompt, settings.fallback_prompt, member)
        content = image["content_hash"]
        # Seeded by content, so a picture gets the same draws wherever and whenever it is run.
        seed = int(fingerprint([settings.seed, content]), 16)
        failed = image["image_id"] in shard.failed
        request = Request(next(self._ids), image["image"]["bytes"], prompt, seed, failed)
        row = {"image_id": image["image_id"], "content_hash": content, "prompt": prompt}
        self._in_flight[request.id] = (shard, row)
        if len(prompt) <= settings.max_prompt_chars:
            return request
        reason = prompts.prompt_over_limit(len(prompt), settings.max_prompt_chars)
        self._finish(Result(request.id, error=reason), 0.0, None)
        return None

    def _finish(self, result: Result, seconds: float, waited: float | None) -> bool:
        """Returns whether it was the image's first try."""
        shard, row = self._in_flight.pop(result.id)
        earlier = shard.failed.get(row["image_id"], 0)
        row |= {
            "status": "ok" if result.error is None else "failed",
            "caption": result.caption,
            "error": result.error,
            "finish_reason": result.finish_reason,
            "prompt_tokens": result.prompt_tokens,
            "output_tokens": result.output_tokens,
            "seconds": seconds,
            "attempts": earlier + 1,
            "wait_seconds": waited,
            "engine": self._committer.provenance.get("engine"),
        }
        self._committer.add(shard.fingerprint, shard.key, row)
        return not earlier
