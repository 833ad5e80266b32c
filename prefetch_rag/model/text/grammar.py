"""An answer's shape as a grammar in llguidance's Lark syntax."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from prefetch_rag.model.text.calls import ID, CallSyntax, JsonCalls, TemplateCalls
from prefetch_rag.model.text.chat import Tool
from prefetch_rag.model.text.reasoning import ReasoningStyle
from prefetch_rag.model.text.shape import NO_PARAMETERS, Shape
from prefetch_rag.model.text.tools import ToolStyle

# Free whitespace would let a small model spend its whole budget on it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SCHEMAS_BY_NAME = ("properties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "anyOf", "oneOf", "additionalProperties")


class Grammar(NamedTuple):
    lark: str
    is_free: bool = False
    """It allows plain text too, and so any stop string or cut-off."""


@dataclass(frozen=True)
class GrammarWriter:
    added: Mapping[str, int]
    """The tokenizer's added tokens."""
    reasoning: ReasoningStyle | None
    prompt_end: str

    def write(self, shape: Shape, tools: Sequence[Tool], style: ToolStyle | None) -> Grammar | None:
        """A model that knows its tools from the prompt alone is free only until it opens a call."""
        calls = style and style.json
        is_free = not (shape.forced or shape.schema)
        if is_free and not (tools and calls and calls.needs_opening):
            return None
        header = self._terms(self.reasoning.answer_opening) if self.reasoning else ""
        rules, answers = ["TEXT: /(?s:.*)/"], []
        if shape.schema and not shape.forced:
            rules.append(f"json: {json_rule(shape.schema)}")
            answers.append(f"{header} json")
        if calls and (tools := shape.forced or tools):
            lead = calls.lead.rstrip() if is_free else ""
            rules += self._call_rules(tools, calls, lead)
            if is_free:
                rules.append(self._until("preface", lead))
                answers += ["TEXT", "preface call"]
            else:
                answers.append("call")
        if style and shape.schema and not shape.forced:
            answers += filter(None, map(self._own_syntax, style.syntaxes))
        thought = self._thought(rules)
        return Grammar("\n".join([f"start: {thought} ({' | '.join(answers)})", *rules]), is_free)

    def _own_syntax(self, syntax: CallSyntax) -> str | None:
        """A call that is not JSON is free once it is opened. Masked, it would never be made."""
        if not (isinstance(syntax, TemplateCalls) and syntax.opening):
            return None
        marks = " | ".join(self._terms(each) for each in self.added if each in syntax.wording)
        return f"{self._terms(syntax.opening)} TEXT {f'(({marks}) TEXT)*' if marks else ''}"

    def _thought(self, rules: list[str]) -> str:
        style = self.reasoning
        if not style or not (
            style.is_open_in(self.prompt_end) or style.may_follow(self.prompt_end)
        ):
            return ""
        rules.append(self._until("thought", style.closing))
        thought = r"thought /\n{1,2}/?"
        if style.is_open_in(self.prompt_end):
            return thought
        return f"({self._terms(style.opening)} {thought})?"

    def _until(self, name: str, mark: str) -> str:
        """A rule for any text, up to and with the first such mark."""
        first, *others = self._parts(mark)
        later = self._terms("".join(others))
        if first in self.added:
            return f"{name}: TEXT {self._terms(first)} {later}"
        return f"{name}: {name}_text {later}\n{name}_text[lazy]: TEXT {json.dumps(first)}"

    def _call_rules(self, tools: Sequence[Tool], calls: JsonCalls, written: str) -> list[str]:
        choice = " | ".join(f"call{number}" for number in range(len(tools)))
        closing = json.dumps("}" * calls.opening.count("{")) if calls.is_object else ""
        # In JSON's own pieces, or the lexer would take an answer's opening brace for a call's.
        pieces = filter(None, re.split(r'(\{|"\w+")', calls.opening.removeprefix(written)))
        rules = [f"call: {' '.join(map(self._terms, pieces))} ({choice}) {closing}"]
        for number, function in enumerate(tool["function"] for tool in tools):
            rules += [
                f"call{number}: {self._terms(function['name'] + calls.middle)} arguments{number}",
                f"arguments{number}: {json_rule(function.get('parameters') or NO_PARAMETERS)}",
            ]
        return rules

    def _parts(self, text: str) -> list[str]:
        marks = sorted([*(it for it in self.added if it in text), ID], key=len, reverse=True)
        return list(filter(None, re.split(f"({'|'.join(map(re.escape, marks))})", text)))

    def _terms(self, text: str) -> str:
        terms = {ID: "/[a-zA-Z0-9]{9}/"} | {it: f"<[{id}]>" for it, id in self.added.items()}
        return " ".join(terms.get(each) or json.dumps(each) for each in self._parts(text))


def json_rule(schema: Mapping[str, Any]) -> str:
    """The right side of a rule in llguidance's Lark syntax."""
    return f"%json {json.dumps(_closed(schema) | {'x-guidance': _LAYOUT})}"


def _closed(schema: Any) -> Any:
    """Forbid keys that a schema only fails to mention, which a small model would go on to add."""
    if isinstance(schema, list):
        return [_closed(each) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    closed = dict(schema)
    has_branches = "properties" in schema and schema.keys() & {"anyOf", "oneOf", "$ref"}
    if "allOf" in schema or has_branches:  # each part names only some of the keys
        return closed
    for key in schema.keys() & _SCHEMAS:
        closed[key] = _closed(schema[key])
    for key in schema.keys() & _SCHEMAS_BY_NAME:
        closed[key] = {name: _closed(each) for name, each in schema[key].items()}
    if "properties" in schema and set(schema.get("required", ())) <= set(schema["properties"]):
        closed.setdefault("additionalProperties", False)
    return closed
