"""Tiny models, built from a config, and a byte-level tokenizer for them."""

import json
from functools import cache
from importlib.resources import files
from itertools import pairwise

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SAMPLE = files("prefetch_rag.cli") / "sample"
ROWS = [json.loads(line) for line in (SAMPLE / "corpus.jsonl").read_text("utf-8").splitlines()]
A, B, C = (row["text"][:260].strip() for row in ROWS[0:18:6])

SPECIAL = ["<s>", "</s>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
BOS, EOS, END, _, _, ASSISTANT = range(len(SPECIAL))
VOCABULARY = 1500
TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}<|assistant|>"


@cache
def _trained():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([row["text"] for row in ROWS], trainer)
    return tokenizer.to_str()


def tiny_tokenizer(template=TEMPLATE, adds_bos=False):
    backend = Tokenizer.from_str(_trained())
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", BOS)]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def tiny_model(family="llama", seed=0, **overrides):
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "initializer_range": 0.15,  # wide, so that the answer depends on the whole prompt
        "tie_word_embeddings": False,  # tied ones only repeat the last token
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": EOS,
    }
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **settings | overrides)
    return AutoModelForCausalLM.from_config(config).eval()


def with_adapter(model, scale=8):
    config = LoraConfig(target_modules=["k_proj"], lora_alpha=scale, init_lora_weights=False)
    return get_peft_model(model, config).eval()


def scripted_model(tokens, **overrides):
    """A Llama whose weights make it answer every chat with these tokens."""
    chain = [ASSISTANT, *tokens]
    assert len(set(chain[:-1])) == len(chain) - 1, "each token can have only one successor"
    model = tiny_model(**overrides)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        model.lm_head.weight.zero_()
        for token, successor in pairwise(chain):
            model.lm_head.weight[successor] += 10 * model.model.embed_tokens.weight[token]
    return model


def ids_of(text):
    return tiny_tokenizer().encode(text, add_special_tokens=False)


def stock_ids(model, prompt_ids, max_new_tokens):
    """What `generate` writes, greedily, without the token that ends it."""
    prompt = torch.tensor([prompt_ids])
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=max_new_tokens,
        do_sample=False,
    )
    ids, ends = output[0, len(prompt_ids) :].tolist(), model.generation_config.eos_token_id
    return ids[:-1] if ids[-1] in ([ends] if isinstance(ends, int) else ends) else ids


def chat_ids(tokenizer, text):
    messages = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def stock_text(model, tokenizer, text, max_new_tokens):
    ids = stock_ids(model, chat_ids(tokenizer, text), max_new_tokens)
    return tokenizer.decode(ids, skip_special_tokens=True).rstrip("\ufffd")


class Steps:
    """Watches a model's forward passes. Attach it before the LLM is made, then `start` it."""

    def __init__(self, model):
        self.inputs = []
        self._action = None
        # A plain function, because copies of the model must share the watcher.
        model.get_input_embeddings().register_forward_pre_hook(lambda _, args: self._see(args[0]))

    def start(self, action=None):
        """Forget the passes so far. `action` gets the number of each later one, from 1."""
        self.inputs, self._action = [], action

    def _see(self, ids):
        self.inputs.append(ids[0].tolist())
        if self._action:
            self._action(len(self.inputs))
