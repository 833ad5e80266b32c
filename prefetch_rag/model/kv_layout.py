"""These functions read the shape of a model's KV from its config."""

from typing import Any

from torch import Tensor

# transformers keeps at most a window of KV for layers of these types.
_WINDOWS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
# Layers of these types keep a state of a fixed size, or nothing.
_WITHOUT_KV = {"linear_attention", "mamba", "conv", "recurrent", "moe", "mlp"}


def kv_shapes(config: Any) -> list[tuple[int, int]]:
    """Return the number of KV heads in each layer, and their width."""
    layers = range(config.num_hidden_layers)
    by_layer = config.per_layer_config if getattr(config, "is_heterogeneous", False) else None
    return [
        (
            getattr(own, "num_key_value_heads", None) or own.num_attention_heads,
            getattr(own, "head_dim", None) or own.hidden_size // own.num_attention_heads,
        )
        for own in ([by_layer[at] for at in layers] if by_layer else [config] * len(layers))
    ]


def kv_heads(config: Any) -> tuple[int, int]:
    """Return the most KV heads that any layer has, and the greatest width."""
    heads, widths = zip(*kv_shapes(config), strict=True)
    return max(heads), max(widths)


def own_part(kv: Tensor, heads: int, width: int) -> Tensor:
    """Return a layer's part of `[..., heads, rows, width]`, which is as large as the largest layer.

    A narrower layer takes every n-th channel, so that RoPE pairs the same places in all layers.
    """
    return kv[..., :heads, :, :: kv.shape[-1] // width]


def plain_kv_layers(config: Any) -> list[tuple[int, int | None]]:
    """Describe transformers' own cache: each layer's values for one token, and its window.

    Layers that keep a recurrent state, or that read another layer's KV, are left out.
    """
    if not getattr(config, "num_attention_heads", None):
        return []
    shapes = kv_shapes(config)[: config.num_hidden_layers - _shared_layers(config)]
    usual = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    kinds = getattr(config, "layer_types", None) or [usual] * len(shapes)
    return [
        (2 * heads * width, getattr(config, _WINDOWS[kind], None) if kind in _WINDOWS else None)
        for kind, (heads, width) in zip(kinds, shapes, strict=False)
        if kind not in _WITHOUT_KV
    ]


def _shared_layers(config: Any) -> int:
    return getattr(config, "num_kv_shared_layers", None) or 0
