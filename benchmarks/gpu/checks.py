"""These checks compare the public class with stock transformers, on the same weights."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from benchmarks.divergence import Recording
from benchmarks.gpu.models import make_prompt, make_tokenizer
from langchain_prefetch_rag import PredictivePrefetchLLM
from prefetch_rag import Report
from prefetch_rag.engine.components import Components
from prefetch_rag.model.backends.selfcheck import error_of

# These bound the relative error of the logits: rounding in bf16, and stored KV on random weights.
EXACT, APPROXIMATE = 0.1, 0.6


def prompt_ids(prompt: str) -> list[int]:
    chat = [{"role": "user", "content": prompt}]
    return list(make_tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"])


def check(model: Any, store: str, chunks: list[str], tokens: int) -> bool:
    recording = Recording()

    class Recorded(PredictivePrefetchLLM):
        def _components(self) -> Components:
            return recording.components

    def answer(llm: PredictivePrefetchLLM) -> tuple[float, Report]:
        """Return how far an answer's logits are from stock's along the same tokens."""
        with recording.call() as call:
            message = llm.invoke(prompt := make_prompt(chunks), seed=call.seed)
        logits = call.logits()
        ids = torch.tensor([prompt_ids(prompt) + logits.argmax(-1)[:-1].tolist()])
        with torch.inference_mode():
            expected = model(ids.to(model.device), logits_to_keep=len(logits)).logits[0]
        error = float(error_of(logits, expected.float().cpu()))
        return error, Report(**message.response_metadata["prefetch_rag"])

    settings = {"model": model, "tokenizer": make_tokenizer(), "max_new_tokens": tokens}
    exact = Recorded(**settings, store=store, reuse="off")
    stored = Recorded(**settings, store=store, repair_share=0.15)
    with ThreadPoolExecutor() as pool:
        shared = max(pool.map(answer, [exact] * 3), key=lambda result: result[0])
    results = {
        "A full prefill": (*answer(exact), EXACT),
        "Three calls at once": (*shared, EXACT),
        "Stored chunks": (*answer(stored), APPROXIMATE),
    }
    is_right = True
    for name, (error, report, limit) in results.items():
        fell_back = any("GPU kernels" in note or "graphs" in note for note in report.notes)
        passed = error < limit and report.exact == (limit == EXACT) and not fell_back
        is_right &= passed
        print(f"{'ok' if passed else 'FAILED'} {name}: error {error:.3f}", *report.notes, sep="; ")
    return is_right
