"""LlamaIndex's messages and tool calls are translated for the engine."""

import json
from typing import Any

from llama_index.core.base.llms.types import ChatMessage, ThinkingBlock, ToolCallBlock
from llama_index.core.llms.llm import ToolSelection

from prefetch_rag import PrefetchRagError
from prefetch_rag.model.text.chat import Message, ToolCall, template_role


def as_message(message: ChatMessage) -> Message:
    """Translate one message, or raise if it holds anything that a text model cannot read."""
    if other := {block.block_type for block in message.blocks} - {"text", "thinking", "tool_call"}:
        raise PrefetchRagError(f"this model reads only text, not {', '.join(sorted(other))}")
    role, text = template_role(message.role.value), message.content or ""
    if role == "tool":
        return Message(role, text, {"tool_call_id": message.additional_kwargs.get("tool_call_id")})
    if role != "assistant":
        return Message(role, text)
    calls = [(it.tool_id, ToolCall(it.tool_name, it.tool_kwargs)) for it in selections_in(message)]
    thoughts = (it.content or "" for it in message.blocks if isinstance(it, ThinkingBlock))
    return Message.reply(text, calls, "".join(thoughts))


def selections_in(message: ChatMessage) -> list[ToolSelection]:
    """Return the tool calls that a message holds."""
    return [
        ToolSelection(
            tool_id=block.tool_call_id or "",
            tool_name=block.tool_name,
            tool_kwargs=_arguments(block.tool_kwargs),
        )
        for block in message.blocks
        if isinstance(block, ToolCallBlock)
    ]


def _arguments(given: dict[str, Any] | str) -> Any:
    try:
        return json.loads(given or "{}") if isinstance(given, str) else given
    except ValueError as error:
        raise PrefetchRagError(f"a tool call's arguments are not JSON: {error}") from error
