"""A conversation is a list of messages, which the model's template lays out as text."""

import inspect
import json
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from types import MappingProxyType
from typing import Any, NamedTuple

import jinja2

from prefetch_rag.chunk import content_hash, well_formed
from prefetch_rag.errors import PrefetchRagError, describe

Tool = Mapping[str, Any]
"""A tool is described in OpenAI's form."""

REASONING_KEY = "reasoning_content"
# This Unicode noncharacter stands in for a message, to show where a template puts it.
BLANK = "\ufdd1"
# Vendors and frameworks have these names for the roles that templates know.
_ROLES = {
    "developer": "system",
    "human": "user",
    "function": "tool",
    **dict.fromkeys(("ai", "model", "chatbot"), "assistant"),
}


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]

    def as_json(self) -> str:
        """Return the arguments as JSON text, with every script's characters left as they are."""
        return well_formed(json.dumps(self.arguments, ensure_ascii=False, default=str))

    def for_template(self, id: str) -> dict[str, Any]:
        return {"type": "function", "id": id, "function": self._asdict()}


class Message(NamedTuple):
    role: str
    content: str
    extras: Mapping[str, Any] = MappingProxyType({})
    """Templates also read `tool_calls`, `tool_call_id`, `name` and the reasoning from here."""

    @classmethod
    def reply(
        cls, content: str, calls: Sequence[tuple[str, ToolCall]], reasoning: str | None
    ) -> "Message":
        """Make an assistant's message. Each call is paired with its id."""
        extras = {
            "tool_calls": [call.for_template(id) for id, call in calls],
            REASONING_KEY: reasoning,
        }
        return cls("assistant", content, {key: value for key, value in extras.items() if value})

    @property
    def calls(self) -> list[ToolCall]:
        return [ToolCall(**each["function"]) for each in self.extras.get("tool_calls", ())]

    def as_dict(self) -> dict[str, Any]:
        return {"role": self.role, "content": self.content, **self.extras}


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    layout: Callable[[Sequence[Message]], str] | None = None
    """A user may give this function to lay the messages out in place of the template."""
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_continued(self) -> bool:
        """Say whether the last message is the assistant's, so that the answer continues it."""
        last = self.messages[-1]
        return last.role == "assistant" and bool(last.content.strip()) and not last.calls


def template_role(role: str) -> str:
    """Return the name by which chat templates know a role, such as `system` for `developer`."""
    return _ROLES.get(role, role)


def new_call_id() -> str:
    """Return an id of nine letters and digits, which is all that Mistral's templates take."""
    return uuid.uuid4().hex[:9]


def reply_key(content: str, calls: Sequence[ToolCall]) -> str:
    """Return a key that an answer shares with the message that repeats it in a later turn."""
    return content.strip() + (json.dumps(calls, sort_keys=True, default=str) if calls else "")


def history_key(before: str, role: str, said: str) -> str:
    """Name a conversation by its last message, and by the name of all that came before it."""
    return content_hash(f"{before}\n{role}\n{well_formed(said)}")


def history_keys(chat: Chat) -> list[str]:
    """Name the conversation up to each of its messages."""
    # A template may take documents as an argument. A switch may change from turn to turn.
    given = {name: it for name, it in chat.template_kwargs.items() if not isinstance(it, bool)}
    keys = [str(given)]
    for each in chat.messages:
        keys.append(history_key(keys[-1], each.role, reply_key(each.content, each.calls)))
    return keys[1:]


