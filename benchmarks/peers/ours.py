"""Our two classes in the chain that `ChatHuggingFace` runs in."""

from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever

from benchmarks.arms import Ours
from benchmarks.peers.job import Job


class Arm(Ours):
    def __init__(self, job: Job) -> None:
        class Shared(BaseRetriever):
            def _get_relevant_documents(self, query: str, **_: object) -> list[Document]:
                return [Document(each["text"], id=each["id"]) for each in job.retrieve(query)]

        # A build in the background would slow the next arm.
        settings = {"max_new_tokens": job.max_new_tokens, "build_misses": False}
        super().__init__(job.model, Shared(), **settings | job.options)
