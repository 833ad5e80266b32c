"""`generate` with what transformers offers for speed."""

import time
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig

from benchmarks.peers.job import Job
from benchmarks.task import Result
from prefetch_rag.cli.clock import Clock


class Arm:
    def __init__(self, job: Job) -> None:
        self._job, self._options = job, dict(job.options)
        self._tokenizer: Any = AutoTokenizer.from_pretrained(job.model)
        dtype = self._options.pop("dtype")
        self._model: Any = AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype)
        if self._options.pop("compile", False):
            config: Any = CompileConfig(mode="default")
            self._options["compile_config"] = config
            config._compile_all_devices = True  # by default it compiles only for a GPU

    def answer(self, question: str) -> Result:
        start, clock = time.perf_counter(), Clock()
        inputs = self._tokenizer.apply_chat_template(
            self._job.messages(question), add_generation_prompt=True, return_tensors="pt"
        )
        limits = {"max_new_tokens": self._job.max_new_tokens, "do_sample": False}
        output = self._model.generate(**inputs, **limits, **self._options, streamer=clock)
        answer = output[0, inputs["input_ids"].shape[1] :]
        text = self._tokenizer.decode(answer, skip_special_tokens=True)
        # The streamer is handed the prompt first.
        return Result(text, clock.ticks[1] - start, time.perf_counter() - start, len(answer))
