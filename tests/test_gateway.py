"""The gateway, in front of scripted replicas: what a real cluster does not do on demand."""

import asyncio
import json
from types import SimpleNamespace

import httpx
import pytest
from ray.exceptions import ActorDiedError
from ray.serve.exceptions import BackPressureError

from prefetch_rag import Report
from prefetch_rag.scheduling.events import Reasoning
from prefetch_rag.serving.gateway import Gateway, hashed
from prefetch_rag.serving.protocol import ChatRequest, Ending

CHAT = {"messages": [{"role": "user", "content": "Why?"}]}
FULL = BackPressureError(num_queued_requests=1, max_queued_requests=1)


class Replies:
    """Like Ray's, it raises its refusal again when it is cancelled."""

    def __init__(self, *events):
        self._events = list(events)

    def __aiter__(self):
        return self

    async def __anext__(self):
        if not self._events:
            await asyncio.Event().wait()
        if isinstance(self._events[0], Exception):
            raise self._events[0]
        return self._events.pop(0)

    def cancel(self):
        if self._events == [FULL]:
            raise FULL


def client_of(*events, host="localhost", key=None, replies=Replies):
    answer = SimpleNamespace(remote=lambda _: replies(*events))
    replicas = SimpleNamespace(options=lambda stream: SimpleNamespace(answer=answer))
    app = Gateway(replicas, "model", key and hashed(key), timeout_s=0.05).make_app()
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=f"http://{host}")


@pytest.mark.parametrize(
    ("events", "status", "cause"),
    [
        ([FULL], 429, "too many"),
        ([], 503, "no replica was free"),
        ([ActorDiedError()], 503, "died"),
    ],
)
async def test_a_request_that_no_replica_takes_is_refused(events, status, cause):
    response = await client_of(*events).post("/v1/chat/completions", json=CHAT)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (status, True)


async def test_a_stream_whose_replica_dies_ends_in_an_error_and_repeats_nothing():
    client = client_of("taken", "Because", ActorDiedError())
    response = await client.post("/v1/chat/completions", json=CHAT | {"stream": True})
    _, piece, last = (json.loads(line[6:]) for line in response.text.split("\n\n")[:-1])
    assert piece["choices"][0]["delta"] == {"content": "Because"}
    assert "died" in last["error"]["message"]


async def test_what_a_web_page_could_send_and_what_is_too_large_is_refused():
    route, as_json = "/v1/chat/completions", {"Content-Type": "application/json"}
    responses = [
        await client_of(host="other.test").post(route, json=CHAT),
        await client_of().post(route, content=json.dumps(CHAT)),
        await client_of().post(route, content=b" " * 9_000_000, headers=as_json),
        await client_of().post(route, content=b"{half", headers=as_json),
    ]
    assert [each.status_code for each in responses] == [403, 415, 413, 400]


@pytest.mark.parametrize(
    ("method", "path", "with_key", "without"),
    [
        ("GET", "/health", 503, 503),
        ("GET", "/v1/models/", 200, 401),
        ("GET", "/metrics", 200, 401),
        ("POST", "/v1/chat/completions/", 415, 401),
        ("GET", "/v1/chat/completions", 404, 401),
        ("POST", "/health", 404, 401),
        ("GET", "/docs", 404, 401),
        ("GET", "/openapi.json", 404, 401),
    ],
)
async def test_without_the_key_only_the_health_is_told(method, path, with_key, without):
    client = client_of(key="secret")
    response = await client.request(method, path, headers={"Authorization": "Bearer secret"})
    assert response.status_code == with_key
    assert with_key != 404 or response.json()["error"]["message"] == f"there is no {method} {path}"
    assert (await client.request(method, path)).status_code == without


@pytest.mark.parametrize("stream", [False, True])
async def test_reasoning_has_a_field_of_its_own(stream):
    class Ended(Replies):
        async def __anext__(self):
            if not self._events:
                raise StopAsyncIteration
            return await super().__anext__()

    ending = Ending(report=Report(finish_reason="stop"), sources=[], retrieval_s=0)
    client = client_of("taken", Reasoning("Hm."), "Because", ending, replies=Ended)
    text = (await client.post("/v1/chat/completions", json=CHAT | {"stream": stream})).text
    assert '"reasoning_content":"Hm."' in text.replace(" ", "")
    assert '"content":"Because"' in text.replace(" ", "")


def test_what_the_protocol_allows_is_taken():
    tools = [{"type": "function", "function": {"name": name}} for name in "ab"]
    messages = [
        {"role": "user", "content": "Why?", "tool_call_id": None},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": "1", "function": {"name": "a", "arguments": "{"}}],
        },
        {"role": "tool", "content": "Not JSON.", "tool_call_id": "1"},
        {"role": "system", "content": "Be brief."},
    ]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    body = json.dumps({"messages": messages, "tools": tools, "tool_choice": choice})
    chat, shape = ChatRequest.parse(body.encode()).shaped("The task")
    assert [each.content for each in chat.messages] == [
        "The task",
        "No.",
        "",
        "Not JSON.",
        "Be brief.",
    ]
    assert [each["function"]["name"] for each in shape.forced] == ["b"]


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({"messages": [1] * 2_000_000}, "50,000"),
        ({"messages": [1] * 10_000}, "messages.0"),
        ({"stop": ["x"] * 2000}, "1000"),
        ({"stop": "x" * 2000}, "1000"),
        ({"logit_bias": dict.fromkeys(range(100_000), 1)}, "50,000"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}] * 600}, "512"),
        ({"response_format": {"json_schema": {"schema": {"enum": [0] * 60_000}}}}, "50,000"),
    ],
)
async def test_every_list_has_a_limit(fields, limit):
    response = await client_of().post("/v1/chat/completions", json=CHAT | fields)
    assert (response.status_code, limit in response.json()["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("host", "status"),
    [("a{b.other.test", 403), ("localhost.other.test", 403), ("[::1]:80", 200), ("127.0.0.1", 200)],
)
async def test_without_a_key_the_host_must_name_loopback(host, status):
    assert (await client_of().get("/v1/models", headers={"Host": host})).status_code == status


async def test_a_client_that_leaves_within_its_body_raises_nothing():
    app, sent = client_of()._transport.app, []
    headers = [(b"host", b"localhost"), (b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "query_string": b""}

    async def receive():
        return {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)

    await app(scope | {"headers": headers}, receive, send)
    assert sent[0]["status"] == 400
