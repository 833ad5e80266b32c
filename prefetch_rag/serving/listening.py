"""uvicorn runs the gateway, and we drop the connections that stall."""

import asyncio
import socket
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from prefetch_rag.errors import PrefetchRagError

# A connection is dropped once two looks, this far apart, find it stalled.
LOOK_EVERY_S = 10.0


class WatchedConnection(H11Protocol):
    """This drops a client that never finishes its headers, or that stops reading its answer.

    uvicorn would wait for either without end. The gateway itself times out a request's body.
    """

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._was_stalled = False
        self._look(self.cycle)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._was_stalled = False

    def _look(self, last_request: object) -> None:
        if self not in self.connections:
            return
        request: Any = self.cycle
        is_stalled = request is None or request.response_complete or self.flow.write_paused
        if is_stalled and self._was_stalled and request is last_request:
            self.transport.abort()
            return
        self._was_stalled = is_stalled
        asyncio.get_running_loop().call_later(LOOK_EVERY_S, self._look, request)


def listen_on(host: str, port: int) -> socket.socket:
    """Take the port. This is done first, so that a taken one is reported before a model loads."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise PrefetchRagError(f"cannot listen on {host}:{port}: {error.strerror}") from error


def http_server(app: ASGIApp) -> uvicorn.Server:
    """Return a server that lets running answers end on SIGINT or SIGTERM, and then re-raises it."""
    quiet: dict[str, Any] = {"log_config": None, "access_log": False, "server_header": False}
    return uvicorn.Server(
        uvicorn.Config(app, http=WatchedConnection, ws="none", lifespan="off", **quiet)
    )
