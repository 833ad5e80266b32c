"""One model answers for every arm, each time through a LangChain pipeline of its own."""

from typing import Any

from langchain_core.documents import Document
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda, RunnablePassthrough

from benchmarks.arms import Ours, Retriever
from benchmarks.data import Question
from benchmarks.pipeline import join
from benchmarks.prefetching.ledger import Row
from benchmarks.prefetching.workload import Workload, score, template_for
from benchmarks.task import Result
from langchain_prefetch_rag import AsyncPrefetchRetriever
from prefetch_rag.reporting.report import RetrievalReport

OFF = {"mode": "off"}


def handing_over(documents: list[Document]) -> Retriever:
    return RunnableLambda(lambda _: documents)


class Runner(Ours):
    """The runner loads its model only when an answer is first missing from the ledger."""

    def __init__(self, model: str, subjects: int, **settings: Any) -> None:
        self._model, self._settings = model, settings
        self._prompt = ChatPromptTemplate.from_template(template_for(subjects))

    def _load(self) -> None:
        if hasattr(self, "llm"):
            return
        super().__init__(self._model, handing_over([]), build_misses=False, **self._settings)
        self.llm.invoke("Hello", max_new_tokens=2)

    def run(self, question: str, retriever: Retriever, **call: Any) -> Result:
        """Answer with a copy of the LLM, so that no arm finds the prefix of another."""
        self._load()
        wrapped = AsyncPrefetchRetriever(retriever=retriever, look_ahead=False)
        llm = self.llm.with_retriever(wrapped).bind(**{"prefetch": OFF} | call)
        inputs: Any = {"context": wrapped | join, "question": RunnablePassthrough()}
        self._chain = inputs | self._prompt | llm | StrOutputParser()
        return self.answer(question)

    def measure(
        self, workload: Workload, question: Question, retriever: Retriever, **call: Any
    ) -> Row:
        """Answer and score. While a chunk lacks its stored KV, store it and answer again."""
        stored: set[str] = set()
        while True:
            result = self.run(question.text, retriever, **call)
            report = result.report
            assert report
            missed = {each.id for each in report.chunks if not each.hit} - stored
            if not missed or call.get("reuse") == "off":
                break
            self.store([workload.documents[id] for id in missed])
            stored |= missed
        if errors := [each.error for each in report.retrievals if each.error]:
            raise RuntimeError(f"a fetch failed, so this answer cannot be compared: {errors[0]}")
        tokens = report._trace.tokens
        sent = [each for each in report.retrievals if not each.cached]
        return {
            "text": result.text,
            "score": score(question, result.text),
            "total_s": result.total_s,
            "reused_tokens": report.reused_tokens,
            "ids": [each.id for each in report.chunks],
            "fetches": [(each.query, each.fired_at, each.needed_at) for each in sent],
            "spare_s": _spare_s(sent),
            "pieces": [each.text for each in tokens],
            "entropies": [each.entropy for each in tokens],
            "is_cut": report.finish_reason == "length",
        }

    def store(self, documents: list[Document]) -> None:
        """Store the KV of chunks that are known to come, which spares a repeated answer."""
        self._load()
        self.llm.prebuild(documents)


def _spare_s(fetches: list[RetrievalReport]) -> list[float]:
    """Return, for each need, how long before it the last of its parallel fetches had arrived."""
    spare: dict[int, list[float]] = {}
    for each in fetches:
        if each.needed_at is not None and each.duration_s is not None:
            spare.setdefault(each.needed_at, []).append(max(0, each.lead_s - each.duration_s))
    return list(map(min, spare.values()))
