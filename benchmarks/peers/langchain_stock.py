"""`ChatHuggingFace` in an LCEL chain."""

from typing import Any

from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda
from langchain_huggingface import ChatHuggingFace, HuggingFacePipeline
from transformers import pipeline

from benchmarks.peers.clock import timed
from benchmarks.peers.job import Job
from benchmarks.pipeline import make_chain
from benchmarks.task import Result


class Arm:
    def __init__(self, job: Job) -> None:
        self._generator: Any = pipeline(
            "text-generation",
            job.model,
            dtype=job.options["dtype"],
            do_sample=False,
            return_full_text=False,
            max_new_tokens=job.max_new_tokens,
        )

        def retrieve(query: str) -> list[Document]:
            return [Document(each["text"]) for each in job.retrieve(query)]

        llm = HuggingFacePipeline(pipeline=self._generator, model_id=job.model)
        self._chain = make_chain(RunnableLambda(retrieve), ChatHuggingFace(llm=llm))

    def answer(self, question: str) -> Result:
        return timed(self._generator.model, lambda: self._chain.invoke(question))
