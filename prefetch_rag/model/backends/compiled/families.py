"""This module says which models the kernels run, and where each keeps the parts of a layer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from prefetch_rag.model.backends.compiled.panels import PANEL
from prefetch_rag.model.backends.compiled.stand_ins import KernelLinear, LookedUpEmbedding
from prefetch_rag.model.backends.linears import is_hooked
from prefetch_rag.model.copying import without_peft_wrapper
from prefetch_rag.model.kv_layout import kv_heads

SIZE_UNIT, WIDTH_UNIT = 32, 16
MAX_HEAD_WIDTH = 256
# The numbers are those of the enum in `layer.c`.
ACTIVATIONS = {"silu": 0, "gelu_pytorch_tanh": 1, "gelu_new": 1}
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_NOT_AS_CONFIGURED = "its layers are not of the number and sizes that its config gives"
_PLAIN_MODULES = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.Dropout, nn.Identity)
_STAND_INS = (KernelLinear, LookedUpEmbedding)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterDict)


class Family(NamedTuple):
    linears: Mapping[str, str]
    """This maps the kernels' names to paths in a layer. Those of one module lie in this order."""
    norms: Mapping[str, str]
    final_norm: str = "norm"
    norm_offset: float = 0
    is_parallel: bool = False
    has_window_in_config: bool = False
    inner_size: str = "intermediate_size"
    """This is the config's name for the width of the MLP."""
    has_multipliers: bool = False
    """The config scales the embeddings, the residual branches and the logits, as Granite's does."""


_ATTENTION = {"query": "self_attn.q_proj", "key": "self_attn.k_proj", "value": "self_attn.v_proj"}
_LINEARS = _ATTENTION | {
    "output": "self_attn.o_proj",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_FUSED = dict.fromkeys(_ATTENTION, "self_attn.qkv_proj")
_FUSED |= dict.fromkeys(("gate", "up"), "mlp.gate_up_proj")
_SHARED_MLP = dict.fromkeys(("gate", "up"), "shared_mlp.input_linear")
_SHARED_MLP["down"] = "shared_mlp.output_linear"
_NORMS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
_HEAD_NORMS = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}
_GEMMA_NORMS = {
    "after_attention": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "after_mlp": "post_feedforward_layernorm",
}
FAMILIES = {
    "llama": Family(_LINEARS, _NORMS),
    "mistral": Family(_LINEARS, _NORMS, has_window_in_config=True),
    "qwen2": Family(_LINEARS, _NORMS),
    "qwen3": Family(_LINEARS, _NORMS | _HEAD_NORMS),
    "smollm3": Family(_LINEARS, _NORMS),
    "gemma3_text": Family(_LINEARS, _NORMS | _HEAD_NORMS | _GEMMA_NORMS, norm_offset=1),
    "granite": Family(_LINEARS, _NORMS, has_multipliers=True),
    "granitemoehybrid": Family(
        _LINEARS | _SHARED_MLP, _NORMS, inner_size="shared_intermediate_size", has_multipliers=True
    ),
    "phi3": Family(_LINEARS | _FUSED, _NORMS, has_window_in_config=True),
    "phi": Family(
        _ATTENTION | {"output": "self_attn.dense", "up": "mlp.fc1", "down": "mlp.fc2"},
        dict.fromkeys(_NORMS, "input_layernorm"),
        final_norm="final_layernorm",
        is_parallel=True,
    ),
}


class Linear(NamedTuple):
    """These are some outputs of a linear module, which may be a LoRA layer."""

    module: Any
    outputs: slice = slice(None)

    @property
    def shape(self) -> tuple[int, int]:
        outputs, inputs = self.module.weight[self.outputs].shape
        return outputs, inputs

    def bias(self) -> Tensor | None:
        bias = self.module.bias
        return None if bias is None else bias.detach()[self.outputs].float().contiguous()

    def weight(self) -> Tensor:
        """Return the weights where they lie, or a copy into which the adapters are merged."""
        module = self.module
        weight: Tensor = module.weight.detach()[self.outputs]
        if not _is_lora(module) or module.disable_adapters or module.merged:
            return weight
        for name in module.lora_A.keys() & module.active_adapters:
            up, down = module.lora_B[name].weight[self.outputs], module.lora_A[name].weight
            weight = weight.float() + module.scaling[name] * (up.float() @ down.float()).detach()
        return weight


def linears_of(layer: Any, config: Any) -> dict[str, Linear]:
    shapes, linears, taken = _shapes(config), {}, dict[str, int]()
    for name, path in FAMILIES[config.model_type].linears.items():
        start = taken.get(path, 0)
        taken[path] = start + shapes[name][0]
        linears[name] = Linear(layer.get_submodule(path), slice(start, taken[path]))
    return linears


def activation_of(config: Any) -> str:
    return str(getattr(config, "hidden_activation", None) or config.hidden_act)


