"""These are the instruction sets that the kernels are built for.

The wheel's build hook runs this file too, so it imports only the standard library.
"""

import hashlib
import os
import shlex
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).parent / "kernels"
# Contraction would let a row's result depend on which loop computed it.
FLAGS = ("-O2", "-ffp-contract=off", "-fno-strict-aliasing", "-pthread")


class InstructionSet(NamedTuple):
    name: str
    machines: tuple[str, ...]
    features: tuple[str, ...]
    """These have the names that Linux gives them."""
    flags: tuple[str, ...]

    def command(self, compiler: str, *more: str, sources: Path = SOURCES) -> list[str]:
        files = map(str, sorted(sources.glob("*.c")))
        return [*shlex.split(compiler), *FLAGS, *self.flags, *files, *more, "-lm"]

    def library_command(self, compiler: str, output: Path, sources: Path = SOURCES) -> list[str]:
        return self.command(compiler, "-shared", "-fPIC", "-o", str(output), sources=sources)

    def library_name(self, sources: Path = SOURCES) -> str:
        """Return the library's file name, which hashes the sources so that no old build loads."""
        texts = [path.read_text("utf-8") for path in sorted(sources.glob("*.[ch]"))]
        digest = hashlib.sha256(f"{FLAGS} {self.flags} {texts}".encode()).hexdigest()
        return f"{self.name}-{digest[:16]}.so"


def _x86(name: str, *features: str) -> InstructionSet:
    features = ("avx2", "fma", "f16c", *features)
    flags = tuple("-m" + each.replace("512_", "512").replace("_", "-") for each in features)
    return InstructionSet(name, ("x86_64",), features, flags)


_AVX512 = ("avx512f", "avx512bw", "avx512dq", "avx512vl")
_ARM = ("aarch64", "arm64")
AMX = _x86("amx", *_AVX512, "avx512_vnni", "avx512_bf16", "amx_tile", "amx_bf16")
# The fastest stand first.
INSTRUCTION_SETS = (
    AMX,
    _x86("avx512-vnni", *_AVX512, "avx512_vnni"),
    _x86("avx512", *_AVX512),
    _x86("avx2"),
    InstructionSet("neon-dotprod", _ARM, ("asimddp",), ("-march=armv8.2-a+dotprod",)),
    InstructionSet("neon", _ARM, (), ()),
)


def chosen_compiler() -> str:
    return os.environ.get("CC") or "cc"
