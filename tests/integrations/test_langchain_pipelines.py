"""The pipelines that LangChain's users build, with the real small model and Chroma."""

import pytest
from langchain_classic.chains import RetrievalQA, create_history_aware_retriever
from langchain_classic.chains.combine_documents import create_stuff_documents_chain
from langchain_classic.chains.retrieval import create_retrieval_chain
from langchain_classic.retrievers import ContextualCompressionRetriever, EnsembleRetriever
from langchain_core.documents import BaseDocumentCompressor
from langchain_core.messages import AIMessage
from langchain_core.prompts import ChatPromptTemplate, PromptTemplate
from langchain_core.runnables import RunnablePassthrough
from langchain_core.tools import create_retriever_tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

from benchmarks.pipeline import CONTEXT_FIRST, join
from langchain_prefetch_rag import (
    AsyncPrefetchRetriever,
    PredictivePrefetchLLM,
    PredictivePrefetchTextLLM,
)
from prefetch_rag import collect_reports
from tests.helpers import COUNTABLE, SMALL_MODEL

QUESTION = "What was Verrin Tidal Power's total revenue in 2024?"
WITH_HISTORY = ChatPromptTemplate(
    [("system", "Answer from this:\n\n{context}"), ("placeholder", "{chat_history}"), "{input}"]
)


class KeepTheLastTwo(BaseDocumentCompressor):
    def compress_documents(self, documents, query, callbacks=None):
        return documents[:0:-1]


def lcel(retriever, llm, prompt=CONTEXT_FIRST, to_text=join):
    inputs = {"context": retriever | to_text, "question": RunnablePassthrough()}
    (inputs | prompt | llm).invoke(QUESTION)
    return retriever.invoke(QUESTION)


def retrieval_chain(retriever, llm, **more):
    chain = create_retrieval_chain(retriever, create_stuff_documents_chain(llm, WITH_HISTORY))
    return chain.invoke({"input": QUESTION, **more})["context"]


def with_history(retriever, llm):
    reword = ChatPromptTemplate([("placeholder", "{chat_history}"), "Reword this: {input}"])
    history = [("user", "Hello"), ("assistant", "Hello. How can I help?")]
    aware = create_history_aware_retriever(llm, retriever, reword)
    return retrieval_chain(aware, llm, chat_history=history)


def retrieval_qa(retriever, llm):
    chain = RetrievalQA.from_chain_type(llm, retriever=retriever, return_source_documents=True)
    return chain.invoke(QUESTION)["source_documents"]


def graph(retriever, llm):
    call = {"name": "search", "args": {"query": QUESTION}, "id": "1"}
    builder = StateGraph(MessagesState).add_sequence(
        [
            ("plan", lambda _: {"messages": AIMessage("", tool_calls=[call])}),
            ("search", ToolNode([create_retriever_tool(retriever, "search", "The documents.")])),
            ("answer", lambda state: {"messages": llm.invoke(state["messages"])}),
        ]
    )
    builder.add_edge(START, "plan").compile().invoke({"messages": [("user", QUESTION)]})
    return retriever.invoke(QUESTION)


def reranked(retriever, llm):
    compressor = KeepTheLastTwo()
    outer = ContextualCompressionRetriever(base_retriever=retriever, base_compressor=compressor)
    return lcel(outer, llm)


def ensemble(retriever, llm):
    varied = retriever.retriever.vectorstore.as_retriever(search_type="mmr", search_kwargs={"k": 2})
    return lcel(EnsembleRetriever(retrievers=[retriever, varied]), llm)


def documents_unjoined(retriever, llm):
    return lcel(retriever, llm, to_text=RunnablePassthrough())


def mustache(retriever, llm):
    template = PromptTemplate.from_template("{{context}} {{question}}", template_format="mustache")
    return lcel(retriever, llm, template)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    ("pipeline", "kind"),
    [
        *(
            (each, PredictivePrefetchLLM)
            for each in (retrieval_chain, with_history, retrieval_qa, graph, reranked, ensemble)
        ),
        (documents_unjoined, PredictivePrefetchLLM),
        (mustache, PredictivePrefetchTextLLM),
        (retrieval_qa, PredictivePrefetchTextLLM),
    ],
)
def test_nearly_all_chunk_tokens_are_reused(chroma, real_llm, pipeline, kind):
    retriever = AsyncPrefetchRetriever(retriever=chroma.as_retriever(), k=3)
    llm = kind(model=SMALL_MODEL, retriever=retriever, store=real_llm.store, **COUNTABLE)
    with collect_reports() as reports:
        used = pipeline(retriever, llm)
    assert [(it.id, it.hit) for it in reports[-1].chunks] == [(it.id, True) for it in used]
    assert reports[-1].reused_tokens / sum(llm.get_num_tokens(d.page_content) for d in used) > 0.95
