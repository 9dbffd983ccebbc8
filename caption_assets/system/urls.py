"""Opens fsspec URLs."""

import contextlib
import errno
from collections.abc import Iterator

import fsspec
from fsspec.implementations.local import LocalFileSystem

from caption_assets.errors import UsageError, describe
from caption_assets.system.hub_retries import retry_hub_requests
from caption_assets.system.packages import install_command


def open_url(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system of a URL or absolute path, and the path within it."""
    if "://" not in url:
        return LocalFileSystem(), url  # fsspec would read "::" in a folder's name as a chain
    if url.startswith("hf://"):
        retry_hub_requests()
    try:
        # Other processes write while we read, so fsspec must not remember listings.
        return fsspec.core.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        package = {"s3": "s3fs", "gs": "gcsfs"}.get(url.partition("://")[0])
        fix = "Check the URL, and install the plug-in or the fsspec package for its protocol."
        if package and isinstance(error, ImportError):
            fix = f"Install it with: {install_command(package)}"
        raise UsageError(f"Cannot open {url}: {describe(error)}. {fix}") from None


@contextlib.contextmanager
def as_os_errors(fs: fsspec.AbstractFileSystem) -> Iterator[None]:
    """An object store's client has errors of its own for a lost connection or missing keys."""
    try:
        yield
    except (OSError, MemoryError, UsageError):
        raise
    except Exception as error:
        if isinstance(fs, LocalFileSystem):
            raise
        raise OSError(errno.EIO, describe(error)) from error
