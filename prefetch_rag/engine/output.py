"""How one call's answer is read, what holds it to its shape, and what ends it."""

from typing import NamedTuple

from prefetch_rag.engine.request import Call
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.model.text.chat import Chat
from prefetch_rag.model.text.constraint import Constraint
from prefetch_rag.model.text.grammar import GrammarWriter
from prefetch_rag.model.text.prompt import Prompt
from prefetch_rag.model.text.reply import ReplyReader, ReplySyntax
from prefetch_rag.reporting.report import Report

# The most that one character takes.
CHARACTER_TOKENS = 4


class Output(NamedTuple):
    reader: ReplyReader
    constraint: Constraint | None
    end_tokens: frozenset[int]


def output_of(call: Call, prompt: Prompt, model: LoadedModel, report: Report) -> Output:
    encoder, chat, syntax, style = model.encoder, call.request, ReplySyntax(), None
    prompt_end = prompt.text[prompt.user_turn.stop :]
    if isinstance(chat, Chat):  # a finished string is continued as it is
        syntax = ReplySyntax(encoder.reasoning, encoder.reasoning.is_open_in(prompt_end))
        if chat.tools:
            style = encoder.tool_style(chat)
            most = None if call.shape.is_parallel and style.takes_several else 1
            syntax = syntax._replace(tools=chat.tools, calls=style.syntaxes, most_calls=most)
    writer = GrammarWriter(encoder.added, syntax.reasoning, prompt_end)
    grammar = writer.write(call.shape, syntax.tools, style)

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
