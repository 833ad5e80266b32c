"""JSON answers. A model with random weights shows that the grammar alone holds them."""

import json
from typing import Literal

import pytest
from langchain_core.tools import tool
from llama_index.core import PromptTemplate
from pydantic import BaseModel, Field

import llama_index_prefetch_rag
from prefetch_rag import PrefetchRagError
from tests.helpers import ask, rag_prompt
from tests.tiny import (
    VOCABULARY,
    ids_of,
    scripted_model,
    tiny_model,
)


class Reservation(BaseModel):
    name: str = Field(max_length=6)
    kind: Literal["port", "island"]


class Finding(BaseModel):
    year: int = Field(ge=1800, le=2100)
    places: list[Reservation] = Field(min_length=1, max_length=2)
    is_sure: bool


@tool
def tide(port: Literal["Ossel", "Skellow"]) -> str:
    """The next high tide."""
    return "noon"


@tool
def clock() -> str:
    """The time."""
    return "ten"


@pytest.mark.parametrize("seed", range(4))
def test_a_random_model_writes_to_the_schema(make_llm, seed):
    model = tiny_model(vocab_size=VOCABULARY + 36)  # a head wider than the vocabulary
    llm = make_llm(model, max_new_tokens=200, temperature=1.5, seed=seed, stop=[","])
    answer = llm.with_structured_output(Finding, include_raw=True).invoke("Where?")
    assert answer["parsed"] == Finding.model_validate_json(answer["raw"].text)
    assert json.loads(answer["raw"].text).keys() == {"year", "places", "is_sure"}


async def test_llama_index_predicts_to_the_schema(make_llm):
    llm = make_llm(kind=llama_index_prefetch_rag.PredictivePrefetchLLM, max_new_tokens=200)
    prompt = PromptTemplate("Where is {what}?")
    found = llm.structured_predict(Finding, prompt, what="it")
    assert isinstance(found, Finding)
    assert await llm.astructured_predict(Finding, prompt, what="it") == found
    assert list(llm.stream_structured_predict(Finding, prompt, what="it"))[-1] == found
    stream = await llm.astream_structured_predict(Finding, prompt, what="it")
    assert [each async for each in stream][-1] == found
    assert isinstance(llm.as_structured_llm(Finding).complete("Where?").raw, Finding)


def test_the_real_model_fills_a_schema_from_stored_chunks(real_llm, corpus):
    class Results(BaseModel):
        total_revenue: str = Field(max_length=12)

    prompt = rag_prompt(corpus[0].page_content, question="What was the total revenue?")
    answer = real_llm.with_structured_output(Results, include_raw=True).invoke(prompt)
    assert "847" in answer["parsed"].total_revenue
    assert answer["raw"].response_metadata["prefetch_rag"]["chunks"][0]["hit"]


def test_a_string_that_loops_is_closed_and_the_report_says_so(make_llm):
    tokens = [*ids_of('"'), *ids_of(" the"), *ids_of(" of"), *ids_of(" the")]
    llm = make_llm(scripted_model(tokens), max_new_tokens=40)
    text, report = ask(
        llm, "Go", response_format={"type": "json_object", "schema": {"type": "string"}}
    )
    assert json.loads(text) == " the of" * 12
    assert "kept repeating" in report.notes[0]


def test_keys_may_be_spread_over_a_schemas_branches(make_llm):
    def having(key):
        return {"type": "object", "properties": {key: {"type": "boolean"}}, "required": [key]}

    schema = having("a") | {"title": "Both", "anyOf": [having("b")]}
    llm = make_llm(max_new_tokens=1).with_structured_output(schema)
    with pytest.raises(PrefetchRagError, match="not finished"):  # and not "cannot be enforced"
        llm.invoke("Go")


def test_json_that_is_cut_off_or_has_no_valid_schema_is_an_error(make_llm):
    with pytest.raises(PrefetchRagError, match="not finished within max_new_tokens=12"):
        make_llm().with_structured_output(Finding).invoke("Where?")
    with pytest.raises(PrefetchRagError, match=r"schema is not valid.*lisst"):
        make_llm().with_structured_output({"title": "List", "type": "lisst"}).invoke("Where?")
