"""Errors. None is a ValueError or TypeError: LlamaIndex turns those into "Empty Response"."""


class PrefetchRagError(Exception):
    """The base of every error that this package raises on purpose."""


class ContextWindowError(PrefetchRagError):
    """The prompt and the answer's budget do not fit in the model's window."""


def describe(error: BaseException) -> str:
    """An exception as one line."""
    message = " ".join(str(error).split())
    if isinstance(error, PrefetchRagError):
        return message
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
