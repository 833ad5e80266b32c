"""Sending a request to a replica, and to another if that one dies."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from ray.exceptions import ActorDiedError, ActorUnavailableError
from ray.serve.exceptions import BackPressureError

from prefetch_rag.errors import describe
from prefetch_rag.serving.metrics import Metrics
from prefetch_rag.serving.protocol import ChatRequest, Ending, Piece, Refusal

ATTEMPTS = 3
HEALTH_TIMEOUT_S = 5.0
QUEUE_TIMEOUT_S = 120.0

Events = AsyncGenerator[Piece | Ending, None]


class Dispatcher:
    def __init__(self, replicas: Any, metrics: Metrics, timeout_s: float = QUEUE_TIMEOUT_S) -> None:
        self._replicas = replicas
        self._metrics = metrics
        self._timeout_s = timeout_s
        self._last_text = -math.inf

    async def health(self) -> tuple[int, str]:
        """An HTTP status, and the state in words."""
        try:
            await asyncio.wait_for(self._replicas.check.remote(), HEALTH_TIMEOUT_S)
        except Exception as error:  # anyone may ask, so the cause stays out
            is_queued = isinstance(error, TimeoutError | BackPressureError)
            if is_queued and time.monotonic() - self._last_text < self._timeout_s:
                return 200, "busy"
            return 503, "no replica can reach the index"
        return 200, "ok"

    async def events(self, chat: ChatRequest) -> Events:
        """If a replica dies, another starts afresh, unless text has left already."""
        began, has_begun = time.perf_counter(), False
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
            except (ActorDiedError, ActorUnavailableError):
                if chat.stream and has_begun:
                    break
                self._metrics.retries.inc()
                continue
            for event in held:
                yield event
            return
        raise Refusal(503, "the replica that was answering died; ask again")

    async def _ask(self, chat: ChatRequest) -> Events:
        replies = self._replicas.options(stream=True).answer.remote(chat)
        try:
            await asyncio.wait_for(anext(replies), self._timeout_s)  # a replica has taken it
            async for event in replies:
                if isinstance(event, Ending):
                    self._metrics.count(event)
                    self._metrics.requests.labels(200).inc()
                elif not isinstance(event, Piece):
                    raise Refusal(*event)
                self._last_text = time.monotonic()
                yield event
        except TimeoutError:
            raise Refusal(503, f"no replica was free within {self._timeout_s:g} s") from None
        except BackPressureError:
            raise Refusal(429, "too many requests are waiting; try again later") from None
        except (Refusal, ActorDiedError, ActorUnavailableError):
            raise
        except Exception as error:
            raise Refusal(500, describe(error)) from error
        finally:
            with suppress(Exception):  # it raises a refusal again
                replies.cancel()
