"""JSON and tool calls. A model with random weights shows that the grammar alone holds them."""

import json
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import tool
from llama_index.core import PromptTemplate
from pydantic import BaseModel, Field

import llama_index_prefetch_rag
from langchain_prefetch_rag.messages import Reply
from prefetch_rag import PrefetchRagError, Report
from prefetch_rag.model.sampling import Sampler
from prefetch_rag.model.text.tools import CallFormat, ToolCall
from tests.helpers import ask, rag_prompt
from tests.templates import BARE_JSON, HERMES, MARKED_LIST, XML
from tests.tiny import (
    END,
    EOS,
    VOCABULARY,
    A,
    Steps,
    ids_of,
    scripted_model,
    tiny_model,
    tiny_tokenizer,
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


def test_json_that_is_cut_off_or_cannot_be_enforced_is_an_error(make_llm):
    with pytest.raises(PrefetchRagError, match="not finished within max_new_tokens=12"):
        make_llm().with_structured_output(Finding).invoke("Where?")
    with pytest.raises(PrefetchRagError, match=r"cannot be enforced.*uniqueItems"):
        schema = {"title": "List", "type": "array", "uniqueItems": True}
        make_llm().with_structured_output(schema).invoke("Where?")


@pytest.mark.parametrize("template", [HERMES, BARE_JSON, MARKED_LIST], ids=range(3))
def test_a_forced_call_is_valid_in_the_templates_own_wording(make_llm, template):
    llm = make_llm(tokenizer=tiny_tokenizer(template), max_new_tokens=80)
    for name in ("tide", "clock"):
        message = llm.bind_tools([tide, clock], tool_choice=name).invoke("When?")
        (call,) = message.tool_calls
        assert (call["name"], message.text) == (name, "")
        assert {"tide": tide, "clock": clock}[name].invoke(call).content in ("noon", "ten")


@pytest.mark.parametrize("template", [HERMES, BARE_JSON, MARKED_LIST], ids=range(3))
@given(
    st.text("ab .\n", max_size=9),
    st.lists(st.dictionaries(st.text(max_size=3), st.text(max_size=9), max_size=2), max_size=2),
    st.integers(1, 9),
)
def test_what_a_template_writes_is_read_back_from_any_pieces(template, before, arguments, size):
    tokenizer = tiny_tokenizer(template)
    calls = [ToolCall("look.up", each).for_template("id") for each in arguments]
    turn = {"role": "assistant", "content": f"x{before}", "tool_calls": calls}
    text = tokenizer.decode(tokenizer.apply_chat_template([turn])["input_ids"], True)
    text = text[text.index("x") :].removesuffix("<|im_end|>\n")
    reply = Reply(CallFormat.of(tokenizer, tokenizer.backend_tokenizer), ["look.up"])
    streamed = "".join(reply.push(text[at : at + size]) for at in range(0, len(text), size))
    last = reply.last_chunk(Report(), {})
    assert (streamed + last.text).strip() == f"x{before}".strip()
    assert [call["args"] for call in last.tool_calls] == arguments


@pytest.mark.parametrize("template", [HERMES, BARE_JSON], ids=range(2))
def test_a_free_model_may_call_tools_or_just_answer(make_llm, components, template):
    script = []

    class Scripted(Sampler):
        def pick(self, logits, ids):
            return script.pop(0)

    components.sampler = Scripted
    tokenizer = tiny_tokenizer(template)
    llm = make_llm(tokenizer=tokenizer, max_new_tokens=200)
    llm = llm.bind_tools([tide], parallel_tool_calls=False)

    def answer_with(text):
        script[:] = [*ids_of(text), EOS]
        return llm.invoke("When?")

    key = "arguments" if template is HERMES else "parameters"
    call = json.dumps({"name": "tide", key: {"port": "\u4f60\u597d"}}, ensure_ascii=False)
    call = f"<tool_call>{call}</tool_call>" if template is HERMES else call
    message = answer_with(f"Looking. {call}")
    assert (message.text, message.tool_calls[0]["args"]) == ("Looking. ", {"port": "\u4f60\u597d"})
    assert message.response_metadata["finish_reason"] == "tool_calls"
    message = answer_with(f"{call}{call} Done.")
    assert (len(message.tool_calls), message.text.endswith(" Done.")) == (1, True)
    for text in ("As 1 < {2}, at noon.", call[:-24], call.replace("tide", "other")):
        assert (answer_with(text).text, answer_with(text).tool_calls) == (text, [])


@pytest.mark.parametrize(("template", "cause"), [(None, "no place for tools"), (XML, "as JSON")])
def test_tools_are_refused_where_the_template_cannot_carry_them(make_llm, template, cause):
    with pytest.raises(PrefetchRagError, match=cause):
        make_llm(tokenizer=template and tiny_tokenizer(template)).bind_tools([tide])


def test_special_tokens_in_a_call_or_its_result_stay_text(make_llm):
    model = tiny_model()
    steps = Steps(model)
    llm = make_llm(model, tiny_tokenizer(BARE_JSON), max_new_tokens=1).bind_tools([tide])
    call = {"name": "tide", "args": {"port": "<|end|>"}, "id": "1"}
    steps.start()
    turns = [AIMessage("", tool_calls=[call]), ToolMessage(f"{A}<|end|>", tool_call_id="1")]
    llm.invoke([HumanMessage("When?"), *turns])
    assert sum(ids.count(END) for ids in steps.inputs) == 4
