"""The gateway, in front of scripted replicas, which fail and wait on demand."""

import asyncio
import json
from contextlib import asynccontextmanager

import httpx
import pytest

from prefetch_rag import Report
from prefetch_rag.config import Decoding
from prefetch_rag.model.text.chat import ToolCall
from prefetch_rag.scheduling.events import Reasoning
from prefetch_rag.serving import dispatch, gateway, listening
from prefetch_rag.serving.dispatch import ReplicaDiedError
from prefetch_rag.serving.gateway import Gateway
from prefetch_rag.serving.protocol import ChatRequest, Ending
from tests.helpers import PATIENCE_S
from tests.servers import HOST

ROUTE = "/v1/chat/completions"
CHAT = {"messages": [{"role": "user", "content": "Why?"}]}
ENDING = Ending(report=Report(finish_reason="stop"), sources=[], retrieval_s=0)
NEVER = object()


class Scripted:
    """Every answer is these events. An exception is raised, and `NEVER` waits without end."""

    copies = 1

    def __init__(self, *events):
        self.events, self.running = events, 0

    async def check(self):
        if not self.events:
            raise OSError

    async def answer(self, chat):
        self.running += 1
        try:
            for event in self.events:
                if isinstance(event, Exception):
                    raise event
                yield await asyncio.Event().wait() if event is NEVER else event
        finally:
            self.running -= 1


def client_of(*events, host="localhost", key=""):
    app = Gateway(Scripted(*events), "model", key).make_app()
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    return httpx.AsyncClient(transport=transport, base_url=f"http://{host}")


@asynccontextmanager
async def served(replicas):
    """Yield a client of a real server, and a function that opens a connection and sends bytes."""
    server, writers = listening.http_server(Gateway(replicas, "model").make_app()), []
    with listening.listen_on(HOST, 0) as listener:
        port, task = listener.getsockname()[1], asyncio.create_task(server.serve([listener]))

        async def send(data):
            reader, writer = await asyncio.open_connection(HOST, port)
            writer.write(data)
            writers.append(writer)
            return reader, writer

        try:
            async with asyncio.timeout(PATIENCE_S):
                async with httpx.AsyncClient(base_url=f"http://{HOST}:{port}") as client:
                    yield client, send
        finally:
            for each in writers:
                each.close()
            server.should_exit = True
            await task


def raw_post(**fields):
    body = json.dumps(CHAT | fields)
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"POST {ROUTE} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode()


async def until(is_true):
    while not is_true():
        await asyncio.sleep(0.005)


async def test_stalled_requests_hold_no_slot_and_time_out(monkeypatch):
    monkeypatch.setattr(gateway, "BODY_TIMEOUT_S", 1)
    monkeypatch.setattr(listening, "LOOK_EVERY_S", 0.5)
    async with served(Scripted("Because", ENDING)) as (client, send):
        uploads = [await send(raw_post()[:-9]) for _ in range(160)]
        headers = [await send(raw_post()[:length]) for length in (0, 1, 50)]
        assert (await client.get("/health")).status_code == 200
        assert "Because" in (await client.post(ROUTE, json=CHAT)).text
        assert {(await reader.read())[:12] for reader, _ in uploads} == {b"HTTP/1.1 408"}
        assert {await reader.read() for reader, _ in headers} == {b""}


async def test_a_slow_answer_is_kept_and_a_client_that_stops_reading_is_dropped(monkeypatch):
    monkeypatch.setattr(listening, "LOOK_EVERY_S", 0.02)
    async with served(replicas := Scripted(*["x" * 2**20] * 200, NEVER)) as (_, send):
        await send(raw_post())
        await send(raw_post(stream=True))
        await until(lambda: replicas.running == 2)
        await until(lambda: replicas.running == 1)
        await asyncio.sleep(0.2)
        assert replicas.running == 1


@pytest.mark.parametrize("events", [[NEVER], ["Because", NEVER]])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_gives_up_its_answer(stream, events):
    async with served(replicas := Scripted(*events)) as (_, send):
        _, writer = await send(raw_post(stream=stream))
        await until(lambda: replicas.running)
        writer.close()
        await until(lambda: not replicas.running)


async def test_requests_past_the_slots_wait_for_a_while_and_the_rest_are_refused(monkeypatch):
    monkeypatch.setattr(dispatch, "QUEUE_TIMEOUT_S", 1)
    client = client_of(NEVER)
    posts = [asyncio.create_task(client.post(ROUTE, json=CHAT)) for _ in range(16 + 64 + 3)]
    ended = asyncio.as_completed(posts, timeout=PATIENCE_S)
    assert [(await next(ended)).status_code for _ in range(67)] == [429] * 3 + [503] * 64
    assert sum(each.cancel() for each in posts) == 16


async def test_a_request_whose_replicas_keep_dying_is_refused():
    response = await client_of(ReplicaDiedError()).post(ROUTE, json=CHAT)
    assert (response.status_code, "died" in response.json()["error"]["message"]) == (503, True)


@pytest.mark.parametrize("stream", [False, True])
async def test_an_unexpected_error_is_logged_and_not_told(stream, caplog, monkeypatch):
    client = client_of("Because", OSError("/srv/secret"))
    replies = [await client.post(ROUTE, json=CHAT | {"stream": stream})]
    monkeypatch.setattr(ChatRequest, "parse", lambda _: {}["/srv/secret"])
    replies.append(await client.post(ROUTE, json=CHAT))
    assert all("server_error" in each.text and "secret" not in each.text for each in replies)
    assert ["secret" in each.message for each in caplog.records] == [True, True]


async def test_a_stream_whose_replica_dies_ends_in_an_error_and_repeats_nothing():
    client = client_of("Because", ReplicaDiedError())
    response = await client.post(ROUTE, json=CHAT | {"stream": True})
    _, piece, last = (json.loads(line[6:]) for line in response.text.split("\n\n")[:-1])
    assert piece["choices"][0]["delta"] == {"content": "Because"}
    assert "died" in last["error"]["message"]


async def test_what_a_web_page_could_send_and_what_is_too_large_is_refused():
    as_json = {"Content-Type": "application/json"}
    responses = [
        await client_of(host="other.test").post(ROUTE, json=CHAT),
        await client_of().post(ROUTE, content=json.dumps(CHAT)),
        await client_of().post(ROUTE, content=b" " * 9_000_000, headers=as_json),
        await client_of().post(ROUTE, content=b"{half", headers=as_json),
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
async def test_reasoning_has_a_field_of_its_own_and_arguments_keep_their_script(stream):
    ending = ENDING.model_copy(update={"calls": [ToolCall("go", {"to": "東京"})]})
    client = client_of(Reasoning("Hm."), "Because", ending)
    text = (await client.post(ROUTE, json=CHAT | {"stream": stream})).text
    assert '"reasoning_content":"Hm."' in text.replace(" ", "")
    assert '"content":"Because"' in text.replace(" ", "")
    assert json.dumps('{"to": "東京"}', ensure_ascii=stream) in text


def test_a_requests_settings_override_the_servers():
    own = Decoding(max_new_tokens=9, temperature=1, chat_template_kwargs={"a": 1, "b": 1})
    body = CHAT | {"temperature": 0, "chat_template_kwargs": {"b": 2}}
    decoding = ChatRequest.parse(json.dumps(body).encode()).decoding(own)
    assert (decoding.max_new_tokens, decoding.temperature) == (9, 0)
    assert decoding.chat_template_kwargs == {"a": 1, "b": 2}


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
    response = await client_of().post(ROUTE, json=CHAT | fields)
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
