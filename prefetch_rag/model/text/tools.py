"""We try a chat template to learn what it does for tools, and add whatever it leaves out."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Self

from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.model.text.calls import (
    GRANITE,
    HARMONY,
    HERMES,
    ID,
    LFM,
    OTHER_SYNTAXES,
    CallSyntax,
    JsonCalls,
    TemplateCalls,
    as_python,
)
from prefetch_rag.model.text.chat import BLANK, Chat, Message, Tool, ToolCall, render

_NAME = "probe_tool"
_PARAMETERS = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "A key."}},
    "required": ["probe_key"],
}
_TOOL = {
    "type": "function",
    "function": {"name": _NAME, "description": "A probe.", "parameters": _PARAMETERS},
}
_CALLING = Message.reply("", [(ID, ToolCall(_NAME, {"probe_key": "probe_value"}))], None)
_RESULT = Message("tool", "probe_result", {"tool_call_id": ID, "name": _NAME})
_WORDING = re.compile(rf'(.*?){_NAME}(.*?)\{{\s*"probe_key":\s*"probe_value"\s*\}}(.*)', re.DOTALL)
_THOUGHT = re.compile(r"\A\s*<think>\s*</think>")

_INSTRUCTION = """You can call these tools:
{tools}

To call one, reply with this and nothing else:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>
Its result then comes in a <tool_response>. Once you have what you need, answer in plain words."""
_RESPONSE = "<tool_response>\n{}\n</tool_response>"
# SmolLM3 would take a bare result for the user's words, and repeat its call for ever.
_GO_ON = (
    "Do not repeat this call. Now answer the question in plain words, unless you need another call."
)
_BY_PROMPT = replace(HERMES, needs_opening=True)


@dataclass(frozen=True)
class ToolStyle:
    """This says what one chat template does with tools, calls and results."""

    lists_tools: bool
    writes_calls: bool
    takes_results: bool
    """The template shows a tool's result in a form of its own."""
    takes_several: bool
    """The template accepts several calls in one reply."""
    json: JsonCalls
    """A grammar forces calls in this wording, and we write calls into the history in it."""
    syntaxes: tuple[CallSyntax, ...]
    """An answer is read for calls in these syntaxes, the likeliest first."""

    @classmethod
    def of(cls, tokenizer: Any) -> Self:
        """Learn the style by rendering a few made-up chats."""

        def shown(*later: Message) -> str:
            with suppress(PrefetchRagError):
                return render(
                    tokenizer, Chat([Message("user", "Hi"), *later], [_TOOL]), is_open=False
                )
            return ""

        if _NAME not in (plain := shown(Message("assistant", BLANK))):
            return cls.by_prompt()
        called = shown(_CALLING)
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(plain, called, strict=False))
        call = _THOUGHT.sub("", called[len(list(shared)) :])
        writes_calls, json_calls = "probe_value" in call, HERMES
        if parts := _WORDING.match(call):
            ending = plain.rpartition(BLANK)[2]
            json_calls = JsonCalls(parts[1].lstrip(), parts[2], parts[3].removesuffix(ending))
            json_calls = HARMONY if "to=functions." in parts[1] else json_calls
        # A template that writes no calls still names their marks, in its words or its vocabulary.
        marks = call if writes_calls else "".join([plain, *tokenizer.get_added_vocab()])
        syntaxes = [it for mark, it in OTHER_SYNTAXES.items() if mark in marks and not parts]
        fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
        brought = [_brought(fields["tool_calls"])] if "tool_calls" in fields else []
        if "<parameter=" in marks and not parts:  # transformers' reader takes broken calls too
            brought = []
        if not parts:
            json_calls = next((it for it in (LFM, GRANITE) if it.lead[:-1] in marks), HERMES)
        if writes_calls and not (parts or syntaxes or brought):  # its calls could not be read
            return cls.by_prompt()
        reply = _CALLING if writes_calls else Message("assistant", "Yes")
        answered = shown(reply, _RESULT)
        is_as_user = not writes_calls and answered == shown(reply, Message("user", _RESULT.content))
        takes_results = _RESULT.content in answered and not is_as_user
        twice = Message.reply("", [(ID, _CALLING.calls[0])] * 2, None)
        several = not writes_calls or shown(twice).count("probe_value") == 2
        read = (*brought, *syntaxes, json_calls)
        return cls(True, writes_calls, takes_results, several, json_calls, read)

    @classmethod
    def by_prompt(cls) -> Self:
        """Return the style for a template that has no place for tools."""
        return cls(False, False, False, True, _BY_PROMPT, (_BY_PROMPT,))

    def adapt(self, chat: Chat) -> Chat:
        """Put into plain messages whatever the template has no place for."""
        messages: list[Message] = []
        names, follows_result = dict[str, str](), False
        for each in chat.messages:
            names |= {it["id"]: it["function"]["name"] for it in each.extras.get("tool_calls", ())}
            is_result = each.role == "tool"
            if each.calls and not self.writes_calls:
                write = as_python if self.json is LFM else self.json.write
                text = "\n".join(filter(None, [each.content, write(each.calls)]))
                each = Message(each.role, text)
            elif is_result and self.takes_results:
                name = each.extras.get("name") or names.get(each.extras.get("tool_call_id", ""), "")
                each = each._replace(extras={**each.extras, "name": name})
            elif is_result and self.lists_tools and not self.writes_calls:
                each = Message("user", f"{_RESPONSE.format(each.content)}\n{_GO_ON}")
            elif is_result:
                each = Message("user", _RESPONSE.format(each.content))
            if follows_result and each.role == messages[-1].role == "user":  # roles must alternate
                each = Message("user", f"{messages.pop().content}\n{each.content}")
            messages.append(each)
            follows_result = is_result
        if self.lists_tools or not chat.tools:
            return replace(chat, messages=messages)
        listed = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in chat.tools)
        system = [messages.pop(0).content] if messages[0].role == "system" else []
        instruction = "\n\n".join([*system, _INSTRUCTION.format(tools=listed)])
        return replace(chat, messages=[Message("system", instruction), *messages], tools=())


def _brought(field: Mapping[str, Any]) -> TemplateCalls:
    return TemplateCalls(field, field["open"] if isinstance(field.get("open"), str) else "")


def uses_tools(chat: Chat) -> bool:
    return bool(chat.tools) or any(each.role == "tool" or each.calls for each in chat.messages)


def forced_tools(tools: Sequence[Tool], choice: Any) -> list[Tool]:
    """Return the tools that `tool_choice` makes the model choose among, or none if it is free."""
    if choice in (None, False, "auto", "none"):
        return []
    if choice in (True, "any", "required") and tools:
        return list(tools)
    name = choice.get("function", choice).get("name") if isinstance(choice, Mapping) else choice
    if not (named := [tool for tool in tools if tool["function"]["name"] == name]):
        raise PrefetchRagError(f"tool_choice={choice!r} names none of the tools")
    return named
