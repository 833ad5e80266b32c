"""Looking ahead: the retriever fetches what its first results lack."""

import asyncio
import subprocess
import sys
import threading
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda
from llama_index.core.retrievers import BaseRetriever
from llama_index.core.schema import NodeWithScore, TextNode

import llama_index_prefetch_rag
from langchain_prefetch_rag import AsyncPrefetchRetriever
from prefetch_rag import collect_reports
from prefetch_rag.chunk import Chunk
from prefetch_rag.cli.lookup import answer_from
from prefetch_rag.config import Decoding
from prefetch_rag.corpus.chunking import Passage, as_task
from prefetch_rag.corpus.locating import locate
from prefetch_rag.prefetch.ahead import LookAhead
from prefetch_rag.prefetch.fetch import IS_FETCHING
from prefetch_rag.util.words import FUNCTION_WORDS, names, search_terms, stems
from tests.helpers import PATIENCE_S, documents, rag_prompt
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


def ids(found):
    return [each.id for each in found]


def chain_of(retriever, llm):
    def prompt(question):
        found = retriever.invoke(question)
        return rag_prompt(*(each.page_content for each in found), question=question)

    return RunnableLambda(prompt) | llm


@pytest.fixture
def retriever():
    return AsyncPrefetchRetriever(retriever=RunnableLambda(search), look_ahead=True)


class Nodes(BaseRetriever):
    def _retrieve(self, query_bundle):
        found = search(query_bundle.query_str)
        return [NodeWithScore(node=TextNode(id_=it.id, text=it.page_content)) for it in found]


@pytest.mark.parametrize(
    ("question", "added"),
    [
        (TWO_HOPS, "director"),
        (TWO_HOPS.lower(), "director"),
        ("Who directed the 1952 film Harbour Lights? How many cars does the ferry take?", "ferry"),
    ],
    ids=["a hop", "in lower case", "two questions"],
)
async def test_what_is_missing_is_returned_behind_the_first_results(retriever, question, added):
    theirs = llama_index_prefetch_rag.AsyncPrefetchRetriever(Nodes(), look_ahead=True)
    found = [ids(retriever.invoke(question)), ids(await retriever.ainvoke(question))]
    for nodes in (theirs.retrieve(question), await theirs.aretrieve(question)):
        found.append([each.node_id for each in nodes])
    assert found == [["film", added]] * 4


@pytest.mark.parametrize("at_once", [1, 8], ids=["a Mac", "elsewhere"])
@pytest.mark.parametrize("is_async", [False, True])
async def test_a_mac_gets_one_query_at_a_time(monkeypatch, at_once, is_async):
    monkeypatch.setattr("prefetch_rag.prefetch.ahead.AT_ONCE", at_once)
    meeting, met = threading.Barrier(2), []

    def find(query):
        with suppress(threading.BrokenBarrierError):
            met.append(meeting.wait(0.3 if at_once == 1 else PATIENCE_S))
        return [Chunk.of(TEXTS["other"])]

    question = "How many cars does the ferry take? Where was Ines Varga born?"
    ahead, first = LookAhead(), [Chunk.of(TEXTS["other"])]
    if is_async:
        found = await ahead.arun(question, first, lambda it: asyncio.to_thread(find, it))
    else:
        found = ahead.run(question, first, find)
    assert (len(found.fetches), len(met)) == (2, 0 if at_once == 1 else 2)


def test_the_other_subject_of_a_comparison_is_added(retriever):
    found = ids(retriever.invoke("is the film harbour lights older than the skellow ferry?"))
    assert found[0] == "film" and "ferry" in found and "other" not in found


def by_keywords(texts):
    """Return a retriever of the one text, or for a fetch the two, that have most of the terms."""

    def search(query):
        asked = set(search_terms(query)) - FUNCTION_WORDS
        ranked = sorted(texts, key=lambda it: -len(asked.intersection(search_terms(it))))
        return [Document(each) for each in ranked[: 1 + IS_FETCHING.get()]]

    return AsyncPrefetchRetriever(retriever=RunnableLambda(search), look_ahead=True)


