"""Errors. None is a ValueError or TypeError: LlamaIndex turns those into "Empty Response"."""

from importlib.util import find_spec


class PrefetchRagError(Exception):
    """The base of every error that this package raises on purpose."""


class ContextWindowError(PrefetchRagError):
    """The prompt and the answer's budget do not fit in the model's window."""


class BusyError(PrefetchRagError):
    """The model has too many calls. The same call may succeed later."""


class UnreachableError(PrefetchRagError):
    """A server that this call needs did not answer."""


def require_extra(module: str, extra: str) -> None:
    # Asking for a submodule imports its parent.
    if not (find_spec(module.partition(".")[0]) and find_spec(module)):
        raise ModuleNotFoundError(
            f'{module} is missing: install the "{extra}" extra, prefetch-rag[{extra}]', name=module
        )


def describe(error: BaseException) -> str:
    """An exception as one line."""
    message = " ".join(str(error).split())
    if isinstance(error, PrefetchRagError):
        return message
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
