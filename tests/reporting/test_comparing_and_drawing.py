"""Comparing two pipelines, and drawing a report."""

from html.parser import HTMLParser

import pytest
from langchain_core.language_models import FakeListChatModel
from langchain_core.runnables import RunnablePassthrough
from llama_index.core import MockEmbedding, VectorStoreIndex
from llama_index.core.schema import TextNode

import llama_index_prefetch_rag
from prefetch_rag import PrefetchConfig, PrefetchRagError, Report, collect_reports, compare
from tests.helpers import documents, rag_prompt, retriever_of
from tests.tiny import A, B

HOSTILE = "<script>alert(1)</script>\"'&lt;\x1b[31m"


def test_compare_counts_agreement_and_shows_only_the_answers_that_differ(make_llm):
    llm, questions = make_llm(), [rag_prompt(A), "Why not?"]
    llm.prebuild(A)
    stock = FakeListChatModel(responses=["Warm.", llm.invoke(questions[0]).text, "No\x1b idea."])
    comparison = compare(stock, llm, questions)
    assert [pair.is_same for pair in comparison.pairs] == [True, False]
    assert 0 < comparison.pairs[0].ours.first_token_s < comparison.pairs[0].ours.total_s
    assert comparison.pairs[0].reports[0].chunks[0].hit
    assert "1 of 2 answers are the same" in (shown := str(comparison))
    assert ("Stock: No\\x1b idea." in shown, shown.count("Stock: ")) == (True, 1)


def test_compare_takes_engines_functions_and_chains_of_dicts(make_llm):
    llm = make_llm(kind=llama_index_prefetch_rag.PredictivePrefetchLLM)
    index = VectorStoreIndex([TextNode(text=A)], embed_model=MockEmbedding(embed_dim=2))
    engines = [index.as_query_engine(llm, streaming=each) for each in (False, True)]
    (pair,) = (comparison := compare(*engines, "Why?")).pairs
    assert (pair.is_same, len(pair.reports), bool(pair.ours.first_token_s)) == (True, 1, True)
    assert "both pipelines must stream" in str(comparison)

    chain = RunnablePassthrough.assign(answer=lambda given: given["input"].upper())
    comparison = compare(lambda given: "WHY NOT?", chain, [{"input": "Why not?"}])
    assert (comparison.pairs[0].is_same, "made no call" in str(comparison)) == (True, True)
    with pytest.raises(PrefetchRagError, match="a dict with no text"):
        compare(lambda _: {"node": "yes"}, lambda _: {"node": "no"}, ["Why?"])
    with pytest.raises(PrefetchRagError, match="expected a chain"):
        compare("model", chain, ["Why?"])


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.spans, self.text, self._title = [], [], "", None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self._title = dict(attributes).get("title")

    def handle_data(self, data):
        self.text += data
        self.spans += [(self._title, data)] if self._title else []
        self._title = None


def test_a_report_draws_its_call_and_users_text_stays_text(make_llm, tmp_path):
    retriever = retriever_of(lambda _: documents(**{HOSTILE: B + HOSTILE}))
    config = PrefetchConfig(entropy_threshold=0, max_retrievals=1, timeout_s=30)
    llm = make_llm(retriever=retriever, prefetch=config)
    llm.prebuild(A)
    with collect_reports() as reports:
        message = llm.invoke(rag_prompt(A, question=HOSTILE))
    (report,) = reports
    report.save(tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text("utf-8"))

    assert "script" not in page.tags
    # It stands in the query, the joined chunk's label, the prompt and the miss.
    assert page.text.count(HOSTILE.replace("\x1b", "\\x1b")) == 4
    assert page.tags.count("rect") == report.output_tokens
    assert ("joined in" in page.text, "polyline" in page.tags) == (True, True)
    key, prompt = page.spans[:3], page.spans[3:]
    assert [text.split()[0] for _, text in key[:2]] == [
        str(report.reused_tokens),
        str(report.repaired_tokens),
    ]
    assert rag_prompt(A, question="<script>") in "".join(text for _, text in prompt)
    assert all(text in A for origin, text in prompt if origin != "computed")

    from_dict = Report(**message.response_metadata["prefetch_rag"])
    assert (from_dict == report, "Miss: " in from_dict._repr_html_()) == (True, True)
    assert "0 tokens" in Report()._repr_html_()
