"""The parent's side: the shared retriever, and a handle on each arm's process."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

from langchain_core.vectorstores import VectorStore

from benchmarks.peers.job import HOST, Job
from benchmarks.task import Result
from prefetch_rag import Report


@dataclass
class Sample(Result):
    peak_mb: float = 0
    libraries_mb: float = 0


class Process:
    def __init__(self, job: Job) -> None:
        quiet = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        self._job = job
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.peers.worker", json.dumps(asdict(job))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | quiet | {"OMP_NUM_THREADS": str(job.threads)},
        )

    def answer(self, question: str, chunks: int) -> Sample:
        reply = self._ask(question, chunks)
        return Sample(**reply | {"report": reply["report"] and Report(**reply["report"])})

    def save_scores(self, question: str, chunks: int, answer: list[int], path: Path) -> None:
        self._ask(question, chunks, answer, str(path))

    def _ask(self, *request: object) -> Any:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"the arm {self._job.module} {self._job.options} failed")
        return json.loads(line)

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


@contextmanager
def serve(vectors: VectorStore) -> Iterator[int]:
    """Answers `Job.retrieve` on a free local port."""

    class Search(BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def do_POST(self) -> None:
            query, count = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            found = vectors.similarity_search(query, count)
            self.send_response(200)
            self.end_headers()
            reply = [{"id": each.id, "text": each.page_content} for each in found]
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_: Any) -> None:
            pass

    with HTTPServer((HOST, 0), Search) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
