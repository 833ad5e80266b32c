"""`ask` and `serve` take the LLM's settings as options."""

import inspect
import json
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from prefetch_rag.config import CodecName, Reuse, Settings
from prefetch_rag.corpus.manifest import Manifest

DTYPES = "float32, bfloat16, float16, int8 or int4"
# Each option has the name of a field of `Settings`. `top_k` is missing because `--top-k` counts
# chunks.
_OPTIONS: dict[str, tuple[Any, str]] = {
    "model": (str, "A hub id, a folder or a GGUF file, in place of the index's own model."),
    "gguf_file": (str, "The GGUF file to take from the model's repository or folder."),
    "tokenizer": (str, "A hub id or a folder, if the tokenizer is not the model's."),
    "device": (str, "Such as cpu or cuda:1."),
    "dtype": (str, f"{DTYPES}, in place of the index's own."),
    "store": (str, "A folder or an fsspec URL for the KV, in place of the index's own."),
    "reuse": (Reuse, "Which stored KV may be used."),
    "repair_share": (float, "The share of the stored tokens to recompute, from 0 to 1."),
    "calibration": (str, "The folder that `calibrate --out` wrote."),
    "codec": (CodecName, "How the chunks that were missed are stored."),
    "build_misses": (bool, "Whether to store the chunks that were missed."),
    "disk_cap_mb": (float, "The most that the store may hold."),
    "memory_cap_mb": (float, "The most KV to keep in memory between calls."),
    "working_kv_mb": (float, "The most KV that the running calls may hold together."),
    "prefetch": (str, "predictive, sync or off; or the fields of PrefetchConfig as JSON."),
    "max_new_tokens": (int, "The longest answer, in tokens."),
    "temperature": (float, "Above 0, the answer is sampled."),
    "top_p": (float, "Sample among the likeliest tokens that make up this share."),
    "seed": (int, "The seed for sampling."),
    "repetition_penalty": (float, "As in transformers."),
    "stop": (list[str], "A string that ends the answer. It may be repeated."),
    "drafts": (bool, "Whether to decode speculatively."),
    "chat_template_kwargs": (str, 'JSON, such as {"enable_thinking": false}.'),
}


def with_llm_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options to a command, which gets those that were given as `llm_options`."""

    @wraps(command)
    def run(**given: Any) -> None:
        options = {name: it for name in _OPTIONS if (it := given.pop(name)) not in (None, [])}
        command(**given, llm_options=_checked(options))

    signature = inspect.signature(command)
    parameters = [it for name, it in signature.parameters.items() if name != "llm_options"]
    for name, (kind, about) in _OPTIONS.items():
        option = typer.Option(help=about, rich_help_panel="The LLM's settings", show_default=False)
        keyword, hint = inspect.Parameter.KEYWORD_ONLY, Annotated[kind | None, option]
        parameters.append(inspect.Parameter(name, keyword, default=None, annotation=hint))
    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def checked_prompt(prompt: str | None) -> str | None:
    """Refuse a prompt that has no place for the chunks, or none for the question."""
    if prompt is not None and not ("{context}" in prompt and "{question}" in prompt):
        raise typer.BadParameter("it must hold both {context} and {question}")
    return prompt


def settings_for(manifest: Manifest, folder: Path, llm_options: dict[str, Any]) -> Settings:
    """Return the settings for an index's LLM. The options override those of the index."""
    dtype = None if "model" in llm_options else manifest.dtype
    own = {"model": manifest.model, "dtype": dtype, "store": manifest.store_for(folder)}
    return Settings.model_validate(own | llm_options)


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    """Parse the options that hold JSON, and refuse a bad value before anything is loaded."""
    if not options.get("prefetch", "{").lstrip().startswith("{"):
        options["prefetch"] = json.dumps({"mode": options["prefetch"]})
    for name in options.keys() & {"prefetch", "chat_template_kwargs"}:
        try:
            options[name] = json.loads(options[name])
        except ValueError as error:
            raise _bad_value(name, f"it is not JSON: {error}") from error
    try:
        Settings.model_validate({"model": None} | options)
    except ValidationError as error:
        field, *inside = (first := error.errors()[0])["loc"]
        raise _bad_value(str(field), ": ".join([*map(str, inside), first["msg"]])) from error
    return options


def _bad_value(name: str, problem: str) -> typer.BadParameter:
    return typer.BadParameter(problem, param_hint=f"--{name.replace('_', '-')}")
