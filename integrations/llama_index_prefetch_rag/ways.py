"""An answer may fetch through an engine's own retrieval, or through the LLM's retriever."""

import re
import threading
from contextvars import copy_context
from functools import partial
from typing import Any

from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.chat_engine import CondensePlusContextChatEngine, ContextChatEngine
from llama_index.core.llms.structured_llm import StructuredLLM
from llama_index.core.prompts import (
    ChatPromptTemplate,
    PromptTemplate,
    RichPromptTemplate,
    SelectorPromptTemplate,
)
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.retrievers import (
    AutoMergingRetriever,
    SummaryIndexRetriever,
    VectorIndexRetriever,
)
from llama_index.core.schema import NodeWithScore, QueryBundle

from llama_index_prefetch_rag.nodes import as_bundle, as_chunk, reworded
from llama_index_prefetch_rag.retriever import AsyncPrefetchRetriever, checked
from prefetch_rag.chunk import Chunk
from prefetch_rag.engine.request import Way
from prefetch_rag.plugin.base import PluginBase
from prefetch_rag.plugin.runs import Retrieval
from prefetch_rag.plugin.ways import Given

# These engines hand their synthesizer what their retriever and postprocessors gave, as it is.
_PLAIN_ENGINES = (RetrieverQueryEngine, ContextChatEngine, CondensePlusContextChatEngine)
# A subclass may override these, because a fetch goes through them too.
_REPLAYED = {"__init__", "retrieve", "aretrieve", "_get_nodes", "_aget_nodes"}
_BARE_CONTEXT = re.compile(r"{{\s*context_(?:str|msg)\s*}}")
_MAY_CHANGE_CONTEXT = re.compile(r"context_(?:str|msg)|{%-?\s*(?:filter|set|macro)\b")


def as_given(retriever: Any) -> Given:
    if isinstance(retriever, AsyncPrefetchRetriever):
        inner = retriever.retriever
        holder = (
            inner if isinstance(inner, AutoMergingRetriever) else getattr(inner, "_index", None)
        )
        return Given(retriever, retriever.state, partial(_look_up, inner), holder=holder)
    return Given(retriever, None, partial(_look_up, checked(retriever)))


def _look_up(retriever: BaseRetriever, ids: list[str]) -> list[Chunk]:
    if not isinstance(retriever, VectorIndexRetriever):
        return []
    if retriever._vector_store.stores_text:
        return list(map(as_chunk, retriever._vector_store.get_nodes(ids)))
    nodes = (retriever._docstore.get_document(id, raise_error=False) for id in ids)
    return list(map(as_chunk, filter(None, nodes)))


def way_through(retriever: BaseRetriever, retrieval: Retrieval | None) -> Way:
    bundle = retrieval.request if retrieval else QueryBundle("")

    def search(query: str) -> list[Chunk]:
        return list(map(as_chunk, retriever.retrieve(reworded(bundle, query))))

    async def asearch(query: str) -> list[Chunk]:
        return list(map(as_chunk, await retriever.aretrieve(reworded(bundle, query))))

    return Way(search, asearch)


def way_of_engine(
    engine: Any, copied: Any, arguments: dict[str, Any], is_async: bool
) -> Way | None:
    """Return the way of the nodes that an engine is handing its synthesizer, if we see it all.

    It goes through `copied`, which is a snapshot from before the retrieval, if there is one.
    """
    if not _is_plain(engine):
        return None
    nodes = arguments["nodes"]
    replay = _Replay(copied or engine, as_bundle(arguments["query"]), nodes)
    search, asearch = (None, replay.asearch) if is_async else (replay.search, None)
    return Way(search, asearch, id(engine._retriever), list(map(as_chunk, nodes)), copy_context())


def _is_plain(engine: Any) -> bool:
    if not (base := next((it for it in _PLAIN_ENGINES if isinstance(engine, it)), None)):
        return False
    own = [engine, *(each for each in type(engine).__mro__ if each not in base.__mro__)]
    methods = {name for name in dir(base) if callable(getattr(base, name, None))}
    is_overridden = any(methods.intersection(vars(each)) - _REPLAYED for each in own)
    # A summary index returns all its nodes for any query. Evaluators are built on one.
    return not is_overridden and not isinstance(engine._retriever, SummaryIndexRetriever)


def writes_plainly(synthesizer: Any) -> bool:
    """Say whether the context reaches our LLM as it is. Code of the user's own may redact it."""
    llm = synthesizer._llm.llm if type(synthesizer._llm) is StructuredLLM else synthesizer._llm
    is_stock = type(synthesizer).__module__.startswith("llama_index.core.")
    templates = synthesizer.get_prompts().values()
    return is_stock and isinstance(llm, PluginBase) and all(map(_is_plain_template, templates))


def _is_plain_template(template: Any) -> bool:
    if template.function_mappings:
        return False
    if type(template) is SelectorPromptTemplate:
        choices = [template.default_template, *(it for _, it in template.conditionals or ())]
        return all(map(_is_plain_template, choices))
    if type(template) is RichPromptTemplate:
        rest = _BARE_CONTEXT.sub("", template.template_str)
        return not (template.template_var_mappings or _MAY_CHANGE_CONTEXT.search(rest))
    return type(template) in (PromptTemplate, ChatPromptTemplate)


class _Replay:
    """This repeats an engine's retrieval, with its postprocessors, for other queries.

    A postprocessor that keeps the best few also limits what is added: the new nodes are put
    through it together with those before, and only as many join as it leaves room for.
    """

    def __init__(self, engine: Any, bundle: QueryBundle, nodes: list[NodeWithScore]) -> None:
        self._engine, self._bundle = engine, bundle
        self._held = {each.node_id: each for each in nodes}
        self._lock = threading.Lock()

    def search(self, query: str) -> list[Chunk]:
        if isinstance(self._engine, RetrieverQueryEngine):
            found = self._engine.retrieve(reworded(self._bundle, query))
        else:
            found = self._engine._get_nodes(query)
        kept = self._together_with(found)
        for postprocessor in self._postprocessors(kept):
            kept = postprocessor.postprocess_nodes(kept, self._bundle)
        return self._admit(found, len(kept))

    async def asearch(self, query: str) -> list[Chunk]:
        if isinstance(self._engine, RetrieverQueryEngine):
            found = await self._engine.aretrieve(reworded(self._bundle, query))
        else:
            found = await self._engine._aget_nodes(query)
        kept = self._together_with(found)
        for postprocessor in self._postprocessors(kept):
            kept = await postprocessor.apostprocess_nodes(kept, self._bundle)
        return self._admit(found, len(kept))

    def _together_with(self, found: list[NodeWithScore]) -> list[NodeWithScore]:
        """Return copies of the held and the found nodes, as a postprocessor may change them."""
        nodes = {each.node_id: each for each in found} | self._held
        return [each.model_copy(deep=True) for each in nodes.values()]

    def _postprocessors(self, nodes: list[NodeWithScore]) -> list[Any]:
        inner = getattr(self._engine._retriever, "_postprocessors", [])
        return [*inner, *self._engine._node_postprocessors] if len(nodes) > len(self._held) else []

    def _admit(self, found: list[NodeWithScore], room: int) -> list[Chunk]:
        with self._lock:
            for node in found:
                if len(self._held) < room:
                    self._held.setdefault(node.node_id, node)
            return [as_chunk(node) for node in found if node.node_id in self._held]
