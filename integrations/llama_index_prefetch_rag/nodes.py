"""LlamaIndex's nodes become chunks here, and its query bundles are copied for new queries."""

import copy
from typing import Any

from llama_index.core.schema import BaseNode, MetadataMode, NodeWithScore, QueryBundle

from prefetch_rag import PrefetchRagError
from prefetch_rag.chunk import Chunk

_OF_THE_WORDS = ("query_str", "custom_embedding_strs", "embedding")


def as_chunk(node: Any) -> Chunk:
    if not isinstance(node, BaseNode | NodeWithScore):
        raise PrefetchRagError(f"expected a LlamaIndex node, got {type(node).__name__}")
    inner = node.node if isinstance(node, NodeWithScore) else node
    metadata = inner.metadata | {"ref_doc_id": inner.ref_doc_id}
    return Chunk.of(node.get_content(MetadataMode.NONE), node.node_id, node, metadata)


def as_bundle(query: str | QueryBundle) -> QueryBundle:
    return query if isinstance(query, QueryBundle) else QueryBundle(query)


def reworded(bundle: QueryBundle, query: str) -> QueryBundle:
    """Copy a bundle for another query. A subclass keeps its own fields, such as a tenant."""
    new = copy.copy(bundle)
    new.query_str, new.custom_embedding_strs, new.embedding = query, None, None
    return new


def arguments_of(bundle: QueryBundle) -> dict[str, Any]:
    """Return what a bundle holds besides the words of its query."""
    fields = vars(bundle).items()
    return {name: it for name, it in fields if name not in _OF_THE_WORDS and it is not None}
