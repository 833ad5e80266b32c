"""A conversation, and how a model's template lays it out as text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from types import MappingProxyType
from typing import Any, NamedTuple

import jinja2

from prefetch_rag.errors import PrefetchRagError, describe


class Message(NamedTuple):
    role: str
    content: str
    extras: Mapping[str, Any] = MappingProxyType({})
    """What chat templates read of tool use: `tool_calls`, `tool_call_id` and `name`."""

    def as_dict(self) -> dict[str, Any]:
        return {"role": self.role, "content": self.content, **self.extras}


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()
    layout: Callable[[Sequence[Message]], str] | None = None
    """The user's own, in place of the template."""


def render(tokenizer: Any, chat: Chat, today: datetime | None = None, is_open: bool = True) -> str:
    """With `is_open`, it ends where the assistant's reply begins."""
    if chat.layout:
        return chat.layout(chat.messages)
    if not tokenizer.chat_template:
        return _transcript(_fold_system(chat.messages))
    clock = {"strftime_now": today.strftime} if today else {}
    problem = "it leaves out one of them"
    for attempt in (chat.messages, _fold_system(chat.messages)):
        try:
            text: str = tokenizer.apply_chat_template(
                [message.as_dict() for message in attempt],
                tools=list(chat.tools) or None,
                tokenize=False,
                add_generation_prompt=is_open,
                **clock,
            )
        except jinja2.TemplateError as error:
            problem = describe(error)
            continue
        if all(each.content.strip() in text for each in attempt if each.role == "system"):
            return text
    raise PrefetchRagError(f"the model's chat template refuses these messages: {problem}")


def _fold_system(messages: Sequence[Message]) -> list[Message]:
    """Move all system text into the first user turn."""
    system = [each.content for each in messages if each.role == "system"]
    others = [each for each in messages if each.role != "system"]
    for index, each in enumerate(others):
        if each.role == "user":
            others[index] = each._replace(content="\n\n".join([*system, each.content]))
            return others
    return [Message("user", "\n\n".join(system)), *others] if system else others


def _transcript(messages: list[Message]) -> str:
    """The prompt for a model that has no chat template."""
    if len(messages) == 1:
        return messages[0].content
    turns = [f"{each.role.capitalize()}: {each.content}" for each in messages]
    return "\n\n".join([*turns, "Assistant:"])
