"""A snapshot of an engine or a retriever may be called later, and on another thread.

Code of the user's own may read an access rule from its thread, or from a variable that the next
request changes. LlamaIndex's classes read only their own attributes, so a copy of those is enough.
"""

from collections.abc import Iterable
from copy import copy
from typing import Any, TypeVar, cast

from llama_index.core.base.base_query_engine import BaseQueryEngine
from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.base.embeddings.base import BaseEmbedding
from llama_index.core.chat_engine.types import BaseChatEngine
from llama_index.core.graph_stores.types import PropertyGraphStore
from llama_index.core.indices.base import BaseIndex
from llama_index.core.llms import LLM
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.utilities.sql_wrapper import SQLDatabase
from llama_index.core.vector_stores.types import BasePydanticVectorStore, MetadataFilters

T = TypeVar("T")

_STEPS = (
    BaseQueryEngine,
    BaseChatEngine,
    BaseRetriever,
    BaseNodePostprocessor,
    BasePydanticVectorStore,
)
# Another store's connection may belong to a thread, or may be opened or closed by a copy.
_STORES = ("ChromaVectorStore", "SimpleVectorStore")
# LlamaIndex takes any object with one of these as a retriever, a postprocessor or a vector store.
_STEP_MARKS = ("retrieve", "aretrieve", "postprocess_nodes", "apostprocess_nodes", "stores_text")
_SCALARS = {str, int, float, bool, type(None)}
# A larger container must hold only data, and is copied without its items.
MAX_ITEMS = 1000
MAX_DEPTH = 16


class _OwnCodeError(Exception):
    pass


def snapshot(step: T) -> T | None:
    """Copy an engine or a retriever with its filters, or return `None` if it runs other code."""
    try:
        return cast(T, _copied(step, MAX_DEPTH))
    except _OwnCodeError:
        return None


def is_stock(code: Any) -> bool:
    """Say whether a class or a function comes from LlamaIndex or from this plugin."""
    package = str(getattr(code, "__module__", "")).partition(".")[0]
    return package in ("llama_index", __package__)


def _copied(value: Any, depth: int) -> Any:
    if (kind := type(value)) in _SCALARS:
        return value
    if not depth or _is_own_code(value):
        raise _OwnCodeError
    if isinstance(value, MetadataFilters):
        return value.model_copy(deep=True)
    if kind in (list, tuple, set, dict):
        return _copied_container(copy(value), depth - 1)
    if isinstance(value, _STEPS):
        value = copy(value)
        for fields in (vars(value), getattr(value, "__pydantic_private__", None) or {}):
            fields.update({name: _copied(each, depth - 1) for name, each in fields.items()})
    return value


def _copied_container(value: Any, depth: int) -> Any:
    items: Iterable[Any] = value.values() if isinstance(value, dict) else value
    if _SCALARS.issuperset(map(type, items)):
        return value
    if len(value) > MAX_ITEMS:
        samples = dict(zip(map(type, items), items, strict=True)).values()
        if any(isinstance(each, _STEPS) or _is_own_code(each) for each in samples):
            raise _OwnCodeError
        return value
    copies = (_copied(each, depth) for each in items)
    return dict(zip(value, copies, strict=True)) if isinstance(value, dict) else type(value)(copies)


def _is_own_code(value: Any) -> bool:
    """Say whether a value is a function, a subclass or a store whose behaviour we do not know."""
    is_model = any(each.__module__ == "torch.nn.modules.module" for each in type(value).__mro__)
    if is_model or isinstance(value, BaseEmbedding | LLM):  # These only rank what is allowed.
        return False
    if isinstance(value, BasePydanticVectorStore) and type(value).__name__ not in _STORES:
        return True
    if isinstance(value, SQLDatabase | PropertyGraphStore) or hasattr(value, "upsert_triplet"):
        return True  # A database or a graph store may apply a rule of its thread's session.
    if callable(value):
        return not is_stock(value)
    if is_stock(kind := type(value)):
        # Some retrievers hold only an index, and take its store when they are called.
        return isinstance(value, BaseIndex) and _is_own_code(getattr(value, "_vector_store", None))
    is_step = any(hasattr(value, each) for each in _STEP_MARKS)
    is_bm25 = kind.__module__.partition(".")[0] == "bm25s"  # `BM25Retriever` keeps its scores so.
    return (is_step and not is_bm25) or any(map(is_stock, kind.__mro__))
