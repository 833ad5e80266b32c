"""Models with random weights, a tokenizer for them, and prompts."""

import random
from typing import Any, NamedTuple

import torch

WORDS = 2000
TINY = "tiny"
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


class Shape(NamedTuple):
    family: str
    sizes: tuple[int, int, int, int]
    kv_heads: int
    width: int
    vocabulary: int
    is_tied: bool
    chunk_tokens: int = 500
    chunks: int = 10


SHAPES = {
    "Llama-3.1-8B": Shape("llama", (4096, 14336, 32, 32), 8, 128, 128256, False),
    "Qwen3-1.7B": Shape("qwen3", (2048, 6144, 28, 16), 8, 128, 151936, True),
    TINY: Shape("qwen3", (64, 96, 4, 4), 2, 16, WORDS, False, chunk_tokens=40, chunks=3),
}


def make_model(shape: Shape, device: torch.device, dtype: torch.dtype) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        shape.family,
        **dict(zip(_SIZES, shape.sizes, strict=True)),
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.width,
        vocab_size=shape.vocabulary,
        tie_word_embeddings=shape.is_tied,
        max_position_embeddings=32768,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def make_tokenizer() -> Any:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({f"w{id}": id for id in range(WORDS)}, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def make_ids(count: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(WORDS), k=count)
