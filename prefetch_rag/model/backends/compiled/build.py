"""Compiling the kernels with the machine's own C compiler, and keeping the result."""

import ctypes
import logging
import os
import shlex
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import xxhash

from prefetch_rag.chunk import content_hash
from prefetch_rag.errors import PrefetchRagError, describe
from prefetch_rag.model.backends.cpu import cpu_flags
from prefetch_rag.util.files import cache_dir, write_atomically

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
FLAGS = ("-O2", "-march=native", "-fopenmp", "-fno-strict-aliasing", "-shared", "-fPIC")
BUILD_TIMEOUT_S = 120
_SEAL_BYTES = 16


class KernelError(PrefetchRagError):
    """The kernels cannot run here. The message is the reason."""


def load_library(compiler: str) -> tuple[str, ctypes.CDLL]:
    """A name for this build, and the build."""
    sources = [path.read_text() for path in sorted(SOURCES.glob("*.[ch]"))]
    name = content_hash(f"{compiler} {FLAGS} {cpu_flags()} {sources}")
    path = cache_dir() / "kernels" / f"{name}.so"
    with suppress(OSError):
        # Loading a library that was cut short would kill the process.
        kept = path.read_bytes()
        if kept == _sealed(kept[:-_SEAL_BYTES]):
            return name, ctypes.CDLL(str(path))
    try:
        with tempfile.TemporaryDirectory() as folder:
            built = _compile(compiler, Path(folder, path.name))
            try:
                write_atomically(path, _sealed(built.read_bytes()))
                return name, ctypes.CDLL(str(path))
            except OSError as error:
                logger.warning("cannot keep the kernels in %s: %s", path, describe(error))
                return name, ctypes.CDLL(str(built))
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise KernelError(f"they could not be built ({describe(error)})") from error


def chosen_compiler() -> str:
    return os.environ.get("CC") or "cc"


def _sealed(library: bytes) -> bytes:
    return library + xxhash.xxh3_128_digest(library)


def _compile(compiler: str, output: Path) -> Path:
    command = [*shlex.split(compiler), *FLAGS, *map(str, sorted(SOURCES.glob("*.c")))]
    try:
        done = subprocess.run(
            [*command, "-o", str(output), "-lm"],
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=BUILD_TIMEOUT_S,
        )
    except FileNotFoundError:
        raise KernelError(f"there is no C compiler {compiler!r}: install gcc, or set CC") from None
    if done.returncode:
        errors = (line for line in done.stderr.splitlines() if "error" in line)
        raise KernelError(f"{compiler!r} failed: {next(errors, f'status {done.returncode}')}")
    return output
