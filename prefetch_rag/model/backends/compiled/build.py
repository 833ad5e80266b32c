"""This module finds this CPU's kernels in the wheel, or builds them with the C compiler."""

import ctypes
import logging
import platform
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from prefetch_rag.chunk import content_hash
from prefetch_rag.errors import PrefetchRagError, describe
from prefetch_rag.model.backends.compiled.instruction_sets import (
    AMX,
    INSTRUCTION_SETS,
    SOURCES,
    InstructionSet,
)
from prefetch_rag.model.backends.cpu import cpu_flags
from prefetch_rag.util.files import cache_dir, write_atomically
from prefetch_rag.util.sealing import is_sealed, seal_of

logger = logging.getLogger(__name__)

PREBUILT = Path(__file__).parent / "prebuilt"
BUILD_TIMEOUT_S = 120
# These are the arguments of the system call `arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)`.
REQUEST_AMX = (158, 0x1023, 18)


class KernelError(PrefetchRagError):
    """The kernels cannot run here. The message is the reason."""


def usable_instruction_sets() -> list[InstructionSet]:
    """Return the instruction sets that this CPU runs, the fastest first."""
    machine, features = platform.machine(), set(cpu_flags().split())
    sets = [it for it in INSTRUCTION_SETS if machine in it.machines and features >= {*it.features}]
    # Linux kills a process that uses the matrix unit without its permission.
    if AMX in sets and ctypes.CDLL(None).syscall(*map(ctypes.c_long, REQUEST_AMX)):
        sets.remove(AMX)
    return sets


def load_library(
    instruction_set: InstructionSet, compiler: str, sources: Path = SOURCES
) -> ctypes.CDLL:
    name = instruction_set.library_name(sources)
    if (PREBUILT / name).exists():
        try:
            return ctypes.CDLL(str(PREBUILT / name))
        except OSError as error:
            logger.warning("the installed kernels are built anew: %s", describe(error))
    path = cache_dir() / "kernels" / f"{content_hash(compiler)[:8]}-{name}"
    with suppress(OSError):
        if is_sealed(path.read_bytes()):  # loading a library that was cut short kills the process
            return ctypes.CDLL(str(path))
    logger.info("this install has no %s kernels: building them", instruction_set.name)
    try:
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder, name)
            _compile(compiler, instruction_set.library_command(compiler, built, sources))
            try:
                write_atomically(path, (library := built.read_bytes()) + seal_of(library))
                return ctypes.CDLL(str(path))
            except OSError as error:
                logger.warning("cannot keep the kernels in %s: %s", path, describe(error))
                return ctypes.CDLL(str(built))
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise KernelError(f"they could not be built ({describe(error)})") from error


def _compile(compiler: str, command: list[str]) -> None:
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=BUILD_TIMEOUT_S,
        )
    except FileNotFoundError:
        raise KernelError(
            f"there is no C compiler {compiler!r}: install gcc or clang, or set CC"
        ) from None
    if done.returncode:
        errors = (line for line in done.stderr.splitlines() if "error" in line)
        raise KernelError(f"{compiler!r} failed: {next(errors, f'status {done.returncode}')}")
