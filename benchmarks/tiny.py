"""This module makes a tiny model with random weights, to measure all the work around a model."""

from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from prefetch_rag.cli import DEFAULT_MODEL

HEAD_WIDTH = 64


def tiny_model(folder: Path, layers: int, heads: int) -> str:
    tokenizer: Any = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    sizes: Any = {"hidden_size": heads * HEAD_WIDTH, "num_attention_heads": heads}
    config = LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=layers, intermediate_size=96, **sizes
    )
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
