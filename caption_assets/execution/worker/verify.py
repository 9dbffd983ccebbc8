"""Asks a loaded model about each claim of a text."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from caption_assets.backends.base import Captioner, Request, Result, checked
from caption_assets.backends.sanity import require_verifier
from caption_assets.backends.yes_no import support_in
from caption_assets.claims import Claim, answered, questions
from caption_assets.claims.find import find_claims
from caption_assets.config.schema import CaptionerSettings
from caption_assets.errors import describe
from caption_assets.execution.worker.caption import CaptionFeed
from caption_assets.execution.worker.job import ShardWork
from caption_assets.store.captions import Row


@dataclass
class _Text:
    """A request whose questions are with the model."""

    id: int
    claims: list[Claim]
    questions: list[str]
    answers: dict[str, Result] = field(default_factory=dict)  # by question

    def result(self) -> Result:
        """A few unclear answers leave their claims without support. Mostly unclear ones fail it."""
        answers = [self.answers[each] for each in self.questions]
        if error := next((each.error for each in answers if each.error), None):
            return Result(self.id, error=error)
        supports = [
            support_in(a.caption or "") if a.support is None else a.support for a in answers
        ]
        unclear = [
            a.caption for a, support in zip(answers, supports, strict=True) if support is None
        ]
        if 2 * len(unclear) > len(supports):
            return Result(
                self.id,
                error=f"the verifier answered {(unclear[0] or '')[:60]!r}, and not Yes or No; "
                "under verify_with, name another model, or turn its reasoning off",
            )
        return Result(self.id, "", "stop", claims=answered(self.claims, supports))


def verify(model: Captioner, requests: Iterable[Request]) -> Iterator[Result]:
    """The `claims` of each request's prompt, with their support. Any captioner can answer."""
    ids, finished = itertools.count(), deque[Result]()
    unanswered: dict[int, tuple[_Text, str]] = {}  # by a question's id

    def asking() -> Iterator[Request]:  # a model may read this on another thread
        for request in requests:
            try:
                claims = find_claims(request.prompt)
            except Exception as error:  # no text may cost the others their results
                finished.append(Result(request.id, error=describe(error)))
                continue
            text = _Text(request.id, claims, questions(claims))
            if not claims:
                finished.append(text.result())
            for question in text.questions:
                unanswered[id := next(ids)] = text, question
                yield dataclasses.replace(request, id=id, prompt=question, yes_no=True)

    for answer in model.caption(asking()):
        if (id := getattr(answer, "id", None)) in unanswered:
            text, question = unanswered.pop(id)
            text.answers[question] = checked(answer)
            if len(text.answers) == len(text.questions):
                finished.append(text.result())
        while finished:
            yield finished.popleft()
    yield from finished


class VerifyFeed(CaptionFeed):
    """Its captioners are verifiers, and its prompts are the texts to verify."""

    def _require_ready(self, model: Captioner, settings: CaptionerSettings) -> None:
        super()._require_ready(model, settings.model_copy(update={"check": False}))
        require_verifier(model, self._job.model, settings)

    def _results(self, model: Captioner, requests: Iterable[Request]) -> Iterator[Result]:
        yield from self._answers(lambda asked: verify(model, asked), requests)
        yield from self._lost()

    def _fields(self, shard: ShardWork, result: Result) -> Row:
        return {"claims": [each._asdict() for each in result.claims or ()]}
