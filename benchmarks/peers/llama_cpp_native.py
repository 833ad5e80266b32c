"""llama.cpp, with its prompt cache and its n-gram drafts.

The loop is ours, because with drafts the binding's own scores every row of a prompt, which would
slow this peer down.
"""

import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from llama_cpp import Llama
from llama_cpp.llama_chat_format import Jinja2ChatFormatter
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from benchmarks.peers.job import Job
from benchmarks.task import Result

WINDOW = 4096
NGRAM = 3


class Arm:
    def __init__(self, job: Job) -> None:
        self._job, options = job, dict(job.options)
        self._drafter = LlamaPromptLookupDecoding(NGRAM, options.pop("drafts"))
        threads: Any = {"n_threads": job.threads, "n_threads_batch": job.threads}
        self._llama: Any = Llama(n_ctx=WINDOW, verbose=False, **threads, **options)
        self._template = Jinja2ChatFormatter(
            self._llama.metadata["tokenizer.chat_template"], "", ""
        )

    def answer(self, question: str) -> Result:
        start = time.perf_counter()
        tokens = islice(self._write(self._prompt(question)), self._job.max_new_tokens)
        ticks, answer = zip(*((time.perf_counter(), each) for each in tokens), strict=True)
        text = self._llama.detokenize(answer).decode(errors="ignore")
        return Result(text, ticks[0] - start, time.perf_counter() - start, len(answer))

    def scores(self, question: str, answer: list[int]) -> Any:
        self._prefill(prompt := self._prompt(question))
        return self._step([prompt[-1], *answer[:-1]], len(prompt) - 1)

    def _prompt(self, question: str) -> list[int]:
        text = self._template(messages=self._job.messages(question)).prompt
        return list(self._llama.tokenize(text.encode(), add_bos=False, special=True))

    def _prefill(self, prompt: list[int]) -> int:
        """Behind what it shares with the prompt before. Returns the best next token."""
        llama = self._llama
        llama.n_tokens = llama.longest_token_prefix(llama.input_ids[: llama.n_tokens], prompt[:-1])
        llama._logits_all = False
        llama.eval(prompt[llama.n_tokens :])
        return int(np.ctypeslib.as_array(llama._ctx.get_logits(), (llama.n_vocab(),)).argmax())

    def _step(self, tokens: list[int], position: int) -> Any:
        llama = self._llama
        llama._ctx.kv_cache_seq_rm(-1, position, -1)
        llama._batch.set_batch(batch=tokens, n_past=position, logits_all=True)
        llama._ctx.decode(llama._batch)
        return np.ctypeslib.as_array(llama._ctx.get_logits(), (len(tokens), llama.n_vocab()))

    def _write(self, ids: list[int]) -> Iterator[int]:
        picked = [self._prefill(ids)]
        while True:
            for token in picked:
                ids.append(token)
                yield token
                if token == self._llama.token_eos():
                    return
            draft = (
                self._drafter(np.array(ids, np.intc)).tolist()
                if self._drafter.num_pred_tokens
                else []
            )
            best = self._step([ids[-1], *draft], len(ids) - 1).argmax(-1).tolist()
            right = next((at for at, it in enumerate(draft) if it != best[at]), len(draft))
            picked = best[: right + 1]
