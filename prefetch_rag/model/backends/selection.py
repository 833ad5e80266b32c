"""Which back end runs a model. To add one, list it here."""

from collections.abc import Sequence

import torch

from prefetch_rag.model.backends.base import Backend, BackendError, LoadRequest
from prefetch_rag.model.backends.compiled.backend import CompiledBackend, why_not
from prefetch_rag.model.backends.modules import ModuleBackend

# The first that takes a model runs it. The last takes any.
BACKENDS: tuple[type[Backend], ...] = (CompiledBackend, ModuleBackend)


def load_backend(
    request: LoadRequest, backends: Sequence[type[Backend]]
) -> tuple[Backend, str | None]:
    """Also returns why a faster one failed, if one did."""
    failure = None
    for kind in backends:
        try:
            if backend := kind.load(request):
                return backend, failure
        except BackendError as error:
            failure = str(error)
    raise BackendError(failure or "no back end takes this model")


def why_slower(request: LoadRequest, backend: Backend) -> str | None:
    """What keeps a model on a CPU off the kernels, where the caller has not chosen that."""
    is_chosen = request.device.type != "cpu" or request.dtype == torch.float32
    return None if is_chosen or isinstance(backend, CompiledBackend) else why_not(request)
