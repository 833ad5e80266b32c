"""This module turns a GGUF file's metadata into a transformers config, as llama.cpp reads it.

transformers' own mapping lacks SmolLM3 and Granite, the width of Qwen 3's heads, and scaled RoPE.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from transformers import AutoConfig

from prefetch_rag.model.gguf_files.file import GgufFile

HEAD = "output.weight"
# These tensors belong to the rotary tables. The first divides each frequency, as in Llama 3.
ROPE_DIVISORS, LONG_ROPE, SHORT_ROPE = ROPE_TENSORS = tuple(
    f"rope_{name}.weight" for name in ("freqs", "factors_long", "factors_short")
)
_GEMMA_27B_LAYERS = 62

Fields = dict[str, Any]


def _required(file: GgufFile, key: str) -> Any:
    """Return a positive setting. Some files repeat it for each layer."""
    value = file.setting(key)
    if isinstance(value, list) and len(set(value)) == 1:
        value = value[0]
    if not (isinstance(value, int | float) and value > 0):
        raise file.error(f"its metadata gives no usable {file.architecture}.{key}")
    return value


def _rope(file: GgufFile, width: int) -> Fields:
    rope = {"rope_type": "default", "rope_theta": file.setting("rope.freq_base", 10_000.0)}
    if (turned := file.setting("rope.dimension_count", width)) != width:
        if file.architecture != "phi3":
            raise file.error("it turns only a part of each head")
        rope["partial_rotary_factor"] = turned / width
    kind, factor = file.setting("rope.scaling.type", "linear"), file.setting("rope.scaling.factor")
    if LONG_ROPE in file.tensors and SHORT_ROPE in file.tensors:
        rope |= {
            "rope_type": "longrope",
            "long_factor": file.values(LONG_ROPE).tolist(),
            "short_factor": file.values(SHORT_ROPE).tolist(),
            "attention_factor": file.setting("rope.scaling.attn_factor", 1.0),
        }
    elif kind in ("linear", "yarn") and factor:
        rope |= {"rope_type": kind, "factor": factor}
    if rope["rope_type"] in ("yarn", "longrope"):
        rope["original_max_position_embeddings"] = _required(
            file, "rope.scaling.original_context_length"
        )
    return rope


def _llama(file: GgufFile, common: Fields) -> Fields:
    return {
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in file.tensors,
    }


def _granite(file: GgufFile, common: Fields) -> Fields:
    if not file.setting("rope.scaling.finetuned", True):  # this is how Granite says it
        raise file.error("it is a Granite without rotary positions")
    return _llama(file, common) | {
        "embedding_multiplier": file.setting("embedding_scale") or 1.0,
        "residual_multiplier": file.setting("residual_scale") or 1.0,
        "attention_multiplier": file.setting("attention.scale") or common["head_dim"] ** -0.5,
        "logits_scaling": _required(file, "logit_scale"),
    }


def _gemma3(file: GgufFile, common: Fields) -> Fields:
    depth, window = common["num_hidden_layers"], file.setting("attention.sliding_window")
    period = file.setting("attention.sliding_window_pattern", 6) if window else 1
    local = {"rope_type": "default", "rope_theta": file.setting("rope.freq_base_swa", 10_000.0)}
    share = common["hidden_size"] // common["num_attention_heads"]
    _required(file, "rope.freq_base")
    return {
        "sliding_window": window,
        "layer_types": [
            "sliding_attention" if (layer + 1) % period else "full_attention"
            for layer in range(depth)
        ],
        "rope_parameters": {
            "full_attention": common["rope_parameters"],
            "sliding_attention": local,
        },
        "query_pre_attn_scalar": share if depth == _GEMMA_27B_LAYERS else common["head_dim"],
        "final_logit_softcapping": file.setting("final_logit_softcapping") or None,
    }


def _phi3(file: GgufFile, common: Fields) -> Fields:
    original = file.setting("rope.scaling.original_context_length")
    return {
        "sliding_window": file.setting("attention.sliding_window") or None,
        "original_max_position_embeddings": original or common["max_position_embeddings"],
    }


class Architecture(NamedTuple):
    model_type: str
    own_fields: Callable[[GgufFile, Fields], Fields] = lambda *_: {}
    pairs_neighbours: bool = False
    """The file's queries and keys are reordered, so that RoPE turns neighbouring channels."""
    norm_offset: float = 0
    """The file's norms hold this much more than transformers' do."""


ARCHITECTURES = {
    "llama": Architecture("llama", _llama, pairs_neighbours=True),
    "smollm3": Architecture("smollm3", _llama, pairs_neighbours=True),
    "granite": Architecture("granite", _granite, pairs_neighbours=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "gemma3": Architecture("gemma3_text", _gemma3, norm_offset=1),
    "phi3": Architecture("phi3", _phi3),
}


def architecture_of(file: GgufFile) -> Architecture | None:
    """Return the file's architecture, or None for a file that is left to transformers."""
    return None if file.setting("expert_count") else ARCHITECTURES.get(file.architecture)


def config_of(file: GgufFile, architecture: Architecture) -> Any:
    hidden, heads = _required(file, "embedding_length"), _required(file, "attention.head_count")
    if (depth := _required(file, "block_count")) > len(file.tensors):
        raise file.damaged(f"it has too few tensors for {depth} layers")
    if not (embeddings := file.tensors.get("token_embd.weight")):
        raise file.damaged("it has no token_embd.weight")
    width = file.setting("attention.key_length", hidden // heads)
    shares_heads = file.setting("attention.head_count_kv")
    common = {
        "vocab_size": embeddings.shape[0],
        "hidden_size": hidden,
        "intermediate_size": _required(file, "feed_forward_length"),
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": _required(file, "attention.head_count_kv")
        if shares_heads
        else heads,
        "head_dim": width,
        "max_position_embeddings": _required(file, "context_length"),
        "rms_norm_eps": _required(file, "attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(file, width),
        "tie_word_embeddings": HEAD not in file.tensors,
        "bos_token_id": file.metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": file.metadata.get("tokenizer.ggml.eos_token_id"),
        "pad_token_id": None,
    }
    fields = common | architecture.own_fields(file, common)
    return AutoConfig.for_model(architecture.model_type, **fields)
