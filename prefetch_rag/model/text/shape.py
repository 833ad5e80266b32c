"""A call may demand that its answer is a tool call, or JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.model.text.chat import Chat, Message, Tool
from prefetch_rag.model.text.tools import forced_tools

ANY_OBJECT = {"type": "object"}
SHAPE_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls", "response_format")
NO_PARAMETERS = {"type": "object", "properties": {}}


class Shape(NamedTuple):
    forced: Sequence[Tool] = ()
    """The answer must be one call of one of these tools."""
    schema: Mapping[str, Any] | None = None
    """The answer must be JSON that follows this schema, unless it is a tool call."""
    is_parallel: bool = True
    """If this is False, only the answer's first tool call counts."""


def shaped(
    chat: Chat, tools: Any, tool_choice: Any, parallel_tool_calls: Any, response_format: Any
) -> tuple[Chat, Shape]:
    """Turn the arguments of OpenAI's protocol into a chat and the shape of its answer."""
    tools = [] if tool_choice == "none" else list(tools or ())
    schema = _schema_in(response_format) if response_format else None
    chat = replace(chat, messages=_asking_for(schema, list(chat.messages)), tools=tools)
    return chat, Shape(forced_tools(tools, tool_choice), schema, parallel_tool_calls is not False)


def _schema_in(response_format: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Return the schema of a `response_format` in OpenAI's form or in `ChatHuggingFace`'s."""
    if (kind := response_format.get("type")) not in ("text", "json_object", "json_schema"):
        raise PrefetchRagError(
            'the type of response_format must be "text", "json_object" or "json_schema"'
        )
    holder = response_format.get("json_schema") or response_format
    schema = holder.get("schema") or ANY_OBJECT if isinstance(holder, Mapping) else None
    if not isinstance(schema, Mapping):
        raise PrefetchRagError("the schema of response_format must be a JSON object")
    return None if kind == "text" else schema


def _asking_for(schema: Mapping[str, Any] | None, messages: list[Message]) -> list[Message]:
    """Add the schema to the last question, since only the prompt can say what its keys mean."""
    users = [at for at, each in enumerate(messages) if each.role == "user"]
    if not users or schema in (None, ANY_OBJECT):
        return messages
    at, shape = users[-1], json.dumps(schema, ensure_ascii=False)
    asked = f"{messages[at].content}\n\nAnswer with JSON that follows this schema: {shape}"
    return [*messages[:at], messages[at]._replace(content=asked), *messages[at + 1 :]]
