"""This module chooses how a GGUF file's model runs on this machine, and loads it."""

import weakref
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from prefetch_rag.errors import PrefetchRagError, describe
from prefetch_rag.model.backends.compiled.binding import load_kernels
from prefetch_rag.model.backends.compiled.build import KernelError, usable_instruction_sets
from prefetch_rag.model.fingerprint import Identity, stamp_of
from prefetch_rag.model.gguf_files.config import architecture_of
from prefetch_rag.model.gguf_files.file import GgufFile, Type
from prefetch_rag.model.gguf_files.tokenizer import end_tokens_of, tokenizer_notes, tokenizer_of
from prefetch_rag.model.gguf_files.weights import Weights
from prefetch_rag.model.loading import Checkpoint
from prefetch_rag.model.measurements import measured_once
from prefetch_rag.util.heap import trim_heap

_FLOATS = {Type.F32, Type.F16, Type.BF16}
# A second LLM on the same file shares the first one's model, and must not read it in again.
_on_kernels: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def load_gguf(path: Path, tokenizer: Any, dtype: torch.dtype | None, is_cpu: bool) -> Checkpoint:
    """Load the file's model, and its own tokenizer unless one is given."""
    file = GgufFile(path)
    identity = measured_once(Identity, stamp_of([path]), partial(_identity_of, file))
    notes = []
    if tokenizer is None:  # building it takes much memory for a while, so the weights come later
        tokenizer, notes = tokenizer_of(file), tokenizer_notes(file)
        trim_heap()
    try:
        model, note = _load(file, dtype, is_cpu)
    except PrefetchRagError:
        raise
    except Exception as error:  # a config's own checks raise classes of several libraries
        raise file.error(describe(error)) from error
    notes = [note, *notes] if note and not dtype else notes
    model.generation_config.eos_token_id = end_tokens_of(file, tokenizer) or None
    return Checkpoint(model, tokenizer, identity, notes)


def _identity_of(file: GgufFile) -> Identity:
    digest = file.digest()
    return Identity(digest, digest)


def _load(file: GgufFile, dtype: torch.dtype | None, is_cpu: bool) -> tuple[Any, str | None]:
    types = {each.type for each in file.tensors.values()}
    own = torch.float32 if types == {Type.F32} else torch.bfloat16
    wide = dtype if dtype and dtype.is_floating_point else own
    cause: str | None
    if not (architecture := architecture_of(file)):
        cause = f"the kernels do not run its architecture, {file.architecture}"
        options = {"gguf_file": file.path.name, "dtype": wide}
        model = AutoModelForCausalLM.from_pretrained(file.path.parent, **options)
    else:
        weights = Weights(file, architecture)
        if not (cause := _why_widened(weights, dtype, is_cpu)):
            return _shared_model(file, weights), _widened_types_note(weights)
        model = weights.widened(wide)
    note = f"the GGUF file's weights were widened to 16 bits for transformers, because {cause}"
    return model, None if types <= _FLOATS else note


def _why_widened(weights: Weights, dtype: torch.dtype | None, is_cpu: bool) -> str | None:
    if dtype:
        return "a dtype was asked for"
    if not (is_cpu and usable_instruction_sets()):
        return "the kernels do not run on this device"
    if not weights.suits_kernels():
        return "some of its linears are in fp32, or have a width that the kernels do not take"
    try:
        load_kernels()
    except KernelError as error:
        return f"the kernels are missing: {error}"
    return None


def _shared_model(file: GgufFile, weights: Weights) -> Any:
    if (model := _on_kernels.get(stamp := stamp_of([file.path]))) is None:
        model = _on_kernels[stamp] = weights.on_kernels(load_kernels())
    return model


def _widened_types_note(weights: Weights) -> str | None:
    if not (types := weights.types_not_on_kernels()):
        return None
    return (
        f"the GGUF file's weights of the type {' and '.join(types)} were widened to 16 bits, which "
        f"costs memory and time: Q8_0, Q4_0 and Q4_K_M files run as they are"
    )
