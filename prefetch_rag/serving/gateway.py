"""The routes, the key and the metrics. It holds no model, so it outlives any replica."""

import asyncio
import hashlib
import hmac
import json
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from ray.exceptions import ActorDiedError, ActorUnavailableError
from ray.serve.exceptions import BackPressureError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from prefetch_rag.errors import describe
from prefetch_rag.serving.metrics import Metrics
from prefetch_rag.serving.protocol import ChatRequest, Completion, Ending, Refusal
from prefetch_rag.util.urls import is_loopback

MAX_BODY_MB = 8
ATTEMPTS = 3
HEALTH_TIMEOUT_S = 5.0
QUEUE_TIMEOUT_S = 120.0

Events = AsyncGenerator[str | Ending, None]


def hashed(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


class Gateway:
    def __init__(self, replicas: Any, model: str, key_hash: str | None) -> None:
        self._replicas = replicas
        self._model = model
        self._key_hash = key_hash
        self._metrics = Metrics()
        self._last_text = -math.inf
        self._started = int(time.time())

    async def __call__(self, request: Request) -> Response:
        route = request.method, request.url.path.rstrip("/")
        try:
            if route == ("GET", "/health"):
                return await self._health()
            self._authorise(request)
            if route == ("GET", "/metrics"):
                return Response(self._metrics.as_text(), media_type=CONTENT_TYPE_LATEST)
            if route == ("GET", "/v1/models"):
                about = {"object": "model", "created": self._started, "owned_by": "prefetch-rag"}
                return JSONResponse({"object": "list", "data": [{"id": self._model, **about}]})
            if route == ("POST", "/v1/chat/completions"):
                return await self._chat(ChatRequest.parse(await _body(request)))
            raise Refusal(404, f"there is no {' '.join(route)}")
        except Refusal as refusal:
            if route[0] == "POST":
                self._metrics.requests.labels(refusal.status).inc()
            return JSONResponse(refusal.body, refusal.status)

    def _authorise(self, request: Request) -> None:
        if self._key_hash:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(hashed(key), self._key_hash):
                raise Refusal(401, "the key is missing or wrong", "invalid_api_key")
        elif not is_loopback(request.url.hostname or ""):  # a web page can point its name here
            raise Refusal(403, "without a key, this server answers only to localhost")

    async def _health(self) -> Response:
        try:
            await asyncio.wait_for(self._replicas.check.remote(), HEALTH_TIMEOUT_S)
        except Exception as error:  # anyone may ask, so the cause stays out
            is_queued = isinstance(error, TimeoutError | BackPressureError)
            if is_queued and time.monotonic() - self._last_text < QUEUE_TIMEOUT_S:
                return JSONResponse({"status": "busy"})
            return JSONResponse({"status": "no replica can reach the index"}, 503)
        return JSONResponse({"status": "ok"})

    async def _chat(self, chat: ChatRequest) -> Response:
        events, completion = self._events(chat), Completion(self._model)
        if chat.stream:
            first = await anext(events)  # until then, a failure still gets its own status
            lines = self._stream(chat, completion, first, events)
            return StreamingResponse(lines, media_type="text/event-stream")
        *pieces, ending = [event async for event in events]
        assert isinstance(ending, Ending)
        return JSONResponse(completion.whole("".join(map(str, pieces)), ending))

    async def _events(self, chat: ChatRequest) -> Events:
        """If a replica dies, another starts afresh, unless text has left already."""
        began, has_begun = time.perf_counter(), False
        for _ in range(ATTEMPTS):
            held: list[str | Ending] = []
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
            await asyncio.wait_for(anext(replies), QUEUE_TIMEOUT_S)  # a replica has taken it
            async for event in replies:
                if isinstance(event, Ending):
                    self._metrics.count(event)
                    self._metrics.requests.labels(200).inc()
                elif not isinstance(event, str):
                    raise Refusal(*event)
                self._last_text = time.monotonic()
                yield event
        except TimeoutError:
            raise Refusal(503, f"no replica was free within {QUEUE_TIMEOUT_S:g} s") from None
        except BackPressureError:
            raise Refusal(429, "too many requests are waiting; try again later") from None
        except (Refusal, ActorDiedError, ActorUnavailableError):
            raise
        except Exception as error:
            raise Refusal(500, describe(error)) from error
        finally:
            with suppress(Exception):  # it raises a refusal again
                replies.cancel()

    async def _stream(
        self, chat: ChatRequest, completion: Completion, event: str | Ending, events: Events
    ) -> AsyncIterator[str]:
        async with aclosing(events):
            yield _line(completion.piece({"role": "assistant", "content": ""}))
            try:
                while isinstance(event, str):
                    yield _line(completion.piece({"content": event}))
                    event = await anext(events)
            except Refusal as refusal:
                self._metrics.requests.labels(refusal.status).inc()
                yield _line(refusal.body)
                return
        yield _line(completion.piece({}, event))
        if (chat.stream_options or {}).get("include_usage"):
            yield _line(completion.usage(event))
        yield "data: [DONE]\n\n"


def _line(data: object) -> str:
    return f"data: {json.dumps(data)}\n\n"


async def _body(request: Request) -> bytes:
    # A web page can send any other type here without asking first.
    if not request.headers.get("content-type", "").lower().startswith("application/json"):
        raise Refusal(415, "the Content-Type must be application/json")
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_BODY_MB * 2**20:
            raise Refusal(413, f"the request is larger than {MAX_BODY_MB} MB")
    return bytes(body)
