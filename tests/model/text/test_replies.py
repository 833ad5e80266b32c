"""Reasoning and tool calls, read out of what each family writes."""

import json
import re
from pathlib import Path
from typing import Annotated

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import tool
from llama_index.core.llms import ChatMessage
from pydantic import Field

import llama_index_prefetch_rag
from prefetch_rag import PrefetchRagError
from prefetch_rag.model.text.calls import CallReader
from prefetch_rag.model.text.chat import Chat, Message, ToolCall
from prefetch_rag.model.text.prompt import PromptEncoder
from prefetch_rag.model.text.reply import ReplyReader, ReplySyntax
from tests.helpers import ask
from tests.model.text.test_structured_output import Finding, clock, tide
from tests.seams import script
from tests.templates import FAMILIES
from tests.tiny import END, A, B, Steps

LOOK_UP = {"type": "function", "function": {"name": "look_up", "parameters": {}}}
ENCODERS = {name: PromptEncoder(each.tokenizer(), 10_000) for name, each in FAMILIES.items()}
ARGUMENTS = '{"port": "Ossel"}'
THOUGHTS = {
    "qwen3": "<think>\nHm, noon?</think>\n\n",
    "smollm3": "<think>Hm, noon?</think>\n",
    "qwen3.5": "Hm, noon?</think>\n\n",
    "gemma4": "<|channel>thought\nHm, noon?<channel|>",
    "gpt-oss": "<|channel|>analysis<|message|>Hm, noon?<|end|><|start|>assistant"
    "<|channel|>final<|message|>",
}


@pytest.fixture
def saying(make_llm, components):
    """An LLM of a family whose every answer begins with these words."""

    def make(name, text, tokenizer=None, **options):
        tokenizer = tokenizer or FAMILIES[name].tokenizer()
        script(components, tokenizer, [text], repeats=True)
        return make_llm(FAMILIES[name].model(), tokenizer, **{"max_new_tokens": 200} | options)

    return make


@pytest.mark.parametrize("name", [name for name, each in FAMILIES.items() if each.has_tools])
@settings(max_examples=15)
@given(
    st.lists(
        st.dictionaries(
            st.sampled_from("ab"), st.text("x {}é'", min_size=1, max_size=5).map("-{}-".format)
        ),
        max_size=2,
    )
)
def test_what_a_template_writes_is_read_back(name, arguments):
    encoder, calls = ENCODERS[name], [ToolCall("look_up", each) for each in arguments]
    calls = calls[:1] if name in ("gpt-oss", "llama3") else calls
    asked = Chat([Message("user", "Hi")], [LOOK_UP])
    reply = Message.reply("" if calls else "As 1 < {2}.", [("a1b2c3d4e", it) for it in calls], None)
    whole = encoder.tokenizer.apply_chat_template(
        [it.as_dict() for it in (*asked.messages, reply)], tokenize=False
    )
    written = whole[whole.index("Hi") :].partition("assistant")[2].removeprefix("|>").lstrip("\n")
    written = written.removesuffix("<|im_end|>\n")
    syntax = ReplySyntax(
        encoder.reasoning, False, CallReader(encoder.tool_style(asked).syntaxes, asked.tools)
    )
    reader = ReplyReader(encoder.backend, encoder.special, syntax)
    pieces = [it for id in encoder.backend.encode(written).ids for it in reader.push(id)]
    streamed = "".join(each.text for each in [*pieces, *reader.finish()])
    assert (streamed.strip(), reader.calls) == (reply.content, calls)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama3", f'{{"type": "function", "name": "tide", "parameters": {ARGUMENTS}}}'),
        (
            "llama3",
            f'{{"type": "function", "function": {{"name": "tide", "parameters": {ARGUMENTS}}}}}',
        ),
        ("llama3", f'{{"parameters": {ARGUMENTS}, "name": "tide"}}'),
        ("qwen2", f'{{"name": "tide", "arguments": {json.dumps(ARGUMENTS)}}}'),
        ("mistral3", f"[TOOL_CALLS]tide[ARGS]{ARGUMENTS}"),
        ("mistral3", f"[TOOL_CALLS]tide[CALL_ID]x7Yq01abc[ARGS]{ARGUMENTS}"),
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>Ask.<|end|><|start|>assistant<|channel|>commentary "
            f"to=functions.tide <|constrain|>json<|message|>{ARGUMENTS}",
        ),
        (
            "smollm3",
            '<think>No {"name"} yet.</think>\n'
            f'<tool_call>\n{{"name": "tide", "arguments": {ARGUMENTS}}}\n</tool_call>',
        ),
        ("granite3.3", f'<|tool_call|>[{{"name": "tide", "arguments": {ARGUMENTS}}}]'),
        ("granite3.3", f'<tool_call>[\n {{"name": "tide", "arguments": {ARGUMENTS}}}\n]'),
        ("qwen2", f'```json\n[{{"name": "tide", "arguments": {ARGUMENTS}}}]\n```'),
        ("lfm2.0", "<|tool_call_start|>[tide(port='Ossel')]<|tool_call_end|>"),
        ("qwen3", f'<think>I ask.\n<tool_call>{{"name": "tide", "arguments": {ARGUMENTS}}}'),
        ("qwen3.5", "I ask.\n<function=tide>\n<parameter=port>\nOssel\n</function>\n"),
        ("gemma3", f'<tool_call>\n{{"name": "tide", "arguments": {ARGUMENTS}}}'),
    ],
)
def test_a_call_is_found_however_its_model_words_it(saying, name, text):
    message = saying(name, text).bind_tools([tide, clock]).invoke("When?")
    assert [(it["name"], it["args"]) for it in message.tool_calls] == [("tide", {"port": "Ossel"})]
    assert (message.text, message.response_metadata["finish_reason"]) == ("", "tool_calls")


