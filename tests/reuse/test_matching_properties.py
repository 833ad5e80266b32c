"""Seeded property tests of our own matching, codec, drafts and streaming."""

from collections import Counter
from itertools import pairwise, takewhile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from prefetch_rag.model.drafts import Drafter
from prefetch_rag.model.text.chat import Message
from prefetch_rag.model.text.prompt import PromptEncoder
from prefetch_rag.model.text.reply import ReplyReader, ReplySyntax
from prefetch_rag.reuse.matching.spans import matching_runs
from prefetch_rag.store.codecs import CODECS
from prefetch_rag.store.keys import MIN_CHARACTERS, TRIED_IN_A_RUN, ChunkKey, KeyIndex
from tests.tiny import SPECIAL, chat_ids, ids_of, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
ENCODER = PromptEncoder(TOKENIZER, window=10_000)
PIECES = ["the", " the", "ing", " ", "\n", "\n\n", "84", "$", ".", "a", "é", "鬱", "🙂", "<", "|"]


def texts(pieces=PIECES, min_size=0, max_size=30):
    return st.lists(st.sampled_from(pieces), min_size=min_size, max_size=max_size).map("".join)


@given(st.lists(st.text("ab🙂", min_size=MIN_CHARACTERS, max_size=45), min_size=1), st.data())
def test_the_index_finds_what_a_plain_search_finds(chunks, data):
    index = KeyIndex()
    for chunk in chunks:
        index.add(ChunkKey.of(chunk))
    index.discard(ChunkKey.of(chunks[0]))
    text = data.draw(texts([*chunks, "a", "b"], max_size=6))
    assert index.find(text, tried_in_a_run=len(text)) == {
        (start, ChunkKey.of(chunk))
        for chunk in set(chunks) - {chunks[0]}
        for start in range(len(text))
        if text.startswith(chunk, start)
    }


@given(st.sampled_from(["-", "= ", "_.~"]), st.integers(40, 90), st.integers(100, 5000))
def test_a_long_rule_costs_few_hits_and_hides_no_chunk(unit, opening, rule):
    index, chunk = KeyIndex(), unit * opening + "A heading"
    for text in (unit * 40, chunk):
        index.add(ChunkKey.of(text))
    found = index.find(before := f"{unit * rule}\n\n{chunk}")
    assert (before.index("\n") + 2, ChunkKey.of(chunk)) in found
    assert len(found) <= 2 * TRIED_IN_A_RUN + 1


@given(texts(), texts(min_size=1), texts())
def test_only_identical_tokens_are_matched_and_all_but_the_edges_are(before, middle, after):
    chunk = f"start of{middle} its end"
    prompt = ENCODER.encode([Message("user", before + chunk + after)])
    ids, ends = ENCODER.encode_text(chunk)
    runs = list(matching_runs(prompt, len("<|user|>" + before), ids, ends))
    for position, row, length in runs:
        assert prompt.ids[position : position + length] == ids[row : row + length]
    assert sum(run.length for run in runs) >= len(ids) - len(ids_of("start")) - len(ids_of(" end"))


@given(texts([*PIECES, *SPECIAL]))
def test_a_users_text_stays_text_and_is_otherwise_tokenised_as_stock(text):
    ids = ENCODER.encode([Message("user", text)]).ids
    assert TOKENIZER.decode(ids) == f"<|user|>{text}<|end|><|assistant|>"
    assert sum(id < len(SPECIAL) for id in ids) == 3
    assert any(special in text for special in SPECIAL) or ids == chat_ids(TOKENIZER, text)


@given(texts(), st.lists(texts(min_size=1, max_size=3), max_size=2))
def test_streamed_pieces_join_to_the_text_before_its_first_stop(text, stops):
    stream, pieces, ids = ReplyReader(ENCODER.backend, {}, ReplySyntax(), stops), [], ids_of(text)
    for id in ids:
        pieces.append(stream.push(id))
        if stream.stopped:
            break
    written = TOKENIZER.decode(ids[: len(pieces)])
    cut = min((written.find(stop) for stop in stops if stop in written), default=len(text))
    assert "".join(it.text for some in [*pieces, stream.finish()] for it in some) == text[:cut]
    assert stream.stopped == any(stop in text for stop in stops)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.integers(0, 9))
def test_a_draft_is_what_once_followed_the_last_token(ids, limit):
    draft = Drafter(ids).draft(limit, [], row_cost=0.01)
    assert len(draft) <= limit
    assert bool(draft) == (limit > 0 and ids[-1] in ids[:-1])
    assert set(pairwise([ids[-1], *draft])) <= set(pairwise(ids))
    dearer = Drafter(ids).draft(limit, [], row_cost=0.2)
    assert dearer == draft[: len(dearer)]
    assert not Drafter(ids).draft(limit, [], row_cost=1)


@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=15), max_size=5))
def test_a_growing_text_gets_the_drafts_of_a_search_through_all_of_it(parts):
    def guess(text):
        votes = Counter()
        for at in range(1, len(ids)):
            pairs = zip(ids[:at][::-1], text[:-13:-1], strict=False)
            votes[ids[at]] += 5 ** len([*takewhile(lambda it: it[0] == it[1], pairs)]) - 1
        return max(sorted(+votes), key=votes.get, default=None)

    drafter = Drafter(ids := [])
    for part in parts:
        ids += part
        draft = drafter.draft(3, [], row_cost=0)
        assert draft == [guess(ids + draft[:at]) for at in range(len(draft))]
        assert len(draft) == 3 or guess(ids + draft) is None


def test_the_runners_up_of_an_earlier_row_are_drafted_where_the_text_has_no_match():
    drafter = Drafter([1, 2, 3])
    views = [[4, 5, 6, 7, 0.6, 0.3, 0.05, 0.001], [8, 9, 1, 2, 0.4, 0.2, 0.01, 0.01]]
    drafter.recycler.learn([(9, 3), (3, 4)], views)
    assert (draft := drafter.draft(9, [], row_cost=0.01)) == [4, 8]
    assert drafter.branched(draft, 9) == ([4, 8], [(0, 5), (1, 9), (0, 6)])
    assert drafter.branched(draft, 2) == ([4], [(0, 5)])


@pytest.mark.parametrize(
    ("name", "steps"), [("int8", [255, 255]), ("compact", [31, 15]), ("lossless", None)]
)
@given(
    st.integers(1, 40), st.integers(1, 20), st.sampled_from([0, 1e-4, 1, 300]), st.floats(-50, 50)
)
def test_a_codec_is_within_half_a_step(name, steps, tokens, width, scale, offset):
    noise = torch.randn(2, 2, 2, tokens, width, generator=torch.Generator().manual_seed(tokens))
    kv = noise * scale + offset
    codec = CODECS[name]
    encoded = codec.encode(kv, None)
    decoded = codec.decode(encoded, slice(None))
    low, high = kv.aminmax(dim=3, keepdim=True)
    spread = high - low + low.abs() / 64 + 1e-20
    allowed = 0.52 * spread / torch.tensor(steps).view(2, 1, 1, 1) if steps else 0
    assert ((decoded - kv).abs() <= allowed).all()
    part = codec.decode({name: it[1:2] for name, it in encoded.items()}, slice(tokens // 2, None))
    assert torch.equal(part, decoded[1:, :, :, tokens // 2 :])
