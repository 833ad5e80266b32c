"""`serve` as a user runs it: in one process, and as two replicas on a private Ray."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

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
HEADERS = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
QUESTION = [{"role": "user", "content": "What was Verrin Tidal Power's total revenue?"}]
WINDOW = 2048


@pytest.fixture
def make_index(cli, tiny_folder, tmp_path, embeddings):
    def make(rows, *options):
        (corpus := tmp_path / "corpus.jsonl").write_text("\n".join(map(json.dumps, rows)))
        index = tmp_path / "index"
        assert cli("index", corpus, "--index", index, "--model", tiny_folder, *options)[0] == 0
        return index

    return make


@contextmanager
def serving(index, *options, env=None):
    """Yield the server's process and URL. It must stop cleanly, and contact no other host."""
    port = free_port()
    command = [BIN / "prefetch-rag", "serve", "--index", index, "--port", port, *options]
    with outside_world() as (variables, requests):
        variables |= {"PREFETCH_RAG_API_KEY": KEY} | (env or {})
        with running(command, env=variables, stderr=subprocess.PIPE) as server:
            lines = (print(each) or each for each in server.stderr)  # shown if the test fails
            with ThreadPoolExecutor() as pool:
                try:
                    assert pool.submit(any, (b"Serving" in line for line in lines)).result(240)
                    pool.submit(list, lines)
                    yield server, f"http://{HOST}:{port}"
                finally:
                    server.send_signal(signal.SIGTERM)
                    status = server.wait(90)
    assert (status, requests) == (0, [])


def chat_at(url, messages=QUESTION, key=KEY, **options):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=120)
    return client.chat.completions.create(model="any", messages=messages, **options)


def metrics_at(url):
    page = httpx.get(f"{url}/metrics", headers=HEADERS).text
    samples = (it for each in text_string_to_metric_families(page) for it in each.samples)
    return {it.name.removeprefix("prefetch_rag_"): it.value for it in samples}


def test_serving_beyond_loopback_needs_a_key(cli, monkeypatch):
    monkeypatch.delenv("PREFETCH_RAG_API_KEY", raising=False)
    status, _, err = cli("serve", "--index", "nowhere", "--host", "0.0.0.0")
    assert (status, "set PREFETCH_RAG_API_KEY" in err) == (1, True)


def test_one_process_without_ray_serves_the_openai_client(make_index, tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError")
    index = make_index([*ROWS[:2], ROWS[20], ROWS[25]])
    options = ["--top-k=2", "--max-new-tokens=12", "--repair-share=0.1", "--dtype=float32"]
    path = os.pathsep.join([str(tmp_path), *sys.path])
    with serving(index, *options, env={"PYTHONPATH": path}) as (server, url):
        whole = (chat := partial(chat_at, url))()
        text = whole.choices[0].message.content
        assert (whole.choices[0].finish_reason, whole.usage.completion_tokens) == ("length", 12)
        assert whole.sources[0] == {"id": ROWS[0]["id"], "text": ROWS[0]["text"]}
        *pieces, usage = chat(stream=True, stream_options={"include_usage": True})
        assert "".join(piece.choices[0].delta.content or "" for piece in pieces) == text
        assert pieces[-1].choices[0].finish_reason == "length"
        assert usage.usage.completion_tokens == 12

        ports = [each.laddr for each in server.net_connections() if each.status == "LISTEN"]
        assert (server.children(), [each.ip for each in ports]) == ([], [HOST])
        with pytest.raises(openai.AuthenticationError):
            chat(key="another")
        assert [httpx.get(f"{url}/{it}").status_code for it in ("health", "metrics")] == [200, 401]
        figures = metrics_at(url)
        assert figures["chunk_hits_total"] >= 4 and figures["chunk_misses_total"] == 0
        assert figures["reused_tokens_total"] >= whole.usage.prompt_tokens_details.cached_tokens > 0
        assert figures["first_token_seconds_count"] == figures["retrieval_wait_seconds_count"] == 2

        use_what_clients_send(chat, text)
        ask_follow_ups(chat)
        ask_for_more_than_the_window(chat)
        send_odd_requests(url)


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


def ask_follow_ups(chat):
    def sources(*turns):
        roles = ["user", "assistant"] * len(turns)
        messages = [{"role": role, "content": it} for it, role in zip(turns, roles, strict=False)]
        return [each["id"] for each in chat(messages, max_tokens=1).sources]

    for name, id in (("Saltwick Glassworks", ROWS[20]["id"]), ("the hospital", ROWS[25]["id"])):
        assert sources(f"Where is {name}?", "On a hill.", "When was it opened?") == [id]


def ask_for_more_than_the_window(chat):
    question = [{"role": "user", "content": "Why? " * 200}]
    reply = chat(question, max_tokens=32_000, logit_bias={str(ids_of("z")[0]): 100})
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", WINDOW)


def send_odd_requests(url):
    def post(**fields):
        body = json.dumps({"messages": QUESTION, "max_tokens": 2} | fields, separators=",:")
        return httpx.post(f"{url}/v1/chat/completions", content=body, headers=HEADERS, timeout=120)

    call = {"function": {"name": "a", "arguments": json.dumps({"a": [[]] * 100_000})}}
    sharpest = {"temperature": 1e-6, "repetition_penalty": 0.01, "top_p": 1e-320, "top_k": 10**30}
    for fields, status, cause in (
        ({"n": 2}, 400, "n is not supported"),
        ({"messages": [*QUESTION, {"role": "assistant", "tool_calls": [call]}]}, 400, "values"),
        ({"messages": [{"role": "user", "content": "-" * 400_000}]}, 400, "window"),
        ({"messages": [{"role": "user", "content": "Why? " * 900}]}, 400, "context_length"),
        ({"temperature": 1, "repetition_penalty": 1e-40}, 400, "repetition_penalty"),
        ({"temperature": 1, "repetition_penalty": 1e300}, 400, "repetition_penalty"),
        ({"logit_bias": {str(10**30): 1}}, 400, "logit_bias"),
        ({"temperature": 1e-40}, 200, "choices"),
        (sharpest | {"seed": -(2**63)}, 200, "choices"),
        ({"messages": [*QUESTION, {"role": "assistant", "content": "It was"}]}, 200, "choices"),
    ):
        response = post(**fields)
        assert (response.status_code, cause in response.text) == (status, True), response.text


def test_two_replicas_on_ray_survive_losses(make_index, tmp_path):
    port = free_port()
    places = ["--chroma", f"http://{HOST}:{port}", "--store", f"file://{tmp_path}/shared"]
    with chroma_server(tmp_path / "chroma", port) as chroma:
        index = make_index(ROWS[:2], *places)
        assert not (index / "chroma").exists() and not (index / "kv").exists()
        with serving(index, "--replicas=2", "--max-new-tokens=150") as (server, url):
            chat = partial(chat_at, url)
            text = chat().choices[0].message.content
            with pytest.raises(openai.BadRequestError, match="logit_bias"):
                chat(logit_bias={"99999": 1})
            assert_nothing_is_open_to_other_hosts(server)

            victim, _ = workers_of(server, "Answerer")
            with ThreadPoolExecutor(8) as pool:
                answers = [pool.submit(chat) for _ in range(8)]
                until(lambda: metrics_at(url)["first_token_seconds_count"] == 9)
                victim.kill()
                assert {answer.result().choices[0].message.content for answer in answers} == {text}
            assert metrics_at(url)["retries_total"] > 0

            chroma.kill()
            with pytest.raises(openai.InternalServerError, match="Chroma server"):
                chat()
            assert httpx.get(f"{url}/health", timeout=60).status_code == 503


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