@pytest.mark.parametrize(
    "text",
    [
        "As 1 < {2}, at noon.",
        '<tool_call>{"name": "tide", "argum',
        f'<tool_call>{{"name": "other", "arguments": {ARGUMENTS}}}</tool_call>',
        '{"name": "Ossel"} is the port.',
        f'You would send {{"name": "tide", "arguments": {ARGUMENTS}}} but I will not.',
    ],
)
def test_what_is_no_whole_call_stays_text(saying, text):
    message = saying("qwen2", text).bind_tools([tide]).invoke("When?")
    assert (message.text, message.tool_calls) == (text, [])


def test_text_beside_calls_is_kept_and_streams_before_them(saying):
    call = f'<tool_call>\n{{"name": "tide", "arguments": {ARGUMENTS}}}\n</tool_call>'
    llm = saying("qwen3", f"As {{1}} < 2, I look. {call}\n{call} Done.")
    *pieces, _ = llm.bind_tools([tide]).stream("When?")
    assert "".join(each.text for each in pieces[:-1]) == "As {1} < 2, I look. "
    assert pieces[-1].text == " Done."
    assert len(llm.bind_tools([tide]).invoke("When?").tool_calls) == 2
    assert len(llm.bind_tools([tide], parallel_tool_calls=False).invoke("When?").tool_calls) == 1


def test_arguments_in_xml_get_their_types_and_a_cut_call_is_none(saying):
    @tool
    def add(a: int, b: list[int], c: str) -> None:
        """Adds."""

    values = (
        f"<parameter={key}>\n{it}\n</parameter>\n"
        for key, it in zip("abc", (2, [3], 4), strict=True)
    )
    llm = saying(
        "qwen3.5",
        f"</think><tool_call>\n<function=add>\n{''.join(values)}</function>\n</tool_call>",
    )
    assert llm.bind_tools([add]).invoke("Sum?").tool_calls[0]["args"] == {
        "a": 2,
        "b": [3],
        "c": "4",
    }
    assert not llm.bind_tools([add]).invoke("Sum?", max_new_tokens=30).tool_calls


def test_a_tagged_call_needs_no_arguments_and_a_template_may_take_only_one(saying):
    llm = saying("qwen3", '<tool_call>{"name": "clock"}</tool_call>').bind_tools([clock])
    assert llm.invoke("When?").tool_calls[0]["args"] == {}
    llm = saying("llama3", "; ".join(['{"name": "clock", "parameters": {}}'] * 2)).bind_tools(
        [clock]
    )
    assert len(llm.invoke("When?").tool_calls) == 1


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("llama3", f'{{"name": "tide", "parameters": {ARGUMENTS}}}'),
        ("lfm2", '<|tool_call_start|>[tide(port="Ossel")]<|tool_call_end|>'),
        ("gemma4", '<|tool_call>call:tide{port:<|"|>Ossel<|"|>}<tool_call|>'),
        (
            "qwen3.5",
            "<tool_call>\n<function=tide>\n<parameter=port>\nOssel\n</parameter>\n</function>",
        ),
        (
            "gpt-oss",
            f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{ARGUMENTS}",
        ),
    ],
)
def test_with_tools_and_a_schema_a_model_may_call_in_its_own_words_or_answer(saying, name, call):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    options = {"response_format": {"type": "json_object", "schema": schema}}
    options["chat_template_kwargs"] = {"enable_thinking": False}
    message = saying(name, call).bind_tools([tide], **options).invoke("When?")
    assert [each["args"] for each in message.tool_calls] == [{"port": "Ossel"}]
    header = "<|channel|>final<|message|>" * (name == "gpt-oss")
    message = (
        saying(name, header + '{"city": "Ossel"}').bind_tools([tide], **options).invoke("Where?")
    )
    assert (message.text, message.tool_calls) == ('{"city": "Ossel"}', [])


