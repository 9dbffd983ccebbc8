"""Errors that are shown to people without a traceback."""


class UsageError(Exception):
    """A wrong call, config or source. The message names the cause and the fix; exit code 2."""


class Unavailable(Exception):
    """A server or device is out of service. Its captioner stops, leaving work pending."""


class UnreadableImage(Exception):
    """Bytes that hold no usable picture. The message becomes the rejected row's reason."""


def describe(error: BaseException) -> str:
    """One line that says what went wrong."""
    text = " ".join(str(error).split())
    if isinstance(error, UsageError | Unavailable | UnreadableImage):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
