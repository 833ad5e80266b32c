"""The arms, with each peer set up in the way that a trial finds fastest on this CPU."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import fmean
from typing import Any

from langchain_core.documents import Document
from pydantic import BaseModel

from benchmarks.peers.job import Job
from benchmarks.peers.processes import Process
from benchmarks.pipeline import TOP_K, WORK
from langchain_prefetch_rag import PredictivePrefetchLLM
from prefetch_rag.model.backends.cpu import cpu_identity
from prefetch_rag.model.measurements import measured_once

Options = dict[str, Any]
STOCK, OURS, ALONE, LIMIT = "ChatHuggingFace", "Ours", "Ours, no store or drafts", "The limit"
QUANTISED = ("Q8_0", "Q4_K_M", "Q4_0")
WIDTHS: dict[str, Options] = {"16-bit": {}, "int8": {"dtype": "int8"}, "int4": {"dtype": "int4"}}
# Trials are scored as if each answer were this long.
TRIAL_TOKENS = 36


class Trial(BaseModel):
    seconds: float


@dataclass
class Lineup:
    base: Job
    corpus: list[Document]
    trials: list[str]
    """Questions: one to warm up, and the others to time."""
    is_quick: bool

    def arms(self) -> dict[str, Callable[[], Job]]:
        off = {"prefetch": {"mode": "off"}}
        alone = off | {"store": str(WORK / "kv-empty"), "drafts": False}
        arms: dict[str, Callable[[], Job]] = {
            STOCK: lambda: self._job("langchain_stock", self._dtype),
            "HuggingFaceLLM": lambda: self._job("llama_index_stock", self._dtype),
            "transformers, tuned": self._tuned_transformers,
            "llama.cpp, 16-bit": partial(self._llama_cpp, "F16", "BF16"),
            **{f"llama.cpp, {it}": partial(self._llama_cpp, it) for it in QUANTISED},
            "OpenVINO, Q4_0": self._openvino,
        }
        for width, options in WIDTHS.items():
            arms[f"{OURS}, {width}"] = partial(self._stored, options)
            arms[f"{ALONE}, {width}"] = partial(self._job, "ours", alone | options)
            arms[f"{LIMIT}, {width}"] = partial(self._job, "limit", options)
        return arms

    def _job(self, module: str, options: Options) -> Job:
        return replace(self.base, module=module, options=options)

    @cached_property
    def _dtype(self) -> Options:
        rivals = [{"dtype": "bfloat16"}, {"dtype": "float32"}]
        return self._fastest("tuned_transformers", rivals).options

    def _tuned_transformers(self) -> Job:
        # transformers cannot look drafts up with a static cache.
        static = {"cache_implementation": "static"}
        ways: list[Options] = [
            {},
            {"prompt_lookup_num_tokens": 3},
            {"prompt_lookup_num_tokens": 10},
        ]
        ways += [] if self.is_quick else [static, static | {"compile": True}]
        return self._fastest("tuned_transformers", [self._dtype | way for way in ways])

    def _llama_cpp(self, *kinds: str) -> Job:
        from benchmarks.peers.gguf_file import gguf_of

        files = [str(gguf_of(self.base.model, kind)) for kind in kinds]
        rivals = [
            {"model_path": it, "flash_attn": on, "drafts": 0}
            for it in files
            for on in (False, True)
        ]
        return self._with_drafts(self._fastest("llama_cpp_native", rivals))

    def _openvino(self) -> Job:
        from benchmarks.peers.gguf_file import gguf_of

        path = str(gguf_of(self.base.model, "Q4_0"))
        return self._with_drafts(self._job("openvino_native", {"model_path": path, "drafts": 0}))

    def _with_drafts(self, job: Job) -> Job:
        return self._fastest(job.module, [job.options | {"drafts": it} for it in (0, 3, 7)])

    def _stored(self, options: Options) -> Job:
        llm = PredictivePrefetchLLM(model=self.base.model, store=WORK / "kv", **options)
        llm.prebuild(self.corpus)
        return self._job("ours", options)

    def _fastest(self, module: str, rivals: list[Options]) -> Job:
        def seconds(job: Job) -> float:
            subject = f"{replace(job, port=0)} {self.trials} {cpu_identity()}"
            return measured_once(Trial, subject, partial(self._try, job)).seconds

        return min((self._job(module, options) for options in rivals), key=seconds)

    def _try(self, job: Job) -> Trial:
        with closing(Process(job)) as process:
            # A compiled step must have met its longest cache before it is timed.
            process.answer(self.trials[0], 2 * TOP_K if job.options.get("compile") else 1)
            results = [process.answer(each, TOP_K) for each in self.trials[1:]]
        seconds = fmean(it.first_token_s + TRIAL_TOKENS * it.token_s for it in results)
        print(f"Trial of {job.module} {job.options}: {seconds:.1f} s", flush=True)
        return Trial(seconds=seconds)
