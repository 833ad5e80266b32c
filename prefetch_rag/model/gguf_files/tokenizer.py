"""This module builds the tokenizer and the chat template that a GGUF file describes."""

from typing import Any

from tokenizers import pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf.gguf_tokenizer_mapping import (
    GGUF_PRE_TOKENIZER_SPLITS,
    convert_gguf_tokenizer,
    get_gguf_tokenizer,
)

from prefetch_rag.errors import describe
from prefetch_rag.model.gguf_files.file import GgufFile

# A file names the way in which its text is split. transformers does not know that these split
# every digit off, nor that those take a word whole if the vocabulary has it.
_SPLIT_DIGITS = {"smollm", "starcoder", "refact", "command-r", "codeshell", "exaone"}
_WHOLE_WORDS = {"llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "lfm2", "tekken"}
_KNOWN_SPLITS = {"gpt-2", "phi-2", "olmo", *_SPLIT_DIGITS, *GGUF_PRE_TOKENIZER_SPLITS}
# A file has no generation config, so these end an answer wherever they exist, as in llama.cpp.
_END_TOKENS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>"),
    *("<|im_end|>", "<|end|>", "<end_of_turn>", "<eos>"),
)


def tokenizer_of(file: GgufFile) -> Any:
    try:
        architecture, vocabulary, settings = get_gguf_tokenizer(str(file.path))
        backend = convert_gguf_tokenizer(architecture, vocabulary)[0]
    except Exception as error:  # the tokenizers library raises no narrower class
        raise file.error(f"its tokenizer cannot be built: {describe(error)}") from error
    split = vocabulary.get("pre_tokenizer_type")
    if split in _SPLIT_DIGITS:
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    backend.model.ignore_merges = split in _WHOLE_WORDS
    settings.setdefault("add_bos_token", split in _WHOLE_WORDS)
    return PreTrainedTokenizerFast(tokenizer_object=backend, **settings)


def tokenizer_notes(file: GgufFile) -> list[str]:
    """Say where the file's tokenizer may not give the prompts that the model was trained on."""
    split, faults = file.metadata.get("tokenizer.ggml.pre"), []
    if file.metadata.get("tokenizer.ggml.model") == "gpt2" and split not in _KNOWN_SPLITS:
        faults.append(f"splits text in an unknown way ({split}), so GPT-2's way is used")
    if not file.metadata.get("tokenizer.chat_template"):
        faults.append("has no chat template, so the prompt is the bare messages")
    return [f"the GGUF file {each}: pass the original model's tokenizer=" for each in faults]


def end_tokens_of(file: GgufFile, tokenizer: Any) -> list[int]:
    named = (file.metadata.get(f"tokenizer.ggml.{it}_token_id") for it in ("eos", "eot", "eom"))
    usual = map(tokenizer.get_added_vocab().get, _END_TOKENS)
    return sorted({each for each in (*named, *usual) if each is not None})
