"""What an arm's process is told, and how it retrieves."""

import json
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection
from typing import Any, Protocol

from benchmarks.task import TEMPLATE, Result

HOST = "127.0.0.1"


@dataclass
class Job:
    module: str
    """In this package. Its `Arm` takes the job."""
    model: str
    port: int
    threads: int
    max_new_tokens: int
    options: dict[str, Any] = field(default_factory=dict)
    chunks: int = 1

    def retrieve(self, query: str) -> list[dict[str, str]]:
        """From the one retriever that all arms share."""
        with closing(HTTPConnection(HOST, self.port)) as server:
            server.request("POST", "/", json.dumps([query, self.chunks]))
            found: list[dict[str, str]] = json.load(server.getresponse())
        return found

    def messages(self, question: str) -> list[dict[str, str]]:
        context = "\n\n".join(each["text"] for each in self.retrieve(question))
        return [{"role": "user", "content": TEMPLATE.format(context=context, question=question)}]


class Answerer(Protocol):
    def answer(self, question: str) -> Result: ...

    def scores(self, question: str, answer: list[int]) -> Any:
        """The logits before each token of a given answer. Only arms that approximate have this."""
