"""This module builds a model on a GGUF file's weights, as they are or widened for transformers."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from prefetch_rag.model.backends.compiled.binding import Format, Kernels, Matrix
from prefetch_rag.model.backends.compiled.panels import (
    OUTPUTS_AT_ONCE,
    panel_bytes,
    panel_memory,
    repack,
)
from prefetch_rag.model.backends.compiled.stand_ins import KernelLinear, LookedUpEmbedding
from prefetch_rag.model.backends.compiled.weights import wide_matrix
from prefetch_rag.model.gguf_files.config import (
    ROPE_DIVISORS,
    ROPE_TENSORS,
    Architecture,
    config_of,
)
from prefetch_rag.model.gguf_files.file import Bytes, GgufFile, Type

BLOCK_FORMATS = {
    gguf.GGMLQuantizationType[each.name]: each for each in Format if each >= Format.Q8_0
}
_EMBEDDINGS = "model.embed_tokens.weight"
_TURNED = re.compile(r"\.attn_[qk]\.")
# These matrices multiply the same packed rows, so either all of them are in blocks or none is.
_SIBLINGS = re.compile(r"(?<=attn_)[qkv](?=\.)|(?<=ffn_)(gate|up)(?=\.)")


class Weights:
    """These are a file's tensors under the names that the transformers model gives them."""

    def __init__(self, file: GgufFile, architecture: Architecture) -> None:
        self._file, self._architecture = file, architecture
        self._config = config_of(file, architecture)
        self._names = _names_in(file, self._skeleton())

    def widened(self, dtype: torch.dtype) -> Any:
        """Return the stock model, with every weight in `dtype`."""
        skeleton = self._skeleton()
        state = {name: self._values(name).to(dtype) for name, _ in skeleton.named_parameters()}
        options = {"config": self._config, "state_dict": state, "dtype": dtype}
        return self._with_rope(type(skeleton).from_pretrained(None, **options))

    def on_kernels(self, kernels: Kernels) -> Any:
        """Return a model in fp32 whose linears run on the kernels, from the file's own numbers."""
        model, formats = self._skeleton(), self._block_formats()
        sizes = [panel_bytes(*self._shape(name), format) for name, format in formats.items()]
        panels = dict(zip(formats, panel_memory(sizes)[0], strict=True))
        for path, module in list(model.named_modules()):
            if isinstance(module, nn.Linear):
                matrix = self._matrix(path, formats, panels)
                model.set_submodule(path, KernelLinear(matrix, kernels))
        scale = getattr(model.model.embed_tokens, "scalar_embed_scale", 1)
        rows = partial(_rows, self._file, self._names[_EMBEDDINGS], scale)
        model.model.embed_tokens = LookedUpEmbedding(rows)
        model.model.rotary_emb = type(model.model.rotary_emb)(self._config)
        norms = {name: self._values(name) for name, _ in model.named_parameters()}
        model.load_state_dict(norms, assign=True)
        model.rounds_inputs_to_bytes = bool(formats)
        return self._with_rope(model.requires_grad_(False).eval())

    def suits_kernels(self) -> bool:
        """Say whether the linears hold no fp32, and take as many inputs as the kernels need."""
        linears = [self._file.tensors[self._names[name]] for name in self._linears()]
        return all(each.type != Type.F32 and each.shape[1] % 32 == 0 for each in linears)

    def types_not_on_kernels(self) -> list[str]:
        types = {self._file.tensors[self._names[name]].type for name in self._linears()}
        return sorted(each.name for each in types - {Type.F16, Type.BF16, *BLOCK_FORMATS})

    def _skeleton(self) -> Any:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(self._config, dtype=torch.float32)

    def _shape(self, name: str) -> tuple[int, int]:
        outputs, inputs = self._file.tensors[self._names[name]].shape
        return outputs, inputs

    def _linears(self) -> list[str]:
        names, tensors = self._names.items(), self._file.tensors
        return [it for it, own in names if len(tensors[own].shape) == 2 and it != _EMBEDDINGS]

    def _block_formats(self) -> dict[str, Format]:
        own = {name: self._names[name] for name in self._linears()}
        formats = {name: BLOCK_FORMATS.get(self._file.tensors[it].type) for name, it in own.items()}
        wide = {_SIBLINGS.sub("", own[name]) for name, format in formats.items() if not format}
        return {
            name: format
            for name, format in formats.items()
            if format and _SIBLINGS.sub("", own[name]) not in wide
        }

    def _matrix(
        self, path: str, formats: Mapping[str, Format], panels: Mapping[str, Tensor]
    ) -> Matrix:
        name, file = f"{path}.weight", self._file
        own, (outputs, inputs) = self._names[name], self._shape(name)
        bias = self._values(f"{path}.bias") if f"{path}.bias" in self._names else None
        if not (format := formats.get(name)):
            dtype = torch.bfloat16 if file.tensors[own].type == Type.BF16 else torch.float16
            return wide_matrix(
                torch.cat([file.values(own, it).to(dtype) for it in self._parts(own)]), bias
            )
        places = panels[name].split(panel_bytes(OUTPUTS_AT_ONCE, inputs, format))
        for blocks, place in zip(self._parts(own), places, strict=True):
            if not repack(blocks, format, place):
                raise file.damaged(f"{own} holds values that are not numbers")
        sizes = {"outputs": outputs, "inputs": inputs, "format": format}
        return Matrix(weights=panels[name], bias=bias, **sizes)

    def _parts(self, own: str) -> Iterator[Bytes]:
        """Yield a matrix's rows in transformers' order, a few at a time."""
        outputs = self._file.tensors[own].shape[0]
        whole = self._file.blocks(own)[self._order(outputs)] if self._is_reordered(own) else None
        for start in range(0, outputs, OUTPUTS_AT_ONCE):
            stop = start + OUTPUTS_AT_ONCE
            yield self._file.blocks(own, start, stop) if whole is None else whole[start:stop]

    def _values(self, name: str) -> Tensor:
        values = self._file.values(own := self._names[name])
        if self._is_reordered(own):
            return values[self._order(len(values))]
        return values - self._architecture.norm_offset if own.endswith("norm.weight") else values

    def _is_reordered(self, own: str) -> bool:
        return self._architecture.pairs_neighbours and bool(_TURNED.search(own))

    def _order(self, outputs: int) -> Any:
        return np.arange(outputs).reshape(-1, self._config.head_dim // 2, 2).swapaxes(1, 2).ravel()

    def _with_rope(self, model: Any) -> Any:
        if ROPE_DIVISORS in self._file.tensors:
            rotary, divisors = model.model.rotary_emb, self._file.values(ROPE_DIVISORS)
            rotary.inv_freq = rotary.inv_freq / divisors
            rotary.original_inv_freq = rotary.inv_freq.clone()
        return model


def _names_in(file: GgufFile, model: Any) -> dict[str, str]:
    """Map each of the model's weights to the file's name for it, and check that they agree."""
    architecture = {name: it for it, name in gguf.MODEL_ARCH_NAMES.items()}[file.architecture]
    table, names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers), {}
    for name, weight in model.named_parameters():
        own = table.get_name(name, try_suffixes=(".weight", ".bias"))
        if not own or own not in file.tensors:
            raise file.damaged(f"it has no {own or name}")
        if (shape := file.tensors[own].shape) != weight.shape:
            raise file.damaged(f"{own} has the shape {shape}, not {tuple(weight.shape)}")
        names[name] = own
    if others := sorted(file.tensors.keys() - {*names.values(), *ROPE_TENSORS}):
        raise file.error(f"it holds {others[0]}, which a {file.architecture} text model lacks")
    return {"lm_head.weight": names[_EMBEDDINGS]} | names


def _rows(file: GgufFile, name: str, scale: float, ids: list[int]) -> Tensor:
    blocks = np.concatenate([file.blocks(name, id, id + 1) for id in ids])
    return file.values(name, blocks) * scale