def multiplier_of(config: Any, name: str) -> float:
    return float(getattr(config, name)) if FAMILIES[config.model_type].has_multipliers else 1.0


def window_of(attention: Any, config: Any) -> int | None:
    windowed = config if FAMILIES[config.model_type].has_window_in_config else attention
    return getattr(windowed, "sliding_window", None) or None


def why_unknown(model: Any, keeps_linears: bool = False) -> str | None:
    """Say why neither the CPU's kernels nor the GPU's can compute this model, if they cannot.

    With `keeps_linears`, the model's own linear modules are called, and may be of any kind.
    """
    model = without_peft_wrapper(model)
    config, family = model.config, model.config.model_type
    if family not in FAMILIES:
        return f"it is a {family} model, and they run {', '.join(FAMILIES)}"
    if kinds := set(getattr(config, "layer_types", None) or []) - _LAYER_TYPES:
        return f"it has {' and '.join(sorted(kinds))} layers"
    if getattr(config, "num_local_experts", 0):
        return "it is a mixture of experts"
    if model.model.rotary_emb is None:
        return "it does not use rotary positions"
    called = (*FAMILIES[family].linears.values(), "lm_head") if keeps_linears else ()
    if name := _foreign_module(model, called):
        return f"its module {name!r} is wrapped, replaced or hooked"
    if (width := kv_heads(config)[1]) % WIDTH_UNIT or width > MAX_HEAD_WIDTH:
        return f"its heads are {width} wide, not multiples of {WIDTH_UNIT} up to {MAX_HEAD_WIDTH}"
    if len(model.model.layers) != config.num_hidden_layers:
        return _NOT_AS_CONFIGURED
    if activation_of(config) not in ACTIVATIONS:
        return f"its activation is {activation_of(config)}"
    for option in ("use_bidirectional_attention", "final_logit_softcapping", "qk_layernorm"):
        if getattr(config, option, None):
            return f"its config sets {option}"
    return None


def why_unsuited(model: Any) -> str | None:
    """Say why the CPU's kernels cannot run this model, if they cannot."""
    if reason := why_unknown(model):
        return reason
    model = without_peft_wrapper(model)
    shapes = _shapes(model.config)
    sizes = (*shapes["down"], shapes["query"][0])
    if any(size % SIZE_UNIT for size in sizes):
        return f"its sizes {sizes} are not multiples of {SIZE_UNIT}"
    if not _is_as_configured(model):
        return _NOT_AS_CONFIGURED
    if not all(weight.is_cpu and weight.is_floating_point() for weight in model.parameters()):
        return "its weights are not all floats in the CPU's memory"
    return None


def _is_lora(module: Any) -> bool:
    """Say whether this is plain LoRA, whose product can be added to the weights."""
    kind = type(module)
    return (
        (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear")
        and not (module.lora_variant or any(module.lora_bias.values()))
        and not (module.disable_adapters and module.merged)
    )


def _foreign_module(model: Any, called: tuple[str, ...]) -> str | None:
    """Return the name of a module that is not stock or is hooked, if there is one.

    Modules at or below the paths that are `called` may be of any kind.
    """
    package = model.config.model_type.removesuffix("_text")
    homes = (f"transformers.models.{package}.modeling_{package}", "transformers.activations")
    for name, module in model.named_modules():
        kind = type(module)
        is_stock = kind in (*_PLAIN_MODULES, *_STAND_INS, *_CONTAINERS) or kind.__module__ in homes
        is_called = any(f".{path}." in f".{name}." for path in called)
        if not (is_stock or is_called or _is_lora(module)) or is_hooked(module):
            return name or kind.__name__
    return None


def _shapes(config: Any) -> dict[str, tuple[int, int]]:
    (heads, width), hidden = kv_heads(config), config.hidden_size
    inner = getattr(config, FAMILIES[config.model_type].inner_size)
    queries = width * config.num_attention_heads
    return {
        "query": (queries, hidden),
        **dict.fromkeys(("key", "value"), (heads * width, hidden)),
        **dict.fromkeys(("gate", "up"), (inner, hidden)),
        "output": (hidden, queries),
        "down": (hidden, inner),
    }


def _is_as_configured(model: Any) -> bool:
    """Say whether the weights have the sizes that the config gives.

    C takes every size on trust, and pruning changes them without changing the config.
    """
    config, layers, shapes = model.config, model.model.layers, _shapes(model.config)
    for layer in layers:
        ends = {
            it.module: (it.outputs.stop, name) for name, it in linears_of(layer, config).items()
        }
        for module, (outputs, name) in ends.items():
            if isinstance(module, KernelLinear):  # its sizes were checked when it was read
                if outputs != shapes[name][0] and shapes[name][0] % PANEL:  # it cannot be split
                    return False
            elif module.weight.shape != torch.Size([outputs, shapes[name][1]]):
                return False
    return True
