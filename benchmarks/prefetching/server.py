"""This runs a Chroma server on a free local port, behind a proxy that delays each query."""

import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import chromadb
from chromadb.config import Settings
from langchain_chroma import Chroma

from benchmarks.chroma_server import HOST, chroma_server

_BATCH, _FIELDS = 1000, ["embeddings", "documents", "metadatas"]


class Proxy(ThreadingHTTPServer):
    def __init__(self, chroma_port: int) -> None:
        super().__init__((HOST, 0), _Forward)
        self.chroma_port = chroma_port
        self.delay_s = 0.0

    def copy_of(self, source: Chroma) -> Chroma:
        """Copy an embedded collection into the server, and return it as a client sees it."""
        settings = Settings(anonymized_telemetry=False)
        client = chromadb.HttpClient(HOST, self.server_port, settings=settings)
        copy = Chroma(source._collection.name, source.embeddings, client=client)
        for offset in range(0, source._collection.count(), _BATCH):
            rows = source.get(limit=_BATCH, offset=offset, include=_FIELDS)
            copy._collection.upsert(**{name: rows[name] for name in ("ids", *_FIELDS)})
        return copy


class _Forward(BaseHTTPRequestHandler):
    server: Proxy
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path.endswith("/query"):
            time.sleep(self.server.delay_s)
        with closing(HTTPConnection(HOST, self.server.chroma_port)) as chroma:
            chroma.request(self.command, self.path, body, {"Content-Type": "application/json"})
            response = chroma.getresponse()
            reply = response.read()
        self.send_response(response.status)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST

    def log_message(self, *_: Any) -> None:
        pass


@contextmanager
def slow_chroma() -> Iterator[Proxy]:
    with chroma_server() as chroma, Proxy(chroma.port) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
