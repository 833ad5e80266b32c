"""These types are OpenAI's chat requests and responses, and what a replica tells the gateway."""

import time
import uuid
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    Json,
    ValidationError,
    field_validator,
    model_validator,
)

from prefetch_rag.config import Decoding, ServerDecoding, Stops
from prefetch_rag.model.text.chat import (
    REASONING_KEY,
    Chat,
    Message,
    ToolCall,
    new_call_id,
    template_role,
)
from prefetch_rag.model.text.shape import NO_PARAMETERS, SHAPE_OPTIONS, Shape, shaped
from prefetch_rag.reporting.report import Report
from prefetch_rag.scheduling.events import Reasoning

Piece = str | Reasoning

# These limits are checked before anything is built. A tool's schema has some dozens of values.
MAX_VALUES = 50_000
MAX_TOOLS = 512
# These fields are hints that change no answer.
_HARMLESS = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention"),
}
# A reply without these would be the wrong kind of reply. Each may have the value that is off.
_REFUSED: dict[str, Any] = {"n": 1, "modalities": ["text"], "function_call": "none"}
_REFUSED |= dict.fromkeys(("logprobs", "top_logprobs", "audio", "functions", "web_search_options"))


class Refusal(Exception):
    """This error is for the client. It has an HTTP status, and a body in OpenAI's form."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(status, message, code)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": None, "code": code}}


class TextPart(BaseModel):
    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class CalledFunction(BaseModel):
    name: str
    arguments: Json[dict[str, Any]] | dict[str, Any] | str | None = Field(
        None, union_mode="left_to_right"
    )

    def as_call(self) -> ToolCall:
        """Return the call. A client may hand back arguments that it could not parse."""
        given = self.arguments or {}
        return ToolCall(self.name, {"unparsed": given} if isinstance(given, str) else given)


class EarlierCall(BaseModel):
    id: str = ""
    function: CalledFunction


class Turn(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    reasoning_content: str | None = None
    tool_calls: list[EarlierCall] | None = None
    tool_call_id: str | None = None

    @property
    def text(self) -> str:
        parts = self.content or ""
        return parts if isinstance(parts, str) else "\n".join(part.text for part in parts)

    def as_message(self) -> Message:
        if self.role == "assistant":
            calls = [(each.id, each.function.as_call()) for each in self.tool_calls or ()]
            return Message.reply(self.text, calls, self.reasoning_content)
        extras = {"tool_call_id": self.tool_call_id or ""} if self.role == "tool" else {}
        return Message(template_role(self.role), self.text, extras)


class Function(BaseModel):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None


class FunctionTool(BaseModel):
    type: Literal["function"]
    function: Function


class FunctionChoice(BaseModel):
    function: Function


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: list[FunctionChoice]


class AllowedChoice(BaseModel):
    allowed_tools: AllowedTools


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: list[Turn] = Field(min_length=1, fail_fast=True)
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    max_tokens: int | None = Field(default=None, gt=0)
    max_completion_tokens: int | None = Field(default=None, gt=0)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)
    # Far beyond these bounds, the scores overflow.
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    stop: Stops | None = None
    tools: Annotated[list[FunctionTool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | FunctionChoice | AllowedChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_bounded(cls, body: Any) -> Any:
        values = [body]
        for value in values:
            if isinstance(value, dict) and isinstance(text := value.get("arguments"), str):
                # The string holds JSON, whose commas and brackets bound its number of values.
                values += [None] * min(sum(map(text.count, ",[{")), MAX_VALUES)
            if isinstance(value, dict | list):
                if len(values) + len(value) > MAX_VALUES:
                    raise ValueError(f"it holds more than {MAX_VALUES:,} JSON values")
                values += value.values() if isinstance(value, dict) else value
        return body

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _is_supported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value and name in _REFUSED and value != _REFUSED[name]:
                raise ValueError(f"{name} is not supported")
        if not self.question:
            raise ValueError("the messages must hold a user's question")
        return self

    @property
    def question(self) -> str:
        return next((it.text.strip() for it in reversed(self.messages) if it.role == "user"), "")

    @property
    def ignored(self) -> list[str]:
        """Return the unknown fields, which may have been meant to change the answer."""
        extras = (self.model_extra or {}).items()
        return [name for name, value in extras if value and name not in {*_HARMLESS, *_REFUSED}]

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            where = ".".join(map(str, first["loc"][:3]))
            raise Refusal(400, f"{where or 'the request'}: {first['msg']}") from None

    def decoding(self, defaults: Decoding) -> ServerDecoding:
        """Return the request's settings, with the server's own for those that it leaves out."""
        given = self.model_dump(include=set(ServerDecoding.model_fields), exclude_none=True)
        if limit := self.max_completion_tokens or self.max_tokens:
            given["max_new_tokens"] = limit
        if self.top_k == -1:
            given["top_k"] = 0
        if self.top_p == 0:  # Only the best token is left, so decoding is greedy.
            given |= {"top_p": None, "do_sample": False}
        variables = dict(defaults.chat_template_kwargs or {})
        if self.reasoning_effort == "none":
            variables["enable_thinking"] = False
        elif self.reasoning_effort:
            variables["reasoning_effort"] = self.reasoning_effort
        given["chat_template_kwargs"] = variables | (self.chat_template_kwargs or {})
        own = defaults.model_dump(include=set(Decoding.model_fields))
        return ServerDecoding.model_validate(own | given)

    def shaped(self, task: str) -> tuple[Chat, Shape]:
        """Return the chat, with `task` in place of its question, and the shape of its answer."""
        turns = [each.as_message() for each in self.messages]
        turns[max(at for at, it in enumerate(turns) if it.role == "user")] = Message("user", task)
        given = self.model_dump(include=set(SHAPE_OPTIONS), exclude_none=True)
        if isinstance(self.tool_choice, AllowedChoice):
            allowed = self.tool_choice.allowed_tools
            names = {each.function.name for each in allowed.tools}
            tools = [it for it in given.get("tools", ()) if it["function"]["name"] in names]
            given |= {"tools": tools, "tool_choice": allowed.mode}
        for tool in given.get("tools", ()):  # Templates assume that both fields are there.
            tool["function"].setdefault("description", "")
            tool["function"].setdefault("parameters", NO_PARAMETERS)
        return shaped(Chat(turns), **{name: given.get(name) for name in SHAPE_OPTIONS})


class Ending(BaseModel):
    """A replica sends this last, after the pieces of its answer."""

    report: Report
    sources: list[dict[str, str]]
    retrieval_s: float
    calls: list[ToolCall] = []

    @property
    def finish_reason(self) -> str:
        return "tool_calls" if self.calls else self.report.finish_reason

    def tool_calls(self) -> list[dict[str, Any]]:
        return [
            {
                "id": new_call_id(),
                "type": "function",
                "function": {"name": call.name, "arguments": call.as_json()},
            }
            for call in self.calls
        ]


class Completion:
    """This writes one answer as OpenAI's response, whole or as the chunks of a stream."""

    def __init__(self, model: str) -> None:
        id = f"chatcmpl-{uuid.uuid4().hex}"
        self._head = {"id": id, "created": int(time.time()), "model": model}

    def whole(self, pieces: list[Piece], ending: Ending) -> dict[str, Any]:
        text = "".join(each for each in pieces if isinstance(each, str))
        message = {"role": "assistant", "content": text or (None if ending.calls else "")}
        thought = "".join(each.text for each in pieces if isinstance(each, Reasoning))
        extras = {REASONING_KEY: thought, "tool_calls": ending.tool_calls()}
        whole = message | {name: value for name, value in extras.items() if value}
        choice = {"index": 0, "message": whole, "finish_reason": ending.finish_reason}
        body = {"object": "chat.completion", "choices": [choice], "usage": _usage(ending.report)}
        return self._head | body | _account(ending)

    def piece(self, delta: dict[str, Any], ending: Ending | None = None) -> dict[str, Any]:
        reason = ending.finish_reason if ending else None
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
