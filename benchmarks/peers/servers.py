"""This module starts the peers' servers on the loopback interface, with folders of their own."""

import os
import re
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx
import torch

from benchmarks.pipeline import WORK

HOST = "127.0.0.1"
WINDOW = 4096
OLLAMA_MODEL = "peer"


class Server(NamedTuple):
    url: str
    log: Path

    def vector_instructions(self) -> list[str]:
        """Return the vector extensions that the server says its CPU code uses."""
        pattern = r"\b((?:SSE|AVX|AMX|NEON|SVE|DOTPROD)\w*) ?= ?1\b"
        return sorted(set(re.findall(pattern, self.log.read_text(errors="replace"))))


@contextmanager
def llama_server(file: Path, *options: str) -> Iterator[Server]:
    port = _free_port()
    command = ["llama-server", "--model", str(file), "--host", HOST, "--port", str(port)]
    command += ["--ctx-size", str(WINDOW), "--parallel", "1", "--no-warmup", "--offline"]
    # A mapped file could leave memory while the other arms answer.
    command += ["--no-mmap", "--threads", str(torch.get_num_threads()), *options]
    with _running(command, f"http://{HOST}:{port}", "/health", {}) as server:
        yield server


@contextmanager
def ollama_server(file: Path) -> Iterator[Server]:
    """Serve the file as `OLLAMA_MODEL`, which takes a message as the whole prompt.

    Ollama does not read the file's chat template, so the caller applies that.
    """
    (home := WORK / "ollama").mkdir(parents=True, exist_ok=True)
    (recipe := home / "Modelfile").write_text(
        f'FROM {file.resolve()}\nTEMPLATE "{{{{ .Prompt }}}}"'
    )
    url = f"http://{HOST}:{_free_port()}"
    settings = {"OLLAMA_HOST": url, "OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1"}
    settings["HOME"] = str(home)
    with _running(["ollama", "serve"], url, "/", settings) as server:
        create = ["ollama", "create", OLLAMA_MODEL, "--file", str(recipe)]
        done = subprocess.run(create, env=os.environ | settings, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"Ollama did not take {file}: {done.stderr.splitlines()[-1]}")
        yield server


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as unused:
        return int(unused.getsockname()[1])


@contextmanager
def _running(
    command: list[str], url: str, health: str, settings: dict[str, str]
) -> Iterator[Server]:
    WORK.mkdir(parents=True, exist_ok=True)
    with (
        (path := WORK / f"{command[0]}.log").open("w") as log,
        subprocess.Popen(command, env=os.environ | settings, stdout=log, stderr=log) as process,
    ):
        try:
            while not _answers(url + health):
                if process.poll() is not None:
                    raise RuntimeError(f"{command[0]} did not start: see {path}")
                time.sleep(0.2)
            yield Server(url, path)
        finally:
            process.terminate()


def _answers(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False