CHAINS = {
    "chunks in lower case": (TWO_HOPS.lower(), TEXTS["film"].lower(), TEXTS["director"].lower()),
    "no subject at the start": (
        "which floor does the owner of the invoice export service sit on?",
        "Since March, the invoice export service has been owned by Priya Raman.",
        "After the move, desks changed, and Priya Raman went up to floor 7.",
    ),
    "Chinese": (
        "电影海港之光的导演出生在哪里\uff1f",
        "海港之光是1952年的一部电影\uff0c由瓦尔加导演。",
        "瓦尔加是一位画家\uff0c她出生在里雅斯特。",
    ),
    "German": (
        "Wo wurde die Regisseurin des Films Hafenlichter geboren?",
        "Hafenlichter ist ein Film der Regisseurin Ines Varga aus dem Jahr 1952.",
        "Ines Varga war Malerin und wurde in Triest geboren.",
    ),
    "three hops": (
        "What is the population of the birthplace of the director of the film Harbour Lights?",
        TEXTS["film"],
        "Ines Varga was a film director. Her birthplace was Halden Cross.",
        "Halden Cross is a town with a population of 4,100.",
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_is_followed_in_any_script_and_kind_of_text(name):
    question, *chain = CHAINS[name]
    others = [TEXTS["ferry"], TEXTS["other"], "渡轮每天运送九十辆汽车。"]
    found = by_keywords([*chain, *others]).invoke(question)
    assert sorted(each.page_content for each in found) == sorted(chain)


@settings(max_examples=50, derandomize=True)
@given(st.text(max_size=80), st.lists(st.text(max_size=80), max_size=4), st.integers(1, 5))
def test_any_text_keeps_the_first_result_and_stays_within_k(words, texts, k):
    question, first = f"{TWO_HOPS} {words}", [Chunk.of(it) for it in (TEXTS["film"], *texts)][:k]
    more = [Chunk.of(each) for each in (*texts, *TEXTS.values())]
    found = LookAhead().run(question, first, lambda _: more, k)
    assert found.chunks[0] == first[0] and len(first) <= len(found.chunks) <= k
    assert len(found.fetches) <= 4


def test_the_model_reads_what_was_added_and_the_report_lists_the_fetch(make_llm):
    model, retriever = tiny_model(), AsyncPrefetchRetriever(retriever=RunnableLambda(search))
    with collect_reports() as reports:
        text = chain_of(retriever, make_llm(model, retriever=retriever)).invoke(TWO_HOPS).text
    whole = rag_prompt(TEXTS["film"], TEXTS["director"], question=TWO_HOPS)
    assert text == stock_text(model, tiny_tokenizer(), whole, 12)
    assert [(it.query, it.chunk_ids) for it in reports[0].retrievals] == [
        ("Ines Varga director film born Ines Varga", ["director"])
    ]


@pytest.mark.parametrize(
    "question",
    [
        "How many cars does the Skellow Ferry carry? Why?",
        "Could you help me? How many cars does the Skellow Ferry carry?",
        "How many cars does the Skellow Ferry carry? Can you put it in simple terms?",
        'The sign asks "Got ninety cars?" How many cars does the Skellow Ferry carry?',
    ],
)
def test_a_second_question_mark_adds_nothing_in_vain(retriever, question):
    assert ids(retriever.invoke(question)) == ["ferry"]


def test_a_question_that_its_chunk_answers_fetches_nothing():
    asked = []
    inner = RunnableLambda(lambda query: asked.append(query) or search(query))
    question = "How many cars does the Skellow Ferry carry?"
    AsyncPrefetchRetriever(retriever=inner, look_ahead=True).invoke(question)
    assert asked == [question]


@pytest.mark.parametrize(
    ("k", "kept"),
    [(1, ["film"]), (2, ["film", "director"]), (3, ["film", "other", "director"])],
)
def test_within_k_a_needed_chunk_takes_the_place_of_a_spare_one(k, kept):
    first = documents(film=TEXTS["film"], other=TEXTS["other"])
    inner = RunnableLambda(lambda query: first if query == TWO_HOPS else search(query))
    assert (
        ids(AsyncPrefetchRetriever(retriever=inner, look_ahead=True).invoke(TWO_HOPS, k=k)) == kept
    )


def test_a_passage_of_an_index_is_added_under_its_title(make_llm):
    passages = {id: Passage(Chunk.of(text, id), id.title(), id) for id, text in TEXTS.items()}
    model = tiny_model()
    located = locate(TWO_HOPS, [passages["film"]], lambda _: [passages["director"].to_join()])
    answer = answer_from(make_llm(model)._engine, TWO_HOPS, located, Decoding(max_new_tokens=12))
    whole = as_task(TWO_HOPS, [passages["film"], passages["director"]])
    assert "".join(answer.stream()) == stock_text(model, tiny_tokenizer(), whole, 12)


@pytest.mark.parametrize(
    ("look_ahead", "config", "looks"),
    [
        (None, None, False),
        (None, {}, True),
        (None, {"need_rate": 20, "entropy_threshold": 99}, True),
        (None, {"look_ahead": False}, False),
        (None, {"max_retrievals": 0}, False),
        (None, {"mode": "off"}, False),
        (True, {"mode": "off"}, True),
        (False, {}, False),
    ],
)
def test_the_settings_decide(make_llm, look_ahead, config, looks):
    retriever = AsyncPrefetchRetriever(retriever=RunnableLambda(search), look_ahead=look_ahead)
    if config is not None:
        make_llm(retriever=retriever, prefetch=config)
    assert ("director" in ids(retriever.invoke(TWO_HOPS))) == looks


@pytest.mark.parametrize("is_async", [False, True])
async def test_the_gaps_are_fetched_in_parallel(make_llm, is_async):
    parts = ["How many cars does the ferry take?", "What kind of turbines has Gannet Race?"]
    question, both = " ".join(["Who directed Harbour Lights?", *parts]), threading.Barrier(2)

    def waiting(query):
        if query in parts:
            both.wait(PATIENCE_S)
        return documents(film=TEXTS["film"]) if query == question else search(query)

    retriever = AsyncPrefetchRetriever(retriever=RunnableLambda(waiting))
    make_llm(retriever=retriever, prefetch={} if is_async else {"timeout_s": PATIENCE_S})
    found = await retriever.ainvoke(question) if is_async else retriever.invoke(question)
    assert sorted(ids(found)) == ["ferry", "film", "other"]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("error", ["timed out after 0.1 s", "no route"])
async def test_a_fetch_that_fails_is_reported_and_the_answer_goes_on(
    make_llm, caplog, is_async, error
):
    release = threading.Event()

    def failing(query):
        if query != TWO_HOPS and (error == "no route" or release.wait(PATIENCE_S)):
            raise OSError("no route")
        return search(query)

    retriever = AsyncPrefetchRetriever(retriever=RunnableLambda(failing))
    timeout_s = PATIENCE_S if error == "no route" else 0.1
    llm = make_llm(retriever=retriever, prefetch={"timeout_s": timeout_s})
    chain = retriever | (lambda found: rag_prompt(found[0].page_content, question=TWO_HOPS)) | llm
    with collect_reports() as reports:
        await chain.ainvoke(TWO_HOPS) if is_async else chain.invoke(TWO_HOPS)
    release.set()
    assert error in reports[0].retrievals[0].error and error in caplog.text
    assert reports[0].output_tokens == 12


async def test_a_retriever_that_is_only_async_is_called_on_the_callers_loop(make_llm):
    loops = []

    async def only_async(query):
        loops.append(asyncio.get_running_loop())
        return search(query)

    retriever = AsyncPrefetchRetriever(retriever=RunnableLambda(only_async))
    llm = make_llm(retriever=retriever, prefetch={"entropy_threshold": 0, "max_retrievals": 1})
    assert ids(await retriever.ainvoke(TWO_HOPS)) == ["film", "director"]
    with collect_reports() as reports:
        await llm.ainvoke("Skellow Ferry?")
        assert set(loops) == {asyncio.get_running_loop()}
        llm.invoke("Skellow Ferry?")  # that blocks this loop, so it must get another
    assert [report.chunks[0].id for report in reports] == ["ferry"] * 2


def test_looking_ahead_for_another_vendors_llm_loads_no_torch():
    program = f"""
import sys
from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda
from llama_index.core.retrievers import BaseRetriever
from llama_index.core.schema import NodeWithScore, TextNode
import langchain_prefetch_rag, llama_index_prefetch_rag

def text(query):
    return {TEXTS["film"]!r} if "?" in query else {TEXTS["director"]!r}

class Nodes(BaseRetriever):
    def _retrieve(self, query_bundle):
        return [NodeWithScore(node=TextNode(text=text(query_bundle.query_str)))]

inner = RunnableLambda(lambda query: [Document(text(query))])
one = langchain_prefetch_rag.AsyncPrefetchRetriever(retriever=inner, look_ahead=True)
other = llama_index_prefetch_rag.AsyncPrefetchRetriever(Nodes(), look_ahead=True)
print(len(one.invoke({TWO_HOPS!r})), len(other.retrieve({TWO_HOPS!r})), "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "2 2 False\n"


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
