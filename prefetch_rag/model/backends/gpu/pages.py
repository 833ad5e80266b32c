"""A request's KV lies in pages, so that calls can share a prefix by reference.

torch's caching allocator hands the pages out, and a page goes back when its last holder drops it.
So no pool is set aside, and the kernels find each page through a table of addresses.
"""

from collections.abc import Callable, Iterable
from copy import copy

import torch
from torch import Tensor

from prefetch_rag.model.device_memory import uploaded
from prefetch_rag.model.kv_cache import KVCache


class PagedCache(KVCache):
    """Each block is a page of `[layers, key or value, heads, positions, width]`.

    A page that another cache may hold is copied before it is written to.
    """

    def __init__(
        self,
        shapes: list[tuple[int, int]],
        dtype: torch.dtype,
        device: torch.device,
        page_tokens: int,
        new_page: Callable[[], Tensor],
    ) -> None:
        """Make a cache that has no pages yet. All its layers must have one shape."""
        super().__init__(shapes, 0, dtype, device)
        self.page_tokens = page_tokens
        self._nothing, self.blocks = self.blocks[0], []
        self._new_page = new_page
        self._shared: set[int] = set()
        self._table: Tensor | None = None

    @property
    def layers(self) -> list[tuple[Tensor, Tensor]]:
        raise NotImplementedError("a layer's pages are not one tensor")

    def grow(self, capacity: int) -> None:
        while self.capacity < capacity:
            self.blocks.append(self._new_page())
            self.capacity, self._table = self.capacity + self.page_tokens, None

    def table_for(self, positions: Iterable[int]) -> Tensor:
        """Return the pages' addresses on the device, for a kernel that writes these positions."""
        if self._shared:
            self._own({at // self.page_tokens for at in positions})
        if self._table is None:
            addresses = torch.tensor([page.data_ptr() for page in self.blocks])
            self._table = uploaded(addresses, self.device)
        return self._table

    def read(self, start: int, stop: int) -> Tensor:
        parts = [self.blocks[n][..., rows, :] for n, rows in self._spans(start, stop)]
        return parts[0] if len(parts) == 1 else torch.cat([self._nothing, *parts], 3)

    def side(self, side: int, layers: slice, rows: slice) -> Tensor:
        spans = self._spans(rows.start, rows.stop)
        return torch.cat([self.blocks[n][layers, side, :, own] for n, own in spans], 2)

    def write(self, kv: Tensor, at: int, layers: slice = slice(None)) -> None:
        spans = self._spans(at, at + kv.shape[3])
        self._own({number for number, _ in spans})
        parts = kv.split([rows.stop - rows.start for _, rows in spans], 3) if spans else []
        for (number, rows), part in zip(spans, parts, strict=True):
            self.blocks[number][layers, ..., rows, :] = part

    def share(self, length: int) -> "PagedCache":
        """Return the first positions in a cache that shares this one's whole pages.

        The rest is copied, so that a short prefix holds no page.
        """
        whole, rest = divmod(length, self.page_tokens)
        shared = copy(self)
        shared.blocks, shared.capacity, shared._table = self.blocks[:whole], length, None
        if rest:
            shared.blocks.append(self.read(length - rest, length).clone())
        shared._shared = set(range(whole))
        self._shared |= shared._shared
        return shared

    def restore(self, shared: KVCache, length: int) -> None:
        whole, rest = divmod(length, self.page_tokens)
        if whole:
            self.blocks[:whole], self._table = shared.blocks[:whole], None
            self._shared.update(range(whole))
        if rest:
            self.write(shared.read(length - rest, length), length - rest)

    def _own(self, numbers: set[int]) -> None:
        for number in numbers & self._shared:
            self.blocks[number], self._table = self._new_page().copy_(self.blocks[number]), None
            self._shared.remove(number)

    def _spans(self, start: int, stop: int) -> list[tuple[int, slice]]:
        """Return the number of each page that these positions lie in, with their rows in it."""
        size = self.page_tokens
        firsts = range(start - start % size, stop, size) if start < stop else ()
        return [(at // size, slice(max(start - at, 0), min(stop - at, size))) for at in firsts]
