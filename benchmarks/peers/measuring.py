"""This module measures our start, our memory and every arm's answers on one file."""

import random
import time
from contextlib import ExitStack
from pathlib import Path

import torch

from benchmarks.peers.arms import PEERS, Peer, Stream, timed
from benchmarks.peers.results import OURS, Race, Start
from benchmarks.workloads.arm import MAX_NEW_TOKENS, Arm
from benchmarks.workloads.prompts import Messages, Prompt
from prefetch_rag import collect_reports
from prefetch_rag.model.backends.cpu import cpu_name

PREFILL_TOKENS = 1000


class PeakMemory:
    """This follows the process's peak memory, above what it held at the start. It needs Linux."""

    def __init__(self) -> None:
        self._before = self._status("VmRSS")
        self.reset()

    def reset(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")

    def mb(self) -> float:
        return self._status("VmHWM") - self._before

    def _status(self, field: str) -> float:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(it.split()[1]) for it in lines if it.startswith(field)) * 1024 / 1e6


class Track:
    """This holds the arms for one file."""

    def __init__(self, file: Path, store: Path) -> None:
        self._file, self._memory, self._began = file, PeakMemory(), time.perf_counter()
        self._ours = Arm(str(file), store=store)
        self._peers: dict[str, Peer] = {}

    def start(self, prompt: Prompt) -> Start:
        llm = self._ours.llm
        if not llm.prebuild(prompt.chunks[:1]).built:
            raise RuntimeError("the store is not new, so a first start cannot be timed")
        seconds, peak_mb = time.perf_counter() - self._began, self._memory.mb()
        ids = llm.get_token_ids(prompt.chunks[0].page_content) * PREFILL_TOKENS
        began = time.perf_counter()
        text = llm._engine.tokenizer.decode(ids[:PREFILL_TOKENS])
        usage = llm.invoke(text, reuse="off", max_new_tokens=1).usage_metadata
        return Start(
            file=self._file.name,
            seconds=seconds,
            prefill_s=(time.perf_counter() - began) * PREFILL_TOKENS / usage["input_tokens"],
            file_mb=self._file.stat().st_size / 1e6,
            peak_mb=peak_mb,
        )

    def open_peers(self, names: list[str], stack: ExitStack, warm_up: Messages) -> None:
        """Start the servers. Every arm then answers once, which leaves the template cached."""
        for name in names:
            opened = PEERS[name](self._file, self._ours.llm._engine.tokenizer)
            self._peers[name] = stack.enter_context(opened)
        for stream in self._streams().values():
            timed(stream, warm_up)

    def race(self, workload: str, number: int, prompt: Prompt) -> Race:
        engine, streams = self._ours.llm._engine, self._streams()
        self._ours.llm.prebuild(prompt.chunks)
        engine.upkeep.unload_chunks()
        self._ours.retrieve(prompt)
        self._memory.reset()
        order = random.Random(prompt.question.id).sample(list(streams), len(streams))
        with collect_reports() as reports:
            answers = {arm: timed(streams[arm], prompt.messages()) for arm in order}
        held = engine._pipeline.prefiller.prefixes._recent._kept.items()
        tokens = sum(len(it.prefix.ids) for _, it in held) + reports[0].prompt_tokens
        return Race(
            file=self._file.name,
            workload=workload,
            number=number,
            machine=f"{cpu_name()}, {torch.get_num_threads()} threads",
            golds=prompt.question.answers,
            answers=answers,
            instructions={
                name: it.server.vector_instructions() for name, it in self._peers.items()
            },
            report=reports[0].model_dump(mode="json"),
            peak_mb=self._memory.mb(),
            kv_mb=engine._model.runtime.kv_bytes(tokens + MAX_NEW_TOKENS) / 1e6,
        )

    def _streams(self) -> dict[str, Stream]:
        return {OURS: self._ours.llm.stream} | {name: it.stream for name, it in self._peers.items()}
