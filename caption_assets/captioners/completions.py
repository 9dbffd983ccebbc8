"""Writes a chat-completions request, and reads its reply."""

import base64
import re
from collections.abc import Collection
from typing import Any

from caption_assets.captioners.base import Request, Result, token_count
from caption_assets.captioners.chat_client import FILTERED, ChatClient, Refused, Transient
from caption_assets.config.schema import CaptionerSettings
from caption_assets.replies import is_complete

_SAMPLING = ("seed", "top_p", "temperature")  # first those that change the least
_LENGTH = ("length", "max_tokens", "model_length")
_BROKEN_OFF = ("abort", "error")  # as vLLM ends its replies when it shuts down


def request_body(
    model: str, settings: CaptionerSettings, request: Request, without: Collection[str]
) -> dict[str, Any]:
    """`without` are fields that the server refuses. In place of max_tokens goes its newer name."""
    image = {"url": f"data:image/jpeg;base64,{base64.b64encode(request.image).decode()}"}
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": request.prompt}]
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
    merged = (body | extra).items()
    return {key: value for key, value in merged if value is not None and key not in without}


def refused_default(
    settings: CaptionerSettings, fields: Collection[str], refusal: Refused
) -> str | None:
    """The one of a request's `fields` that the refusal names and the user did not choose."""
    ours = set(fields).difference(settings.extra_body or {})
    newer = r"max_completion_tokens|(?=.*\bmax_tokens)(?=.*(unsupported|not supported|unknown))"
    if "max_tokens" in ours and re.search(newer, refusal.body[:1000], re.I):
        return "max_tokens"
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
