"""Which models the kernels can run, and their weights as the kernels take them."""

from typing import Any

import torch
from torch import Tensor, nn

from prefetch_rag.model.backends.compiled.binding import Layer, Matrix
from prefetch_rag.model.backends.linears import is_hooked
from prefetch_rag.model.positions import context_window, fixed_rope_length

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
SIZE_UNIT = 32
MAX_HEAD_WIDTH = 256
# As integers. With what rounding adds, it stays under the bound in `linear.h`.
MAX_OUTPUT_NORM = 32_000
_VALUES_AT_ONCE = 2**20


def why_unsuited(model: Any) -> str | None:
    config, family = model.config, model.config.model_type
    if family not in FAMILIES:
        return f"it is a {family} model, and they run {', '.join(FAMILIES)}"
    homes = (f"transformers.models.{family}.modeling_{family}", "transformers.activations")
    for name, module in model.named_modules():
        kind = type(module)
        is_stock = kind in (nn.Linear, nn.Embedding, nn.ModuleList) or kind.__module__ in homes
        if not is_stock or is_hooked(module):
            return f"its module {name or kind.__name__!r} is wrapped, replaced or hooked"
    width = model.model.layers[0].self_attn.head_dim
    sizes = (width, config.hidden_size, config.intermediate_size)
    if any(size % SIZE_UNIT for size in sizes) or width > MAX_HEAD_WIDTH:
        return f"its sizes {sizes} are not multiples of {SIZE_UNIT}, or its heads are too wide"
    if not _is_as_configured(model, width):
        return "its layers are not of the number and sizes that its config gives"
    if config.hidden_act != "silu":
        return f"its activation is {config.hidden_act}"
    if fixed_rope_length(config) < context_window(config):
        return "its positions change with the length of the text"
    if not all(weight.is_cpu and weight.is_floating_point() for weight in model.parameters()):
        return "its weights are not all floats in the CPU's memory"
    return None


def _is_as_configured(model: Any, width: int) -> bool:
    """C takes every size on trust, and pruning changes them behind the config's back."""
    config, layers = model.config, model.model.layers
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = width * config.num_attention_heads, width * config.num_key_value_heads
    expected = {
        "query": (queries, hidden),
        **dict.fromkeys(("key", "value"), (keys, hidden)),
        **dict.fromkeys(("gate", "up"), (inner, hidden)),
        "output": (hidden, queries),
        "down": (hidden, inner),
    }
    shapes = ({name: it.weight.shape for name, it in _linears(layer).items()} for layer in layers)
    return len(layers) == config.num_hidden_layers and all(each == expected for each in shapes)


def as_matrix(linear: nn.Linear, is_int8: bool) -> Matrix:
    source = linear.weight.detach()
    weights, scales = quantise(source) if is_int8 else _with_scales(source.bfloat16().contiguous())
    return Matrix(
        weights=weights,
        scales=scales,
        bias=None if linear.bias is None else linear.bias.detach().float().contiguous(),
        outputs=linear.weight.shape[0],
        inputs=linear.weight.shape[1],
        is_int8=is_int8,
    )


def _with_scales(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Each is a power of two, so that all but an output's smallest weights convert exactly."""
    norms = torch.linalg.vector_norm(weights, dim=1).float().clamp_min(1e-30)
    return weights, (norms / MAX_OUTPUT_NORM).log2().ceil().exp2()


def quantise(weights: Tensor) -> tuple[Tensor, Tensor]:
    """int8, with a scale for each output."""
    codes, scales = torch.empty(weights.shape, dtype=torch.int8), torch.empty(len(weights)).float()
    at_once = max(1, _VALUES_AT_ONCE // weights.shape[1])
    for first in range(0, len(weights), at_once):
        rows = slice(first, first + at_once)
        part = weights[rows].float()
        scales[rows] = part.abs().amax(1).clamp_min(1e-30) / 127
        codes[rows] = (part / scales[rows, None]).round()
    return codes, scales


def norm_weight(norm: Any) -> Tensor | None:
    return None if norm is None else norm.weight.detach().float().contiguous()


def _linears(layer: Any) -> dict[str, nn.Linear]:
    attention, mlp = layer.self_attn, layer.mlp
    return {
        "query": attention.q_proj,
        "key": attention.k_proj,
        "value": attention.v_proj,
        "output": attention.o_proj,
        "gate": mlp.gate_proj,
        "up": mlp.up_proj,
        "down": mlp.down_proj,
    }


def as_layer(number: int, layer: Any, is_int8: bool) -> Layer:
    attention, config = layer.self_attn, layer.self_attn.config
    windowed = config if config.model_type == "mistral" else attention
    return Layer(
        **{name: as_matrix(linear, is_int8) for name, linear in _linears(layer).items()},
        attention_norm=norm_weight(layer.input_layernorm),
        mlp_norm=norm_weight(layer.post_attention_layernorm),
        query_norm=norm_weight(getattr(attention, "q_norm", None)),
        key_norm=norm_weight(getattr(attention, "k_norm", None)),
        epsilon=config.rms_norm_eps,
        scaling=attention.scaling,
        number=number,
        width=attention.head_dim,
        window=getattr(windowed, "sliding_window", None) or 0,
        is_rotary=bool(getattr(attention, "use_rope", True)),
    )
