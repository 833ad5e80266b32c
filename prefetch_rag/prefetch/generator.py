"""The query generator is T5 with a LoRA adapter, and guesses what the answer will need next."""

import threading
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.model.loading import load_pretrained
from prefetch_rag.prefetch.parts import read_part, write_part
from prefetch_rag.prefetch.query import RECENT_CHARACTERS, queries_around
from prefetch_rag.store.tensor_file import TensorFile
from prefetch_rag.util.openmp import release_openmp_threads

BASE = "google-t5/t5-small"
RANK, SCALE = 8, 2
TARGETS = ["q", "k", "v", "o"]
MAX_INPUT_TOKENS = 128
MAX_QUERY_TOKENS = 12


class QueryGenerator:
    def __init__(self, base: str) -> None:
        self.model = load_pretrained(AutoModelForSeq2SeqLM, base, dtype=torch.float32).eval()
        self._base = base
        self._tokenizer = load_pretrained(AutoTokenizer, base, truncation_side="left")
        self._lock = threading.Lock()

    @classmethod
    def untrained(cls, base: str) -> Self:
        """Give the base model a new adapter. Only this needs the extra `train`."""
        import peft

        generator = cls(base)
        config = peft.LoraConfig(r=RANK, lora_alpha=SCALE * RANK, target_modules=TARGETS)
        peft.inject_adapter_in_model(config, generator.model).eval()
        return generator

    @classmethod
    def load(cls, path: Path) -> Self:
        """Load the base model, and add a saved adapter to its weights."""
        tensors, metadata = read_part(path)
        with torch.random.fork_rng([]):
            generator = cls(metadata["base"])
        pairs = {
            layer: [f"{name}.lora_{half}.default.weight" for half in "BA"]
            for name, layer in generator.model.named_modules()
            if name.rpartition(".")[2] in TARGETS
        }
        if tensors.keys() != {name for pair in pairs.values() for name in pair}:
            raise PrefetchRagError(f"{path} does not fit {metadata['base']}: train it again")
        for layer, (up, down) in pairs.items():
            layer.weight.data += SCALE * tensors[up].float() @ tensors[down].float()
        return generator

    def save(self, path: Path) -> None:
        tensors = {name: weight.detach().half() for name, weight in self.adapter().items()}
        write_part(path, TensorFile(tensors, {"base": self._base}))

    def adapter(self) -> dict[str, Tensor]:
        return {name: each for name, each in self.model.named_parameters() if "lora_" in name}

    def loss(self, examples: list[tuple[str, str, str]]) -> Tensor:
        """Return the loss on examples of a question, the answer so far, and the query to write."""
        inputs = self._encode([_input(question, answer) for question, answer, _ in examples])
        targets = self._encode([query for _, _, query in examples])
        labels = targets.input_ids.masked_fill(targets.attention_mask == 0, -100)
        loss: Tensor = self.model(**inputs, labels=labels[:, :MAX_QUERY_TOKENS].contiguous()).loss
        return loss

    def queries(self, question: str, answer: str) -> list[str]:
        with self._lock, torch.inference_mode():
            output = self.model.generate(
                **self._encode([_input(question, answer)]),
                max_new_tokens=MAX_QUERY_TOKENS,
                do_sample=False,
                output_logits=True,
                return_dict_in_generate=True,
            )
            confidence = torch.cat(output.logits).log_softmax(-1).amax(-1).mean().exp()
            guess = self._tokenizer.decode(output.sequences[0], skip_special_tokens=True)
        release_openmp_threads()  # the retriever may keep this thread for long
        return queries_around(guess.strip(), float(confidence), question, answer)

    def _encode(self, texts: list[str]) -> Any:
        return self._tokenizer(
            texts, padding=True, truncation=True, max_length=MAX_INPUT_TOKENS, return_tensors="pt"
        )


def _input(question: str, answer: str) -> str:
    return f"question: {question} context: {question} {answer[-RECENT_CHARACTERS:]}"
