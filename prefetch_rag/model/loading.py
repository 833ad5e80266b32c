"""This module turns what the user named or handed over into a model, a tokenizer and a device."""

import copy
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from prefetch_rag.errors import PrefetchRagError, describe
from prefetch_rag.model.copying import without_peft_wrapper
from prefetch_rag.model.fingerprint import Identity, checkpoint_stamp, identity_of
from prefetch_rag.model.gguf_files.finding import find_gguf
from prefetch_rag.model.placement import device_of
from prefetch_rag.model.text.template_file import with_processors_template

DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "int8", "int4")
}
# With text alone, these compute what their language model does.
MULTIMODAL = ("gemma3", "gemma4", "gemma4_unified", "mistral3")


class Checkpoint(NamedTuple):
    model: Any
    tokenizer: Any
    identity: Identity
    notes: list[str]
    """Each report says these things about how the model was loaded."""


def is_name(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def parse_dtype(dtype: Any) -> torch.dtype | None:
    if dtype is None or dtype == "auto":
        return None
    if (name := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise PrefetchRagError(f"dtype must be one of auto, {', '.join(DTYPES)}; got {dtype!r}")
    return DTYPES[name]


def parse_device(device: Any, model: Any) -> torch.device:
    if device is None or device == "auto":
        if not is_name(model):
            return device_of(checked_model(model))
        found = (
            torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        )
        # Two threads on MPS kill the process, and a pipeline's embedder is usually there too.
        device = found if found and found.type != "mps" else -1
    try:
        # That gives it an index: the one that this thread has set.
        return torch.empty(0, device="cpu" if device == -1 else device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise PrefetchRagError(f"cannot use device {device!r}: {describe(error)}") from error


def load_checkpoint(
    source: Any,
    gguf_file: str | None,
    tokenizer: Any,
    dtype: torch.dtype | None,
    device: torch.device,
) -> Checkpoint:
    if path := find_gguf(source, gguf_file):
        from prefetch_rag.model.gguf_files.checkpoint import load_gguf

        given = None if tokenizer is None else load_tokenizer(tokenizer, source)
        return load_gguf(path, given, dtype, device.type == "cpu")
    stamp = checkpoint_stamp(source) if is_name(source) else None
    model = _load_model(source, dtype, device)
    is_unchanged = stamp and stamp == checkpoint_stamp(source)
    identity = identity_of(model, stamp if is_unchanged else None)
    return Checkpoint(model, load_tokenizer(tokenizer, source), identity, [])


def load_stock(name: str, dtype: torch.dtype | None) -> Checkpoint:
    """Load a model that computes with transformers alone, so that it can be timed or trained."""
    wide = dtype or (torch.bfloat16 if find_gguf(name) else None)
    return load_checkpoint(name, None, None, wide, torch.device("cpu"))


def _load_model(source: Any, dtype: torch.dtype | None, device: torch.device) -> Any:
    if not is_name(source):
        return checked_model(source)
    auto_class: Any = AutoModelForCausalLM
    # The model is never loaded narrower than its checkpoint, because the fingerprint must see its
    # true weights.
    options: dict[str, Any] = {"dtype": dtype if dtype == torch.float32 else "auto"}
    with suppress(PrefetchRagError):  # an adapter's folder has no config
        config = load_pretrained(AutoConfig, source, trust_remote_code=False)
        if config.model_type in MULTIMODAL:
            auto_class = AutoModelForImageTextToText
        if any(
            getattr(it, "quantization_config", None) for it in (config, config.get_text_config())
        ):
            options["device_map"] = {"": device}  # a quantised model cannot be moved afterwards
    return load_pretrained(auto_class, source, **options)


def checked_model(source: Any) -> Any:
    if not (isinstance(source, torch.nn.Module) and hasattr(source, "generate")):
        raise PrefetchRagError(
            f"model must be a hub id, a folder, a GGUF file or a loaded causal language model; "
            f"got {type(source).__name__}"
        )
    if source.config.is_encoder_decoder:  # type: ignore[union-attr]
        raise PrefetchRagError(f"{type(source).__name__} is not a decoder-only language model")
    return source


def load_tokenizer(source: Any, model: Any) -> Any:
    if source is None:
        source = model if is_name(model) else model.name_or_path
    if is_name(source) and not os.fspath(source):
        raise PrefetchRagError("this model was not loaded from a name: pass its tokenizer= too")
    # With `mistral-common` installed, transformers would pick its tokenizer, which has no offsets.
    load = partial(load_pretrained, AutoTokenizer, mistral_format=False)
    tokenizer = load(source) if is_name(source) else source
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise PrefetchRagError(
            f"{type(tokenizer).__name__} gives no character offsets: pass a tokenizer that is "
            f"backed by the tokenizers library"
        )
    return with_processors_template(tokenizer)


def load_pretrained(auto_class: Any, name: Any, **options: Any) -> Any:
    try:
        return auto_class.from_pretrained(os.fspath(name), **options)
    except (OSError, ValueError, ImportError) as error:
        raise PrefetchRagError(f"cannot load {os.fspath(name)!r}: {describe(error)}") from error


def addresses(weights: Iterable[torch.Tensor]) -> tuple[int, ...]:
    """Return the weights' addresses. Kernels and graphs hold them, so a move counts as a change."""
    return tuple(weight.data_ptr() for weight in weights)


def watch_weights(parameters: Iterable[torch.Tensor]) -> Callable[[], None]:
    """Return a check that raises once these weights, which we share, are written to."""
    weights = list(parameters)

    def state() -> object:
        return addresses(weights), [it._version for it in weights if not it.is_inference()]

    first = state()

    def check() -> None:
        if state() != first:
            raise PrefetchRagError("the model's weights have changed: make a new LLM object for it")

    return check


def text_model(model: Any) -> Any:
    """Return a multimodal model's language model on the same modules, or any other as it is."""
    whole = without_peft_wrapper(model)
    if whole.config.model_type not in MULTIMODAL:
        return model
    inner = whole.model.language_model
    with torch.device("meta"):
        text: Any = AutoModelForCausalLM.from_config(copy.deepcopy(inner.config))
    text.model, text.lm_head, text.config = inner, whole.lm_head, inner.config
    text.training = False
    if getattr(whole, "is_quantized", False):
        text.is_quantized = True
    return text
