"""`serve`, as a user runs it: two replicas on a private Ray, over a Chroma server."""

import asyncio
import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import httpx
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.helpers import until
from tests.servers import BIN, HOST, chroma_server, free_port, outside_world, running, workers_of
from tests.tiny import ROWS, ids_of

KEY = "a key"
QUESTION = [{"role": "user", "content": "What was Verrin Tidal Power's total revenue?"}]


def test_serving_beyond_loopback_needs_a_key(cli, monkeypatch):
    monkeypatch.delenv("PREFETCH_RAG_API_KEY", raising=False)
    status, _, err = cli("serve", "--index", "nowhere", "--host", "0.0.0.0")
    assert (status, "set PREFETCH_RAG_API_KEY" in err) == (1, True)


def test_two_replicas_serve_the_openai_client_and_survive_losses(
    cli, tiny_folder, tmp_path, embeddings
):
    (corpus := tmp_path / "corpus.jsonl").write_text("\n".join(map(json.dumps, ROWS[:4])))
    index, port, chroma_port = tmp_path / "index", free_port(), free_port()
    places = ["--chroma", f"http://{HOST}:{chroma_port}", "--store", f"file://{tmp_path}/shared"]
    command = [BIN / "prefetch-rag", "serve", "--index", index, "--port", port, "--top-k=2"]
    with chroma_server(tmp_path / "chroma", chroma_port) as chroma, outside_world() as world:
        assert cli("index", corpus, "--index", index, "--model", tiny_folder, *places)[0] == 0
        assert not (index / "chroma").exists() and not (index / "kv").exists()
        asked = cli("ask", "--index", index, QUESTION[0]["content"], "--json", "--max-new-tokens=1")
        assert json.loads(asked[1])["sources"][0]["id"] == ROWS[0]["id"]

        env = world[0] | {"PREFETCH_RAG_API_KEY": KEY}
        with running([*command, "--replicas=2"], env=env, stderr=subprocess.PIPE) as server:
            lines = iter(server.stderr.readline, b"")
            with ThreadPoolExecutor() as pool:
                try:
                    assert pool.submit(any, (b"Serving" in line for line in lines)).result(240)
                    pool.submit(list, lines)
                    use(server, f"http://{HOST}:{port}", chroma)
                finally:
                    server.send_signal(signal.SIGTERM)
                    status = server.wait(90)
        assert (status, world[1]) == (0, [])


def use(server, url, chroma):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, timeout=120)

    def chat(messages=QUESTION, max_tokens=12, client=client, **options):
        create = client.chat.completions.create
        return create(model="any", messages=messages, max_tokens=max_tokens, **options)

    whole = chat()
    text = whole.choices[0].message.content
    assert (whole.choices[0].finish_reason, whole.usage.completion_tokens) == ("length", 12)
    assert whole.usage.prompt_tokens_details.cached_tokens > 0
    assert whole.sources[0] == {"id": ROWS[0]["id"], "text": ROWS[0]["text"]}
    *pieces, usage = chat(stream=True, stream_options={"include_usage": True})
    assert "".join(piece.choices[0].delta.content or "" for piece in pieces) == text
    assert (pieces[-1].choices[0].finish_reason, usage.usage.completion_tokens) == ("length", 12)
    assert [model.id for model in client.models.list()] == [whole.model]

    with pytest.raises(openai.AuthenticationError):
        chat(client=client.with_options(api_key="another"))
    for options, cause in (
        ({"n": 2}, "n is not supported"),
        ({"messages": []}, "messages"),
        ({"max_tokens": 9999, "stream": True}, "exceed the model's window"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause):
            chat(**options)

    assert [httpx.get(f"{url}/{it}").status_code for it in ("health", "metrics")] == [200, 401]

    def metrics():
        page = httpx.get(f"{url}/metrics", headers={"Authorization": f"Bearer {KEY}"}).text
        samples = (it for each in text_string_to_metric_families(page) for it in each.samples)
        return {it.name.removeprefix("prefetch_rag_"): it.value for it in samples}

    figures = metrics()
    assert figures["chunk_hits_total"] >= 4 and figures["chunk_misses_total"] == 0
    assert figures["reused_tokens_total"] >= whole.usage.prompt_tokens_details.cached_tokens
    assert figures["first_token_seconds_count"] == figures["retrieval_wait_seconds_count"] == 2

    use_what_clients_send(chat, text)
    send_what_must_be_refused(url)
    assert_nothing_is_open_to_other_hosts(server)
    victim, _ = workers_of(server, "Answerer")
    text = chat(max_tokens=150).choices[0].message.content
    begun = metrics()["first_token_seconds_count"]
    with ThreadPoolExecutor(8) as pool:
        answers = [pool.submit(chat, max_tokens=150) for _ in range(8)]
        until(lambda: metrics()["first_token_seconds_count"] == begun + 8)
        victim.kill()
        assert {answer.result().choices[0].message.content for answer in answers} == {text}
    assert metrics()["retries_total"] > 0

    asyncio.run(overload(url))
    assert chat(max_tokens=150).choices[0].message.content == text

    chroma.kill()
    with pytest.raises(openai.InternalServerError, match="Chroma server"):
        chat()
    assert httpx.get(f"{url}/health", timeout=60).status_code == 503


def use_what_clients_send(chat, greedy):
    hints = {
        "prompt_cache_key": "k",
        "chat_id": "7",
        "chat_template_kwargs": {"enable_thinking": False},
    }
    reply = chat(top_p=0, temperature=1.9, presence_penalty=0, extra_body=hints)
    assert reply.choices[0].message.content == greedy
    assert "these fields were ignored: chat_id" in reply.prefetch_rag["notes"]
    assert chat(logit_bias={str(ids_of("z")[0]): 100}).choices[0].message.content == "z" * 12

    schema = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}
    shape = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    assert json.loads(
        chat(response_format=shape, max_tokens=40).choices[0].message.content
    ).keys() == {"sure"}

    tools = [{"type": "function", "function": {"name": "note", "parameters": schema}}]
    forced = {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "note"}}}
    (choice,) = chat(**forced, max_tokens=80).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    *_, piece, last = chat(**forced, max_tokens=80, stream=True)
    assert piece.choices[0].delta.tool_calls[0].function.arguments == call.function.arguments
    assert last.choices[0].finish_reason == "tool_calls"
    result = {"role": "tool", "tool_call_id": call.id, "content": "Noted."}
    later = chat([*QUESTION, choice.message, result], tools=tools)
    assert later.usage.prompt_tokens - later.usage.prompt_tokens_details.cached_tokens < 100


