"""Telling an answer's reasoning, its text and its tool calls apart as they are written."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import regex
from tokenizers import Tokenizer

from prefetch_rag.model.text.calls import CallSyntax, read_calls
from prefetch_rag.model.text.chat import Tool, ToolCall
from prefetch_rag.model.text.reasoning import ReasoningStyle
from prefetch_rag.model.text.stream import Delimited, Detokenizer
from prefetch_rag.scheduling.events import Reasoning, Text


class ReplySyntax(NamedTuple):
    """The defaults read everything as text."""

    reasoning: ReasoningStyle | None = None
    is_thinking: bool = False
    """The prompt has opened the reasoning."""
    tools: Sequence[Tool] = ()
    calls: Sequence[CallSyntax] = ()
    most_calls: int | None = None


class ReplyReader:
    """Stop strings end the text, and not the reasoning. Calls are known after `finish`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        special: Mapping[int, str],
        syntax: ReplySyntax,
        stop: Sequence[str] = (),
        before: Sequence[int] = (),
    ) -> None:
        self.text = ""
        self.reasoning = ""
        self.calls: list[ToolCall] = []
        self._syntax, style = syntax, syntax.reasoning
        marks = (
            [style.opening, style.closing, style.answer_opening, *style.headers] if style else []
        )
        wording = " ".join([*marks, *(each.wording for each in syntax.calls)])
        self._shown = {id: text for id, text in special.items() if text in wording}
        self._detokenizer = Detokenizer(tokenizer, self._shown, before)
        self._headers = list(filter(None, [style.answer_opening, *style.headers])) if style else []
        self._header = Delimited(self._headers)
        self._stop = Delimited(stop)
        self._call_starts = [regex.compile(each.start) for each in syntax.calls]
        self._opening: str | None = "" if style and not syntax.is_thinking else None
        self._thought = Delimited([style.closing]) if style and syntax.is_thinking else None
        self._has_thought = False
        self._maybe_call = ""
        self._is_calling = False

    @property
    def stopped(self) -> bool:
        return self._stop.rest is not None

    @property
    def is_thinking(self) -> bool:
        return self._thought is not None

    @property
    def is_calling(self) -> bool:
        return self._is_calling

    def push(self, token: int) -> list[Text | Reasoning]:
        return self._read(self._detokenizer.push(token), is_last=False)

    def finish(self, end_token: int | None = None) -> list[Text | Reasoning]:
        """The token that ended the answer may close a call too."""
        rest = self._detokenizer.finish() + self._shown.get(
            -1 if end_token is None else end_token, ""
        )
        return [] if self.stopped else self._read(rest, is_last=True)

    def _read(self, piece: str, is_last: bool) -> list[Text | Reasoning]:
        thought, piece = self._split_reasoning(piece, is_last)
        thought = self._visible(thought if self.reasoning else thought.lstrip())
        piece = self._visible(self._split_calls(self._without_headers(piece, is_last), is_last))
        if self._has_thought and not self.text:
            piece = piece.lstrip()
        piece = self._stop.push(piece, is_last)
        self.reasoning += thought
        self.text += piece
        return [each for each in (Reasoning(thought), Text(piece)) if each.text]

    def _split_reasoning(self, piece: str, is_last: bool) -> tuple[str, str]:
        """Only the very start of an answer opens it: later on, its marks are a quotation."""
        if self._opening is not None and (style := self._syntax.reasoning):
            piece = self._opening + piece
            if piece.lstrip().startswith(style.opening):
                self._thought = Delimited([style.closing])
                piece = piece.lstrip().removeprefix(style.opening)
            elif style.opening.startswith(piece.lstrip()) and not is_last:
                self._opening = piece
                return "", ""
            self._opening = None
        if not self._thought:
            return "", piece
        thought, rest = self._thought.push(piece, is_last), self._thought.rest
        if rest is None:
            return thought, ""
        self._thought, self._has_thought, self._opening = None, True, ""  # another may follow
        more, rest = self._split_reasoning(rest, is_last)
        return thought + more, rest

    def _without_headers(self, piece: str, is_last: bool) -> str:
        text = self._header.push(piece, is_last)
        while (rest := self._header.rest) is not None:
            self._header = Delimited(self._headers)
            text += self._header.push(rest, is_last)
        return text

    def _split_calls(self, piece: str, is_last: bool) -> str:
        """From the start of a call on, everything waits for the answer's end."""
        text = self._maybe_call + piece
        if is_last:
            text, calls = read_calls(text, self._syntax.calls, self._syntax.tools)
            self.calls = calls[: self._syntax.most_calls]
            return text
        cut = 0 if self._is_calling else len(text)
        for pattern in () if self._is_calling else self._call_starts:
            if start := pattern.search(text, partial=True):
                cut = min(cut, start.start())
                self._is_calling |= not start.partial
        self._maybe_call = text[cut:]
        return text[:cut]

    def _visible(self, text: str) -> str:
        for token in self._shown.values():
            text = text.replace(token, "")
        return text