def test_a_result_that_the_template_quotes_as_json_is_still_reused(saying):
    llm = saying("llama3", "Noon.", repair_share=0)
    llm.prebuild([chunk := f'{A}\n"{B}"'])
    call = AIMessage("", tool_calls=[{"name": "tide", "args": {}, "id": "1"}])
    report = ask(
        llm.bind_tools([tide]), [HumanMessage("When?"), call, ToolMessage(chunk, tool_call_id="1")]
    )[1]
    assert report.reused_tokens > 0.9 * llm.get_num_tokens(chunk)


def test_no_channel_of_gpt_oss_leaks_into_the_answer(saying):
    thought = THOUGHTS["gpt-oss"].partition("<|channel|>final")[0]
    message = saying(
        "gpt-oss", f"{2 * thought}<|channel|>final <|constrain|>json<|message|>1"
    ).invoke("?")
    assert (message.text, message.additional_kwargs["reasoning_content"]) == ("1", 2 * "Hm, noon?")


def test_a_models_own_response_template_is_preferred(saying):
    tokenizer = FAMILIES["unknown calls"].tokenizer()
    calls = {"open_pattern": r"<call=(?P<name>\w+)>", "content": "xml-inline", "repeats": True}
    calls["content_args"] = {"tag_pattern": r"<(?P<key>\w+):(?P<value>[^>]*)>"}
    calls["transform"] = {
        "type": "function",
        "function": {"name": "{name}", "arguments": "{content}"},
    }
    thought = {"open": "((", "close": "))", "content": "text"}
    fields = {"tool_calls": calls, "reasoning_content": thought}
    tokenizer.response_template = {"start_anchor": "<|assistant|>", "fields": fields}
    llm = saying("unknown calls", "((Hm))<call=tide><port:Ossel>", tokenizer)
    message = llm.bind_tools([tide]).invoke("When?")
    assert message.tool_calls[0]["args"] == {"port": "Ossel"}
    assert message.additional_kwargs["reasoning_content"] == "Hm"


@pytest.mark.parametrize("name", FAMILIES)
def test_a_forced_call_is_valid_with_random_weights(saying, name):
    llm = saying(name, THOUGHTS.get(name, "").partition("<|channel|>final")[0])
    for chosen in (tide, clock):
        message = llm.bind_tools([tide, clock], tool_choice=chosen.name).invoke("When?")
        (call,) = message.tool_calls
        assert (call["name"], message.text) == (chosen.name, "")
        assert chosen.invoke(call).content in ("noon", "ten")


def test_a_call_by_prompt_is_held_to_its_schema_once_it_is_opened(saying):
    llm = saying("smollm2", "Let me see. <tool_call>", stop=["never"])
    message = llm.bind_tools([tide]).invoke("When?")
    assert (message.text, tide.invoke(message.tool_calls[0]).content) == ("Let me see. ", "noon")
    assert (
        saying("smollm2", "At noon, never later.", stop=[" never"])
        .bind_tools([tide])
        .invoke("When?")
        .text
        == "At noon,"
    )


@pytest.mark.parametrize("name", THOUGHTS)
async def test_reasoning_goes_where_each_framework_keeps_it(saying, name):
    text = THOUGHTS[name] + "At noon. Or so."
    llm = saying(name, text, stop=["noon?", " Or"])
    chunks = [each async for each in llm.astream("When?")]
    thoughts = [each.additional_kwargs.get("reasoning_content", "") for each in chunks]
    assert ("".join(thoughts), "".join(each.text for each in chunks)) == ("Hm, noon?", "At noon.")
    assert sum(map(bool, thoughts)) > 1
    assert llm.invoke("When?").content_blocks == [
        {"type": "reasoning", "reasoning": "Hm, noon?"},
        {"type": "text", "text": "At noon."},
    ]

    llm = saying(name, text, kind=llama_index_prefetch_rag.PredictivePrefetchLLM)
    responses = list(llm.stream_chat([ChatMessage("When?")]))
    assert (
        "".join(it.additional_kwargs.get("thinking_delta", "") for it in responses) == "Hm, noon?"
    )
    thought, answer = responses[-1].message.blocks
    assert (thought.content, answer.text) == ("Hm, noon?", "At noon. Or so.")
    assert llm.complete("When?").text == "".join(it.delta for it in responses) == answer.text


@pytest.mark.parametrize("name", THOUGHTS)
def test_a_grammar_applies_behind_the_reasoning(saying, name):
    llm = saying(name, THOUGHTS[name]).with_structured_output(Finding, include_raw=True)
    answer = llm.invoke("Where?")
    assert isinstance(answer["parsed"], Finding)
    assert answer["raw"].additional_kwargs["reasoning_content"] == "Hm, noon?"


