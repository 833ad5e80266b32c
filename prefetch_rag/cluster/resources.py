"""Splitting a cluster among copies of a model."""

import math


def share_of_cluster(copies: int, spare_cpus: int = 0) -> dict[str, float]:
    """Ray's options for each. It gives a copy as many threads as it has whole CPUs."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    cpus = [node.get("CPU", 0) for node in nodes]
    share = max(sum(cpus) - spare_cpus, sum(cpus) / 2) / copies
    if share >= 1:  # the most with which all of them still fit on the nodes
        sizes = range(int(share), 0, -1)
        share = next(size for size in sizes if sum(each // size for each in cpus) >= copies)
    gpus = min(1, sum(node.get("GPU", 0) for node in nodes) / copies)
    return {"num_cpus": math.floor(100 * share) / 100, "num_gpus": gpus and 1 / math.ceil(1 / gpus)}
