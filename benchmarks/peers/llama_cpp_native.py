"""llama.cpp. It keeps the KV of whatever a prompt shares with the one before it."""

import time
from typing import Any

from llama_cpp import Llama

from benchmarks.peers.job import Job
from benchmarks.task import Result

WINDOW = 4096


class Arm:
    def __init__(self, job: Job) -> None:
        self._job = job
        threads: Any = {"n_threads": job.threads, "n_threads_batch": job.threads}
        self._llama: Any = Llama(n_ctx=WINDOW, verbose=False, **threads, **job.options)

    def answer(self, question: str) -> Result:
        start, limit = time.perf_counter(), self._job.max_new_tokens
        stream = self._llama.create_chat_completion(
            self._job.messages(question), temperature=0, max_tokens=limit, stream=True
        )
        pieces = [(time.perf_counter(), each["choices"][0]["delta"]) for each in stream]
        end = time.perf_counter()
        text = "".join(delta.get("content", "") for _, delta in pieces)
        tokens = min(limit, len(self._llama.tokenize(text.encode(), add_bos=False)) + 1)
        return Result(text, pieces[0][0] - start, end - start, tokens)
