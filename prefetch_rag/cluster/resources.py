"""A cluster's CPUs and GPUs are shared out among the copies of a model."""

import math
import time

from prefetch_rag.errors import PrefetchRagError

# Ray takes a moment to count the CPUs of tasks that have just ended.
SETTLE_S = 3.0


def share_of_cluster(copies: int, spare_cpus: int = 0) -> dict[str, float]:
    """Return Ray's options for each copy, which gets as many threads as it has whole CPUs."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    cpus = [node.get("CPU", 0) for node in nodes]
    deadline = time.monotonic() + SETTLE_S
    while (free := ray.available_resources()).get("CPU", 0) < sum(cpus):
        if time.monotonic() > deadline:
            break
        time.sleep(0.1)
    if (idle := free.get("CPU", 0)) < 1:  # Ray would wait for one without end
        raise PrefetchRagError("the Ray cluster has no free CPU: add a node, or end another job")
    share = max(idle - spare_cpus, idle / 2) / copies
    if share >= 1:  # Take the most whole CPUs with which all the copies still fit on the nodes.
        sizes = range(int(share), 0, -1)
        share = next(size for size in sizes if sum(each // size for each in cpus) >= copies)
    gpus = min(1, free.get("GPU", 0) / copies)
    return {"num_cpus": math.floor(100 * share) / 100, "num_gpus": gpus and 1 / math.ceil(1 / gpus)}
