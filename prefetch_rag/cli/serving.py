"""`prefetch-rag serve` answers from an index over OpenAI's chat protocol."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prefetch_rag.cli.llm_options import settings_for
from prefetch_rag.cli.own_ray import is_foreign_cluster, running_ray
from prefetch_rag.cli.terminal import warn
from prefetch_rag.corpus.index import Index
from prefetch_rag.errors import PrefetchRagError, require_extra
from prefetch_rag.serving.plan import Plan
from prefetch_rag.util.urls import is_loopback

if TYPE_CHECKING:
    from prefetch_rag.serving.dispatch import Replicas

KEY = "PREFETCH_RAG_API_KEY"


def serve_index(
    folder: Path,
    chroma: str | None,
    copies: int,
    host: str,
    port: int,
    top_k: int,
    prompt: str | None,
    llm_options: dict[str, Any],
) -> None:
    """Answer requests until Ctrl-C or SIGTERM. Only several replicas, or a cluster, use Ray."""
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        require_extra(module, "serve")
    from prefetch_rag.serving.gateway import Gateway
    from prefetch_rag.serving.listening import http_server, listen_on

    key = os.environ.get(KEY, "").strip()
    if not key and not is_loopback(host):
        raise PrefetchRagError(f"to listen on {host}, set {KEY} to the key that clients must send")
    if os.environ.get("RAY_ADDRESS", "").startswith("ray://"):
        raise PrefetchRagError("Ray Client cannot stream: run this on one of the cluster's nodes")
    manifest, folder = Index.open(folder, chroma).manifest, folder.resolve()
    plan = Plan(folder, manifest, settings_for(manifest, folder, llm_options), top_k, prompt)
    model, address = str(plan.settings.model), f"[{host}]" if ":" in host else host
    with listen_on(host, port) as listener, _running(plan, copies) as replicas:
        server = http_server(Gateway(replicas, model, key).make_app())
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            warn(f"Serving {model} at http://{address}:{port}/v1. Ctrl-C stops it.")
            server.run([listener])
        except KeyboardInterrupt:
            warn("Stopped.")


@contextmanager
def _running(plan: Plan, copies: int) -> Iterator["Replicas"]:
    if copies == 1 and not is_foreign_cluster():
        from prefetch_rag.serving.replica import Replica

        yield Replica(plan)
        return
    if not plan.manifest.chroma:
        raise PrefetchRagError("several replicas, or a cluster, need an index made with --chroma")
    require_extra("ray", "ray")
    with running_ray():
        from prefetch_rag.serving.deployment import deployed

        with deployed(plan, copies) as replicas:
            yield replicas
