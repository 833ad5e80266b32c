"""LlamaIndex retrievers and nodes, translated for the engine."""

import asyncio
from collections.abc import Sequence
from contextvars import copy_context
from functools import partial
from typing import Any

from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.retrievers import VectorIndexRetriever
from llama_index.core.schema import BaseNode, MetadataMode, NodeWithScore, QueryBundle
from llama_index.core.vector_stores.types import BasePydanticVectorStore

from prefetch_rag import PrefetchRagError
from prefetch_rag.chunk import Chunk
from prefetch_rag.engine.request import Source
from prefetch_rag.reuse.matching.retrievals import RecentRetrievals
from prefetch_rag.util.threads import in_background


class AsyncPrefetchRetriever(BaseRetriever):
    """Returns another retriever's results, and starts loading their KV.

    A query engine's postprocessors never see what the LLM fetches while it writes. Give the ones
    that enforce access rules as `node_postprocessors`: those apply to every retrieval.
    """

    def __init__(
        self,
        retriever: BaseRetriever,
        node_postprocessors: Sequence[BaseNodePostprocessor] | None = None,
    ) -> None:
        self.retriever = _checked(retriever)
        super().__init__()
        self._postprocessors = list(node_postprocessors or [])
        self._retrieved = RecentRetrievals()

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return self._announce(query_bundle, self._search(query_bundle))

    async def _aretrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        if _blocks_the_loop(self.retriever):
            # Not on the loop's executor, for whose threads an exit would wait.
            retrieve = partial(self._retrieve, query_bundle)
            return await asyncio.wrap_future(in_background(retrieve, copy_context()))
        return self._announce(query_bundle, await self._asearch(query_bundle))

    async def _asearch(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        nodes = await self.retriever.aretrieve(query_bundle)
        for postprocessor in self._postprocessors:
            nodes = await postprocessor.apostprocess_nodes(nodes, query_bundle)
        return nodes

    def _search(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        nodes = self.retriever.retrieve(query_bundle)
        for postprocessor in self._postprocessors:
            nodes = postprocessor.postprocess_nodes(nodes, query_bundle)
        return nodes

    def _announce(self, query: QueryBundle, nodes: list[NodeWithScore]) -> list[NodeWithScore]:
        self._retrieved.record(query.query_str, [as_chunk(node) for node in nodes])
        return nodes


def _blocks_the_loop(retriever: BaseRetriever) -> bool:
    """LlamaIndex's default async methods just call the sync ones; Chroma's store keeps them."""
    store = type(getattr(retriever, "_vector_store", None))
    return (
        type(retriever)._aretrieve is BaseRetriever._aretrieve
        or getattr(store, "aquery", None) is BasePydanticVectorStore.aquery
    )


def _checked(retriever: Any) -> BaseRetriever:
    if not isinstance(retriever, BaseRetriever):
        raise PrefetchRagError(
            f"retriever must be a LlamaIndex retriever, got {type(retriever).__name__}"
        )
    return retriever


def as_chunk(node: Any) -> Chunk:
    if not isinstance(node, BaseNode | NodeWithScore):
        raise PrefetchRagError(f"expected a LlamaIndex node, got {type(node).__name__}")
    inner = node.node if isinstance(node, NodeWithScore) else node
    metadata = inner.metadata | {"ref_doc_id": inner.ref_doc_id}
    return Chunk.of(node.get_content(MetadataMode.NONE), node.node_id, node, metadata)


def as_source(retriever: Any) -> Source:
    is_ours = isinstance(retriever, AsyncPrefetchRetriever)
    search = retriever._search if is_ours else _checked(retriever).retrieve
    asearch = retriever._asearch if is_ours else retriever.aretrieve

    async def chunks_of(query: str) -> list[Chunk]:
        return [as_chunk(node) for node in await asearch(QueryBundle(query))]

    return Source(
        lambda query: [as_chunk(node) for node in search(QueryBundle(query))],
        retriever._retrieved if is_ours else None,
        look_up=partial(_look_up, retriever.retriever if is_ours else retriever),
        asearch=chunks_of,
    )


def _look_up(retriever: BaseRetriever, ids: list[str]) -> list[Chunk]:
    if not isinstance(retriever, VectorIndexRetriever):
        return []
    if retriever._vector_store.stores_text:
        return list(map(as_chunk, retriever._vector_store.get_nodes(ids)))
    nodes = (retriever._docstore.get_document(id, raise_error=False) for id in ids)
    return list(map(as_chunk, filter(None, nodes)))
