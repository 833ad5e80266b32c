"""This module chooses the back end that runs a model. To add one, list it here."""

import gc
from collections.abc import Sequence

import torch

from prefetch_rag.model.backends.base import Backend, BackendError, LoadRequest
from prefetch_rag.model.backends.compiled.backend import CompiledBackend, why_not
from prefetch_rag.model.backends.gpu import backend as gpu
from prefetch_rag.model.backends.gpu.backend import TritonBackend
from prefetch_rag.model.backends.modules import ModuleBackend

# The first that takes a model runs it. The last takes any.
BACKENDS: tuple[type[Backend], ...] = (TritonBackend, CompiledBackend, ModuleBackend)


def load_backend(
    request: LoadRequest, backends: Sequence[type[Backend]]
) -> tuple[Backend, str | None]:
    """Return the first back end that takes the model, and why a faster one failed, if one did."""
    failure = None
    for kind in backends:
        try:
            if backend := kind.load(request):
                return backend, failure
        except BackendError as error:
            failure = str(error)
        if failure:
            gc.collect()  # the next one may need the device's memory that this one held
    raise BackendError(failure or "no back end takes this model")


def why_slower(request: LoadRequest, backend: Backend) -> str | None:
    """Say what keeps a model off its device's kernels, unless the caller has chosen that."""
    if request.dtype == torch.float32 or not isinstance(backend, ModuleBackend):
        return None
    if request.device.type == "cuda":
        return gpu.why_not(request) or 'they need dtype="bfloat16" or "float16"'
    return why_not(request) if request.device.type == "cpu" else None
