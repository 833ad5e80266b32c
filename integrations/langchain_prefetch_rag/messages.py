"""LangChain's messages are translated for the engine, and its answer into message chunks."""

from typing import Any

from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    ToolMessage,
    convert_to_openai_messages,
)
from langchain_core.messages.tool import tool_call_chunk

from langchain_prefetch_rag.host import JOINED_KEY, Piece
from prefetch_rag import PrefetchRagError, Report
from prefetch_rag.model.text.chat import (
    REASONING_KEY,
    Message,
    ToolCall,
    new_call_id,
    template_role,
)
from prefetch_rag.scheduling.events import Called, Reasoning

_READABLE = {"text", "reasoning", "tool_call", "invalid_tool_call"}


def as_message(message: BaseMessage) -> Message:
    """Translate one message, or raise if it holds anything that a text model cannot read."""
    kinds = {
        block["value"].get("type") if block["type"] == "non_standard" else block["type"]
        for block in message.content_blocks
    }
    if other := kinds - _READABLE - {"tool_use"}:  # A `tool_use` block repeats `tool_calls`.
        raise PrefetchRagError(f"this model reads only text, not {', '.join(map(str, other))}")
    text, extras = str(message.text), {}
    if isinstance(message, AIMessage):
        calls = [(it["id"] or "", ToolCall(it["name"], it["args"])) for it in message.tool_calls]
        thoughts = (
            it.get("reasoning", "") for it in message.content_blocks if it["type"] == "reasoning"
        )
        return Message.reply(text, calls, "".join(thoughts))
    if isinstance(message, ToolMessage):
        extras = {"tool_call_id": message.tool_call_id, "name": message.name or ""}
    return Message(template_role(convert_to_openai_messages([message])[0]["role"]), text, extras)


class Reply:
    """This turns the pieces of an answer into message chunks. The last has the tool calls."""

    def __init__(self) -> None:
        self._calls: list[ToolCall] = []

    def chunk(self, piece: Piece) -> AIMessageChunk | None:
        if isinstance(piece, Called):
            self._calls = piece.calls
            return None
        if isinstance(piece, Reasoning):
            return AIMessageChunk(content="", additional_kwargs={REASONING_KEY: piece.text})
        return AIMessageChunk(content=piece)

    def last_chunk(self, report: Report, metadata: dict[str, Any]) -> AIMessageChunk:
        return AIMessageChunk(
            content="",
            chunk_position="last",
            tool_call_chunks=[
                tool_call_chunk(name=call.name, args=call.as_json(), id=new_call_id(), index=at)
                for at, call in enumerate(self._calls)
            ],
            additional_kwargs={JOINED_KEY: report.joined} if report.joined else {},
            response_metadata=metadata | ({"finish_reason": "tool_calls"} if self._calls else {}),
            usage_metadata={
                "input_tokens": report.prompt_tokens,
                "output_tokens": report.output_tokens,
                "total_tokens": report.prompt_tokens + report.output_tokens,
                "input_token_details": {"cache_read": report.reused_tokens},
            },
        )
