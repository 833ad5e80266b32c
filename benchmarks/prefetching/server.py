"""A Chroma server on a free local port, behind a proxy that delays each query."""

import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from benchmarks.chroma_server import HOST, chroma_server


class Proxy(ThreadingHTTPServer):
    def __init__(self, chroma_port: int) -> None:
        super().__init__((HOST, 0), _Forward)
        self.chroma_port = chroma_port
        self.delay_s = 0.0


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
