"""This module names everything that decides a model's KV, in the same way on every machine."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from huggingface_hub import try_to_load_from_cache

from prefetch_rag.model.copying import state_of
from prefetch_rag.model.measurements import measured_once
from prefetch_rag.model.placement import loaded

# These say where a model came from or how it is run, not what it computes.
_INCIDENTAL = {"architectures", "dtype", "torch_dtype", "transformers_version", "use_cache"}
_SAMPLE = 1021


@dataclass
class Identity:
    fingerprint: str
    signature: str


def identity_of(model: Any, stamp: str | None) -> Identity:
    """Name a model. Given the `stamp` of its files, this reads its weights only the first time."""

    def read() -> Identity:
        return Identity(fingerprint(model), signature(model))

    if not stamp or hasattr(model, "peft_config"):  # An adapter's base model lies elsewhere.
        return read()
    return measured_once(Identity, f"{stamp} {model.dtype}", read)


def checkpoint_stamp(name: Any) -> str | None:
    """Return a text that changes with any file of a folder, or of a hub model's local copy."""
    with suppress(OSError, ValueError):
        if not (folder := Path(name)).is_dir():
            if not isinstance(
                config := try_to_load_from_cache(os.fspath(name), "config.json"), str
            ):
                return None
            folder = Path(config).parent
        return stamp_of(sorted(folder.iterdir()))
    return None


def stamp_of(paths: list[Path]) -> str:
    stats = {str(each.resolve()): each.stat() for each in paths}
    return str([(at, it.st_size, it.st_mtime_ns, it.st_ctime_ns) for at, it in stats.items()])


def fingerprint(model: Any) -> str:
    """Hash the weights, the config, the adapters and the rotary frequencies."""
    digest = xxhash.xxh3_128()
    description = [_essential(model.config.to_dict()), _adapters(model)]
    digest.update(json.dumps(description, sort_keys=True, default=_plain).encode())
    for name, tensor in loaded(model, sorted(state_of(model).items())):
        digest.update(f"{name}{tuple(tensor.shape)}".encode())
        digest.update(_canonical(tensor).flatten().view(torch.uint8).numpy().data)
    for name, frequencies in model.named_buffers(remove_duplicate=False):
        if name.endswith("original_inv_freq"):
            # They are rounded, because the last bit of a power differs between CPUs.
            digest.update(" ".join(f"{value:.3e}" for value in frequencies.tolist()).encode())
    return digest.hexdigest()


def signature(model: Any) -> str:
    """Name a model by a sample of each weight alone, so that the name outlives library versions."""
    samples = (
        _canonical(weight.flatten()[:: max(1, weight.numel() // _SAMPLE)])
        for _, weight in loaded(model, model.named_parameters())
    )
    digests = (xxhash.xxh3_128_digest(each.view(torch.uint8).numpy().data) for each in samples)
    return xxhash.xxh3_128_hexdigest(b"".join(sorted(digests)))


def _canonical(tensor: torch.Tensor) -> torch.Tensor:
    """Convert a tensor so that the same values give the same bytes, whatever their dtype was."""
    tensor = tensor.detach().cpu().contiguous()
    if tensor.dtype not in (torch.float32, torch.float16):
        return tensor
    narrow = tensor.bfloat16()
    return narrow if torch.equal(narrow.float(), tensor.float()) else tensor.float()


def _essential(config: dict[str, Any]) -> dict[str, Any]:
    return {
        str(key): _essential(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _INCIDENTAL and not str(key).startswith("_")
    }


def _adapters(model: Any) -> list[Any]:
    """Return the state of PEFT layers that their weights do not show."""
    fields = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
    return [
        [name, *(getattr(module, field, None) for field in fields)]
        for name, module in model.named_modules()
        if hasattr(module, "adapter_layer_names")
    ]


def _plain(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)
