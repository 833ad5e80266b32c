"""`prefetch-rag serve`."""

import os
import signal
import socket
import threading
from pathlib import Path

from prefetch_rag.cli.own_ray import is_foreign_cluster, running_ray
from prefetch_rag.cli.terminal import warn
from prefetch_rag.corpus.index import Index
from prefetch_rag.errors import PrefetchRagError, require_extra
from prefetch_rag.util.urls import is_loopback

KEY = "PREFETCH_RAG_API_KEY"


def serve_index(
    folder: Path, chroma: str | None, replicas: int, host: str, port: int, top_k: int
) -> None:
    require_extra("ray", "serve")
    require_extra("prometheus_client", "serve")
    key = os.environ.get(KEY, "").strip()
    if not key and not is_loopback(host):
        raise PrefetchRagError(f"to listen on {host}, set {KEY} to the key that clients must send")
    if not key and is_foreign_cluster():  # its Serve may be listening elsewhere already
        raise PrefetchRagError(f"on a Ray cluster, set {KEY} to the key that clients must send")
    manifest = Index.open(folder, chroma).manifest
    if (replicas > 1 or is_foreign_cluster()) and not manifest.chroma:
        raise PrefetchRagError("several replicas, or a cluster, need an index made with --chroma")
    if not is_foreign_cluster():
        _require_free(host, port)
    with running_ray():
        from prefetch_rag.serving.deployment import Plan, deployed

        plan = Plan(folder=folder.resolve(), manifest=manifest, top_k=top_k)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # in place of Ray's, which exits
        try:
            with deployed(plan, replicas, host, port, key):
                address = f"[{host}]" if ":" in host else host
                warn(f"Serving {manifest.model} at http://{address}:{port}/v1. Ctrl-C stops it.")
                threading.Event().wait()
        except KeyboardInterrupt:
            warn("Stopped.")


def _require_free(host: str, port: int) -> None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise PrefetchRagError(f"cannot listen on {host}:{port}: {error.strerror}") from error
