"""A deterministic captioner that real torchrun workers load, steered by files in a folder."""

import hashlib
import io
import json
import os
import signal
import time
from pathlib import Path

import numpy as np
from PIL import Image

from caption_assets.backends.base import Result, Scored
from caption_assets.errors import Unavailable, UsageError

MODEL = "python:caption_assets_tests.support.fakes:Echo"
OTHER_MODEL = "python:caption_assets_tests.support.fakes:Shout"
SCRIPT = "python:caption_assets_tests.support.fakes:Script"
JUDGE = "python:caption_assets_tests.support.fakes:Judge"
DOUBTER = "python:caption_assets_tests.support.fakes:Doubter"
VARIABLE = "CAPTION_ASSETS_TEST_CONTROL"
SIGLIP_VARIABLE = "CAPTION_ASSETS_TEST_SIGLIP"  # the folder of its weights


class Control:
    """Tells the workers how to misbehave, and reads what they did."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def set(self, **rules):
        (self.folder / "next.json").write_text(json.dumps(rules))
        (self.folder / "next.json").replace(self.folder / "rules.json")

    def rules(self):
        path = self.folder / "rules.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def log(self, kind, **fields):
        with (self.folder / f"{kind}.jsonl").open("a") as stream:
            stream.write(json.dumps({"pid": os.getpid(), **fields}) + "\n")

    def read(self, kind):
        path = self.folder / f"{kind}.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def take(self, kind):
        entries = self.read(kind)
        (self.folder / f"{kind}.jsonl").unlink(missing_ok=True)
        return entries


class Echo:
    """Replies with the prompt and a hash of the picture. A rule names words in the prompt."""

    def __init__(self, model, settings, placement):
        self.provenance = {"engine": "echo"}
        self.control = Control(os.environ[VARIABLE])
        self.rules = self.control.rules()
        self.control.log(
            "loads",
            rank=placement.rank,
            threads=placement.threads,
            run=os.environ.get("TORCHELASTIC_RUN_ID"),
            gpus=os.environ.get("CUDA_VISIBLE_DEVICES"),
        )
        if self.rules.get("break_on_load"):
            raise RuntimeError("the weights are cursed")
        while len(self.control.read("loads")) < self.rules.get("gather", 0):
            time.sleep(0.05)
        self.delay = self.rules.get("delay", 0) * (
            1 + (self.rules.get("slow_rank") == placement.rank)
        )

    def reply(self, request):
        return f"{request.prompt} {hashlib.sha256(request.image).hexdigest()[:8]}"

    def applies(self, rule, request):
        return rule in self.rules and self.rules[rule] in request.prompt

    def caption(self, requests):
        # Holding a few at a time, as a real engine does, puts several shards in flight.
        held = []
        for request in requests:
            held.append(request)
            if len(held) >= self.rules.get("hold", 1):
                yield self.answer(held.pop(0))
        yield from map(self.answer, held)

    def answer(self, request):
        time.sleep(self.delay)
        waits = self.applies("wait", request) or (
            "wait_after" in self.rules
            and self.rules["wait_after"] <= len(self.control.read("calls"))
        )
        while self.applies("hang", request) or (waits and self.control.rules()):
            time.sleep(0.1)
        if self.applies("crash", request):
            raise RuntimeError("the model fell over")
        if self.applies("kill", request):
            os.kill(os.getpid(), signal.SIGKILL)
        self.control.log(
            "calls", prompt=request.prompt, image=self.reply(request), time=time.time()
        )
        if self.applies("refuse", request):
            return Result(request.id, error="the model said no")
        if self.applies("empty", request):
            return Result(request.id, "", "stop", 10, 1)
        reason = "length" if self.applies("truncate", request) else "stop"
        return Result(request.id, self.reply(request), reason, 10, 5)


class Shout(Echo):
    def reply(self, request):
        return super().reply(request).upper()

    def applies(self, rule, request):
        return False


class SharedEcho(Echo):
    """Stands in for the native engine, and so serves several captioners."""

    def __init__(self, model, settings, placement):
        super().__init__(model, settings, placement)
        self.settings, self.failures = settings, 0
        if self.applies("unloadable", settings):
            raise UsageError("it does not load like that")
        if self.applies("break_with", settings):
            raise RuntimeError("these settings are cursed")

    def require_settings(self, settings):
        if self.applies("unfit", settings):
            raise UsageError(f"{settings.name} is unfit")
        if self.applies("trip", settings):
            raise ValueError("the template tripped")

    def ask(self, image, question, limit, enough, settings):
        return Result(0, "Blah." if self.applies("babble", settings) else "A red circle.")

    def reply(self, request):
        return f"{(request.settings or self.settings).max_new_tokens} {super().reply(request)}"

    def answer(self, request):
        if self.applies("exhaust", request) and self.failures:
            raise Unavailable("it is out of memory again")
        self.failures = self.applies("exhaust", request)
        return Result(request.id, error="no memory") if self.failures else super().answer(request)


class Instant0:
    """Costs nothing, and writes as much as a real model. Its JSON is that of text-to-image."""

    def __init__(self, model, settings, placement):
        self.provenance = {"engine": "instant"}
        self.answer = settings.schema and '{"subject": "bird", "style": "photo"}'

    def caption(self, requests):
        for request in requests:
            text = (
                f"A small {request.seed:x} bird sits on a thin branch, with green leaves behind it."
            )
            reply = "Yes" if request.yes_no else self.answer or text
            yield Result(request.id, reply, "stop", 100, 20)


Instant1 = Instant2 = Instant0


class Script(Echo):
    """Says what its prompt says after the first word, spelt backwards there so it is no echo."""

    def reply(self, request):
        return request.prompt.partition(" ")[2][::-1]


class Judge:
    """A scorer. A text scores by its length, or below zero if it says "wrong"."""

    def __init__(self, model, settings, placement):
        self.provenance = {"engine": "judge"}
        self.control = Control(os.environ[VARIABLE])

    @staticmethod
    def embed_texts(model, texts):
        """A picture's embedding is its colour, so a colour's name finds it."""
        return [[float(colour in text) for colour in ("red", "green", "blue")] for text in texts]

    def embed(self, jpeg):
        colour = np.asarray(Image.open(io.BytesIO(jpeg)).convert("RGB")).mean((0, 1)) + 1e-3
        return (colour / np.linalg.norm(colour)).astype(np.float16).tobytes()

    def score(self, requests):
        for request in requests:
            if any(self.control.rules().get("unscorable", "\0") in text for text in request.texts):
                raise RuntimeError("the judge fell over")
            self.control.log("scored", embedded=not request.embedding, texts=request.texts)
            scores = [-0.1 if "wrong" in text else 0.1 + len(text) / 1e4 for text in request.texts]
            yield Scored(request.id, request.embedding or self.embed(request.image), scores)


class Doubter(Echo):
    """A verifier. It believes in all but a unicorn, and half believes in a ghost."""

    def answer(self, request):
        if self.applies("crash", request):
            raise RuntimeError("the verifier fell over")
        picture = hashlib.sha256(request.image).hexdigest()[:8]
        self.control.log("questions", prompt=request.prompt, picture=picture)
        if self.applies("mumble", request):
            return Result(request.id, "Hard to say.", "stop")
        if "ghost" in request.prompt:
            return Result(request.id, support=0.5)
        return Result(
            request.id, "No." if "unicorn" in request.prompt else "Yes, there is.", "stop"
        )


class WideScorer:
    """Its pictures cost nothing, and get random embeddings. A search's text gets SigLIP's own."""

    def __init__(self, model, settings, placement):
        self.provenance = {"engine": "wide"}

    @staticmethod
    def embed_texts(model, texts):
        from caption_assets.backends.embed_texts import embed

        return embed(os.environ[SIGLIP_VARIABLE], texts)

    def score(self, requests):
        for request in requests:
            vector = np.random.default_rng(list(hashlib.md5(request.image).digest())).normal(
                size=768
            )
            vector /= np.linalg.norm(vector)
            scores = [0.05 + hash(text) % 1000 / 1e4 for text in request.texts]
            yield Scored(request.id, vector.astype(np.float16).tobytes(), scores)
