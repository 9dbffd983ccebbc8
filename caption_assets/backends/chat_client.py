"""Calls an OpenAI-compatible server, and says what each of its errors means for a run."""

import base64
import datetime
import email.utils
import functools
import json
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

import httpx

from caption_assets.answers import Schema, subschemas
from caption_assets.backends.base import Request, Result, token_count, valid_text
from caption_assets.backends.yes_no import support_among
from caption_assets.config import schema
from caption_assets.config.schema import CaptionerSettings
from caption_assets.errors import UsageError, describe
from caption_assets.replies import is_complete

_SAMPLING = ("seed", "top_p", "temperature")  # first those that change the least
_LENGTH = ("length", "max_tokens", "model_length")
_BROKEN_OFF = ("abort", "error")  # as vLLM ends its replies when it shuts down
_WRONG_KEY = re.compile(r"api[ _-]?key|unauthori[sz]ed|authentication", re.I)
_WRONG_MODEL = re.compile(
    r"model_not_found|\bmodel\b.{0,120}\b(not found|not exist|not a valid|not available)"
    r"|(unknown|invalid|no such|not a valid) model|pinned to",
    re.I,
)
_NO_VISION = re.compile(
    r"(not|n't) support (image|vision|multi-?modal)|not a multimodal|image input is not supported"
    r"|only supported by certain models|missing data required for image input"
    r"|only supports text input",
    re.I,
)
_NO_SCHEMA = re.compile(r"response.?format|schema|grammar|structured.output|json.mode", re.I)
# In an error's text or a finish_reason, where each host has its own word.
FILTERED = re.compile(
    r"moderat|flagged|content.?(policy|filter)|safety|prohibited|blocklist|recitation|spii"
    r"|sensitive|guardrail|block_?reason",
    re.I,
)
_TOP_TOKENS = 5  # the most that some servers give
_LONGEST_WAIT = 3600.0


class Fault(Exception):
    """A request that brought no caption. `status` is None if it is no HTTP error."""

    def __init__(self, reason: str, status: int | None = None, body: str = "") -> None:
        super().__init__(reason)
        self.status = status
        self.body = body


class Refused(Fault):
    """The same request would be refused again."""


class Transient(Fault):
    """Trying again may help."""

    wait: float | None = None  # seconds, as the server asked
    reached = True
    overloaded = False  # fewer requests at once may help


