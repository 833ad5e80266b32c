"""python -m benchmarks.gpu [--device cuda:0]

Each part has a process and a time limit of its own, so a fault or a hang costs only that part.
"""

import argparse
import importlib
import subprocess
import sys
import time

import torch

from benchmarks.gpu.models import SHAPES, TINY

BUDGET_S = 450
# Compiling comes last, because it may not finish.
PARTS = {"checks": 70, "against_stock": 80, "against_compile": 150}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", nargs=2, metavar=("PART", "SHAPE"), help="Run one, right here.")
    arguments = parser.parse_args()
    if arguments.only:
        part, shape = arguments.only
        device = torch.empty(0, device=arguments.device).device
        if device.type == "cuda":
            torch.cuda.set_device(device)
        module = importlib.import_module(
            f"benchmarks.gpu.{'checks' if part == 'checks' else 'timings'}"
        )
        with torch.inference_mode():
            return 0 if getattr(module, part)(SHAPES[shape], device) else 1

    shapes = [name for name in SHAPES if (name == TINY) == (arguments.device == "cpu")]
    deadline, failed = time.monotonic() + BUDGET_S, []
    for part, limit_s in PARTS.items():
        for shape in shapes:
            print(f"\n## {shape}: {part.replace('_', ' ')}", flush=True)
            command = [sys.executable, "-m", "benchmarks.gpu", "--device", arguments.device]
            timeout_s = max(1, min(limit_s, deadline - time.monotonic()))
            try:
                subprocess.run([*command, "--only", part, shape], timeout=timeout_s, check=True)
            except subprocess.SubprocessError as error:
                failed.append(f"{shape} {part} ({type(error).__name__})")
    print(f"\nFailed: {', '.join(failed)}" if failed else "\nEvery part passed.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
