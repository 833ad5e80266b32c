"""Each family's kind of chat template, against stock transformers."""

from datetime import datetime, timedelta

import pytest
from transformers.utils import chat_template_utils

from prefetch_rag import PrefetchRagError
from prefetch_rag.model.text.chat import Chat, Message, ToolCall, render
from prefetch_rag.model.text.prompt import PromptEncoder
from tests.helpers import ask, rag_prompt
from tests.templates import FAMILIES
from tests.tiny import A, B, stock_ids, tiny_model, tiny_tokenizer

TOOL = {"type": "function", "function": {"name": "tide", "description": "Tides.", "parameters": {}}}
SYSTEM, QUESTION = Message("system", "Be brief. /no_think"), Message("user", "When is high tide?")
HISTORY = [Message("user", "Hello"), Message("assistant", "Hello to you.")]
CALLED = [
    QUESTION,
    Message.reply("", [("abcdefghi", ToolCall("tide", {"port": "Ossel"}))], None),
    Message("tool", "At noon.", {"tool_call_id": "abcdefghi", "name": "tide"}),
]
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
    is_listed_only = name == "smollm3" and len(chat.messages) == 1
    if chat.tools and not (FAMILIES[name].has_tools or is_listed_only):
        wanted = ["Tides.", *(['"port": "Ossel"', "At noon."] if len(chat.messages) > 1 else [])]
        assert all(each in prompt.text for each in wanted)
        assert len(wanted) == 1 or "At noon.\n</tool_response>" in prompt.text
        return
    messages = [each.as_dict() for each in chat.messages]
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
