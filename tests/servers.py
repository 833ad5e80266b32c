"""Servers that the tests start on local ports."""

import os
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.helpers import until

HOST = "127.0.0.1"
BIN = Path(sys.executable).parent


def free_port():
    with socket.create_server((HOST, 0)) as unused:
        return unused.getsockname()[1]


def is_listening(port):
    with suppress(OSError), socket.create_connection((HOST, port), timeout=1):
        return True
    return False


@contextmanager
def running(command, port=None, env=None, **options):
    """It is ended with all that it has started."""
    options = {"stdout": subprocess.DEVNULL} | options
    with psutil.Popen(list(map(str, command)), env=os.environ | (env or {}), **options) as process:
        try:
            if port:
                until(lambda: is_listening(port) or process.poll() is not None, 120)
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()


def chroma_server(folder, port):
    return running([BIN / "chroma", "run", "--host", HOST, "--port", port, "--path", folder], port)


@contextmanager
def outside_world():
    """Yields the variables that send every request for another host to a local proxy, which
    refuses it, and the list in which that proxy notes them."""
    requests = []

    class Refuse(socketserver.StreamRequestHandler):
        def handle(self):
            requests.append(self.rfile.readline())

    with socketserver.ThreadingTCPServer((HOST, 0), Refuse) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        url = f"http://{HOST}:{proxy.server_address[1]}"
        env = {"http_proxy": url, "https_proxy": url, "no_proxy": f"{HOST},localhost,::1"}
        env |= {name.upper(): value for name, value in env.items()}
        try:
            yield env | {"HF_HUB_OFFLINE": "1", "RAY_ADDRESS": "local"}, requests
        finally:
            proxy.shutdown()


def workers_of(process, name):
    found = []
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            if (title := " ".join(child.cmdline())).startswith("ray::") and name in title:
                found.append(child)
    return found
