"""An arm's process: a line of JSON in for each question, and one out."""

import importlib
import json
import os
import sys
from pathlib import Path

import numpy as np

from benchmarks.peers.job import Answerer, Job


def memory_mb(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints must not reach the replies
    job = Job(**json.loads(sys.argv[1]))
    module = importlib.import_module(f"benchmarks.peers.{job.module}")
    libraries_mb = memory_mb("VmRSS")
    arm: Answerer = module.Arm(job)
    for line in sys.stdin:
        question, job.chunks, *scoring = json.loads(line)
        if scoring:
            answer, path = scoring
            np.save(path, arm.scores(question, answer))
            print("{}", file=replies, flush=True)
            continue
        result = arm.answer(question)
        report = result.report and result.report.model_dump()
        memory = {"peak_mb": memory_mb("VmHWM"), "libraries_mb": libraries_mb}
        print(json.dumps(vars(result) | memory | {"report": report}), file=replies, flush=True)


if __name__ == "__main__":
    main()
