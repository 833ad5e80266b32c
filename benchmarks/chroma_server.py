"""This module runs a Chroma server on a free local port."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

HOST = "127.0.0.1"
START_S = 60


class ChromaServer:
    def __init__(self, folder: str) -> None:
        with socket.create_server((HOST, 0)) as unused:
            self.port: int = unused.getsockname()[1]
        self._folder = folder

    def start(self) -> None:
        command = [str(Path(sys.executable).with_name("chroma")), "run", "--host", HOST]
        command += ["--port", str(self.port), "--path", self._folder]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        deadline = time.monotonic() + START_S
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection((HOST, self.port)):
                return
            time.sleep(0.1)
        raise RuntimeError("`chroma run` did not start")

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


@contextmanager
def chroma_server() -> Iterator[ChromaServer]:
    with tempfile.TemporaryDirectory() as folder:
        server = ChromaServer(folder)
        try:
            server.start()
            yield server
        finally:
            server.kill()
