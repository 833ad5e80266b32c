"""These functions say which CPU this is, and what it can do."""

import platform
from contextlib import suppress
from pathlib import Path

import torch


def cpu_name() -> str:
    return _cpuinfo("model name") or platform.processor() or platform.machine()


def cpu_flags() -> str:
    """Return the CPU's feature flags, or an empty string where the system does not tell them."""
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return "asimddp"  # every Apple CPU has it
    return _cpuinfo("flags") or _cpuinfo("Features")


def cpu_identity() -> str:
    """Return a name that changes whenever the fastest arithmetic might.

    It includes the flags, because virtual machines share CPU names but not flags.
    """
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{cpu_name()} {capability} {torch.get_num_threads()} {cpu_flags()}"


def _cpuinfo(field: str) -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith(field):
                return line.partition(":")[2].strip()
    return ""
