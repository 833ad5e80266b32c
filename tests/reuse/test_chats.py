"""A chat's next turn goes on from the KV that its last one ended with."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, ToolMessage

from prefetch_rag.engine import memory
from prefetch_rag.reuse.prefixes.moved import moved_runs
from tests.helpers import ask, faults, rag_prompt, retriever_of
from tests.seams import first_layer, runtime_of
from tests.tiny import EOS, A, B, C, ids_of, scripted_model, tiny_model, tiny_tokenizer

FIRST = [("user", rag_prompt(A, B))]
FOLLOW_UP = ("user", "And before that?")
REPLY = "zq|~"


@pytest.fixture
def make_chatting(make_llm):
    def make(**options):
        llm = make_llm(scripted_model([*ids_of(REPLY), EOS]), **options)
        llm.prebuild([A, B, C])
        return llm

    return make


def computed_in(report):
    return report.prompt_tokens - report.reused_tokens


def test_a_follow_up_computes_only_its_new_text_and_stays_approximate(make_chatting, computed):
    llm = make_chatting()
    reply, first = ask(llm, FIRST)
    computed.clear()
    _, second = ask(llm, [*FIRST, ("assistant", reply), FOLLOW_UP])
    held = first.prompt_tokens + first.output_tokens
    assert second.reused_tokens == held == min(map(min, computed))
    assert (first.exact, second.exact) == (False, False)


def test_a_turn_with_new_chunks_repairs_only_those(make_chatting, computed):
    llm = make_chatting()
    reply, first = ask(llm, FIRST)
    computed.clear()
    _, second = ask(llm, [*FIRST, ("assistant", reply), ("user", rag_prompt(C))])
    assert min(map(min, computed)) == first.prompt_tokens + first.output_tokens
    assert 0 < second.repaired_tokens <= 0.2 * len(ids_of(C))


def test_no_turn_computes_more_than_with_exact_reuse(make_chatting):
    counts = {}
    for reuse in ("repair", "exact"):
        llm, history, counts[reuse] = make_chatting(reuse=reuse), [], []
        for turn in (rag_prompt(A), rag_prompt(B, A), "Why?", rag_prompt(C, question="Who?")):
            reply, report = ask(llm, [*history, ("user", turn)])
            history += [("user", turn), ("assistant", reply)]
            counts[reuse].append(computed_in(report))
    assert all(ours <= exact for ours, exact in zip(*counts.values(), strict=True))
    assert sum(counts["repair"]) < sum(counts["exact"]) / 2


def test_a_chat_without_stored_chunks_goes_on_exactly(make_llm):
    llm = make_llm(scripted_model([*ids_of(REPLY), EOS]))
    reply, first = ask(llm, FIRST)
    _, second = ask(llm, [*FIRST, ("assistant", reply), FOLLOW_UP])
    assert (second.reused_tokens, second.exact) == (first.prompt_tokens + first.output_tokens, True)


@pytest.mark.parametrize(
    "other",
    [
        [("user", rag_prompt(A, B, question="What was the total, then?"))],
        [*FIRST, ("assistant", "Another reply."), FOLLOW_UP],
        [*FIRST, ("assistant", REPLY[:-1]), FOLLOW_UP],
    ],
    ids=["another question", "another reply", "a cut reply"],
)
def test_another_conversation_gets_none_of_the_approximate_kv(make_chatting, other):
    llm = make_chatting()
    ask(llm, FIRST)
    assert ask(llm, other)[1].repaired_tokens >= 0.14 * len(ids_of(A + B))


def test_forgetting_a_chunk_ends_the_conversations_that_hold_it(make_chatting):
    llm = make_chatting()
    reply, first = ask(llm, FIRST)
    llm.forget([chunk.id for chunk in first.chunks])
    _, second = ask(llm, [*FIRST, ("assistant", reply), FOLLOW_UP])
    assert (second.reused_tokens, second.exact) == (0, True)


def test_the_kv_that_a_turn_inherits_is_that_of_its_tokens(make_llm, steps):
    """The first layer's does not depend on the context, so stock's is the reference."""
    model, tokenizer = tiny_model(), tiny_tokenizer()
    llm = make_llm(model, codec="lossless")
    llm.prebuild([A, B])
    reply, first = ask(llm, FIRST)
    chat = [*FIRST, ("assistant", reply), FOLLOW_UP]
    assert ask(llm, chat, max_new_tokens=1)[1].reused_tokens >= first.prompt_tokens - 1

    messages = [{"role": role, "content": text} for role, text in chat]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    with torch.no_grad():
        expected = model(torch.tensor([ids])).cache.layers[0].keys[0]
    torch.testing.assert_close(first_layer(steps, len(ids))[0], expected, atol=1e-3, rtol=0)


def test_short_calls_cost_what_they_hold_and_a_drop_is_reported(make_chatting):
    llm = make_chatting(memory_cap_mb=2)
    reply, first = ask(llm, FIRST)
    chat = [*FIRST, ("assistant", reply), FOLLOW_UP]
    for number in range(40):
        llm.invoke(f"Hi {number}")
    assert ask(llm, chat)[1].reused_tokens > first.prompt_tokens
    for number in range(8):
        llm.invoke(f"{number} {A[::-1]}")
    assert "had been dropped" in faults(ask(llm, chat)[1])[0]


def test_a_chat_that_is_too_large_to_keep_says_what_it_needs(make_llm):
    (note,) = ask(make_llm(memory_cap_mb=0.01), FIRST)[1].notes
    assert "needs memory_cap_mb=1 or more" in note


def test_the_default_cap_follows_the_model_and_the_machine(make_llm, monkeypatch):
    runtime = runtime_of(make_llm())
    assert memory.kept_bytes(runtime, None) == 512 * 2**20
    monkeypatch.setattr(memory, "MIN_BYTES", 1)
    assert 1 < memory.kept_bytes(runtime, None) / runtime.kv_bytes(runtime.window) < 1.2
    monkeypatch.setattr(memory, "free_bytes", lambda _: 8000)
    assert memory.kept_bytes(runtime, None) == 1000


@pytest.mark.parametrize(
    ("reuse", "family"), [("repair", "llama"), ("exact", "llama"), ("repair", "lfm2")]
)
def test_copies_for_tenants_share_no_prompts(make_llm, reuse, family):
    llm, retriever = make_llm(tiny_model(family), reuse=reuse), retriever_of(lambda _: [])
    first, second = (llm.with_retriever(retriever) for _ in range(2))
    reused = [
        ask(it, FIRST, max_new_tokens=1)[1].reused_tokens for it in (llm, first, second, first)
    ]
    assert reused[:3] == [0, 0, 0] and reused[3] > len(ids_of(A + B))


def searched(result):
    call = {"name": "search", "args": {}, "id": "1"}
    return [
        ("user", "Who?"),
        AIMessage("", tool_calls=[call]),
        ToolMessage(result, tool_call_id="1"),
    ]


def test_an_agent_with_other_tool_results_gets_none_of_the_approximate_kv(make_chatting):
    llm = make_chatting()
    reply, _ = ask(llm, searched(f"{A}\n\n{B}"))
    repaired = [
        ask(llm, [*searched(f"{A}\n\n{it}"), ("assistant", reply), FOLLOW_UP])[1].repaired_tokens
        for it in (C, B)
    ]
    assert repaired[0] >= 0.14 * len(ids_of(A + C)) and repaired[1] == 0


# As Mistral's does with its tools, it puts a text before the newest question alone.
MOVING = (
    "{% for m in messages %}"
    "{% if m.role == 'user' and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "Answer with care.{% endif %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


@pytest.mark.parametrize("reuse", ["repair", "exact"])
def test_tool_results_that_the_template_moves_keep_their_kv(make_llm, steps, reuse, store):
    model, tokenizer, result = tiny_model(), tiny_tokenizer(MOVING), f"{A} {B} {C}"
    llm = make_llm(model, tokenizer, reuse=reuse)
    chat = [*searched(result), ("assistant", ask(llm, searched(result))[0]), FOLLOW_UP]
    report = ask(llm, chat, max_new_tokens=1)[1]
    kv = first_layer(steps, report.prompt_tokens)
    assert (report.reused_tokens > len(ids_of(result))) == (reuse == "repair") != report.exact
    ask(make_llm(model, tokenizer, reuse="off"), chat, max_new_tokens=1)
    torch.testing.assert_close(kv, first_layer(steps, report.prompt_tokens), atol=1e-3, rtol=0)
    assert store.exists() == (reuse == "exact")


@given(st.lists(st.integers(0, 5), max_size=8), st.lists(st.integers(0, 5), max_size=8))
def test_moved_runs_hold_the_same_tokens_in_the_same_order(old_parts, new_parts):
    before, ids = (
        [100 * part + n % 70 for part in parts for n in range(10 + 40 * part)]
        for parts in (old_parts, new_parts)
    )
    ends = 0, 0
    for was, at, length in moved_runs(before, ids, 0):
        assert before[was : was + length] == ids[at : at + length]
        assert was >= ends[0] and at >= ends[1]
        ends = was + length, at + length
    assert bool(moved_runs([7, *before], before, 0)) >= (len(before) >= 200)
