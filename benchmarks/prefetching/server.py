"""A Chroma server on a free local port, behind a proxy that delays each query."""

import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"
START_S = 60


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
    with socket.create_server((HOST, 0)) as unused:
        port = unused.getsockname()[1]
    command = [str(Path(sys.executable).with_name("chroma")), "run", "--host", HOST]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            [*command, "--port", str(port), "--path", folder], stdout=subprocess.DEVNULL
        ) as chroma,
        Proxy(port) as proxy,
    ):
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            _wait_until_listening(chroma, port)
            yield proxy
        finally:
            chroma.kill()
            proxy.shutdown()


def _wait_until_listening(chroma: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + START_S
    while chroma.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((HOST, port)):
            return
        time.sleep(0.1)
    raise RuntimeError("`chroma run` did not start")
