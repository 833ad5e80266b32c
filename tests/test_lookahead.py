"""Fetching what the chunks lack before the first token, at the default settings."""

import asyncio
import threading

import pytest
from langchain_core.runnables import RunnableLambda
from llama_index.core.retrievers import BaseRetriever
from llama_index.core.schema import NodeWithScore, TextNode

import llama_index_prefetch_rag
from langchain_prefetch_rag import AsyncPrefetchRetriever
from prefetch_rag import PrefetchConfig, collect_reports
from prefetch_rag.chunk import Chunk
from prefetch_rag.cli.lookup import answer_from
from prefetch_rag.config import Decoding
from prefetch_rag.corpus.chunking import Passage, as_task
from prefetch_rag.engine.request import Source
from prefetch_rag.util.words import names, stems
from tests.helpers import PATIENCE_S, ask, documents, rag_prompt
from tests.seams import watch_steps
from tests.tiny import stock_text, tiny_model, tiny_tokenizer

TEXTS = {
    "film": "Harbour Lights is a 1952 film that was directed by Ines Varga.",
    "director": "Ines Varga was a painter and film director. She was born in Trieste.",
    "ferry": "The Skellow Ferry takes an hour, and carries ninety cars.",
    "other": "Gannet Race is an array of tidal turbines.",
}
TWO_HOPS = "Where was the director of the film Harbour Lights born?"


def search(query):
    """The chunk that shares most words with it, and for a fetch the next one too."""
    ranked = sorted(TEXTS, key=lambda id: -len({*stems(query)} & {*stems(TEXTS[id])[:5]}))
    return documents(**{id: TEXTS[id] for id in ranked[: 1 if query.endswith("?") else 2]})


def prompt_for(question, retriever):
    found = retriever.invoke(question)
    return rag_prompt(*(each.page_content for each in found), question=question)


@pytest.fixture
def retriever():
    return AsyncPrefetchRetriever(retriever=RunnableLambda(search))


@pytest.mark.parametrize(
    ("question", "joined"),
    [
        (TWO_HOPS, "director"),
        (TWO_HOPS.lower(), "director"),
        ("Who directed the 1952 film Harbour Lights? How many cars does the ferry take?", "ferry"),
        ("Is the film Harbour Lights older than the Skellow Ferry?", "ferry"),
    ],
    ids=["a hop", "in lower case", "two questions", "two names"],
)
def test_what_is_missing_joins_before_the_first_token(make_llm, retriever, question, joined):
    model = tiny_model()
    text, report = ask(make_llm(model, retriever=retriever), prompt_for(question, retriever))
    assert [each.id for each in report.chunks] == ["film", joined]
    assert {(each.fired_at, each.needed_at) for each in report.retrievals} == {(0, 0)}
    whole = rag_prompt(TEXTS["film"], TEXTS[joined], question=question)
    assert text == stock_text(model, tiny_tokenizer(), whole, 12)


@pytest.mark.parametrize(
    "question",
    [
        "How many cars does the Skellow Ferry carry? Why?",
        "Could you help me? How many cars does the Skellow Ferry carry?",
        "How many cars does the Skellow Ferry carry? Can you put it in simple terms?",
        'The sign asks "Got ninety cars?" How many cars does the Skellow Ferry carry?',
    ],
)
def test_a_second_question_mark_joins_nothing_in_vain(make_llm, retriever, question):
    report = ask(make_llm(retriever=retriever), prompt_for(question, retriever))[1]
    assert [each.id for each in report.chunks] == ["ferry"]


@pytest.mark.parametrize("label", ["Query", "Question"])
def test_a_templates_words_are_no_part_of_the_question(make_llm, label):
    question = "How many cars does the Skellow Ferry carry?"
    llm = make_llm(retriever=RunnableLambda(search))
    llm.prebuild([TEXTS["ferry"]])
    prompt = f"{TEXTS['ferry']}\n\nUse Plain English.\n{label}: {question}\nAnswer: "
    assert ask(llm, prompt)[1].retrievals == []


def test_a_passage_of_an_index_joins_under_its_title(make_llm):
    passages = {id: Passage(Chunk.of(text, id), id.title(), id) for id, text in TEXTS.items()}
    model = tiny_model()
    engine, fetched = make_llm(model)._engine, [passages["director"].to_join()]
    engine.bind(Source(lambda _: fetched))
    decoding = Decoding(max_new_tokens=12)
    answer = answer_from(engine, TWO_HOPS, [passages["film"]], decoding, lambda _: fetched)
    whole = as_task(TWO_HOPS, [passages["film"], passages["director"]])
    assert "".join(answer.stream()) == stock_text(model, tiny_tokenizer(), whole, 12)


