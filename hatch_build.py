"""Puts the kernels into the wheel, built for each instruction set of this kind of machine."""

import platform
import runpy
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "prefetch_rag/model/backends/compiled"


class KernelsHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # its sources may change, so it builds at first use
            return
        module = runpy.run_path(f"{self.root}/{PACKAGE}/instruction_sets.py")
        self._folder = tempfile.TemporaryDirectory()
        for each in module["INSTRUCTION_SETS"]:
            if platform.machine() not in each.machines:
                continue
            built = Path(self._folder.name, each.library_name())
            try:
                subprocess.run(each.library_command(module["chosen_compiler"](), built), check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                self.app.display_warning(f"the wheel has no {each.name} kernels: {error}")
                continue
            build_data["force_include"][str(built)] = f"{PACKAGE}/prebuilt/{built.name}"
            # They use no Python API, so one wheel serves every version.
            build_data["pure_python"] = False
            build_data["tag"] = f"py3-none-{_platform_tag()}"


def _platform_tag() -> str:
    if platform.system() == "Darwin":  # the compiler builds for this machine and this release
        return f"macosx_{platform.mac_ver()[0].partition('.')[0]}_0_{platform.machine()}"
    return sysconfig.get_platform().replace("-", "_").replace(".", "_")
