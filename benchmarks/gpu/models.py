"""This module makes models with random weights, a tokenizer and prompts, with no download."""

import random
import re
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from prefetch_rag.samples.topics import sample_topics

TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}<|assistant|>"
SPECIAL = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
WORDS = 6000

_numbers = count()


class Shape(NamedTuple):
    family: str
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int


SHAPES = {
    "Llama-3.1-8B": Shape("llama", 4096, 14336, 32, 32, 8, 128, 128256),
    "Qwen3-1.7B": Shape("qwen3", 2048, 6144, 28, 16, 8, 128, 151936),
    "tiny": Shape("qwen3", 64, 96, 2, 4, 2, 16, WORDS),
}


def make_model(shape: Shape, device: torch.device) -> Any:
    family, *sizes = shape
    settings = dict(zip(Shape._fields[1:], sizes, strict=True))
    config = AutoConfig.for_model(
        family, **settings, max_position_embeddings=32768, eos_token_id=None
    )
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@cache
def _passages() -> list[str]:
    return [passage for topic in sample_topics() for passage in topic["passages"]]


@cache
def make_tokenizer() -> Any:
    """Train a byte-level BPE, so that tokenising costs what it costs with a real model."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=WORDS,
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(_passages(), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE)


def make_chunks(chunks: int, tokens: int) -> list[str]:
    """Make chunks of so many tokens each, from the package's sample words in a random order."""
    words, tokenizer = re.findall(r"\S+", " ".join(_passages())), make_tokenizer()
    texts = (
        " ".join(random.Random(f"{n} {tokens}").choices(words, k=tokens)) for n in range(chunks)
    )
    return [tokenizer.decode(tokenizer.encode(text)[:tokens]).strip() for text in texts]


def make_prompt(chunks: list[str]) -> str:
    """Make a prompt that begins as no earlier one did, with the chunks in a new order."""
    number = next(_numbers)
    context = "\n\n".join(random.Random(number).sample(chunks, len(chunks)))
    return f"{number}. Answer from this context.\n\n{context}\n\nQuestion: Who built the harbour?"
