"""The ways in which models write a tool call, and reading calls back out of an answer."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import regex

from prefetch_rag.model.text.chat import Tool, ToolCall

# It stands in a call's wording where the template wrote an id.
ID = "probe0000"
_WORD = re.compile(r"\w+")
_OBJECT = r'\{\s*"(?:name|type|function|id|arguments|parameters)"'


class Found(NamedTuple):
    calls: list[ToolCall]
    end: int


class CallSyntax(ABC):
    """It reads text in which the special tokens that its `wording` holds are spelled out."""

    @property
    @abstractmethod
    def wording(self) -> str:
        """All the fixed text of a call."""

    @property
    @abstractmethod
    def start(self) -> str:
        """A pattern for where a call begins."""

    @abstractmethod
    def read(self, text: str, start: regex.Match[str], tools: Sequence[Tool]) -> Found | None:
        """The calls that begin there, of whatever name. May raise `ValueError`."""


@dataclass(frozen=True)
class JsonCalls(CallSyntax):
    """A call is the opening, a name, the middle, its arguments as JSON, and the closing."""

    opening: str
    middle: str
    closing: str
    needs_opening: bool = False

    @property
    def wording(self) -> str:
        return self.opening + self.middle + self.closing

    @property
    def is_object(self) -> bool:
        """The name is a value in one JSON object with the arguments."""
        return "{" in self.opening

    @property
    def lead(self) -> str:
        return self.opening.partition("{")[0]

    @property
    def start(self) -> str:
        if "to=functions." in self.opening:  # GPT-OSS names the channel before or behind it
            return r"(?:<\|channel\|>\w+)?\s?to=functions\."
        if not self.is_object:
            return _loosely(self.opening) or r"\A"
        # Small models forget the tag, and in a list only the first call has it.
        return rf"(?:{_loosely(self.lead)}){'' if self.needs_opening else '?'}(?={_OBJECT})"

    def read(self, text: str, start: regex.Match[str], tools: Sequence[Tool]) -> Found | None:
        if self.is_object:
            value, end = json.JSONDecoder().raw_decode(text, start.end())
            is_tagged = bool(start[0].strip())
            call = as_call({"parameters": {}} | value if is_tagged else value)
            # Without its tag, one in the middle of a sentence is a quotation.
            is_quoted = not is_tagged and re.match(r" *\w", text[end : end + 9])
            return Found([call], end) if call and not is_quoted else None
        names = sorted((each["function"]["name"] for each in tools), key=len, reverse=True)
        header = rf"({'|'.join(map(re.escape, names))})(?![\w.-])[^{{}}]{{0,80}}(?=\{{)"
        if not (named := re.compile(header).match(text, start.end())):
            return None
        arguments, end = json.JSONDecoder().raw_decode(text, named.end())
        return Found([ToolCall(named[1], arguments)], end)

    def write(self, call: ToolCall) -> str:
        arguments = json.dumps(call.arguments, ensure_ascii=False, default=str)
        return f"{self.opening}{call.name}{self.middle}{arguments}{self.closing}"


@dataclass(frozen=True)
class TemplateCalls(CallSyntax):
    """transformers parses them, by the `tool_calls` field of a response template."""

    field: Mapping[str, Any]
    opening: str = ""
    """For a grammar, where it is known."""

    @property
    def wording(self) -> str:
        return json.dumps(self.field, ensure_ascii=False).replace('\\"', '"').replace("\\", "")

    @property
    def start(self) -> str:
        return self._pattern("open") or r"\A"

    def read(self, text: str, start: regex.Match[str], tools: Sequence[Tool]) -> Found | None:
        from transformers.utils.chat_parsing import parse_response

        closed = regex.compile(self._pattern("close") or r"\Z").search(text, start.end())
        if not closed:  # it was cut off, and may lack arguments
            return None
        end = closed.end()
        template = {"start_anchor": "\0", "fields": {"tool_calls": dict(self.field)}}
        message = parse_response(
            text[start.start() : end], template, prefix="", tools=[dict(it) for it in tools]
        )
        calls = [call for it in _flat(message.get("tool_calls")) if (call := as_call(it))]
        return Found(calls, end) if calls else None

    def _pattern(self, side: str) -> str:
        literals = _flat(self.field.get(side))
        return self.field.get(f"{side}_pattern") or "|".join(map(re.escape, literals))


HERMES = JsonCalls('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>")
HARMONY = JsonCalls("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", "")
LFM = JsonCalls('<|tool_call_start|>[{"name": "', '", "arguments": ', "}]<|tool_call_end|>")
# transformers casts the arguments to their schema's types only in this shape.
_NAMED = {"repeats": True, "transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
# For templates that write arguments otherwise than as JSON, by a mark in their wording.
OTHER_SYNTAXES = {
    "<parameter=": TemplateCalls(
        _NAMED
        | {
            "open_pattern": r"(?:<tool_call>\s*)?<function=(?P<name>[^>\s]+)>",
            "close_pattern": r"</function>(?:\s*</tool_call>)?",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"
            },
        },
        "<tool_call>\n<function=",
    ),
    "<|tool_call_start|>": TemplateCalls(
        {
            "open": "<|tool_call_start|>",
            "close": "<|tool_call_end|>",
            "content": "python-call-list",
        },
        "<|tool_call_start|>",
    ),
    '<|"|>': TemplateCalls(
        _NAMED
        | {
            "open_pattern": r"<\|tool_call>call:(?P<name>[\w.-]+)",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        },
        "<|tool_call>call:",
    ),
}


def as_python(call: ToolCall) -> str:
    """As LFM2 writes it."""
    arguments = ", ".join(
        f"{key}={json.dumps(it, ensure_ascii=False) if isinstance(it, str) else repr(it)}"
        for key, it in call.arguments.items()
    )
    return f"<|tool_call_start|>[{call.name}({arguments})]<|tool_call_end|>"


def as_call(value: Any) -> ToolCall | None:
    """From a JSON object in any of the usual shapes."""
    if not isinstance(value, dict):
        return None
    if isinstance(inner := value.get("function"), dict):
        return as_call(inner)
    name, arguments = value.get("name", inner), value.get("arguments", value.get("parameters"))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if isinstance(name, str) and isinstance(arguments, dict):
        return ToolCall(name, arguments)
    return None


def read_calls(
    text: str, syntaxes: Sequence[CallSyntax], tools: Sequence[Tool]
) -> tuple[str, list[ToolCall]]:
    """An answer's calls of these tools, and the text around them. A broken call stays text."""
    names = {each["function"]["name"] for each in tools}
    for syntax in syntaxes:
        calls: list[ToolCall] = []
        around, end = [], 0
        for start in regex.finditer(syntax.start, text):
            with suppress(ValueError, RecursionError):
                found = syntax.read(text, start, tools) if start.start() >= end else None
                if found and all(call.name in names for call in found.calls):
                    calls += found.calls
                    around.append(text[end : start.start()])
                    end = found.end
        if calls:
            fixed = set(_WORD.findall(syntax.wording))
            before, *after = *around, text[end:]
            said = (each for each in after if not set(_WORD.findall(each)) <= fixed)
            return before + "".join(_without_closing(each, syntax) for each in said), calls
    return text, []


def _without_closing(text: str, syntax: CallSyntax) -> str:
    closing = getattr(syntax, "closing", "").strip().removeprefix("}").strip()
    return re.sub(rf"\A\s*{re.escape(closing)}", "", text) if closing else text


def _flat(value: Any) -> list[Any]:
    if isinstance(value, list):
        return [each for item in value for each in _flat(item)]
    return [] if value is None else [value]


def _loosely(text: str) -> str:
    """A pattern for a text with any spacing after its characters, and any id."""
    parts = ("".join(part.split()) for part in text.split(ID))
    return r"\w*".join("".join(rf"{re.escape(each)}\s*" for each in part) for part in parts)
