"""OpenVINO GenAI, on the same 4-bit file as llama.cpp."""

import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or the import reports home

import openvino
import openvino_genai

from benchmarks.peers.job import Job
from benchmarks.task import Result


class Arm:
    def __init__(self, job: Job) -> None:
        self._job, self._path = job, Path(job.options["model_path"])
        self._limits = {"max_new_tokens": job.max_new_tokens, "apply_chat_template": False}
        options = {"INFERENCE_NUM_THREADS": job.threads}
        if not (converted := self._path.with_suffix("")).exists():
            converted.mkdir()
            (link := converted / self._path.name).symlink_to(self._path)
            openvino_genai.LLMPipeline(link, "CPU", enable_save_ov_model=True)
        if drafts := job.options["drafts"]:
            options["prompt_lookup"] = True
            self._limits |= {"num_assistant_tokens": drafts, "max_ngram_size": 3}
        self._pipeline = openvino_genai.LLMPipeline(converted, "CPU", **options)
        self._tokenizer = self._pipeline.get_tokenizer()

    def answer(self, question: str) -> Result:
        start, ticks = time.perf_counter(), []

        class Clock(openvino_genai.StreamerBase):  # type: ignore[misc]
            def write(self, _: object) -> Any:
                ticks.append(time.perf_counter())
                return openvino_genai.StreamingStatus.RUNNING

            def end(self) -> None:
                pass

        ids = openvino.Tensor(np.array([self._prompt(question)]))
        (answer,) = self._pipeline.generate(ids, streamer=Clock(), **self._limits).tokens
        text = self._tokenizer.decode(answer)
        return Result(text, ticks[0] - start, time.perf_counter() - start, len(answer))

    def scores(self, question: str, answer: list[int]) -> Any:
        """Its pipeline shows no scores, so they come from the model that it has converted."""
        model = openvino.compile_model(self._path.with_suffix("") / "openvino_model.xml", "CPU")
        ids = np.array([self._prompt(question) + answer[:-1]])
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "beam_idx": np.zeros(1, np.int32),
        }
        return model(inputs | {"position_ids": np.arange(ids.size)[None]})[0][0, -len(answer) :]

    def _prompt(self, question: str) -> list[int]:
        text = self._tokenizer.apply_chat_template(self._job.messages(question), True)
        return list(self._tokenizer.encode(text, add_special_tokens=False).input_ids.data[0])
