"""No error here is a ValueError or TypeError, which LlamaIndex turns into "Empty Response"."""

import json
from importlib import metadata
from importlib.util import find_spec


class PrefetchRagError(Exception):
    """Every error that this package raises on purpose is one of these."""


class ContextWindowError(PrefetchRagError):
    """The prompt and the answer's budget do not fit in the model's window."""


class BusyError(PrefetchRagError):
    """The model has too many calls. The same call may succeed later."""


class UnreachableError(PrefetchRagError):
    """A server that this call needs did not answer."""


def require_extra(module: str, extra: str) -> None:
    # Asking for a submodule imports its parent.
    if not (find_spec(module.partition(".")[0]) and find_spec(module)):
        raise ModuleNotFoundError(f"{module} is missing: {how_to_install(extra)}", name=module)


def how_to_install(extra: str) -> str:
    """Name the command that adds an extra from wherever this package came from.

    The package is not on PyPI, so its bare name would find nothing there, or a stranger's code.
    """
    wanted = f"prefetch-rag[{extra}]"
    records = (
        it.read_text("direct_url.json") for it in metadata.distributions(name="prefetch-rag")
    )
    if not (origin := json.loads(next(filter(None, records), "{}"))):
        return f'run `pip install ".[{extra}]"` in a clone of the project to get {wanted}'
    target = f'"{wanted} @ {origin["url"]}"'
    if vcs := origin.get("vcs_info"):
        target = f'"{wanted} @ {vcs["vcs"]}+{origin["url"]}@{vcs["commit_id"]}"'
    elif origin.get("dir_info", {}).get("editable"):
        from urllib.request import url2pathname  # This import is slow, and rarely needed.

        target = f'-e "{url2pathname(origin["url"].removeprefix("file://"))}[{extra}]"'
    return f"run `pip install {target}` to get {wanted}"


def describe(error: BaseException) -> str:
    """Return an exception as one line."""
    message = " ".join(str(error).split())
    if isinstance(error, PrefetchRagError):
        return message
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
