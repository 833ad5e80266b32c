"""Each family's kind of chat template, against stock transformers."""

import json
from datetime import datetime, timedelta

import pytest
from langchain_core.messages import ChatMessage as LangChainMessage
from llama_index.core.llms import ChatMessage
from transformers import AutoTokenizer
from transformers.utils import chat_template_utils

from llama_index_prefetch_rag.messages import as_message
from prefetch_rag import PrefetchRagError
from prefetch_rag.model.loading import load_tokenizer
from prefetch_rag.model.text.chat import Chat, Message, ToolCall, render
from prefetch_rag.model.text.prompt import PromptEncoder
from tests.helpers import ask, rag_prompt
from tests.templates import FAMILIES
from tests.tiny import TEMPLATE, A, B, stock_ids, tiny_model, tiny_tokenizer

TOOL = {"type": "function", "function": {"name": "tide", "description": "Tides.", "parameters": {}}}
SYSTEM, QUESTION = Message("system", "Be brief. /no_think"), Message("user", "When is high tide?")
HISTORY = [Message("user", "Hello"), Message("assistant", "Hello to you.")]
CALLED = [
    QUESTION,
    Message.reply("", [("abcdefghi", ToolCall("tide", {"port": "Ossel"}))], None),
    Message("tool", "At noon.", {"tool_call_id": "abcdefghi", "name": "tide"}),
]
# These templates expect an earlier call as the text that the model wrote.
OWN_CALLS = {
    "lfm2.0": '<|tool_call_start|>[tide(port="Ossel")]<|tool_call_end|>',
    "granite3.3": '<|tool_call|>[{"name": "tide", "arguments": {"port": "Ossel"}}]',
}
CHATS = {
    "plain": Chat([QUESTION]),
    "system": Chat([SYSTEM, QUESTION]),
    "history": Chat([*HISTORY, QUESTION]),
    "both": Chat([SYSTEM, *HISTORY, QUESTION]),
    "no thinking": Chat([QUESTION], template_kwargs={"enable_thinking": False}),
    "tools": Chat([QUESTION], [TOOL]),
    "a result": Chat([SYSTEM, *HISTORY, *CALLED], [TOOL]),
}


@pytest.mark.parametrize("chat", CHATS.values(), ids=CHATS)
@pytest.mark.parametrize("name", FAMILIES)
def test_our_prompt_is_stocks_or_holds_what_stock_would_lose(name, chat):
    tokenizer = FAMILIES[name].tokenizer()
    prompt = PromptEncoder(tokenizer, 10_000).encode(chat)
    assert prompt.text[prompt.user_turn.start : prompt.user_turn.stop] == QUESTION.content
    messages = [each.as_dict() for each in chat.messages]
    is_listed_only = name in ("smollm3", *OWN_CALLS) and len(chat.messages) == 1
    if name in OWN_CALLS and chat.tools and not is_listed_only:
        is_listed_only, messages[-2]["content"] = True, OWN_CALLS[name]
    if chat.tools and not (FAMILIES[name].has_tools or is_listed_only):
        wanted = ["Tides.", *(['"port": "Ossel"', "At noon."] if len(chat.messages) > 1 else [])]
        assert all(each in prompt.text for each in wanted)
        assert len(wanted) == 1 or "At noon.\n</tool_response>" in prompt.text
        return
    options = {"tools": list(chat.tools) or None, "add_generation_prompt": True}
    stock = tokenizer.apply_chat_template(messages, **options, **chat.template_kwargs)
    assert prompt.ids == stock["input_ids"]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_assistants_last_message_is_continued(name):
    tokenizer, messages = FAMILIES[name].tokenizer(), [QUESTION, Message("assistant", "It is")]
    encoder = PromptEncoder(tokenizer, 10_000)
    given = [each.as_dict() for each in messages]
    stock = tokenizer.apply_chat_template(given, continue_final_message=True)["input_ids"]
    assert (prompt := encoder.encode(messages)).text.endswith("It is")
    assert prompt.ids == stock
    assert (
        encoder.encode([QUESTION, Message("assistant", "")]).ids == encoder.encode([QUESTION]).ids
    )


