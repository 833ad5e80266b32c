"""Cancelling, threads and event loops. Gates order the events, so nothing here is timed."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.retrievers import BaseRetriever
from llama_index.core.schema import NodeWithScore, TextNode

import llama_index_prefetch_rag
from prefetch_rag import collect_reports
from prefetch_rag.util.openmp import _find_pause, release_openmp_threads
from tests.helpers import PATIENCE_S, rag_prompt
from tests.tiny import A, B, C, Steps, ids_of, scripted_model, tiny_model

PROMPTS = [rag_prompt(A, B), rag_prompt(B, C), rag_prompt(C), rag_prompt(C, A, B)]


@pytest.fixture
def endless(make_llm):
    """An LLM that would write 500 tokens, and whose third step waits for the gate."""
    model = scripted_model(ids_of(" the of the"))
    steps, gate = Steps(model), threading.Event()
    llm = make_llm(model, max_new_tokens=500, drafts=False)
    steps.start(lambda number: number == 3 and gate.wait(PATIENCE_S))
    return llm, steps, gate


def steps_taken(llm, steps, gate):
    gate.set()
    llm.invoke("Next", max_new_tokens=1)  # one step, behind whatever the first call still runs
    return len(steps.inputs) - 1


def test_closing_a_stream_frees_the_model_within_a_step(endless):
    with collect_reports() as reports:
        stream = endless[0].stream("Go")
        next(stream), next(stream)
        stream.close()
    assert steps_taken(*endless) <= 3
    assert [report.finish_reason for report in reports] == ["cancelled"]


def test_a_stream_that_is_left_open_holds_up_nobody_and_can_go_on(endless):
    stream = endless[0].stream("Go")
    next(stream), next(stream)
    assert steps_taken(*endless) <= 4
    assert len([piece for piece in stream if piece.text]) == 498


async def test_cancelling_a_task_frees_the_model_within_a_step(endless):
    chain = ChatPromptTemplate.from_template("{text}") | endless[0] | StrOutputParser()
    pieces = asyncio.Queue()

    async def read():
        async for piece in chain.astream({"text": "Go"}):
            pieces.put_nowait(piece)

    task = asyncio.create_task(read())
    await pieces.get(), await pieces.get()
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    assert steps_taken(*endless) <= 4  # the third was under way


class Ticker:
    """Lets a blocking call go on only when the event loop has ticked since it began."""

    def __init__(self):
        self.waits = []
        self._ticked = threading.Event()

    def wait(self, *_):
        self._ticked.clear()
        self.waits.append(self._ticked.wait(PATIENCE_S))

    async def beside(self, work):
        task = asyncio.ensure_future(work)
        while not task.done():
            self._ticked.set()
            await asyncio.sleep(0.01)
        return await task


async def test_the_event_loop_runs_during_every_step_of_ainvoke(make_llm):
    model, ticker = tiny_model(), Ticker()
    steps = Steps(model)
    llm = make_llm(model, max_new_tokens=4, drafts=False)
    steps.start(ticker.wait)
    await ticker.beside(llm.ainvoke(A))
    assert ticker.waits == [True] * 4


async def test_the_event_loop_runs_during_the_retrieval_and_every_step_of_aquery(make_llm):
    model, ticker = tiny_model(), Ticker()

    class Blocking(BaseRetriever):
        def _retrieve(self, query_bundle):
            ticker.wait()
            return [NodeWithScore(node=TextNode(text=A))]

    steps = Steps(model)
    kind = llama_index_prefetch_rag.PredictivePrefetchLLM
    retriever = llama_index_prefetch_rag.AsyncPrefetchRetriever(retriever=Blocking())
    # A retriever of the user's own leaves the loop only with a setting that allows threads.
    options = {"retriever": retriever, "prefetch": {"timeout_s": 30}}
    llm = make_llm(model, kind=kind, max_new_tokens=4, drafts=False, **options)
    steps.start(ticker.wait)
    await ticker.beside(RetrieverQueryEngine.from_args(retriever, llm=llm).aquery("Why?"))
    assert len(ticker.waits) >= 5 and all(ticker.waits)


@pytest.mark.parametrize("is_async", [False, True], ids=["threads", "event loops"])
def test_calls_at_once_give_the_answers_and_reports_of_one_at_a_time(make_llm, is_async):
    llm = make_llm()
    llm.prebuild([A, B, C])

    def call(prompt):
        with collect_reports() as reports:
            message = asyncio.run(llm.ainvoke(prompt)) if is_async else llm.invoke(prompt)
        return message.text, [[chunk.id for chunk in report.chunks] for report in reports]

    alone = [call(prompt) for prompt in PROMPTS]
    assert len({text for text, _ in alone}) == len(PROMPTS)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, PROMPTS * 3)) == alone * 3


@pytest.mark.skipif(not _find_pause(), reason="only GNU OpenMP keeps a team for each thread")
def test_dismissing_a_team_ends_its_threads_and_keeps_the_thread_count():
    def threads():
        return set(Path("/proc/self/task").iterdir())

    def team_started_by_a_sum():
        before = threads()
        torch.ones(1_000_000).sum()
        return len(threads() - before)

    setting = torch.get_num_threads()
    try:
        release_openmp_threads()
        torch.set_num_threads(3)
        assert [team_started_by_a_sum(), team_started_by_a_sum()] == [2, 0]
        release_openmp_threads()
        assert team_started_by_a_sum() == 2
    finally:
        torch.set_num_threads(setting)