def render(tokenizer: Any, chat: Chat, today: datetime | None = None, is_open: bool = True) -> str:
    """Lay a chat out as text. With `is_open`, the text ends where the answer is to begin."""
    if chat.layout:
        return chat.layout(chat.messages)
    if not tokenizer.chat_template:
        return _transcript(_fold_system(chat.messages), chat.is_continued)
    if chat.messages[-1] == Message("assistant", "") and len(chat.messages) > 1:
        chat = replace(chat, messages=chat.messages[:-1])
    if chat.template_kwargs and (own := sorted(chat.template_kwargs.keys() & _reserved(tokenizer))):
        raise PrefetchRagError(f"chat_template_kwargs cannot set {', '.join(own)}")
    template = _dated(tokenizer.get_chat_template(None, list(chat.tools) or None), today)

    def apply(messages: Sequence[Message]) -> str:
        text: str = tokenizer.apply_chat_template(
            [message.as_dict() for message in messages],
            tools=list(chat.tools) or None,
            chat_template=template,
            tokenize=False,
            add_generation_prompt=is_open and not chat.is_continued,
            continue_final_message=is_open and chat.is_continued,
            **chat.template_kwargs,
        )
        return text

    roles = ", ".join(dict.fromkeys(each.role for each in chat.messages))
    problem = f"it leaves out one of them (their roles are {roles})"
    for attempt in _ever_plainer(chat.messages):
        try:
            text = apply(attempt)
            if _shows_all(attempt, text, apply):
                return text
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            problem = describe(error)
    raise PrefetchRagError(f"the model's chat template refuses these messages: {problem}")


def with_kwargs(chat: Chat, template_kwargs: Mapping[str, Any] | None) -> Chat:
    return replace(chat, template_kwargs={**chat.template_kwargs, **(template_kwargs or {})})


def _reserved(tokenizer: Any) -> set[str]:
    """Return the names that would steer the rendering itself, and never reach the template."""
    own = {*inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}
    return own | {"self", "messages", "conversations", "strftime_now"}


def _dated(template: str, today: datetime | None) -> str:
    """Return a copy of a template with a fixed date, since no clock can be passed to one."""
    if not today or "strftime_now" not in template:
        return template
    fields = {f"%{letter}": today.strftime(f"%{letter}") for letter in "aAbBcdHIjmMpSwxXyY"}
    fields |= {f"%-{it[1]}": text.lstrip("0") for it, text in fields.items()}
    filters = "".join(f" | replace({json.dumps(it)}, {json.dumps(fields[it])})" for it in fields)
    return f"{{% macro strftime_now(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}{template}"


def _shows_all(messages: Sequence[Message], text: str, apply: Callable[..., str]) -> bool:
    """Say whether a template kept the messages that some drop: the system's and unusual roles'.

    It may have edited one, such as by taking a switch out of it, and that counts as keeping it.
    """
    usual = ("user", "assistant", "tool")
    at_risk, at = [each.content.strip() for each in messages if each.role not in usual], 0
    if all((at := text.find(each, at)) >= 0 for each in at_risk):
        return True
    blanked = [each if each.role in usual else each._replace(content=BLANK) for each in messages]
    return apply(blanked).count(BLANK) >= len(at_risk)


def _ever_plainer(messages: Sequence[Message]) -> Iterator[Sequence[Message]]:
    """Yield the messages as they are, and then in forms that more templates accept."""
    yield messages
    messages = [
        each._replace(extras={key: it for key, it in each.extras.items() if key != REASONING_KEY})
        for each in messages
    ]
    system = [each.content for each in messages if each.role == "system"]
    others = [each for each in messages if each.role != "system"]
    yield [Message("system", "\n\n".join(system)), *others] if system else others
    yield _fold_system(messages)


def _fold_system(messages: Sequence[Message]) -> list[Message]:
    """Move all system text into the first user turn."""
    system = [each.content for each in messages if each.role == "system"]
    others = [each for each in messages if each.role != "system"]
    for index, each in enumerate(others):
        if each.role == "user":
            others[index] = each._replace(content="\n\n".join([*system, each.content]))
            return others
    return [Message("user", "\n\n".join(system)), *others] if system else others


def _transcript(messages: list[Message], is_continued: bool) -> str:
    """Return the prompt for a model that has no chat template."""
    if len(messages) == 1:
        return messages[0].content
    turns = [f"{each.role.capitalize()}: {each.content}" for each in messages]
    return "\n\n".join(turns if is_continued else [*turns, "Assistant:"])
