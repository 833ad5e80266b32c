"""The engines that LlamaIndex's users build."""

import chromadb
import pytest
from llama_index.core import Document, MockEmbedding, PromptTemplate, Settings, VectorStoreIndex
from llama_index.core.callbacks import CallbackManager, TokenCountingHandler
from llama_index.core.chat_engine import CondensePlusContextChatEngine, ContextChatEngine
from llama_index.core.ingestion import IngestionPipeline
from llama_index.core.instrumentation import get_dispatcher
from llama_index.core.instrumentation.event_handlers import BaseEventHandler
from llama_index.core.llms import ChatMessage, MockLLM
from llama_index.core.node_parser import SentenceSplitter
from llama_index.core.postprocessor import LongContextReorder
from llama_index.core.prompts import ChatPromptTemplate
from llama_index.core.query_engine import CitationQueryEngine, RetrieverQueryEngine
from llama_index.core.retrievers import BaseRetriever
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.vector_stores.chroma import ChromaVectorStore

from llama_index_prefetch_rag import (
    AsyncPrefetchRetriever,
    PrebuildKV,
    PredictivePrefetchLLM,
    PrefetchEvent,
)
from prefetch_rag import ContextWindowError, PrefetchConfig, collect_reports
from prefetch_rag.prefetch.fetch import IS_FETCHING
from tests.helpers import COUNTABLE, SMALL_MODEL, entries
from tests.tiny import END, ROWS, A, B, Steps, ids_of, tiny_model, tiny_tokenizer

QUESTION = "What was Verrin Tidal Power's total revenue in 2024?"
ONCE = PrefetchConfig(entropy_threshold=0, max_retrievals=1, timeout_s=30)


@pytest.fixture(autouse=True)
def own_settings(monkeypatch):
    for name in ("_llm", "_prompt_helper", "_chat_prompt_helper", "_callback_manager"):
        monkeypatch.setattr(Settings, name, None)
    monkeypatch.setattr("llama_index.core.global_tokenizer", None)


@pytest.fixture
def make(make_llm):
    return lambda *model, **options: make_llm(*model, kind=PredictivePrefetchLLM, **options)


def chatting(mode):
    def run(index, _):
        engine = index.as_chat_engine(mode, similarity_top_k=3)
        history = [ChatMessage("Hello"), ChatMessage("Hello there.", role="assistant")]
        return engine.chat(QUESTION, history)

    return run


def querying(**options):
    return lambda index, _: index.as_query_engine(similarity_top_k=3, **options).query(QUESTION)


def citing(size):
    return lambda index, retriever: CitationQueryEngine.from_args(
        index, retriever=retriever, citation_chunk_size=size
    ).query(QUESTION)


PIPELINES = {
    **{mode: querying(response_mode=mode) for mode in ("compact", "refine", "tree_summarize")},
    "postprocessed": querying(node_postprocessors=[LongContextReorder()]),
    **{mode: chatting(mode) for mode in ("context", "condense_plus_context", "condense_question")},
    "citation": citing(512),
    "citation that splits": citing(100),
}


@pytest.mark.parametrize("pipeline", PIPELINES.values(), ids=PIPELINES)
def test_nearly_all_chunk_tokens_are_reused(llama_index, real_llm, corpus, pipeline):
    retriever = AsyncPrefetchRetriever(retriever=llama_index.as_retriever(similarity_top_k=3))
    llm = Settings.llm = PredictivePrefetchLLM(
        model=SMALL_MODEL, retriever=retriever, store=real_llm.store, **COUNTABLE
    )
    with collect_reports() as reports:
        response = pipeline(llama_index, retriever)
    ids = {node.metadata["file"] for node in response.source_nodes}
    chunks = [(chunk.id, chunk.hit) for report in reports for chunk in report.chunks]
    assert sorted(chunks) == [(id, True) for id in sorted(ids)]
    tokens = sum(len(llm.tokenize(each.page_content)) for each in corpus if each.id in ids)
    assert sum(report.reused_tokens for report in reports) > 0.93 * tokens > 0


class FindsMoreLater(BaseRetriever):
    def _retrieve(self, query_bundle):
        id, text = ("b", B) if IS_FETCHING.get() else ("a", A)
        return [NodeWithScore(node=TextNode(id_=id, text=text), score=1)]


@pytest.fixture
def fetching(make):
    retriever = AsyncPrefetchRetriever(retriever=FindsMoreLater())
    return make(retriever=retriever, prefetch=ONCE.model_copy(update={"mode": "sync"}))


async def test_nodes_that_joined_are_among_the_sources(fetching):
    retriever, llm = fetching.retriever, fetching
    whole = RetrieverQueryEngine.from_args(retriever, llm=llm)
    streaming = RetrieverQueryEngine.from_args(retriever, llm=llm, streaming=True)
    responses = [whole.query(QUESTION), await whole.aquery(QUESTION)]
    responses += [streaming.query(QUESTION).get_response()]
    responses += [await (await streaming.aquery(QUESTION)).get_response()]
    for kind in (ContextChatEngine, CondensePlusContextChatEngine):
        engine = kind.from_defaults(retriever, llm=llm)
        responses += [engine.chat(QUESTION, []), await engine.achat(QUESTION, [])]
        responses += [engine.stream_chat(QUESTION, [])]
        assert list(responses[-1].response_gen)
        responses += [await engine.astream_chat(QUESTION, [])]
        assert [each async for each in responses[-1].async_response_gen()]
    responses += [RetrieverQueryEngine.from_args(retriever, llm=MockLLM()).query(QUESTION)]
    sources = [[node.node_id for node in each.source_nodes] for each in responses]
    assert sources == [["a", "b"]] * 12 + [["a"]]


