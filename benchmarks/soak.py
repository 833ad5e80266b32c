"""This soak test sends mixed requests with faults, and fails on a hang or on steady growth.

python -m benchmarks.soak
"""

import asyncio
import faulthandler
import os
import random
import re
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import ContextVar
from itertools import islice
from pathlib import Path
from typing import Any

import chromadb
import psutil
import typer
from chromadb.config import Settings
from langchain_chroma import Chroma
from langchain_core.documents import Document
from langchain_core.runnables import Runnable, RunnableLambda
from langchain_huggingface import HuggingFaceEmbeddings

from benchmarks.chroma_server import HOST, chroma_server
from benchmarks.data import SAMPLE, read_corpus
from benchmarks.output import print_setup, print_table, run
from benchmarks.pipeline import make_chain
from benchmarks.tiny import tiny_model
from langchain_prefetch_rag import AsyncPrefetchRetriever, PredictivePrefetchLLM
from prefetch_rag import PrefetchConfig, collect_reports
from prefetch_rag.corpus.manifest import EMBEDDER
from prefetch_rag.errors import describe

KINDS = ("whole", "streamed", "async", "closed", "cancelled", "error", "hang", "too long")
WEIGHTS = (30, 20, 15, 10, 10, 7, 6, 2)
PARTS = 10
DOWN_S, PATIENCE_S = 2, 120
MAX_GROWTH = 1.15
# The chain's own retrieval may fail, and a prompt may be too long. Nothing else may.
EXPECTED = re.compile(r"ConnectError|ReadError|RemoteProtocolError|own fault|model's window")
# This lists what the retriever does on each of this request's calls. The first is the chain's.
_script: ContextVar[list[str]] = ContextVar("script")


def main(model: str | None = None, requests: int = 1000, at_once: int = 8) -> None:
    corpus = [Document(it.page_content[:300], id=it.id) for it in read_corpus(SAMPLE)]
    with chroma_server() as server, tempfile.TemporaryDirectory() as store:
        client = chromadb.HttpClient(
            HOST, server.port, settings=Settings(anonymized_telemetry=False)
        )
        vectors = Chroma.from_documents(
            corpus, HuggingFaceEmbeddings(model_name=EMBEDDER), client=client
        )

        def search(query: str) -> list[Document]:
            step = script.pop(0) if (script := _script.get([])) else ""
            if step == "error":
                raise RuntimeError("the retriever's own fault")
            if step == "hang":
                threading.Event().wait()
            return vectors.similarity_search(query, 2)

        retriever = AsyncPrefetchRetriever(retriever=RunnableLambda(search))
        llm = PredictivePrefetchLLM(
            # Its KV is 8 KB a token, so that a leak of it would show.
            model=model or tiny_model(Path(store, "model"), layers=8, heads=4),
            retriever=retriever,
            store=store,
            max_new_tokens=8,
            memory_cap_mb=64,
            prefetch=PrefetchConfig(entropy_threshold=0, max_retrievals=1, timeout_s=1),
        )
        llm.prebuild(corpus[::2])
        # Requests that hang get their own retriever, or the shared one would soon be shut out.
        hanging = llm.with_retriever(RunnableLambda(search))
        chains = make_chain(retriever, llm), make_chain(retriever, hanging)
        outcomes: Counter[tuple[str, str]] = Counter()
        samples, began, size = [], time.perf_counter(), requests // PARTS
        pool = ThreadPoolExecutor(at_once)
        for part in range(PARTS):
            numbers = range(part * size, (part + 1) * size)
            calls = [pool.submit(_request, chains, corpus, number) for number in numbers]
            if part % 4 == 2:
                wait([calls[size // 4]], PATIENCE_S)
                server.kill()
                time.sleep(DOWN_S)
                server.start()
            for call in calls:
                if not wait([call], PATIENCE_S).done:
                    faulthandler.dump_traceback()
                    server.kill()
                    os._exit(1)  # an orderly exit would wait for the request
                outcomes[call.result()] += 1
            process = psutil.Process()
            samples.append((numbers.stop, process.memory_info().rss >> 20, process.num_threads()))

    print_setup(llm._engine)
    print(f"{outcomes.total()} requests in {time.perf_counter() - began:.0f} s.")
    print_table(
        ["Request", "Ended in", "Count"], ([*key, n] for key, n in sorted(outcomes.items()))
    )
    print_table(["Requests", "MB", "Threads"], samples)
    for column, name in ((1, "memory"), (2, "threads")):
        early, late = (max(it[column] for it in half) for half in (samples[2:5], samples[-3:]))
        if late > MAX_GROWTH * early:
            print(f"The {name} kept growing.")
            raise typer.Exit(1)


def _request(
    chains: tuple[Runnable[str, str], ...], corpus: list[Document], number: int
) -> tuple[str, str]:
    chance = random.Random(number)
    (kind,) = chance.choices(KINDS, WEIGHTS)
    question = f"What about {' '.join(chance.choice(corpus).page_content.split()[:5])}?"
    chain = chains[kind == "hang"]
    _script.set([chance.choice(["", "", "error"]) if kind == "error" else "", kind])
    with collect_reports() as reports:
        try:
            if kind in ("streamed", "closed"):
                stream: Any = chain.stream(question)
                list(islice(stream, 2 if kind == "closed" else None))
                stream.close()
            elif kind in ("async", "cancelled"):
                patience_s = 0.4 * chance.random() if kind == "cancelled" else None
                with suppress(*[TimeoutError] if patience_s else []):
                    asyncio.run(asyncio.wait_for(chain.ainvoke(question), patience_s))
            else:
                chain.invoke(question * (2000 if kind == "too long" else 1))
        except Exception as error:
            if not EXPECTED.search(describe(error)):
                raise
            return kind, f"error: {_without_figures(describe(error))}"
    if not reports or reports[0].finish_reason == "cancelled":
        return kind, "cancelled"
    failed = next((each.error for each in reports[0].retrievals if each.error), None)
    return kind, f"an answer; a fetch: {_without_figures(failed)}" if failed else "an answer"


def _without_figures(cause: str) -> str:
    return " ".join("N" if word.isdigit() else word for word in cause.split()[:6])


if __name__ == "__main__":
    run(main)
