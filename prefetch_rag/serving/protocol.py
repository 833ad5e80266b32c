"""OpenAI's chat requests and responses, and what a replica tells the gateway."""

import time
import uuid
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from prefetch_rag.config import Decoding
from prefetch_rag.reporting.report import Report

# They change no answer. Any other field that we do not know must be off.
_HARMLESS = {"model", "user", "metadata", "store", "service_tier", "parallel_tool_calls"}
_DEFAULTS: dict[str, Any] = {"n": 1, "response_format": {"type": "text"}, "tool_choice": "none"}


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(status, message, code)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": None, "code": code}}


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Turn(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    @property
    def text(self) -> str:
        parts = self.content
        return parts if isinstance(parts, str) else "\n".join(part.text for part in parts)


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: list[Turn] = Field(min_length=1)
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    max_tokens: int | None = Field(default=None, gt=0)
    max_completion_tokens: int | None = Field(default=None, gt=0)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, gt=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    stop: str | list[str] | None = None

    @model_validator(mode="after")
    def _is_supported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value and name not in _HARMLESS and value != _DEFAULTS.get(name):
                raise ValueError(f"{name} is not supported")
        if self.messages[-1].role != "user" or not self.messages[-1].text.strip():
            raise ValueError("the last message must be a user's question")
        return self

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"][:3]))
            raise Refusal(400, f"{where or 'the request'}: {first['msg']}") from None

    def decoding(self) -> Decoding:
        given = self.model_dump(include={"temperature", "top_p", "seed", "stop"})
        limit = self.max_completion_tokens or self.max_tokens
        return Decoding.model_validate(given | ({"max_new_tokens": limit} if limit else {}))


class Ending(BaseModel):
    """A replica's last word, after the pieces of its text."""

    report: Report
    sources: list[dict[str, str]]
    retrieval_s: float


class Completion:
    def __init__(self, model: str) -> None:
        id = f"chatcmpl-{uuid.uuid4().hex}"
        self._head = {"id": id, "created": int(time.time()), "model": model}

    def whole(self, text: str, ending: Ending) -> dict[str, Any]:
        message = {"role": "assistant", "content": text}
        choice = {"index": 0, "message": message, "finish_reason": ending.report.finish_reason}
        body = {"object": "chat.completion", "choices": [choice], "usage": _usage(ending.report)}
        return self._head | body | _account(ending)

    def piece(self, delta: dict[str, str], ending: Ending | None = None) -> dict[str, Any]:
        reason = ending.report.finish_reason if ending else None
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        body = {"object": "chat.completion.chunk", "choices": [choice]}
        return self._head | body | (_account(ending) if ending else {})

    def usage(self, ending: Ending) -> dict[str, Any]:
        return self.piece({}) | {"choices": [], "usage": _usage(ending.report)}


def _usage(report: Report) -> dict[str, Any]:
    return {
        "prompt_tokens": report.prompt_tokens,
        "completion_tokens": report.output_tokens,
        "total_tokens": report.prompt_tokens + report.output_tokens,
        "prompt_tokens_details": {"cached_tokens": report.reused_tokens},
    }


def _account(ending: Ending) -> dict[str, Any]:
    return {"sources": ending.sources, "prefetch_rag": ending.report.model_dump(mode="json")}
