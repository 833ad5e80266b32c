"""A chat's next turn goes on from the KV that its last one ended with."""

import pytest
import torch

from tests.helpers import ask, rag_prompt
from tests.seams import first_layer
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