def test_a_continued_answer_is_stocks(make_llm):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    given = [QUESTION.as_dict(), {"role": "assistant", "content": "The colour is"}]
    ids = tokenizer.apply_chat_template(given, continue_final_message=True)["input_ids"]
    expected = tokenizer.decode(stock_ids(model, ids, 12), skip_special_tokens=True)
    assert make_llm(model).invoke(given).text == expected.rstrip("\ufffd")


def test_a_chunk_still_hits_tomorrow_and_the_prompt_has_that_days_date(make_llm, monkeypatch):
    family, tomorrow = FAMILIES["llama3"], datetime.now() + timedelta(days=1)
    make_llm(family.model(), family.tokenizer()).prebuild([A, B])

    class Tomorrow(datetime):
        now = classmethod(lambda _: tomorrow)

    monkeypatch.setattr(chat_template_utils, "datetime", Tomorrow)
    report = ask(make_llm(family.model(), family.tokenizer()), rag_prompt(A, B))[1]
    assert [chunk.hit for chunk in report.chunks] == [True, True]
    live = render(family.tokenizer(), CHATS["plain"])
    assert tomorrow.strftime("%d %b %Y, a %A") in live
    assert render(family.tokenizer(), CHATS["plain"], tomorrow) == live


def test_two_system_messages_share_the_templates_one_place():
    text = render(
        FAMILIES["smollm3"].tokenizer(), Chat([SYSTEM, Message("system", "Be kind."), QUESTION])
    )
    assert text.endswith(
        f"Be kind.<|end|><|user|>{QUESTION.content}<|end|><|assistant|><think>\n\n</think>\n"
    )


def test_a_calls_template_arguments_add_to_the_llms_and_stay_text(make_llm, components):
    family = FAMILIES["smollm2"]._replace(template="{{ a }}{{ b }}{{ messages[0].content }}")
    llm = make_llm(tokenizer=family.tokenizer(), chat_template_kwargs={"a": "x", "b": "y"})
    count = llm.get_num_tokens
    assert ask(llm, " z")[1].prompt_tokens == count("xy z")
    assert ask(llm, " z", chat_template_kwargs={"b": "<|end|>"})[1].prompt_tokens == count(
        "x<|end|> z"
    )
    with pytest.raises(PrefetchRagError, match="cannot set chat_template"):
        llm.invoke("z", chat_template_kwargs={"chat_template": "{{ 1 }}"})


@pytest.mark.parametrize("content", ["m.content", "m.content[0]['text']"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_template_that_only_the_processor_has_is_used(tmp_path, content, encoding):
    tiny_tokenizer(None).save_pretrained(tmp_path)
    template = {"chat_template": TEMPLATE.replace("m.content", content)}
    (tmp_path / "chat_template.json").write_text(json.dumps(template), encoding)
    own = AutoTokenizer.from_pretrained(tmp_path)
    for tokenizer in (load_tokenizer(None, tmp_path), load_tokenizer(own, None)):
        assert render(tokenizer, CHATS["both"]) == render(tiny_tokenizer(), CHATS["both"])
    assert own.chat_template is None

    (tmp_path / "chat_template.json").write_text("{")
    with pytest.raises(PrefetchRagError, match=r"cannot read chat_template\.json"):
        load_tokenizer(None, tmp_path)


def test_other_names_for_a_role_reach_the_template_and_no_role_is_dropped(make_llm):
    known = "messages if m.role in ('system', 'user', 'assistant')"
    llm = make_llm(tokenizer=tiny_tokenizer(TEMPLATE.replace("messages", known)))
    expected = llm.invoke([("system", A), ("user", "Why?")]).text
    assert llm.invoke([("developer", A), ("user", "Why?")]).text == expected
    assert llm.invoke("Why?").text != expected
    with pytest.raises(PrefetchRagError, match=r"leaves out one of them.*narrator"):
        llm.invoke([LangChainMessage(A, role="narrator"), ("user", "Why?")])
    roles = [as_message(ChatMessage(role=it)).role for it in ("developer", "model", "function")]
    assert roles == ["system", "assistant", "tool"]
