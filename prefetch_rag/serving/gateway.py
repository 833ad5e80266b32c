"""The gateway is the FastAPI app, with the routes, the key and the metrics. It holds no model."""

import asyncio
import hashlib
import hmac
import json
import re
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.background import BackgroundTask
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from prefetch_rag.model.text.chat import REASONING_KEY
from prefetch_rag.serving.dispatch import Dispatcher, Events, Replicas, failure
from prefetch_rag.serving.metrics import Metrics
from prefetch_rag.serving.protocol import ChatRequest, Completion, Ending, Piece, Refusal
from prefetch_rag.util.urls import is_loopback

MAX_BODY_MB = 8
BODY_TIMEOUT_S = 20.0
# This is nginx's status for a client that left. Only the metrics show it.
CLIENT_LEFT = 499


def _hashed(key: str) -> bytes:
    """Hash a key, so that comparing it takes the same time whatever its length."""
    return hashlib.sha256(key.encode()).digest()


async def _chat_request(request: Request) -> ChatRequest:
    """Read the body. FastAPI would read it at any size and speed, before checking the key."""
    # A web page can send any other type here without asking first.
    if not request.headers.get("content-type", "").lower().startswith("application/json"):
        raise Refusal(415, "the Content-Type must be application/json")
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_MB * 2**20:
                    raise Refusal(413, f"the request is larger than {MAX_BODY_MB} MB")
    except TimeoutError:
        raise Refusal(408, f"the body did not arrive within {BODY_TIMEOUT_S:g} s") from None
    except ClientDisconnect:
        raise Refusal(400, "the body was cut off") from None
    return ChatRequest.parse(bytes(body))


def _is_for_loopback(request: Request) -> bool:
    """Check the Host header itself, since `request.url` hides one that it cannot parse."""
    host = re.sub(r":\d*$", "", request.headers.get("host", "localhost"))
    return is_loopback(host.removeprefix("[").removesuffix("]").lower())


class Gateway:
    """This takes the requests for some replicas. Without a key it answers only to localhost."""

    def __init__(self, replicas: Replicas, model: str, key: str = "") -> None:
        self._model = model
        self._key_hash = _hashed(key) if key else None
        self._metrics = Metrics()
        self._dispatcher = Dispatcher(replicas, self._metrics)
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
        app.exception_handler(Exception)(self._fail)
        for status in (404, 405):
            app.exception_handler(status)(self._no_route)
        app.add_middleware(_ignoring_last_slashes)
        return app

    async def _authorise(self, request: Request) -> None:
        if self._key_hash:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(_hashed(key), self._key_hash):
                raise Refusal(401, "the key is missing or wrong", "invalid_api_key")
        elif not _is_for_loopback(request):  # a web page can point its name here
            raise Refusal(403, "without a key, this server answers only to localhost")

    async def _refuse(self, request: Request, refusal: Refusal) -> Response:
        if request.method == "POST":
            self._metrics.requests.labels(refusal.status).inc()
        headers = {"Connection": "close"} if refusal.status == 408 else None
        return JSONResponse(refusal.body, refusal.status, headers)

    async def _fail(self, request: Request, error: Exception) -> Response:
        return await self._refuse(request, failure(error))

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

    async def _chat(
        self, request: Request, chat: Annotated[ChatRequest, Depends(_chat_request)]
    ) -> Response:
        """Answer, unless the client leaves first. It then gives up its place and its answer."""
        answer = asyncio.ensure_future(self._respond(chat))
        # After the body, only a disconnect can come.
        leaving = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([answer, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                raise Refusal(CLIENT_LEFT, "the client has left")
            return answer.result()
        finally:
            answer.cancel()
            leaving.cancel()

    async def _respond(self, chat: ChatRequest) -> Response:
        events, completion = self._dispatcher.events(chat), Completion(self._model)
        if chat.stream:
            first = await anext(events)  # until then, a failure still gets its own status
            lines = self._stream(chat, completion, first, events)
            closing = BackgroundTask(_close, events)
            return StreamingResponse(lines, media_type="text/event-stream", background=closing)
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


async def _close(events: Events) -> None:
    """End an answer whose client left in the middle of its stream."""
    await events.aclose()


def _line(data: object) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _ignoring_last_slashes(app: ASGIApp) -> ASGIApp:
    """Strip a path's last slash. FastAPI would redirect, and some clients then drop the body."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scope["path"] = scope["path"].rstrip("/")
        await app(scope, receive, send)

    return call
