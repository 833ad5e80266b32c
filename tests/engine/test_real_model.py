"""SmolLM2-135M against stock transformers, over a real Chroma."""

import threading
from statistics import mean

import pytest
import torch
from langchain_core.runnables import RunnableLambda
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.divergence import Scorer, divergence, kl
from langchain_prefetch_rag import PredictivePrefetchLLM
from prefetch_rag import PrefetchConfig
from prefetch_rag.model.text.chat import Message
from prefetch_rag.store.model_store import QUICK_FIT, write_calibration
from prefetch_rag.store.tensor_file import TensorFile
from tests.helpers import SMALL_MODEL, ask, is_mostly_reused, rag_prompt
from tests.seams import built_from
from tests.tiny import chat_ids, stock_ids

QUESTIONS = [
    "What was Verrin Tidal Power's total revenue in 2024?",
    "Describe the Gannet Race array.",
    "What is the flagship of Kestrel Sound Ferries?",
]


def prompt_for(chroma, question, k=2):
    found = chroma.similarity_search(question, k)
    return rag_prompt(*(each.page_content for each in found), question=question)


@pytest.fixture(scope="module")
def stock():
    model = AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype="float32")
    return model, AutoTokenizer.from_pretrained(SMALL_MODEL)


@pytest.fixture(scope="module")
def stock_answers(stock, chroma):
    prompts = [prompt_for(chroma, question) for question in QUESTIONS]
    return {each: stock_ids(stock[0], chat_ids(stock[1], each), 32) for each in prompts}


@pytest.mark.parametrize("reuse", ["off", "exact"])
def test_greedy_fp32_equals_generate_token_for_token(
    stock_answers, store, picked, components, reuse
):
    llm = built_from(components, PredictivePrefetchLLM)(
        model=SMALL_MODEL, store=store, reuse=reuse, dtype="float32", max_new_tokens=32
    )
    for drafts in (True, False):
        drafted = 0
        for prompt, expected in stock_answers.items():
            picked.clear()
            _, report = ask(llm, prompt, drafts=drafts)
            assert picked[: report.output_tokens] == expected
            assert report.exact
            drafted += report.drafted_tokens
        assert (drafted > 0) == drafts
    assert report.reused_tokens == (report.prompt_tokens if reuse == "exact" else 0)


@pytest.mark.parametrize(
    ("question", "figure"),
    [(QUESTIONS[0], "$847M"), ("What percentage of Verrin Tidal Power's revenue was R&D?", "14%")],
)
def test_figures_are_read_right_from_stored_kv(real_llm, chroma, question, figure):
    text, report = ask(real_llm, prompt_for(chroma, question, k=3))
    assert figure in text
    assert is_mostly_reused(report)
    assert (report.calibration, report.notes) == ("fitted", [])


def test_the_quick_fit_and_repair_come_closer_to_the_full_prefill(
    stock, stock_answers, real_llm, corpus, store
):
    references = []
    for prompt, answer in stock_answers.items():
        with torch.no_grad():
            logits = stock[0](torch.tensor([chat_ids(stock[1], prompt) + answer])).logits
        references.append(logits[0, -len(answer) - 1 :])

    def total(**settings):
        engine = PredictivePrefetchLLM(model=SMALL_MODEL, **settings)._engine
        cases = zip(stock_answers, QUESTIONS, references, strict=True)
        return sum(divergence(engine, [Message("user", p)], q, logits) for p, q, logits in cases)

    repaired, fitted = (total(store=real_llm.store, repair_share=s) for s in (0.2, 0))
    uncorrected = PredictivePrefetchLLM(model=SMALL_MODEL, store=store, calibration="fitted")
    folder, absent = (
        uncorrected._engine.upkeep.model_folder,
        TensorFile({}, {"absent": "switched off"}),
    )
    write_calibration(folder / QUICK_FIT, folder.name, absent)
    used = [each for each in corpus if any(each.page_content in p for p in stock_answers)]
    uncorrected.prebuild(used)
    assert repaired < fitted < total(store=store, repair_share=0, calibration="fitted")
    assert "switched off" in ask(uncorrected, next(iter(stock_answers)))[1].notes[0]


def test_the_shipped_codec_adds_little_to_int8_after_repair(stock_answers, real_llm, corpus, store):
    used = [each for each in corpus if any(each.page_content in p for p in stock_answers)]
    wide = PredictivePrefetchLLM(model=SMALL_MODEL, store=store, codec="int8")
    wide.prebuild(used)
    scorers, added = [Scorer(llm._engine) for llm in (wide, real_llm)], []
    for (prompt, answer), question in zip(stock_answers.items(), QUESTIONS, strict=True):
        call = [Message("user", prompt)], question, len(answer), answer
        (expected, _), (found, report) = (each.scores(*call) for each in scorers)
        assert report.repaired_tokens and not report.exact
        added.append(kl(expected, found))
    assert 0 < mean(added) < 0.005


def test_a_fetched_chunk_changes_the_answer(real_llm, chroma, corpus):
    prompt = rag_prompt(corpus[-1].page_content, question=QUESTIONS[0])
    assert "847" not in real_llm.invoke(prompt).text

    llm = PredictivePrefetchLLM(
        model=SMALL_MODEL,
        store=real_llm.store,
        max_new_tokens=32,
        retriever=chroma.as_retriever(search_kwargs={"k": 1}),
        prefetch=PrefetchConfig(entropy_threshold=1.5),
    )
    text, report = ask(llm, prompt)
    assert "$847M" in text
    assert ("tidal-annual-results", True) in [(chunk.id, chunk.hit) for chunk in report.chunks]


def tokens_written_during_the_first_fetch(mode, store, chroma, prompt):
    """The fetch outlasts the loop's patience, so all those tokens were written while it ran."""
    release = threading.Event()
    llm = PredictivePrefetchLLM(
        model=SMALL_MODEL,
        store=store,
        reuse="off",
        max_new_tokens=32,
        retriever=RunnableLambda(lambda query: release.wait() and chroma.similarity_search(query)),
        prefetch=PrefetchConfig(mode=mode, entropy_threshold=3, max_retrievals=1, timeout_s=0.01),
    )
    (retrieval,) = ask(llm, prompt)[1].retrievals
    release.set()
    assert (retrieval.finished, "timed out" in retrieval.error) == (False, True)
    return retrieval.needed_at - retrieval.fired_at


def test_predictive_mode_writes_while_a_slow_retriever_works(chroma, corpus, store):
    questions = [
        "Who founded the company, and why?",
        "What will happen next year?",
        "Who audits it?",
    ]
    prompts = [rag_prompt(corpus[0].page_content, question=each) for each in questions]
    sync, predictive = (
        [tokens_written_during_the_first_fetch(mode, store, chroma, each) for each in prompts]
        for mode in ("sync", "predictive")
    )
    assert sum(sync) == 0 < sum(predictive)
