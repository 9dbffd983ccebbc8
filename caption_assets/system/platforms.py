"""The operating systems that caption-assets runs on."""

from caption_assets.errors import UsageError


def require_unix() -> None:
    """Workers are started, watched and stopped with Unix's signals, pipes and file locks."""
    try:
        import fcntl  # noqa: F401
    except ImportError:
        raise UsageError(
            "caption-assets runs on Linux and macOS. On Windows, install and run it inside WSL2: "
            "`wsl --install` sets that up."
        ) from None