class ChatClient:
    def __init__(self, settings: schema.CaptionerSettings) -> None:
        assert settings.endpoint
        self.url = settings.endpoint
        self._settings = settings
        ours = "response_format" not in (settings.extra_body or {})
        self._sends_schema = ours and settings.schema is not None
        self._key = os.environ.get(settings.api_key_env, "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise UsageError(
                f"${settings.api_key_env} holds spaces or other characters that no key has. "
                "Set it again."
            )
        proxied = httpx.URL(self.url).host not in ("localhost", "127.0.0.1", "::1")
        self._options: dict[str, Any] = {
            "headers": {"Authorization": f"Bearer {self._key}"} if self._key else {},
            "trust_env": proxied,
            "verify": httpx.create_ssl_context(trust_env=proxied),
        }
        # A client for each request in flight, as one pool's upkeep grows with its size squared.
        self._idle: list[httpx.AsyncClient] = []
        self.models = functools.cache(self._list_models)

    def _list_models(self) -> list[str]:
        """What the server lists; empty if it does not say."""
        try:
            reply = httpx.get(f"{self.url}/models", timeout=10, **self._options).json()
            return [self.redact(entry["id"]) for entry in reply["data"]]
        except (httpx.HTTPError, ValueError, KeyError, TypeError, AttributeError):
            return []

    async def complete(self, body: Mapping[str, Any]) -> Any:
        """Raises a `Fault`. Once it is connected, it waits until it is cancelled."""
        timeout = httpx.Timeout(None, connect=min(self._settings.timeout / 2, 10))
        http = self._idle.pop() if self._idle else httpx.AsyncClient(**self._options)
        try:
            response = await http.post(f"{self.url}/chat/completions", json=body, timeout=timeout)
        except httpx.HTTPError as error:
            fault = Transient(self.redact(describe(error)))
            fault.reached = not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            fault.overloaded = True
            raise fault from None
        finally:
            self._idle.append(http)
        if not response.is_success:
            raise self._fault(response.status_code, response)
        try:
            reply = response.json()
        except ValueError:
            raise Transient(f"the reply is not JSON: {self.excerpt(response.text)}") from None
        match reply:  # a gateway that has sent its 200 already passes the model's status on so
            case {"error": {"code": int(status)}} if 400 <= status < 600:
                raise self._fault(status, response)
        return reply

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    def redact(self, text: str) -> str:
        """Text from the server as valid UTF-8, without the key, which some servers repeat."""
        if len(self._key) >= 8:  # a shorter one, such as EMPTY, is a placeholder and a word
            text = text.replace(self._key, "[key]").replace(json.dumps(self._key)[1:-1], "[key]")
        return valid_text(text)

    def excerpt(self, text: str) -> str:
        return " ".join(self.redact(text).split())[:300]

    def _fault(self, status: int, response: httpx.Response) -> Fault:
        """The status alone decides whether to try again."""
        reason = f"HTTP {status}: {self.excerpt(response.text)}"
        if status < 500 and status not in (408, 409, 423, 425, 429):
            return Refused(reason, status, response.text)
        fault = Transient(reason, status, response.text)
        fault.wait, fault.overloaded = retry_after(response.headers), status != 500
        return fault

    def wrong_call(self, fault: Fault, *, has_captioned: bool) -> UsageError | None:
        """The error to stop with, if no image can succeed.

        Servers give 400 for a wrong key or model too, and llama.cpp and Ollama 500 for a model
        that takes no images or schema. So until an image is captioned, the words count for those.
        """
        status, variable = fault.status or 0, self._settings.api_key_env
        if status == 402 or (status < 500 and "insufficient_quota" in fault.body):
            return UsageError(f"The account at {self.url} has no credit ({fault}). Add some.")
        words = fault.body if isinstance(fault, Refused) and not has_captioned else ""
        if status == 401 or _WRONG_KEY.search(words):
            # Without the server's words, which may quote part of the key.
            problem = f"refused the key in ${variable}" if self._key else "needs a key"
            return UsageError(
                f"{self.url} {problem} (HTTP {status}). Set ${variable} to a valid one."
            )
        if status == 403 and not FILTERED.search(fault.body):
            return UsageError(f"{self.url} denies access ({fault}). Check ${variable} and --model.")
        words_or_500 = fault.body if status == 500 and not has_captioned else words
        if self._sends_schema and _NO_SCHEMA.search(words_or_500):
            return UsageError(
                f"{self.url} does not take the schema of {self._settings.name} ({fault}). Change "
                "what it names. Or ask for the JSON in the prompt, and give --extra-body "
                """'{"response_format": null}'."""
            )
        blind = _NO_VISION.search(words_or_500)
        if status in (404, 405) or 300 <= status < 400 or blind or _WRONG_MODEL.search(words):
            choices = f" It lists {', '.join(self.models()[:10])}." if self.models() else ""
            text_only = " For a step that reads only text, set image = false." if blind else ""
            return UsageError(
                f"{self.url} does not caption with {self._settings.model!r} ({fault}).{choices} "
                "Check --model, and that --endpoint is the base URL, which usually ends in /v1."
                + text_only
            )
        if re.search("unsupported_(value|parameter)", words):
            return UsageError(
                f"{self.url} does not take a setting ({fault}). Change it, or set it to null in "
                "--extra-body; some models take only --temperature 1."
            )
        return None


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Seconds, from a header that holds seconds or a date."""
    value = headers.get("retry-after", "").strip()
    try:
        if re.fullmatch(r"\d+(\.\d+)?", value):
            return min(float(value), _LONGEST_WAIT)
        when = email.utils.parsedate_to_datetime(value)
    except ValueError:
        return None
    left = when.replace(tzinfo=when.tzinfo or datetime.UTC) - datetime.datetime.now(datetime.UTC)
    return min(max(left.total_seconds(), 0.0), _LONGEST_WAIT)


def request_body(
    model: str, settings: CaptionerSettings, request: Request, without: Collection[str]
) -> dict[str, Any]:
    """`without` are fields that the server refuses. In place of max_tokens goes its newer name."""
    content: str | list[dict[str, Any]] = request.prompt  # a text model's server may take no parts
    if settings.image:
        image = {"url": f"data:image/jpeg;base64,{base64.b64encode(request.image).decode()}"}
        content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": content}]
    messages: list[dict[str, Any]] = [{"role": "user", "content": content}]
    if settings.system_prompt:
        messages.insert(0, {"role": "system", "content": settings.system_prompt})
    extra = settings.extra_body or {}
    newer = "max_tokens" in without or extra.get("max_completion_tokens")
    body = {
        "model": model,
        "messages": messages,
        "stream": False,
        "temperature": settings.temperature,
        "max_completion_tokens" if newer else "max_tokens": settings.max_new_tokens,
    }
    if settings.temperature > 0:
        body["seed"] = request.seed % 2**31
        body["top_p"] = settings.top_p  # also at 1, or a server may use the checkpoint's
    if isinstance(settings.schema, dict):
        body["response_format"] = _response_format(settings.schema)
    if request.yes_no and "logprobs" not in without and extra.get("logprobs", True):
        body |= {"logprobs": True, "top_logprobs": _TOP_TOKENS}
    merged = (body | extra).items()
    return {key: value for key, value in merged if value is not None and key not in without}


def _response_format(answer: Schema) -> dict[str, Any]:
    """OpenAI enforces a schema only if it is `strict`, and takes that only if its objects are."""
    strict = all(
        each.get("additionalProperties") is False
        and set(each.get("required", ())) == set(each.get("properties", ()))
        for each in subschemas(answer)
        if "properties" in each or each.get("type") == "object"
    )
    named = {"name": "answer", "schema": answer, "strict": strict}
    return {"type": "json_schema", "json_schema": named}


def refused_default(
    settings: CaptionerSettings, fields: Collection[str], refusal: Refused
) -> str | None:
    """The one of a request's `fields` that the refusal names and the user did not choose."""
    ours = set(fields).difference(settings.extra_body or {})
    newer = r"max_completion_tokens|(?=.*\bmax_tokens)(?=.*(unsupported|not supported|unknown))"
    if "max_tokens" in ours and re.search(newer, refusal.body[:1000], re.I):
        return "max_tokens"
    if "logprobs" in ours and re.search(r"log.?prob", refusal.body, re.I):
        return "logprobs"
    for key in _SAMPLING:
        is_default = getattr(settings, key) == CaptionerSettings.model_fields[key].default
        if key in ours and is_default and re.search(rf"\b{key}\b", refusal.body, re.I):
            return key
    return None