async def overload(url):
    """More at once than two replicas take and queue. All leave at the first refusal."""
    headers, limits = {"Authorization": f"Bearer {KEY}"}, httpx.Limits(max_connections=None)
    body = {"messages": QUESTION, "max_tokens": 400}
    async with httpx.AsyncClient(headers=headers, limits=limits, timeout=120) as client:
        posts = (client.post(f"{url}/v1/chat/completions", json=body) for _ in range(240))
        tasks = list(map(asyncio.create_task, posts))
        for done in asyncio.as_completed(tasks):
            if (response := await done).status_code != 200:
                break
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    assert (response.status_code, "too many" in response.text) == (429, True)


def send_what_must_be_refused(url):
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}

    def post(**fields):
        body = json.dumps({"messages": QUESTION, "max_tokens": 1} | fields, separators=",:")
        return httpx.post(f"{url}/v1/chat/completions", content=body, headers=headers, timeout=120)

    call = {"function": {"name": "a", "arguments": json.dumps({"a": [[]] * 1_000_000})}}
    for fields, status, cause in (
        ({"messages": [1] * 3_900_000}, 400, "JSON values"),
        ({"messages": [*QUESTION, {"role": "assistant", "tool_calls": [call]}]}, 400, "values"),
        ({"stop": ["a"] * 2000}, 400, "at most 1000"),
        ({"user": "a" * 9_000_000}, 413, "larger than"),
        ({"messages": [{"role": "user", "content": "-" * 4_000_000}]}, 400, "window"),
        ({"temperature": 1e-40}, 200, "choices"),
        ({"messages": [*QUESTION, {"role": "assistant", "content": "It was"}]}, 200, "choices"),
    ):
        response = post(**fields)
        assert (response.status_code, cause in response.text) == (status, True)


def assert_nothing_is_open_to_other_hosts(server):
    """Ray gives each replica a port on all interfaces. Those must ask for the cluster's token."""
    for process in server.children(recursive=True):
        with suppress(psutil.Error):
            for each in process.net_connections():
                if each.status == "LISTEN" and not each.laddr.ip.endswith((HOST, "::1")):
                    assert process.cmdline()[0].startswith("ray::ServeReplica")
                    with grpc.insecure_channel(f"{HOST}:{each.laddr.port}") as channel:
                        call = channel.unary_unary("/ray.serve.ASGIService/HandleRequest")
                        assert call.future(b"", 30).code() == grpc.StatusCode.UNAUTHENTICATED
