"""Models write a tool call in several syntaxes. This module reads each back out of an answer."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import regex

from prefetch_rag.model.text.chat import Tool, ToolCall
from prefetch_rag.model.text.schema import Schema, parameter_names, with_types

# This stands in a call's wording where the template wrote an id.
ID = "probe0000"
_WORD = re.compile(r"\w+")
_OBJECT = r'\{\s*"(?:name|type|function|id|arguments|parameters)"'
# Whatever their template says, models put these around a call that is a JSON object.
_TAG = r"<\|?tool_calls?\|?>\s*"
_WRAPPING = r"(?:```(?:json)?\s*)?(?:\[\s*)?"
_UNWRAPPING = re.compile(
    r"\s*[,;](?=\s*\{)|(?:\s*\])?(?:\s*```(?!\w))?(?:\s*<\|?/tool_calls?\|?>)?"
)
# Models write line breaks into JSON strings as they are.
_DECODER = json.JSONDecoder(strict=False)


class Found(NamedTuple):
    calls: list[ToolCall]
    end: int


class CallSyntax(ABC):
    """This is one way to write a call. It reads text with its own special tokens spelled out."""

    opening: str
    """A call begins with this text. It is empty where only a pattern is known."""

    @property
    @abstractmethod
    def wording(self) -> str:
        """Return all the fixed text of a call."""

    @property
    @abstractmethod
    def start(self) -> str:
        """Return a pattern for where a call begins."""

    @abstractmethod
    def read(self, text: str, start: regex.Match[str], tools: Sequence[Tool]) -> Found | None:
        """Read the calls that begin there. A broken call gives None or raises `ValueError`."""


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
        """Say whether the name and the arguments stand together in one JSON object."""
        return "{" in self.opening

    @property
    def lead(self) -> str:
        """Return what stands before that object, such as a tag."""
        return self.opening.partition("{")[0]

    @property
    def start(self) -> str:
        if "to=functions." in self.opening:  # GPT-OSS names the channel before or behind it
            return r"(?:<\|channel\|>\w+)?\s?to=functions\."
        if not self.is_object:
            return _loosely(self.opening) or r"\A"
        # Small models forget the tag, and in a list only the first call has it.
        tags = "|".join(filter(None, [_loosely(self.lead.rstrip().removesuffix("[")), _TAG]))
        return rf"(?P<tag>{tags}){'' if self.needs_opening else '?'}{_WRAPPING}(?={_OBJECT})"

    def read(self, text: str, start: regex.Match[str], tools: Sequence[Tool]) -> Found | None:
        if self.is_object:
            return self._read_object(text, start.end(), bool(start["tag"]))
        names = sorted((each["function"]["name"] for each in tools), key=len, reverse=True)
        header = rf"({'|'.join(map(re.escape, names))})(?![\w.-])[^{{}}]{{0,80}}(?=\{{)"
        if not (named := re.compile(header).match(text, start.end())):
            return None
        arguments, end = _DECODER.raw_decode(text, named.end())
        return Found([ToolCall(named[1], arguments)], _behind(self.closing, text, end))

    def _read_object(self, text: str, at: int, is_tagged: bool) -> Found | None:
        """Read one object, with the comma or the brackets and tags that follow it."""
        value, end = _DECODER.raw_decode(text, at)
        call = as_call({"parameters": {}} | value if is_tagged else value)
        tail = _UNWRAPPING.match(text, end)
        end = max(tail.end() if tail else end, _behind(self.closing.removeprefix("}"), text, end))
        # Without its tag, a call in the middle of a sentence is a quotation.
        is_quoted = not is_tagged and re.match(r" *\w", text[end : end + 9])
        return Found([call], end) if call and not is_quoted else None

    def write(self, calls: Sequence[ToolCall]) -> str:
        """Write calls as the model would. If the wording has a list, they share one."""
        each = [f"{self.opening}{it.name}{self.middle}{it.as_json()}{self.closing}" for it in calls]
        if not self.lead.endswith("["):
            return "\n".join(each)
        closing = self.closing.removeprefix("}")
        objects = (it.removeprefix(self.lead).removesuffix(closing) for it in each)
        return f"{self.lead}{', '.join(objects)}{closing}"


class XmlCalls(CallSyntax):
    """A call is a `<function=name>` element with a `<parameter=key>` element for each argument."""

    opening = "<tool_call>\n<function="
    _PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>\n?")
    _END = re.compile(r"\s*(?:</function>(?:\s*</tool_call>)?|</tool_call>)")
    _MARK = re.compile(r"</?(?:parameter|function|tool_call)[=>]")

    @property
    def wording(self) -> str:
        return f"{self.opening}><parameter=></parameter></function></tool_call>"

    @property
    def start(self) -> str:
        return r"(?:<tool_call>\s*)?<function=(?P<name>[^>\s]+)>"

    def read(self, text: str, start: regex.Match[str], tools: Sequence[Tool]) -> Found | None:
        schema, at = _parameters_of(start["name"], tools), start.end()
        known = "|".join(map(re.escape, parameter_names(schema))) or "(?!)"
        # A value ends at its closing tag or, where the model forgot that, at the next element.
        value_end = re.compile(
            r"\n?(?:(?P<closed></parameter>)(?=\s*(?:<parameter=|</function>|</tool_call>))"
            rf"|(?<=\n)(?=<parameter=)|(?=<parameter=(?:{known})>)"
            r"|(?=</function>\s*(?:</?tool_call>|<function=|\Z)))"
        )
        arguments: dict[str, str] = {}
        while parameter := self._PARAMETER.match(text, at):
            key, end = parameter[1].strip(), value_end.search(text, parameter.end())
            if not end or key in arguments:
                return None
            arguments[key], at = text[parameter.end() : end.start()], end.end()
            if not end["closed"] and self._MARK.search(arguments[key]):
                return None  # it is unclear where this value was meant to end
        if not (closed := self._END.match(text, at)):  # it was cut off, and may lack arguments
            return None
        call = ToolCall(start["name"], with_types(arguments, schema, is_quoted=False))
        return Found([call], closed.end())


@dataclass(frozen=True)
class TemplateCalls(CallSyntax):
    """transformers parses these calls, by the `tool_calls` field of a response template."""

    field: Mapping[str, Any]
    opening: str = ""

    @property
    def wording(self) -> str:
        return json.dumps(self.field, ensure_ascii=False).replace('\\"', '"').replace("\\", "")

    @property
    def start(self) -> str:
        return self._pattern("open") or r"\A"

    def read(self, text: str, start: regex.Match[str], tools: Sequence[Tool]) -> Found | None:
        from transformers.utils.chat_parsing import parse_response

        closed = regex.compile(self._pattern("close") or r"\Z").search(text, start.end())
        if not closed or self._has_open_tag(text[start.end() : closed.start()]):
            return None  # arguments would be missing
        template = {"start_anchor": "\0", "fields": {"tool_calls": dict(self.field)}}
        message = parse_response(text[start.start() : closed.end()], template, prefix="")
        is_quoted = self.field.get("content") in ("json", "python-call-list")
        is_quoted |= "value_parser_by" in self.field.get("content_args", ())
        calls = [
            ToolCall(name, with_types(arguments, _parameters_of(name, tools), is_quoted))
            for name, arguments in filter(None, map(as_call, _flat(message.get("tool_calls"))))
        ]
        return Found(calls, closed.end()) if calls else None

    def _pattern(self, side: str) -> str:
        literals = _flat(self.field.get(side))
        return self.field.get(f"{side}_pattern") or "|".join(map(re.escape, literals))

    def _has_open_tag(self, body: str) -> bool:
        """Say whether an argument was left open, so that it is lost or swallows the next one."""
        if not (pattern := self.field.get("content_args", {}).get("tag_pattern")):
            return False
        tag = regex.compile(pattern, regex.DOTALL)
        values = [each.groupdict().get("value") or "" for each in tag.finditer(body)]
        begun = (tag.search(each, partial=True) for each in [*values, tag.sub("", body)])
        return any(each and each["key"] and each.end("key") < each.end() for each in begun)


HERMES = JsonCalls('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>")
HARMONY = JsonCalls("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", "")
LFM = JsonCalls('<|tool_call_start|>[{"name": "', '", "arguments": ', "}]<|tool_call_end|>")
GRANITE = JsonCalls('<|tool_call|>[{"name": "', '", "arguments": ', "}]")
# These are for templates that do not write arguments as JSON. A mark in the wording tells which.
OTHER_SYNTAXES = {
    "<parameter=": XmlCalls(),
    "<|tool_call_start|>": TemplateCalls(
        {
            "open": "<|tool_call_start|>",
            "close": "<|tool_call_end|>",
            "content": "python-call-list",
        },
        "<|tool_call_start|>",
    ),
    '<|"|>': TemplateCalls(
        {
            "open_pattern": r"<\|tool_call>call:(?P<name>[\w.-]+)",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            "repeats": True,
            "transform": {"name": "{name}", "arguments": "{content}"},
        },
        "<|tool_call>call:",
    ),
}


def as_python(calls: Sequence[ToolCall]) -> str:
    """Write calls as LFM2 does, as one list of Python calls."""

    def argument(key: str, value: Any) -> str:
        literal = json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
        return f"{key}={literal}"

    each = (f"{name}({', '.join(argument(*it) for it in given.items())})" for name, given in calls)
    return f"<|tool_call_start|>[{', '.join(each)}]<|tool_call_end|>"


def as_call(value: Any) -> ToolCall | None:
    """Read a call from a JSON object in any of the usual shapes, or return None."""
    if not isinstance(value, dict):
        return None
    if isinstance(inner := value.get("function"), dict):
        return as_call(inner)
    name, arguments = value.get("name", inner), value.get("arguments", value.get("parameters"))
    if isinstance(arguments, str):
        arguments = _DECODER.decode(arguments)
    if isinstance(name, str) and isinstance(arguments, dict):
        return ToolCall(name, arguments)
    return None


@dataclass(frozen=True)
class CallReader:
    """This finds the calls of some tools in a text. A broken call, or another's, stays text."""

    syntaxes: Sequence[CallSyntax] = ()
    tools: Sequence[Tool] = ()
    accepts: Callable[[ToolCall], bool] = lambda _: True

    def read(self, text: str) -> tuple[str, list[ToolCall]]:
        """Return the text around the calls, and the calls."""
        for syntax in self.syntaxes:
            if found := list(self._find(text, syntax)):
                ends = [0, *(each.end for _, each in found)]
                starts = [*(start for start, _ in found), len(text)]
                before, *after = (text[end:start] for end, start in zip(ends, starts, strict=True))
                said = "".join(each for each in after if _says_something(each, syntax))
                return before + said, [call for _, each in found for call in each.calls]
        return text, []

    def read_last(self, text: str) -> tuple[str, list[ToolCall]]:
        """Return the calls that a text ends with, and all that stands before them."""
        for syntax in self.syntaxes:
            cut, calls = len(text), list[ToolCall]()
            for start, found in reversed(list(self._find(text, syntax))):
                if _says_something(text[found.end : cut], syntax):
                    break
                cut, calls = start, found.calls + calls
            if calls:
                return text[:cut], calls
        return text, []

    def _find(self, text: str, syntax: CallSyntax) -> Iterator[tuple[int, Found]]:
        names, end = {each["function"]["name"] for each in self.tools}, 0
        for start in regex.finditer(syntax.start, text):
            with suppress(ValueError, RecursionError):
                found = syntax.read(text, start, self.tools) if start.start() >= end else None
                if found and all(it.name in names and self.accepts(it) for it in found.calls):
                    json.dumps(found.calls, allow_nan=False)  # no client could read NaN
                    end = found.end
                    yield start.start(), found


def _parameters_of(name: str, tools: Sequence[Tool]) -> Schema:
    functions = (each["function"] for each in tools)
    return next((it.get("parameters") or {} for it in functions if it["name"] == name), {})


def _says_something(text: str, syntax: CallSyntax) -> bool:
    return not set(_WORD.findall(text)) <= set(_WORD.findall(syntax.wording))


def _behind(closing: str, text: str, at: int) -> int:
    """Return where a closing that stands at this place ends, or else the place itself."""
    closed = re.compile(rf"\s*{_loosely(closing)}").match(text, at) if closing.strip() else None
    return at + len(closed[0].rstrip()) if closed else at


def _flat(value: Any) -> list[Any]:
    if isinstance(value, list):
        return [each for item in value for each in _flat(item)]
    return [] if value is None else [value]


def _loosely(text: str) -> str:
    """Return a pattern for a text with any spacing after its characters, and with any id."""
    parts = ("".join(part.split()) for part in text.split(ID))
    return r"\w*".join("".join(rf"{re.escape(each)}\s*" for each in part) for part in parts)
