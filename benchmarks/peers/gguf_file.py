"""This module makes the GGUF files of a SmolLM checkpoint that the peers run."""

from pathlib import Path

import gguf
import llama_cpp
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.peers.gguf_writing import as_type, write_gguf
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
        tokenizer = AutoTokenizer.from_pretrained(name)
        encode = as_type(gguf.GGMLQuantizationType[kind])
        split = "smaug-bpe" if model.config.model_type == "smollm3" else "smollm"
        write_gguf(path.with_suffix(".unfinished"), model, tokenizer, split, encode).replace(path)
    return path
