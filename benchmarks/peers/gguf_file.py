"""A SmolLM2 checkpoint as a GGUF file, tensor for tensor."""

import json
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.pipeline import WORK
from prefetch_rag.chunk import content_hash


def gguf_of(name: str, kind: str) -> Path:
    """`kind` is one of llama.cpp's file types. The file is kept between runs."""
    path = WORK / "gguf" / f"{content_hash(name)}-{kind}.gguf"
    if not path.exists() and kind.startswith("Q"):
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = gguf.LlamaFileType[f"MOSTLY_{kind}"]
        files = gguf_of(name, "F16"), path.with_suffix(".unfinished")
        if llama_cpp.llama_model_quantize(*map(bytes, files), settings):
            raise RuntimeError(f"llama.cpp could not write {path}")
        files[1].replace(path)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        model = AutoModelForCausalLM.from_pretrained(name)
        writer = gguf.GGUFWriter(unfinished := path.with_suffix(".unfinished"), "llama")
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
        _describe(writer, model.config, AutoTokenizer.from_pretrained(name))
        _add_tensors(writer, model, gguf.GGMLQuantizationType[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        unfinished.replace(path)
    return path


def _describe(writer: Any, config: Any, tokenizer: Any) -> None:
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)

    ids, special = range(config.vocab_size), tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types([gguf.TokenType["CONTROL" if id in special else "NORMAL"] for id in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)


def _add_tensors(writer: Any, model: Any, kind: Any) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, weight in model.named_parameters():
        values = weight.detach().float()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp turns neighbouring pairs
            halves = values.view(-1, 2, model.config.head_dim // 2, values.shape[1])
            values = halves.transpose(1, 2).reshape(values.shape)
        stored = kind if values.dim() == 2 else gguf.GGMLQuantizationType.F32
        data = gguf.quantize(values.numpy(), stored)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), data, raw_dtype=stored)
