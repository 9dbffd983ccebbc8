"""Serves the page, each call of a `Review` as `POST /api/<name>`, and pictures by id.

There is no login, so all rests on who may ask: a page that this server has served, on this machine.
"""

import contextlib
import errno
import logging
import re
import socket
from collections.abc import Awaitable, Callable
from importlib import resources
from typing import Any

import pydantic
import pydantic_core
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from caption_assets.api.review import BadCondition, Review
from caption_assets.errors import Conflict, DiskFull, Unavailable, UsageError, describe

HOST = "127.0.0.1"
_CALLS = (
    *("status", "labels", "find", "prepare_search", "image", "draft", "save", "undo"),
    *("preview_replace", "preview_exclude", "preview_redo", "apply"),
)
# Any port, as a tunnel may give it another. No other site can have these names.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_MOST_BYTES = 2_000_000  # of a request
_THUMBNAIL_SIDE = 400
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        why = "is in use" if error.errno == errno.EADDRINUSE else f"is refused ({error.strerror})"
        raise UsageError(f"Port {port} {why}. Choose another with --port.") from None
    # Connections inherit it. Without it, a reply's body waits 40 ms behind its head.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(review: Review, listener: socket.socket) -> None:
    """Until Ctrl-C or SIGTERM."""
    config = uvicorn.Config(
        build_app(review), log_level="warning", lifespan="off", ws="none", proxy_headers=False
    )
    with contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])


def build_app(review: Review) -> Starlette:
    package = resources.files("caption_assets")
    files = [*package.joinpath("web/static").iterdir(), package.joinpath("api/templates/page.css")]
    routes = [
        Route("/" if f.name == "index.html" else f"/static/{f.name}", _file(f.read_bytes(), kind))
        for f in files
        if (kind := _TYPES.get(f.name.rpartition(".")[2]))
    ]
    routes += [
        Route(f"/api/{name}", _call(getattr(review, name)), methods=["POST"]) for name in _CALLS
    ]

    def picture(request: Request) -> Response:
        side = _THUMBNAIL_SIDE if "small" in request.query_params else None
        try:
            jpeg = review.picture(request.path_params["id"], side=side)
        except UsageError as error:
            return _error(404, "UsageError", str(error))
        except OSError as error:
            return _error(503, "OSError", describe(error))
        # The page adds a card's `picture` to the address, which so changes with the pixels.
        kept = {"Cache-Control": "private, max-age=86400"} if "v" in request.query_params else {}
        return Response(jpeg, media_type="image/jpeg", headers=kept)

    return Starlette(
        routes=[*routes, Route("/picture/{id}", picture)], middleware=[Middleware(_Guard)]
    )


def _file(content: bytes, kind: str) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(_: Request) -> Response:
        return Response(content, media_type=kind)

    return endpoint


def _call(method: Callable[..., object]) -> Callable[[Request], Awaitable[Response]]:
    """The request is a JSON object of the method's arguments, and the reply its result."""
    checked = pydantic.validate_call(method)

    def answer(body: bytes) -> Response:
        try:
            arguments: Any = pydantic.TypeAdapter(dict[str, Any]).validate_json(body)
            result = pydantic_core.to_json(checked(**arguments), inf_nan_mode="null")
            return Response(result, media_type="application/json")
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "The request"
            return _error(400, "UsageError", f"{where}: {first['msg']}")
        except Conflict as error:
            return _error(409, "Conflict", str(error))
        except UsageError as error:
            kind = "BadCondition" if isinstance(error, BadCondition) else "UsageError"
            return _error(400, kind, str(error))
        except ChildProcessError as error:
            return _error(503, "ChildProcessError", str(error))
        except (OSError, DiskFull, Unavailable) as error:
            return _error(503, type(error).__name__, describe(error))
        except Exception as error:
            logging.getLogger("uvicorn.error").exception("%s has failed", method.__name__)
            return _error(500, type(error).__name__, describe(error))

    async def endpoint(request: Request) -> Response:
        # No form can send this type, and another site's script only if we allowed it.
        if request.headers.get("content-type", "").partition(";")[0] != "application/json":
            return _error(415, "UsageError", "Send the arguments as application/json.")
        body = b""
        async for part in request.stream():
            if len(body := body + part) > _MOST_BYTES:
                return _error(413, "UsageError", f"A request has at most {_MOST_BYTES:,} bytes.")
        return await run_in_threadpool(answer, body)

    return endpoint


def _error(status: int, kind: str, message: str) -> Response:
    return JSONResponse({"error": {"type": kind, "message": message}}, status)


class _Guard:
    """Refuses what another site has made a browser ask, and adds the headers that limit a page."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        why = _refusal(Headers(scope=scope), scope["path"])
        await (_error(403, "Refused", why) if why else self._app)(scope, receive, send_with_headers)


def _refusal(headers: Headers, path: str) -> str | None:
    host = headers.get("host", "")
    if not _OWN_HOST.fullmatch(host):
        return f"Open this page as {HOST} or localhost. From another machine, use `ssh -L`."
    from_elsewhere = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    if headers.get("origin") not in (None, f"http://{host}") or (from_elsewhere and path != "/"):
        return "Only the review page itself may ask this."  # a link may lead to it
    return None
