"""Seeded fuzzing of our own parsers. The work is bounded by counting calls, not by a clock."""

import json
import sys
from contextlib import contextmanager, suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from prefetch_rag import PrefetchRagError, verify
from prefetch_rag.chunk import Chunk
from prefetch_rag.config import Decoding
from prefetch_rag.model.text.calls import CallReader
from prefetch_rag.model.text.chat import Chat, Message
from prefetch_rag.model.text.reply import ReplyReader, ReplySyntax
from prefetch_rag.prefetch.chains.leads import best_leads
from prefetch_rag.prefetch.chains.scorers import Scorers
from prefetch_rag.prefetch.chains.search import ChainSearch
from prefetch_rag.serving.protocol import ChatRequest, Refusal
from prefetch_rag.store.keys import ChunkKey, KeyIndex
from prefetch_rag.store.tensor_file import MissError, TensorFile, as_bytes, from_bytes
from tests.model.text.test_replies import ENCODERS, LOOK_UP

WORDS = [*ChatRequest.model_fields, "role", "content", "user", "assistant", "tool", "type", "text"]
WORDS += ["function", "name", "arguments", "parameters", "json_schema", "schema", "json_object"]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(WORDS) | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3)
    ),
    max_leaves=8,
)
CALL_PIECES = ["<tool_call>", "</tool_call>", '{"name": "look_up"', ', "arguments": ', "{", "}"]
CALL_PIECES += ["[", "]", '"', "\\", "\n", "<function=look_up>", "<parameter=a>", "</function>"]
CALL_PIECES += ["look_up(", ")", "a=1", "[TOOL_CALLS]", "[ARGS]", "<think>", "</think>", " so"]
TEXT_PIECES = [
    "Ada ",
    "of ",
    "the ",
    "Lee",
    ". ",
    "? ",
    "\n",
    "1. ",
    "-" * 8,
    "'s ",
    "é",
    "鬱",
    "84",
]


@contextmanager
def at_most(calls):
    """Of Python and C functions."""
    made = 0

    def count(_frame, event, _argument):
        nonlocal made
        made += event in ("call", "c_call")

    sys.setprofile(count)
    try:
        yield
    finally:
        sys.setprofile(None)
    assert made <= calls


def repeated(pieces):
    unit = st.lists(st.sampled_from(pieces), max_size=8).map("".join)
    return st.tuples(unit, unit, st.sampled_from([1, 3, 100])).map(lambda it: it[0] + it[1] * it[2])


@settings(max_examples=200)
@given(st.dictionaries(st.sampled_from(list(ChatRequest.model_fields)), JSON, max_size=2), JSON)
def test_a_request_is_understood_or_refused(fields, extra):
    turns = [{"role": "user", "content": "Why?"}]
    for messages in (turns, [*turns, extra]):
        body = json.dumps({"messages": messages} | fields).encode()
        with at_most(2000 + 50 * len(body)), suppress(Refusal, PrefetchRagError):
            chat = ChatRequest.parse(body)
            assert chat.decoding(Decoding()).max_new_tokens > 0
            assert Message("user", "task") in chat.shaped("task")[0].messages


@pytest.mark.parametrize("name", ENCODERS)
@settings(max_examples=10)
@given(repeated(CALL_PIECES))
def test_any_reply_is_read_and_nothing_streamed_is_taken_back(name, text):
    encoder, asked = ENCODERS[name], Chat([Message("user", "Hi")], [LOOK_UP])
    syntax = ReplySyntax(
        encoder.reasoning, False, CallReader(encoder.tool_style(asked).syntaxes, asked.tools)
    )
    reader, ids = (
        ReplyReader(encoder.backend, encoder.special, syntax),
        encoder.backend.encode(text).ids,
    )
    with at_most(1000 + 300 * len(text)):
        pieces = [*(it for id in ids for it in reader.push(id)), *reader.finish()]
    assert sorted("".join(it.text for it in pieces)) == sorted(reader.reasoning + reader.text)
    assert all(isinstance(call.arguments, dict) for call in reader.calls)


CONTENT = TensorFile({"codes": torch.arange(24).view(2, 12), "step": torch.ones(3)}, {"text": "a"})
FILE = as_bytes(CONTENT)


@settings(max_examples=400)
@given(st.integers(0, len(FILE)), st.integers(0, 9), st.binary(max_size=9))
def test_a_changed_file_is_a_miss_or_holds_the_same(at, cut, inserted):
    with at_most(1000), suppress(MissError):
        found = from_bytes(FILE[:at] + inserted + FILE[at + cut :])
        assert found.metadata == CONTENT.metadata
        torch.testing.assert_close(found.tensors, CONTENT.tensors, atol=0, rtol=0)


@settings(max_examples=60)
@given(repeated(TEXT_PIECES), st.lists(st.integers(8, 200), max_size=20))
def test_the_matchers_work_follows_the_prompt(text, lengths):
    index = KeyIndex()
    for length in lengths:
        index.add(ChunkKey.of(text[-length:]))
    with at_most(2000 + 60 * len(text)):
        found = index.find(text)
    assert all(ChunkKey.of(text[at : at + key.length]) == key for at, key in found)


@settings(max_examples=60)
@given(repeated(TEXT_PIECES), repeated(TEXT_PIECES))
def test_looking_ahead_and_verifying_follow_the_text(question, text):
    scorers, chunks = Scorers.shipped(), [Chunk("a", text), Chunk("b", text[1:])]
    with at_most(3000 + 100 * (len(question) + len(text))):
        leads = best_leads(ChainSearch(question, chunks, scorers).pool, scorers)
        verdict = verify(text, [text], question)
    assert all(word in question or word in text for it in leads for word in it.query.split())
    assert verdict.unsupported == verdict.misplaced
