"""Our two classes in the chain that `ChatHuggingFace` runs in."""

from typing import Any

from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever

from benchmarks.arms import Ours
from benchmarks.divergence import Scorer
from benchmarks.peers.job import Job
from prefetch_rag.model.text.chat import Message


class Arm(Ours):
    def __init__(self, job: Job) -> None:
        class Shared(BaseRetriever):
            def _get_relevant_documents(self, query: str, **_: object) -> list[Document]:
                return [Document(each["text"], id=each["id"]) for each in job.retrieve(query)]

        # A build in the background would slow the next arm.
        settings = {"max_new_tokens": job.max_new_tokens, "build_misses": False}
        super().__init__(job.model, Shared(), **settings | job.options)
        self._job = job

    def scores(self, question: str, answer: list[int]) -> Any:
        messages = [Message(it["role"], it["content"]) for it in self._job.messages(question)]
        return Scorer(self.engine).scores(messages, question, len(answer), answer)[0].numpy()
