"""A request waits for its turn, goes to a replica, and goes to another if that one dies."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Protocol

from prefetch_rag.errors import describe
from prefetch_rag.serving.metrics import Metrics
from prefetch_rag.serving.protocol import ChatRequest, Ending, Piece, Refusal

logger = logging.getLogger(__name__)

ATTEMPTS = 3
CALLS_A_REPLICA = 16
WAITING_A_REPLICA = 64
HEALTH_TIMEOUT_S = 5.0
QUEUE_TIMEOUT_S = 120.0

Events = AsyncGenerator[Piece | Ending, None]


class ReplicaDiedError(Exception):
    """The replica that had a request is gone, so another one may try."""


class Replicas(Protocol):
    """Behind the gateway there is one replica in this process, or there are several on Ray."""

    @property
    def copies(self) -> int:
        """Return how many replicas there are."""

    async def check(self) -> object:
        """Raise unless a replica can reach the index."""

    def answer(self, chat: ChatRequest) -> Events:
        """Yield the pieces of an answer and then its ending, or raise a `Refusal`."""


def failure(error: Exception) -> Refusal:
    """Log an unexpected error, and return a refusal that tells the client nothing of its inside."""
    logger.error("a request failed: %s", describe(error), exc_info=error)
    return Refusal(500, "the server could not answer this request; its log names the cause")


class Dispatcher:
    def __init__(self, replicas: Replicas, metrics: Metrics) -> None:
        self._replicas = replicas
        self._metrics = metrics
        self._slots = asyncio.Semaphore(CALLS_A_REPLICA * replicas.copies)
        self._waiting = 0
        self._last_text = -math.inf

    async def health(self) -> tuple[int, str]:
        """Return an HTTP status, and the state in words."""
        try:
            await asyncio.wait_for(self._replicas.check(), HEALTH_TIMEOUT_S)
        except Exception as error:  # anyone may ask, so the cause stays out
            is_writing = time.monotonic() - self._last_text < QUEUE_TIMEOUT_S
            if isinstance(error, TimeoutError) and is_writing:
                return 200, "busy"
            return 503, "no replica can reach the index"
        return 200, "ok"

    async def events(self, chat: ChatRequest) -> Events:
        """Yield an answer. If its replica dies, another starts afresh, unless text has left."""
        began, has_begun = time.perf_counter(), False
        async with self._slot():
            for _ in range(ATTEMPTS):
                held: list[Piece | Ending] = []
                try:
                    async with aclosing(self._ask(chat)) as events:
                        async for event in events:
                            if not has_begun:
                                self._metrics.first_token.observe(time.perf_counter() - began)
                            has_begun = True
                            if chat.stream:
                                yield event
                            else:
                                held.append(event)
                except ReplicaDiedError:
                    if chat.stream and has_begun:
                        break
                    self._metrics.retries.inc()
                    continue
                for event in held:
                    yield event
                return
        raise Refusal(503, "the replica that was answering died; ask again")

    @asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        """Wait for a turn. Only a request that has arrived whole gets this far."""
        if self._waiting >= WAITING_A_REPLICA * self._replicas.copies:
            raise Refusal(429, "too many requests are waiting; try again later")
        self._waiting += 1
        try:
            async with asyncio.timeout(QUEUE_TIMEOUT_S):
                await self._slots.acquire()
        except TimeoutError:
            raise Refusal(503, f"no replica was free within {QUEUE_TIMEOUT_S:g} s") from None
        finally:
            self._waiting -= 1
        try:
            yield
        finally:
            self._slots.release()

    async def _ask(self, chat: ChatRequest) -> Events:
        try:
            async with aclosing(self._replicas.answer(chat)) as events:
                async for event in events:
                    if isinstance(event, Ending):
                        self._metrics.count(event)
                        self._metrics.requests.labels(200).inc()
                    self._last_text = time.monotonic()
                    yield event
        except (Refusal, ReplicaDiedError):
            raise
        except Exception as error:
            raise failure(error) from error
