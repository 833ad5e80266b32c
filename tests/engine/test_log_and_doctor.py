"""The log and `doctor`."""

import json
import logging

import pytest
from langchain_core.output_parsers import StrOutputParser

from langchain_prefetch_rag import AsyncPrefetchRetriever
from tests.helpers import documents, rag_prompt, retriever_of
from tests.model.backends.test_kernels import bf16_model
from tests.tiny import A, B, tiny_model, tiny_tokenizer


def named(model, name):
    model.name_or_path = name
    return model


def test_each_cause_is_warned_of_once_and_each_call_is_logged(make_llm, caplog):
    retriever = AsyncPrefetchRetriever(retriever=retriever_of(lambda _: documents(a=A, b=B)))
    llm = make_llm(named(tiny_model(), "missing"), retriever=retriever, prefetch={"mode": "off"})
    retriever.invoke("total")
    with caplog.at_level(logging.DEBUG, "prefetch_rag"):
        for prompt in (rag_prompt(A, B), rag_prompt(B)):
            (llm | StrOutputParser()).invoke(prompt)
    (warning,) = (it.getMessage() for it in caplog.records if it.levelno >= logging.WARNING)
    assert "a chunk was computed in full" in warning
    assert sum("chunks hit" in it.getMessage() for it in caplog.records) == 2


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_an_llm_that_is_shown_no_chunks_says_so_once(make_llm, caplog, is_wrapped):
    unused = AsyncPrefetchRetriever(retriever=retriever_of(lambda _: [])) if is_wrapped else None
    llm = make_llm(named(tiny_model(), f"alone {is_wrapped}"), retriever=unused)
    llm.invoke("Hello")
    assert not caplog.records
    for prompt in (rag_prompt(A, B), rag_prompt(B, A)):
        llm.invoke(prompt)
    assert caplog.text.count("llm.prebuild(vectorstore)") == 1


def test_doctor_names_the_path_and_each_fix(cli, tiny_folder, tmp_path, monkeypatch):
    status, out, _ = cli("doctor", "--model", tiny_folder, "--json")
    found = json.loads(out)
    assert (status, found["loop"], found["tools"], found["calibration"]) == (
        0,
        "tuned",
        "by prompt",
        "fitted",
    )
    assert [each["fix"] for each in found["obstacles"]] == [
        'dtype="int8", or a bf16 checkpoint',
        f"prefetch-rag calibrate --model {tiny_folder}",
    ]
    bf16_model(seed=5).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    monkeypatch.setenv("CC", "no-such-cc")
    assert "Fix: apt-get install gcc" in cli("doctor", "--model", tmp_path)[1]
