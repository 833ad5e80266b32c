"""An arm is a LangChain chat model on the file. This module makes the peers' and times any."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from langchain_core.messages import AIMessageChunk

from benchmarks.peers.results import Streamed
from benchmarks.peers.servers import OLLAMA_MODEL, WINDOW, Server, llama_server, ollama_server
from benchmarks.workloads.arm import MAX_NEW_TOKENS
from benchmarks.workloads.prompts import Messages

Stream = Callable[[Messages], Iterator[AIMessageChunk]]
# llama.cpp drafts from the prompt too, if it is asked to.
LLAMA_DRAFTS = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3"


class Peer(NamedTuple):
    stream: Stream
    server: Server


@contextmanager
def llama_cpp(file: Path, _: Any) -> Iterator[Peer]:
    from langchain_openai import ChatOpenAI

    with llama_server(file, "--reasoning-format", "none", *LLAMA_DRAFTS.split()) as server:
        chat = ChatOpenAI(
            base_url=f"{server.url}/v1",
            api_key="unused",
            temperature=0,
            max_completion_tokens=MAX_NEW_TOKENS,
            stream_usage=True,
        )
        yield Peer(chat.stream, server)


@contextmanager
def ollama(file: Path, tokenizer: Any) -> Iterator[Peer]:
    from langchain_ollama import ChatOllama

    def stream(messages: Messages) -> Iterator[AIMessageChunk]:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        yield from chat.stream(text)

    with ollama_server(file) as server:
        chat = ChatOllama(
            base_url=server.url,
            model=OLLAMA_MODEL,
            temperature=0,
            repeat_penalty=1,
            num_predict=MAX_NEW_TOKENS,
            num_ctx=WINDOW,
            num_thread=torch.get_num_threads(),
            keep_alive=-1,
        )
        yield Peer(stream, server)


PEERS: dict[str, Callable[[Path, Any], AbstractContextManager[Peer]]] = {
    "llama.cpp": llama_cpp,
    "Ollama": ollama,
}


def timed(stream: Stream, messages: Messages) -> Streamed:
    began, text, ticks, usage = time.perf_counter(), "", [], None
    for chunk in stream(messages):
        usage = chunk.usage_metadata or usage
        if piece := chunk.text if text else chunk.text.lstrip():
            ticks.append((len(text := text + piece), time.perf_counter() - began))
    ticks.append((len(text) + 1, time.perf_counter() - began))
    assert usage
    return Streamed(
        text=text,
        ticks=ticks,
        prompt_tokens=usage["input_tokens"],
        output_tokens=usage["output_tokens"],
    )
