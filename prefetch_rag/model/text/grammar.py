"""This writes the grammar of a whole answer: its reasoning, and then text, JSON or a call."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from prefetch_rag.model.text.calls import ID, CallSyntax, JsonCalls
from prefetch_rag.model.text.chat import Tool
from prefetch_rag.model.text.json_grammar import JsonGrammar
from prefetch_rag.model.text.reasoning import ReasoningStyle
from prefetch_rag.model.text.schema import require_valid
from prefetch_rag.model.text.shape import NO_PARAMETERS, Shape
from prefetch_rag.model.text.tools import ToolStyle


class Grammar(NamedTuple):
    lark: str
    is_free: bool = False
    """A free grammar allows plain text too, so a stop string or the budget may end the answer."""
    checks_answer: bool = False
    """The grammar allows more than the answer's schema does, so the JSON needs a check."""
    checked_tools: frozenset[str] = frozenset()
    """The arguments of these tools need such a check."""


@dataclass(frozen=True)
class GrammarWriter:
    added: Mapping[str, int]
    """These are the tokenizer's added tokens, which a grammar must name by their ids."""
    reasoning: ReasoningStyle | None
    prompt_end: str

    def write(self, shape: Shape, tools: Sequence[Tool], style: ToolStyle | None) -> Grammar | None:
        """Return the grammar for a call, or None if the answer needs none.

        A model that knows its tools from the prompt alone is free only until it opens a call.
        """
        calls = style and style.json
        is_free = not (shape.forced or shape.schema)
        if is_free and not (tools and calls and calls.needs_opening):
            return None
        header = self._terms(self.reasoning.answer_opening) if self.reasoning else ""
        rules, answers, checks_answer, checked_tools = ["TEXT: /(?s:.*)/"], [], False, set[str]()
        if shape.schema and not shape.forced:
            value = JsonGrammar("json", shape.schema, keeps_order=True)
            if checks_answer := not value.is_exact:
                require_valid(shape.schema)
            rules += value.rules
            answers.append(f"{header} json")
        if calls and (tools := shape.forced or tools):
            lead = calls.lead.rstrip() if is_free else ""
            rules += self._call_rules(tools, calls, lead, checked_tools)
            if is_free:
                rules.append(self._until("preface", lead))
                answers += ["TEXT", "preface call"]
            else:
                answers.append("call")
        if style and shape.schema and not shape.forced:
            answers += filter(None, map(self._own_syntax, style.syntaxes))
        start = self._behind_thought(f"({' | '.join(answers)})", rules, is_free)
        lark = "\n".join([f"start: {start}", *rules])
        return Grammar(lark, is_free, checks_answer, frozenset(checked_tools))

    def _own_syntax(self, syntax: CallSyntax) -> str | None:
        """Allow a call that is not JSON, and leave it free once it is opened.

        If its opening were masked, the model could never make a call in its own words.
        """
        if isinstance(syntax, JsonCalls) or not syntax.opening:
            return None
        marks = " | ".join(self._terms(each) for each in self.added if each in syntax.wording)
        return f"{self._terms(syntax.opening)} TEXT {f'(({marks}) TEXT)*' if marks else ''}"

    def _behind_thought(self, answer: str, rules: list[str], is_free: bool) -> str:
        """Put the reasoning before an answer. Under a free grammar, the turn may end within it."""
        style = self.reasoning
        is_open = style and style.is_open_in(self.prompt_end)
        if not style or not (is_open or style.may_follow(self.prompt_end)):
            return answer
        rules.append(self._until("thought", style.closing))
        thought = rf"(thought /\n{{1,2}}/? {answer}{' | TEXT' if is_free else ''})"
        return thought if is_open else f"{self._terms(style.opening)} {thought} | {answer}"

    def _until(self, name: str, mark: str) -> str:
        """Return a rule for any text up to and including the first such mark."""
        first, *others = self._parts(mark)
        later = self._terms("".join(others))
        if first in self.added:
            return f"{name}: TEXT {self._terms(first)} {later}"
        return f"{name}: {name}_text {later}\n{name}_text[lazy]: TEXT {json.dumps(first)}"

    def _call_rules(
        self, tools: Sequence[Tool], calls: JsonCalls, written: str, checked: set[str]
    ) -> list[str]:
        """Return the rules for a call, and add the tools that they cannot hold to `checked`."""
        choice = " | ".join(f"call{number}" for number in range(len(tools)))
        closing = json.dumps("}" * calls.opening.count("{")) if calls.is_object else ""
        # The opening is split into JSON's own pieces, or the lexer would take an answer's opening
        # brace for a call's.
        pieces = filter(None, re.split(r'(\{|"\w+")', calls.opening.removeprefix(written)))
        rules = [f"call: {' '.join(map(self._terms, pieces))} ({choice}) {closing}"]
        for number, function in enumerate(tool["function"] for tool in tools):
            name, schema = function["name"], function.get("parameters") or NO_PARAMETERS
            arguments = JsonGrammar(f"arguments{number}", schema, keeps_order=False)
            rules.append(f"call{number}: {self._terms(name + calls.middle)} arguments{number}")
            rules += arguments.rules
            if not arguments.is_exact:
                checked.add(name)
        return rules

    def _parts(self, text: str) -> list[str]:
        marks = sorted([*(it for it in self.added if it in text), ID], key=len, reverse=True)
        return list(filter(None, re.split(f"({'|'.join(map(re.escape, marks))})", text)))

    def _terms(self, text: str) -> str:
        terms = {ID: "/[a-zA-Z0-9]{9}/"} | {it: f"<[{id}]>" for it, id in self.added.items()}
        return " ".join(terms.get(each) or json.dumps(each) for each in self._parts(text))
