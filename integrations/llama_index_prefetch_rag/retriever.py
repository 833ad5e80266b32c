"""The LlamaIndex retriever looks ahead, and starts loading the KV of what it returns."""

import asyncio
import math
import time
from collections.abc import Sequence
from contextvars import copy_context
from functools import partial
from typing import Any

from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.schema import NodeWithScore, QueryBundle
from llama_index.core.vector_stores.types import BasePydanticVectorStore

from llama_index_prefetch_rag.nodes import arguments_of, as_chunk, reworded
from llama_index_prefetch_rag.snapshots import is_stock, snapshot
from llama_index_prefetch_rag.spans import current_retrieval
from prefetch_rag import PrefetchRagError
from prefetch_rag.chunk import Chunk
from prefetch_rag.plugin.retrieving import RetrieverState
from prefetch_rag.prefetch.ahead import Found
from prefetch_rag.util.threads import in_background


class AsyncPrefetchRetriever(BaseRetriever):
    """This wraps a retriever, returns its results, and starts loading their stored KV.

    When it looks ahead, it also fetches what those results lack, and returns these nodes behind
    the first ones. With `look_ahead=None`, it does so once a `PredictivePrefetchLLM` has been given
    it. Any `node_postprocessors` then run over all the nodes, as an engine's do.
    """

    def __init__(
        self,
        retriever: BaseRetriever,
        node_postprocessors: Sequence[BaseNodePostprocessor] | None = None,
        look_ahead: bool | None = None,
    ) -> None:
        self.retriever = checked(retriever)
        super().__init__()
        self.look_ahead = look_ahead
        self._postprocessors = list(node_postprocessors or [])
        self.state = RetrieverState()

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        began_ns = time.time_ns()
        first, nodes = self._find(query_bundle, began_ns)
        for postprocessor in self._postprocessors:
            nodes = postprocessor.postprocess_nodes(nodes, query_bundle)
        return self._finished(query_bundle, nodes, first, began_ns)

    async def _aretrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        began_ns = time.time_ns()
        first, nodes = await self._afind(query_bundle, began_ns)
        for postprocessor in self._postprocessors:
            nodes = await postprocessor.apostprocess_nodes(nodes, query_bundle)
        return self._finished(query_bundle, nodes, first, began_ns)

    def _find(self, bundle: QueryBundle, began_ns: int) -> tuple[list[Chunk], list[NodeWithScore]]:
        """Return the first results, if it looked ahead from them, and then all the nodes."""

        def search(query: str) -> list[Chunk]:
            return list(map(as_chunk, self.retriever.retrieve(reworded(bundle, query))))

        ahead, nodes = self.state.ahead, self.retriever.retrieve(bundle)
        if first := self._to_look_past(bundle, nodes, began_ns):
            in_turn = not ahead.config.allows_threads
            nodes = _behind(nodes, ahead.run(bundle.query_str, first, search, in_turn=in_turn))
        return first, nodes

    async def _afind(
        self, bundle: QueryBundle, began_ns: int
    ) -> tuple[list[Chunk], list[NodeWithScore]]:
        async def search(query: str) -> list[Chunk]:
            return list(map(as_chunk, await _aretrieve(inner, reworded(bundle, query))))

        ahead, copied = self.state.ahead, snapshot(self.retriever)
        inner = self.retriever if copied is None else copied
        if copied is None and _blocks_the_loop(inner) and not ahead.config.allows_threads:
            # As without this wrapper, it stays on this thread, and no other request comes between.
            return self._find(bundle, began_ns)
        nodes = await _aretrieve(inner, bundle)
        if first := self._to_look_past(bundle, nodes, began_ns):
            nodes = _behind(nodes, await ahead.arun(bundle.query_str, first, search))
        return first, nodes

    def _to_look_past(
        self, query: QueryBundle, nodes: list[NodeWithScore], began_ns: int
    ) -> list[Chunk]:
        """Return the first results if it is to look ahead. Their KV loads meanwhile."""
        self.state.note_arguments(arguments_of(query))
        if not self.state.looks_ahead(self.look_ahead):
            return []
        if not self._postprocessors:
            self._announce(query, nodes, began_ns)
        return list(map(as_chunk, nodes))

    def _finished(
        self, query: QueryBundle, nodes: list[NodeWithScore], first: list[Chunk], began_ns: int
    ) -> list[NodeWithScore]:
        """Announce the results, unless the same ones were announced before looking ahead."""
        if self._postprocessors or not first or len(nodes) > len(first):
            self._announce(query, nodes, began_ns)
        return nodes

    def _announce(self, query: QueryBundle, nodes: list[NodeWithScore], began_ns: int) -> None:
        self.state.announce(query.query_str, list(map(as_chunk, nodes)), began_ns)


async def _aretrieve(retriever: BaseRetriever, bundle: QueryBundle) -> list[NodeWithScore]:
    if not _blocks_the_loop(retriever):
        return await retriever.aretrieve(bundle)
    # An exit would wait for the threads of the loop's own executor.
    retrieve = partial(retriever.retrieve, bundle)
    return await asyncio.wrap_future(in_background(retrieve, copy_context()))


def _behind(first: list[NodeWithScore], found: Found) -> list[NodeWithScore]:
    """Put the fetched nodes behind the first ones, with scores that are no higher.

    An added node was scored for another query, so its score must not outrank the first ones.
    """
    if retrieval := current_retrieval():
        retrieval.fetches += found.fetches
    lowest = min((each.score for each in first if each.score is not None), default=math.inf)
    added = (each.original for each in found.chunks[len(first) :])
    return first + [
        NodeWithScore(node=it.node, score=it.score and min(it.score, lowest)) for it in added
    ]


def _blocks_the_loop(retriever: BaseRetriever) -> bool:
    """Say whether a retriever's async method would block the event loop.

    LlamaIndex's default async methods just call the sync ones, and Chroma's store keeps them.
    """
    kind, store = type(retriever), type(getattr(retriever, "_vector_store", None))
    for name in ("aretrieve", "_aretrieve", "_aget_nodes_with_embeddings"):
        if not is_stock(getattr(kind, name, BaseRetriever)):
            return False  # an async method of the user's own may hold a check
    return (
        kind._aretrieve is BaseRetriever._aretrieve
        or getattr(store, "aquery", None) is BasePydanticVectorStore.aquery
    )


def checked(retriever: Any) -> BaseRetriever:
    if not isinstance(retriever, BaseRetriever):
        raise PrefetchRagError(
            f"retriever must be a LlamaIndex retriever, got {type(retriever).__name__}"
        )
    return retriever
