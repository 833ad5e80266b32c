"""Several replicas run on Ray Serve, for a gateway that stays in this process."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from ray import serve
from ray.exceptions import ActorDiedError, ActorUnavailableError

from prefetch_rag.cluster.resources import share_of_cluster
from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.serving.dispatch import CALLS_A_REPLICA, QUEUE_TIMEOUT_S, Events, ReplicaDiedError
from prefetch_rag.serving.plan import Plan
from prefetch_rag.serving.protocol import ChatRequest, Ending, Piece, Refusal

APP = "prefetch-rag"
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


class Answerer:
    """This wraps a `Replica`, so that the gateway, which holds its handle, needs no torch."""

    def __init__(self, plan: Plan) -> None:
        from prefetch_rag.serving.replica import Replica

        self._replica = Replica(plan)

    async def check(self) -> object:
        return await self._replica.check()

    async def answer(self, chat: ChatRequest) -> AsyncIterator[object]:
        """Say that the request is taken, and then yield its events or a refusal's arguments."""
        yield "taken"
        try:
            async with aclosing(self._replica.answer(chat)) as events:
                async for event in events:
                    yield event
        except Refusal as refusal:  # Ray would wrap an exception in its traceback
            yield refusal.args


@dataclass(frozen=True)
class RayReplicas:
    """The gateway calls the replicas through this. Ray Serve picks one, and restarts the dead."""

    handle: Any
    copies: int

    async def check(self) -> object:
        return await self.handle.check.remote()

    async def answer(self, chat: ChatRequest) -> Events:
        replies = self.handle.options(stream=True).answer.remote(chat)
        try:
            await asyncio.wait_for(anext(replies), QUEUE_TIMEOUT_S)
            async for event in replies:
                if not isinstance(event, Piece | Ending):
                    raise Refusal(*event)
                yield event
        except TimeoutError:
            raise Refusal(503, f"no replica was free within {QUEUE_TIMEOUT_S:g} s") from None
        except (ActorDiedError, ActorUnavailableError) as error:
            raise ReplicaDiedError from error
        finally:
            with suppress(Exception):  # it raises the call's error again
                replies.cancel()


@contextmanager
def deployed(plan: Plan, copies: int) -> Iterator[RayReplicas]:
    """Start the replicas on a running Ray, and stop them at the end."""
    answerers: Any = serve.deployment(
        Answerer,
        num_replicas=copies,
        max_ongoing_requests=CALLS_A_REPLICA,
        max_constructor_retry_count=2,
        ray_actor_options=share_of_cluster(copies),
        logging_config=_QUIET,
    )
    serve.start(proxy_location="Disabled", logging_config=_QUIET)
    try:
        try:
            # Without a route, no proxy that the cluster already has can get around the gateway.
            handle = serve.run(answerers.bind(plan), name=APP, route_prefix=None)
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[-1]
            raise PrefetchRagError(f"a replica could not start: {cause}") from error
        yield RayReplicas(handle, copies)
    finally:
        serve.delete(APP)
