"""The routes, the key and the metrics. It holds no model, so it outlives any replica."""

import hashlib
import hmac
import json
import re
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from prefetch_rag.model.text.chat import REASONING_KEY
from prefetch_rag.serving.dispatch import QUEUE_TIMEOUT_S, Dispatcher, Events
from prefetch_rag.serving.metrics import Metrics
from prefetch_rag.serving.protocol import ChatRequest, Completion, Ending, Piece, Refusal
from prefetch_rag.util.urls import is_loopback

MAX_BODY_MB = 8


def hashed(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


async def _chat_request(request: Request) -> ChatRequest:
    """As a body parameter, FastAPI would read it at any size, and before the key is checked."""
    # A web page can send any other type here without asking first.
    if not request.headers.get("content-type", "").lower().startswith("application/json"):
        raise Refusal(415, "the Content-Type must be application/json")
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > MAX_BODY_MB * 2**20:
                raise Refusal(413, f"the request is larger than {MAX_BODY_MB} MB")
    except ClientDisconnect:
        raise Refusal(400, "the body was cut off") from None
    return ChatRequest.parse(bytes(body))


def _is_for_loopback(request: Request) -> bool:
    """By the header itself: `request.url` gives our own address for one that it cannot parse."""
    host = re.sub(r":\d*$", "", request.headers.get("host", "localhost"))
    return is_loopback(host.removeprefix("[").removesuffix("]").lower())


class Gateway:
    def __init__(
        self, replicas: Any, model: str, key_hash: str | None, timeout_s: float = QUEUE_TIMEOUT_S
    ) -> None:
        self._model = model
        self._key_hash = key_hash
        self._metrics = Metrics()
        self._dispatcher = Dispatcher(replicas, self._metrics, timeout_s)
        self._started = int(time.time())

    def make_app(self) -> FastAPI:
        app = FastAPI(openapi_url=None, redirect_slashes=False)
        app.get("/health")(self._health)
        guarded = APIRouter(dependencies=[Depends(self._authorise)])
        guarded.get("/metrics")(self._metrics_page)
        guarded.get("/v1/models")(self._models)
        guarded.post("/v1/chat/completions")(self._chat)
        app.include_router(guarded)
        app.exception_handler(Refusal)(self._refuse)
        for status in (404, 405):
            app.exception_handler(status)(self._no_route)
        app.add_middleware(_ignoring_last_slashes)
        return app

    __serve_build_asgi_app__ = make_app  # the name by which Ray Serve asks for it

    async def _authorise(self, request: Request) -> None:
        if self._key_hash:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(hashed(key), self._key_hash):
                raise Refusal(401, "the key is missing or wrong", "invalid_api_key")
        elif not _is_for_loopback(request):  # a web page can point its name here
            raise Refusal(403, "without a key, this server answers only to localhost")

    async def _refuse(self, request: Request, refusal: Refusal) -> Response:
        if request.method == "POST":
            self._metrics.requests.labels(refusal.status).inc()
        return JSONResponse(refusal.body, refusal.status)

    async def _no_route(self, request: Request, _: Exception) -> Response:
        try:
            await self._authorise(request)
            raise Refusal(404, f"there is no {request.method} {request.url.path}")
        except Refusal as refusal:
            return await self._refuse(request, refusal)

    async def _health(self) -> Response:
        status, state = await self._dispatcher.health()
        return JSONResponse({"status": state}, status)

    async def _metrics_page(self) -> Response:
        return Response(self._metrics.as_text(), media_type=CONTENT_TYPE_LATEST)

    async def _models(self) -> Response:
        about = {"object": "model", "created": self._started, "owned_by": "prefetch-rag"}
        return JSONResponse({"object": "list", "data": [{"id": self._model, **about}]})

    async def _chat(self, chat: Annotated[ChatRequest, Depends(_chat_request)]) -> Response:
        events, completion = self._dispatcher.events(chat), Completion(self._model)
        if chat.stream:
            first = await anext(events)  # until then, a failure still gets its own status
            lines = self._stream(chat, completion, first, events)
            return StreamingResponse(lines, media_type="text/event-stream")
        *pieces, ending = [event async for event in events]
        assert isinstance(ending, Ending)
        return JSONResponse(
            completion.whole([it for it in pieces if isinstance(it, Piece)], ending)
        )

    async def _stream(
        self, chat: ChatRequest, completion: Completion, event: Piece | Ending, events: Events
    ) -> AsyncIterator[str]:
        async with aclosing(events):
            yield _line(completion.piece({"role": "assistant", "content": ""}))
            try:
                while isinstance(event, Piece):
                    delta = (
                        {"content": event}
                        if isinstance(event, str)
                        else {REASONING_KEY: event.text}
                    )
                    yield _line(completion.piece(delta))
                    event = await anext(events)
            except Refusal as refusal:
                self._metrics.requests.labels(refusal.status).inc()
                yield _line(refusal.body)
                return
        for index, call in enumerate(event.tool_calls()):
            yield _line(completion.piece({"tool_calls": [call | {"index": index}]}))
        yield _line(completion.piece({}, event))
        if (chat.stream_options or {}).get("include_usage"):
            yield _line(completion.usage(event))
        yield "data: [DONE]\n\n"


def _line(data: object) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _ignoring_last_slashes(app: ASGIApp) -> ASGIApp:
    """FastAPI would redirect, which not every client follows with its body."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scope["path"] = scope["path"].rstrip("/")
        await app(scope, receive, send)

    return call
