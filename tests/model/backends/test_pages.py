"""Paged KV holds what plain tensors would, and shares whole pages by reference."""

import weakref
from functools import partial

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from prefetch_rag.model.backends.gpu.pages import PagedCache
from prefetch_rag.model.kv_cache import VALUES

PAGE, LENGTH = 4, 14
PLACES = st.integers(0, LENGTH)


def filled():
    new_page = partial(torch.empty, 2, 2, 1, PAGE, 3)
    cache = PagedCache([(1, 3)] * 2, torch.float32, torch.device("cpu"), PAGE, new_page)
    cache.grow(LENGTH)
    cache.write(kv := torch.randn(2, 2, 1, LENGTH, 3), 0)
    return cache, kv


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from("wksr"), st.booleans(), PLACES, PLACES), max_size=12))
def test_no_write_reaches_another_holder_of_a_page(moves):
    calls, kept = [filled(), filled()], []
    for move, which, *places in moves:
        (cache, kv), (start, stop) = calls[which], sorted(places)
        if move == "w":
            cache.write(kv[..., start:stop, :].normal_(), start)
        elif move == "k":  # a kernel writes to whatever page the table names
            pages = {page.data_ptr(): page for page in cache.blocks}
            table = cache.table_for(range(start, stop)).tolist()
            pages |= {page.data_ptr(): page for page in cache.blocks}
            for at in range(start, stop):
                pages[table[at // PAGE]][..., at % PAGE, :] = kv[..., at, :].normal_()
        elif move == "s":
            kept.append((cache.share(stop), kv[..., :stop, :].clone()))
        elif kept:
            shared, its = kept[start % len(kept)]
            cache.restore(shared, length := min(stop, its.shape[3]))
            kv[..., :length, :] = its[..., :length, :]
        for each, expected in (*calls, *kept):
            assert torch.equal(each.read(0, expected.shape[3]), expected)
        if start < stop:
            values = cache.side(VALUES, slice(1, 2), slice(start, stop))
            assert torch.equal(values, kv[1:, VALUES, :, start:stop])


def test_a_prefix_holds_its_whole_pages_and_lets_the_others_go():
    first, second = filled()[0], filled()[0]
    pages = [weakref.ref(page) for page in first.blocks]
    second.restore(shared := first.share(9), 9)
    assert [its is own() for its, own in zip(second.blocks, pages, strict=True)] == [1, 1, 0, 0]
    del first, second
    assert [page() is not None for page in pages] == [1, 1, 0, 0]
    assert sum(block.shape[3] for block in shared.blocks) == 9