def test_a_question_that_its_chunk_answers_fetches_nothing(make_llm, retriever):
    prompt = prompt_for("How many cars does the Skellow Ferry carry?", retriever)
    assert ask(make_llm(retriever=retriever), prompt)[1].retrievals == []


@pytest.mark.parametrize(
    ("config", "fetches"),
    [
        ({"look_ahead": False, "entropy_threshold": 99}, False),
        ({"entropy_threshold": 99}, False),
        ({"entropy_threshold": 99, "look_ahead": True}, True),
        ({"max_retrievals": 0}, False),
        ({"mode": "off", "look_ahead": True}, False),
    ],
)
def test_the_settings_decide(make_llm, retriever, config, fetches):
    llm = make_llm(retriever=retriever, prefetch=PrefetchConfig(**config))
    assert bool(ask(llm, prompt_for(TWO_HOPS, retriever))[1].retrievals) == fetches


def test_the_fetch_runs_beside_the_prefill(make_llm, components):
    asked, stepped = threading.Event(), threading.Event()

    def slow(query):
        if query != TWO_HOPS:
            asked.set()
            assert stepped.wait(PATIENCE_S)
        return search(query)

    is_armed = []
    watch_steps(components, lambda *_: is_armed and asked.wait(PATIENCE_S) and stepped.set())
    retriever = AsyncPrefetchRetriever(retriever=RunnableLambda(slow))
    llm = make_llm(retriever=retriever, prefetch={"timeout_s": PATIENCE_S})
    is_armed.append(True)
    assert ask(llm, prompt_for(TWO_HOPS, retriever))[1].chunks[-1].id == "director"


def test_a_fetch_that_hangs_is_reported_and_the_answer_goes_on(make_llm):
    release = threading.Event()
    hanging = RunnableLambda(lambda it: search(it) if it == TWO_HOPS else release.wait(PATIENCE_S))
    retriever = AsyncPrefetchRetriever(retriever=hanging)
    llm = make_llm(retriever=retriever, prefetch={"timeout_s": 0.1})
    report = ask(llm, prompt_for(TWO_HOPS, retriever))[1]
    release.set()
    assert (report.retrievals[0].error, report.output_tokens) == ("timed out after 0.1 s", 12)


async def test_a_retriever_that_is_only_async_is_called_on_the_callers_loop(make_llm):
    loops = []

    async def only_async(query):
        loops.append(asyncio.get_running_loop())
        return search(query)

    class OnlyAsync(BaseRetriever):
        def _retrieve(self, query_bundle):
            raise NotImplementedError

        async def _aretrieve(self, query_bundle):
            found = await only_async(query_bundle.query_str)
            return [NodeWithScore(node=TextNode(id_=it.id, text=it.page_content)) for it in found]

    prompt = rag_prompt(TEXTS["film"], question=TWO_HOPS)
    ours = AsyncPrefetchRetriever(retriever=RunnableLambda(only_async))
    theirs = llama_index_prefetch_rag.AsyncPrefetchRetriever(OnlyAsync())
    kind = llama_index_prefetch_rag.PredictivePrefetchLLM
    await ours.ainvoke(TWO_HOPS), await theirs.aretrieve(TWO_HOPS)
    with collect_reports() as reports:
        await make_llm(retriever=ours).ainvoke(prompt)
        await make_llm(retriever=theirs, kind=kind).acomplete(prompt)
        assert set(loops) == {asyncio.get_running_loop()}
        make_llm(retriever=ours).invoke(prompt)  # that blocks this loop, so it must get another
    assert [report.chunks[-1].id for report in reports] == ["director"] * 3


@pytest.mark.parametrize(
    ("sentence", "found"),
    [
        ("The Duke of York met J. R. Hale, of Leeds.", ["Duke of York", "J. R. Hale", "Leeds"]),
        ("It is Émile de la Tour's, by Anne-Marie.", ["Émile de la Tour", "Anne-Marie"]),
        ("Who wrote it?", []),
    ],
)
def test_names_are_runs_of_capitals(sentence, found):
    assert [sentence[at] for at in names(sentence)] == found