def test_a_thought_that_is_cut_off_is_reported_and_a_quoted_tag_stays(saying):
    text, report = ask(saying("qwen3", THOUGHTS["qwen3"], max_new_tokens=4), "When?")
    assert (text, "still reasoning" in report.notes[0]) == ("", True)
    assert (
        saying("qwen3", "Write <think>a</think>.").invoke("How?").text == "Write <think>a</think>."
    )


def test_only_a_call_that_ends_the_turn_leaves_an_open_thought(saying):
    call = f'<tool_call>{{"name": "tide", "arguments": {ARGUMENTS}}}</tool_call>'

    def reply(text, name="qwen3", **options):
        message = saying(name, text).bind_tools([tide]).invoke("When?", **options)
        notes = " ".join(message.response_metadata["prefetch_rag"]["notes"])
        return message.additional_kwargs["reasoning_content"], len(message.tool_calls), notes

    assert reply(f"<think>{call} or rather {call}\n{call}") == (f"{call} or rather ", 2, "")
    assert reply(f"<think>Not {call}</think>Noon.") == (f"Not {call}", 0, "")
    thought, calls, notes = reply(f"<think>{call} No, wait.")
    assert (thought, calls) == (f"{call} No, wait.", 0)
    assert "without closing" in notes and "max_new_tokens" not in notes
    length = len(ENCODERS["qwen3"].backend.encode(f"<think>{call}").ids)
    assert reply(f"<think>{call} No.", max_new_tokens=length)[:2] == (call, 0)


def test_a_model_that_knows_its_tools_by_prompt_may_call_from_an_open_thought(saying):
    family = FAMILIES["smollm2"]._replace(added=("<think>", "</think>"))
    tokenizer = family._replace(template=f"{family.template}<think>").tokenizer()
    llm = saying(
        "smollm2", f'Hm.<tool_call>{{"name": "tide", "arguments": {ARGUMENTS}}}', tokenizer
    )
    assert len(llm.bind_tools([tide]).invoke("When?").tool_calls) == 1


Price = Annotated[str, Field(pattern=re.compile(r"^(?!\.)[\d.]+$"))]


@tool
def label(tags: set[str], file: Path | None = None, price: Price = "0") -> None:
    """Its schema has a keyword, a format and a pattern that llguidance lacks."""


def test_what_a_grammar_cannot_hold_is_checked_afterwards(saying):
    def calling(arguments, **options):
        text = f'<tool_call>\n{{"name": "label", "arguments": {json.dumps(arguments)}}}'
        return saying("smollm2", text).bind_tools([label], **options).invoke("Go")

    assert saying("smollm2", "Hello.").bind_tools([label]).invoke("hi").text == "Hello."
    good = {"price": "1.5", "file": "a/b", "tags": ["a", "b"]}
    assert calling(good).tool_calls[0]["args"] == good
    broken = calling({"tags": ["a", "a"]})
    assert (broken.tool_calls, '["a", "a"]' in broken.text) == ([], True)
    assert "non-unique" in broken.response_metadata["prefetch_rag"]["notes"][0]
    with pytest.raises(PrefetchRagError, match=r"call of label breaks its schema.*price"):
        calling({"tags": [], "price": "dear"}, tool_choice="label")

    schema = {"title": "Tags", "type": "array", "uniqueItems": True}
    assert saying("smollm2", "[1, 2]").with_structured_output(schema).invoke("Go") == [1, 2]
    with pytest.raises(PrefetchRagError, match=r"answer breaks its schema.*non-unique"):
        saying("smollm2", "[1, 1]").with_structured_output(schema).invoke("Go")


def test_raw_arguments_keep_their_script(saying):
    llm = saying("qwen2", '{"name": "tide", "arguments": {"port": "東京\\ud83d"}}')
    *_, last = llm.bind_tools([tide]).stream("When?")
    assert last.tool_call_chunks[0]["args"] == '{"port": "東京\ufffd"}'


def test_special_tokens_in_a_call_or_its_result_stay_text(make_llm):
    family = FAMILIES["llama3"]
    steps = Steps(model := family.model())
    llm = make_llm(model, family.tokenizer(), max_new_tokens=1).bind_tools([tide])
    call = {"name": "tide", "args": {"port": "<|end|>"}, "id": "1"}
    steps.start()
    turns = [AIMessage("", tool_calls=[call]), ToolMessage(f"{A}<|end|>", tool_call_id="1")]
    llm.invoke([HumanMessage("When?"), *turns])
    assert sum(ids.count(END) for ids in steps.inputs) == 5