def test_instrumentation_sees_misses_prefetches_and_joins(fetching, monkeypatch):
    events = []

    class Recorder(BaseEventHandler):
        def handle(self, event, **_):
            events.append(event)

    monkeypatch.setattr(get_dispatcher(), "event_handlers", [Recorder()])
    RetrieverQueryEngine.from_args(fetching.retriever, llm=fetching).query(QUESTION)
    ours = [each.kind for each in events if isinstance(each, PrefetchEvent)]
    assert ours == ["miss", "prefetch", "miss", "join"]
    assert {"LLMChatStartEvent", "LLMChatEndEvent"} <= {each.class_name() for each in events}


def test_token_counts_and_the_window_are_the_models(make):
    counter = TokenCountingHandler()
    llm = make(callback_manager=CallbackManager([counter]))
    llm.chat([ChatMessage(A)])
    assert (counter.prompt_llm_token_count, counter.completion_llm_token_count) == (
        len(ids_of(A)) + 3,
        12,
    )
    assert (llm.metadata.context_window, make(context_window=99).metadata.context_window) == (
        2048,
        99,
    )

    nodes = [TextNode(text=row["text"]) for row in ROWS[:12]]
    index = VectorStoreIndex(nodes, embed_model=MockEmbedding(embed_dim=2))
    Settings.tokenizer = str.split  # which counts too few, as its default may
    with pytest.raises(ContextWindowError, match=r"Settings\.tokenizer = llm\.tokenize"):
        index.as_query_engine(llm, similarity_top_k=12).query(QUESTION)
    Settings.tokenizer = llm.tokenize
    assert str(index.as_query_engine(llm, similarity_top_k=12).query(QUESTION))


def test_the_users_own_prompt_writers_are_used_and_text_stays_text(make):
    model = tiny_model()
    steps = Steps(model)

    def prompt_of(call, **options):
        llm = make(model, max_new_tokens=1, reuse="off", **options)
        steps.start()
        call(llm)
        return tiny_tokenizer().decode(steps.inputs[0]), steps.inputs[0].count(END)

    own = {
        "messages_to_prompt": lambda turns: f"[{turns[-1].content}]<|end|>",
        "completion_to_prompt": lambda text: f"({text})<|end|>",
    }
    assert prompt_of(lambda it: it.chat([ChatMessage("<|end|>")]), **own) == ("[<|end|>]<|end|>", 1)
    assert prompt_of(lambda it: it.complete("<|end|>"), **own) == ("(<|end|>)<|end|>", 1)
    assert prompt_of(lambda it: it.complete("x"), system_prompt="Be brief.")[0] == (
        "<|system|>Be brief.<|end|><|user|>x<|end|><|assistant|>"
    )
    chat = ChatPromptTemplate([ChatMessage("x")])
    for call, options, expected in [
        (lambda it: it.complete("x"), {"query_wrapper_prompt": "{query_str}<|end|>"}, "x<|end|>"),
        (lambda it: it.predict(PromptTemplate("x")), {"completion_to_prompt": str.upper}, "X"),
        (lambda it: it.complete("x"), {"is_chat_model": False}, "x"),
        (lambda it: it.predict(chat), {"is_chat_model": False}, "<|user|>x<|end|><|assistant|>"),
    ]:
        assert prompt_of(call, **options) == (expected, expected.count("<|end|>"))


async def test_a_pipeline_prebuilds_and_its_cache_does_not_hide_what_was_deleted(make, store):
    llm, splitter = make(), SentenceSplitter(chunk_size=100, chunk_overlap=0)
    pipeline = IngestionPipeline(transformations=[splitter, PrebuildKV(llm=llm)])
    documents = [Document(text=ROWS[0]["text"])]
    for _ in range(2):
        nodes = pipeline.run(documents=documents)
        assert len(entries(store)) == len(nodes) > 1
    assert llm.forget([nodes[0].node_id]) == 1
    await pipeline.arun(documents=documents)
    assert len(entries(store)) == len(nodes)


def test_one_call_prebuilds_an_index_or_its_store(make, tmp_path):
    llm, embedding = make(), MockEmbedding(embed_dim=2)
    chroma = ChromaVectorStore(chromadb.PersistentClient(tmp_path).create_collection("docs"))
    index = VectorStoreIndex.from_vector_store(chroma, embedding)
    index.insert_nodes([TextNode(id_="a", text=A, metadata={"page": 1})])
    assert llm.prebuild(index).built == llm.prebuild(chroma).already_stored == 1
    in_memory = VectorStoreIndex([TextNode(text=A), TextNode(text=B)], embed_model=embedding)
    assert (llm.prebuild(in_memory).built, llm.forget(["a"])) == (1, 1)
