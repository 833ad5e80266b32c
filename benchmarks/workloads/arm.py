"""An arm is our LangChain chat model at some settings, with a retriever that we hand the chunks."""

from typing import Any, NamedTuple

from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda
from torch import Tensor

from benchmarks.divergence import Recording
from benchmarks.pipeline import WORK
from benchmarks.workloads.prompts import Messages, Prompt
from langchain_prefetch_rag import AsyncPrefetchRetriever, PredictivePrefetchLLM
from prefetch_rag import Report
from prefetch_rag.engine.components import Components

MAX_NEW_TOKENS = 48


class Reply(NamedTuple):
    text: str
    report: Report


class Arm:
    def __init__(self, model: str, kind: Any = PredictivePrefetchLLM, **settings: Any) -> None:
        self._found: dict[str, list[Document]] = {}
        self._retriever = AsyncPrefetchRetriever(retriever=RunnableLambda(self._found.__getitem__))
        defaults = {"store": WORK / "kv", "prefetch": {"mode": "off"}, "build_misses": False}
        self.llm = kind(
            model=model,
            retriever=self._retriever,
            **defaults | {"max_new_tokens": MAX_NEW_TOKENS} | settings,
        )

    def retrieve(self, prompt: Prompt) -> None:
        self._found[prompt.question.text] = prompt.chunks
        self._retriever.invoke(prompt.question.text)

    def ask(self, prompt: Prompt, messages: Messages, **options: Any) -> Reply:
        self.retrieve(prompt)
        message = self.llm.invoke(messages, **options)
        return Reply(message.text, Report(**message.response_metadata["prefetch_rag"]))


class ScoringArm(Arm):
    """This arm keeps the scores that each token was picked from."""

    def __init__(self, model: str, **settings: Any) -> None:
        recording = self._recording = Recording()

        class Recorded(PredictivePrefetchLLM):
            def _components(self) -> Components:
                return recording.components

        super().__init__(model, Recorded, **settings)

    def scored(self, prompt: Prompt, messages: Messages) -> tuple[Reply, Tensor]:
        with self._recording.call() as call:
            reply = self.ask(prompt, messages, seed=call.seed)
        return reply, call.logits()
