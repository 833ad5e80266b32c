"""This module writes a transformers model as a GGUF file, the way llama.cpp's converter does."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

Type = gguf.GGMLQuantizationType
Encode = Callable[[str, Any], tuple[Any, Type]]

# llama.cpp turns neighbouring channels in these, so their queries and keys are reordered.
_REORDERED = ("llama", "smollm3", "granite")


def as_type(kind: Type) -> Encode:
    return lambda _, values: (gguf.quantize(values, kind), kind)


def write_gguf(path: Path, model: Any, tokenizer: Any, split: str, encode: Encode) -> Path:
    """Write a model and its tokenizer to a GGUF file, and return the path.

    `split` is llama.cpp's name for the byte-level tokenizer, and `encode` packs each matrix.
    """
    architecture = model.config.model_type.removesuffix("_text")
    writer = gguf.GGUFWriter(path, architecture)
    _describe_model(writer, model.config)
    _describe_tokenizer(writer, tokenizer, split, model.config.vocab_size)
    for name, values in _tensors(model, architecture):
        data, kind = (encode if values.dim() == 2 else as_type(Type.F32))(name, values.numpy())
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _head_width(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def _describe_model(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_key_length(width := _head_width(config))
    writer.add_value_length(width)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(width * rope.get("partial_rotary_factor", 1)))
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "longrope":
        writer.add_rope_scaling_attn_factors(rope["attention_factor"])
    if getattr(config, "sliding_window", None):
        writer.add_sliding_window(config.sliding_window)
    if config.model_type == "granite":
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_logit_scale(config.logits_scaling)


def _describe_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any, split: str, size: int) -> None:
    added, kinds = tokenizer.added_tokens_decoder, [gguf.TokenType.NORMAL] * size
    for id, token in added.items():
        kinds[id] = gguf.TokenType.CONTROL if token.special else gguf.TokenType.USER_DEFINED
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(split)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(size))))
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in merges])
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(bool(tokenizer.encode("")))
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _tensors(model: Any, architecture: str) -> Iterator[tuple[str, Tensor]]:
    config, width = model.config, _head_width(model.config)
    known = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture], config.num_hidden_layers)
    for name, weight in model.named_parameters():
        values = weight.detach().float()
        if architecture in _REORDERED and (".q_proj." in name or ".k_proj." in name):
            values = values.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            values = values + 1
        yield str(names.get_name(name, try_suffixes=(".weight", ".bias"))), values
    rope = config.rope_parameters
    if rope.get("rope_type") == "llama3":
        plain = rope["rope_theta"] ** (torch.arange(0, width, 2) / -width)
        yield "rope_freqs.weight", plain / model.model.rotary_emb.inv_freq
    if rope.get("rope_type") == "longrope":
        for kind in ("long", "short"):
            yield f"rope_factors_{kind}.weight", torch.tensor(rope[f"{kind}_factor"])
