"""A source that another package adds: `NAME://anything`, where NAME is its entry point."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from caption_assets import plugins
from caption_assets.config import schema
from caption_assets.errors import DiskFull, UnreadableImage, UsageError, describe
from caption_assets.sources.base import Changed, Context, Findings, Member, too_large
from caption_assets.sources.columns import Columns, as_text, fill, oversized
from caption_assets.sources.spill import FirstValues
from caption_assets.store.fingerprints import fingerprint


@dataclass(frozen=True)
class SourceImage:
    key: str  # unique within the source, and the same at every scan
    version: str = ""  # any text that changes when the picture does
    label: str | None = None
    source_text: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)


class ImageSource(Protocol):
    """Built as `ImageSource(location)`, with what follows `NAME://`."""

    def list(self) -> Iterable[SourceImage]:
        """Every image, without its pixels."""

    def read(self, key: str) -> bytes:
        """An image file's bytes. Several threads call it at once.

        KeyError(key) means that the image is gone, and UnreadableImage rejects it. Any other error
        is retried.
        """


def plugin_name(path: str) -> str | None:
    name, found, _ = path.partition("://")
    return name if found and name in plugins.installed(plugins.SOURCES) else None


class PluginSource:
    """Gives an `ImageSource` the methods of `Source`."""

    def __init__(self, settings: schema.SourceSettings, max_bytes: int) -> None:
        self._settings = settings
        self._max_bytes = max_bytes
        self._name, _, self._location = settings.path.partition("://")

    def scan(self, findings: Findings) -> Iterator[Member]:
        findings.kinds = [self._name]
        context, keys = Context(self._settings, self._max_bytes, findings), FirstValues()
        try:
            for image in self._plugin.list():
                if not isinstance(image.key, str) or not image.key or keys.add(image.key, "listed"):
                    raise UsageError(
                        f"{self._settings.path} lists the key {image.key!r}. The plug-in "
                        f"{self._name} must give each image a text of its own as its key."
                    )
                yield _member(image, context)
        except (UsageError, DiskFull):
            raise
        except Exception as error:
            raise UsageError(
                f"Cannot list {self._settings.path}: {describe(error)}. Check what follows "
                f"{self._name}://, and your access to it."
            ) from error

    def read(self, members: Iterable[tuple[bytes, str]]) -> Iterator[Callable[[], bytes]]:
        for locator, _ in members:
            yield functools.partial(self._read, locator.decode(errors="surrogatepass"))

    @functools.cached_property
    def _plugin(self) -> ImageSource:
        return plugins.load(plugins.SOURCES, self._name)(self._location)

    def _read(self, key: str) -> bytes:
        try:
            data = self._plugin.read(key)
        except UnreadableImage:
            raise
        except Exception as error:
            if isinstance(error, KeyError) and error.args == (key,):  # not a missing variable's
                raise Changed from None
            raise OSError(f"{self._settings.path} cannot read {key}: {describe(error)}") from error
        if not isinstance(data, bytes | bytearray | memoryview):
            raise UnreadableImage(f"the source gave {type(data).__name__}, not a file's bytes")
        if len(data) > self._max_bytes:
            raise UnreadableImage(too_large(len(data), self._max_bytes))
        return bytes(data)


def _member(image: SourceImage, context: Context) -> Member:
    member = Member(
        image.key,
        image.key.encode(errors="surrogatepass"),
        fingerprint(str(image.version)),
        _text(image.label),
        _text(image.source_text),
    )
    if len(member.source_text or "") > context.settings.max_record_bytes:
        oversized(member, context)
        return member
    return fill(member, dict(image.metadata or {}), Columns("", None, None), context)


def _text(value: object) -> str | None:
    return None if value is None else as_text(str(value))