def read_reply(client: ChatClient, id: int, reply: Any, *, one_sentence: bool) -> Result:
    """Raises a `Fault` for a reply that holds no text of the model's."""
    try:
        choice, usage = reply["choices"][0], reply.get("usage") or {}
        finish = str(choice.get("finish_reason") or "")
        message = (choice.get("message") or {}) if finish else choice["message"]
        text = message.get("content") or ""
        if isinstance(text, list):  # whose other parts may be reasoning
            text = "".join(part["text"] for part in text if part.get("type", "text") == "text")
        text = client.redact(text).strip()
        counts = [token_count(usage.get(name)) for name in ("prompt_tokens", "completion_tokens")]
    except (LookupError, TypeError, AttributeError):
        excerpt = client.excerpt(str(reply))
        if FILTERED.search(excerpt):
            raise Refused(f"the server refused the image: its content filter ({excerpt})") from None
        raise Transient(f"the reply is no chat completion: {excerpt}") from None

    if message.get("refusal") or FILTERED.search(finish) or finish.lower() == "refusal":
        why = message.get("refusal") or f"its content filter ({finish})"
        raise Refused(f"the server refused the image: {client.excerpt(str(why))}")
    if finish.lower() in _BROKEN_OFF:
        raise Transient(f"the server broke the reply off ({finish})")
    cut = finish.lower() in _LENGTH
    if cut and not text:
        raise Refused(
            "the reply used all its tokens before any text, as a reasoning model does; raise "
            "max_new_tokens, or turn reasoning off with extra_body"
        )
    if not message:
        raise Refused(f"the server gave no message ({client.excerpt(finish)})")
    cut = cut and not is_complete(text, one_sentence=one_sentence)
    return Result(id, text, "length" if cut else "stop", counts[0], counts[1])


def read_support(reply: Any) -> float | None:
    """From the log-probabilities of the reply's first word. None if that is no Yes or No."""
    try:
        tokens = reply["choices"][0]["logprobs"]["content"]
        first = next(each for each in tokens if any(map(str.isalnum, each["token"])))
        rivals = {each["token"]: float(each["logprob"]) for each in first["top_logprobs"] or ()}
        return support_among(first["token"], {first["token"]: float(first["logprob"]), **rivals})
    except (LookupError, TypeError, ValueError, StopIteration):
        return None
