"""LangChain's messages for the engine, and the engine's answer as message chunks."""

import json
import uuid
from typing import Any

from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    ToolMessage,
    convert_to_openai_messages,
)
from langchain_core.messages.tool import tool_call_chunk

from langchain_prefetch_rag.host import JOINED_KEY
from prefetch_rag import PrefetchRagError, Report
from prefetch_rag.model.text.chat import Message
from prefetch_rag.model.text.tools import CallFormat, ToolCall

_READABLE = {"text", "reasoning", "tool_call", "invalid_tool_call"}


def as_message(message: BaseMessage) -> Message:
    kinds = {
        block["value"].get("type") if block["type"] == "non_standard" else block["type"]
        for block in message.content_blocks
    }
    if other := kinds - _READABLE - {"tool_use"}:  # that one repeats `tool_calls`
        raise PrefetchRagError(f"this model reads only text, not {', '.join(map(str, other))}")
    extras: dict[str, Any] = {}
    if isinstance(message, AIMessage) and (calls := message.tool_calls):
        extras["tool_calls"] = [
            ToolCall(each["name"], each["args"]).for_template(each["id"] or "") for each in calls
        ]
    if isinstance(message, ToolMessage):
        extras = {"tool_call_id": message.tool_call_id, "name": message.name or ""}
    return Message(convert_to_openai_messages([message])[0]["role"], str(message.text), extras)


class Reply:
    """Passes an answer's text on, but holds back what may be a tool call."""

    def __init__(
        self, calls: CallFormat | None, names: list[str], is_parallel: bool = True
    ) -> None:
        self._names = names
        self._most_calls = None if is_parallel else 1
        self._format = calls
        self._held = ""

    def push(self, piece: str) -> str:
        if not self._format:
            return piece
        plain = 0 if self._held else self._format.plain_length(piece)
        self._held += piece[plain:]
        return piece[:plain]

    def last_chunk(self, report: Report, metadata: dict[str, Any]) -> AIMessageChunk:
        rest, calls = self._format.parse(self._held, self._names) if self._format else ("", [])
        return AIMessageChunk(
            content=rest,
            chunk_position="last",
            tool_call_chunks=[
                # Mistral's templates take only ids of nine letters and digits.
                tool_call_chunk(name=name, args=json.dumps(args), id=uuid.uuid4().hex[:9], index=at)
                for at, (name, args) in enumerate(calls[: self._most_calls])
            ],
            additional_kwargs={JOINED_KEY: report.joined} if report.joined else {},
            response_metadata=metadata | ({"finish_reason": "tool_calls"} if calls else {}),
            usage_metadata={
                "input_tokens": report.prompt_tokens,
                "output_tokens": report.output_tokens,
                "total_tokens": report.prompt_tokens + report.output_tokens,
                "input_token_details": {"cache_read": report.reused_tokens},
            },
        )
