"""Putting the gateway and its replicas on Ray Serve."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from ray import serve

from prefetch_rag.cluster.resources import share_of_cluster
from prefetch_rag.corpus.manifest import Manifest
from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.serving.gateway import Gateway, hashed
from prefetch_rag.serving.protocol import ChatRequest
from prefetch_rag.util.threads import in_background

APP = "prefetch-rag"
CALLS_A_REPLICA = 16
WAITING_A_REPLICA = 64
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


class Plan(BaseModel):
    folder: Path
    manifest: Manifest
    top_k: int


class Answerer:
    """Stands for a `Replica`, so that the gateway, which holds its handle, imports no torch."""

    def __init__(self, plan: Plan) -> None:
        from prefetch_rag.serving.replica import Replica

        self._replica = Replica(plan.folder, plan.manifest, plan.top_k)

    async def check(self) -> int:
        return await asyncio.wrap_future(in_background(self._replica.count))

    async def answer(self, chat: ChatRequest) -> AsyncIterator[object]:
        yield "taken"
        async with aclosing(self._replica.answer(chat)) as events:
            async for event in events:
                yield event


@contextmanager
def deployed(plan: Plan, replicas: int, host: str, port: int, key: str) -> Iterator[None]:
    answerers: Any = serve.deployment(
        Answerer,
        num_replicas=replicas,
        max_ongoing_requests=CALLS_A_REPLICA,
        max_queued_requests=WAITING_A_REPLICA * replicas,
        max_constructor_retry_count=2,
        ray_actor_options=share_of_cluster(replicas),
        logging_config=_QUIET,
    )
    gateway: Any = serve.deployment(
        serve.ingress()(Gateway),
        # More than the replicas take, so that it is their refusal that a client gets.
        max_ongoing_requests=2 * (CALLS_A_REPLICA + WAITING_A_REPLICA) * replicas,
        ray_actor_options={"num_cpus": 0},
        logging_config=_QUIET,
    )
    app = gateway.bind(answerers.bind(plan), plan.manifest.model, hashed(key) if key else None)
    serve.start(http_options={"host": host, "port": port}, logging_config=_QUIET)
    try:
        try:
            serve.run(app, name=APP, logging_config=_QUIET)
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[-1]
            raise PrefetchRagError(f"a replica could not start: {cause}") from error
        yield
    finally:
        serve.delete(APP)  # it lets the running answers end
