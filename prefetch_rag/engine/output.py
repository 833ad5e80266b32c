"""This decides how one call's answer is read, what holds it to its shape, and what ends it."""

import json
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from prefetch_rag.engine.request import Call
from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.model.text.calls import CallReader
from prefetch_rag.model.text.chat import Chat, Tool, ToolCall
from prefetch_rag.model.text.constraint import Constraint
from prefetch_rag.model.text.grammar import Grammar, GrammarWriter
from prefetch_rag.model.text.prompt import Prompt
from prefetch_rag.model.text.reply import ReplyReader, ReplySyntax
from prefetch_rag.model.text.schema import violation
from prefetch_rag.reporting.report import Report

# One character takes at most this many tokens.
CHARACTER_TOKENS = 4


class Output(NamedTuple):
    reader: ReplyReader
    constraint: Constraint | None
    end_tokens: frozenset[int]


def output_of(call: Call, prompt: Prompt, model: LoadedModel, report: Report) -> Output:
    """Make the reader, the constraint and the end tokens for one call's answer."""
    encoder, chat, syntax = model.encoder, call.request, ReplySyntax()
    tools = chat.tools if isinstance(chat, Chat) else ()
    style = encoder.tool_style(chat) if isinstance(chat, Chat) and tools else None
    prompt_end = prompt.text[prompt.user_turn.stop :]
    if isinstance(chat, Chat):  # a finished string is continued as it is
        syntax = ReplySyntax(encoder.reasoning, encoder.reasoning.is_open_in(prompt_end))
    writer = GrammarWriter(encoder.added, syntax.reasoning, prompt_end)
    grammar = writer.write(call.shape, tools, style)
    if style:
        calls = CallReader(style.syntaxes, tools, partial(_obeys_schema, grammar, tools, report))
        most = None if call.shape.is_parallel and style.takes_several else 1
        syntax = syntax._replace(calls=calls, most_calls=most)

    stop, stop_ids = call.decoding.stop or (), call.decoding.stopping_ids or ()
    if is_bound := bool(grammar and not grammar.is_free):  # only its grammar ends it
        stop = stop_ids = ()
    before = prompt.ids[-CHARACTER_TOKENS:] if isinstance(chat, Chat) and chat.is_continued else ()
    reader = ReplyReader(encoder.backend, encoder.special, syntax, stop, before)

    def is_in_json() -> bool:
        return not reader.is_thinking and (is_bound or reader.is_calling)

    constraint = (
        Constraint(model.grammar_vocabulary, grammar, report, is_in_json) if grammar else None
    )
    return Output(reader, constraint, model.end_tokens.union(stop_ids))


def conclude(call: Call, reader: ReplyReader, held: Constraint | None, report: Report) -> None:
    """Note what a finished answer lacks, and raise if it lacks the shape that the call demanded."""
    report.note(reader.note)
    if not held:
        return
    held.require_whole(call.decoding.max_new_tokens)
    if call.shape.schema and held.grammar.checks_answer and not reader.calls:
        try:
            problem = violation(json.loads(reader.text), call.shape.schema)
        except ValueError:
            problem = "it is not JSON"
        if problem:
            raise PrefetchRagError(f"the answer breaks its schema: {problem}")


def _obeys_schema(
    grammar: Grammar | None, tools: Sequence[Tool], report: Report, call: ToolCall
) -> bool:
    """Check a call for whatever its grammar could not hold. A call that was demanded must pass."""
    if not (grammar and call.name in grammar.checked_tools):
        return True
    function = next(it["function"] for it in tools if it["function"]["name"] == call.name)
    try:
        problem = violation(call.arguments, function["parameters"])
    except PrefetchRagError as error:
        report.note(f"a call of {call.name} was passed on unchecked, because {error}")
        return True
    if problem and not grammar.is_free:
        raise PrefetchRagError(f"the call of {call.name} breaks its schema: {problem}")
    report.note(problem and f"a call of {call.name} breaks its schema, and stays text: {problem}")
    return not problem
