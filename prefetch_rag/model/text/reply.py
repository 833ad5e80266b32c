"""An answer's reasoning, its text and its tool calls are told apart as they are written."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import regex
from tokenizers import Tokenizer

from prefetch_rag.model.text.calls import CallReader
from prefetch_rag.model.text.chat import ToolCall
from prefetch_rag.model.text.reasoning import ReasoningStyle
from prefetch_rag.model.text.stream import Delimited, Detokenizer
from prefetch_rag.scheduling.events import Reasoning, Text


class ReplySyntax(NamedTuple):
    """This says what an answer may hold beside its text. The defaults read everything as text."""

    reasoning: ReasoningStyle | None = None
    is_thinking: bool = False
    """The prompt has opened the reasoning."""
    calls: CallReader = CallReader()
    most_calls: int | None = None


class ReplyReader:
    """This reads one answer token by token.

    A stop string ends the text, but not the reasoning. The calls are known after `finish`.
    """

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
        wording = " ".join([*marks, *(each.wording for each in syntax.calls.syntaxes)])
        self._shown = {id: text for id, text in special.items() if text in wording}
        self._detokenizer = Detokenizer(tokenizer, self._shown, before)
        self._headers = list(filter(None, [style.answer_opening, *style.headers])) if style else []
        self._header = Delimited(self._headers)
        self._stop = Delimited(stop)
        self._opening: str | None = "" if style and not syntax.is_thinking else None
        self._thought = Delimited([style.closing]) if style and syntax.is_thinking else None
        self._has_thought = False
        starts = [regex.compile(each.start) for each in syntax.calls.syntaxes]
        self._held_text, self._held_thought = _Held(starts), _Held(starts)
        self._has_ended = False

    @property
    def stopped(self) -> bool:
        return self._stop.rest is not None

    @property
    def is_thinking(self) -> bool:
        return self._thought is not None

    @property
    def is_calling(self) -> bool:
        return self._held_text.has_call

    @property
    def note(self) -> str | None:
        """Say why there is no answer, if the reasoning was never closed."""
        if not self.is_thinking or self.calls:
            return None
        if self._has_ended:
            return "the model ended its turn without closing its reasoning, so it gave no answer"
        return (
            "the model was still reasoning when its answer ended: raise max_new_tokens, or pass "
            'chat_template_kwargs={"enable_thinking": False}'
        )

    def push(self, token: int) -> list[Text | Reasoning]:
        return self._read(self._detokenizer.push(token), is_last=False)

    def finish(self, end_token: int | None = None) -> list[Text | Reasoning]:
        """Return what was held back. `end_token` is given if the model ended its own turn."""
        self._has_ended = end_token is not None
        # That token may close a call too.
        rest = self._detokenizer.finish() + self._shown.get(
            -1 if end_token is None else end_token, ""
        )
        return [] if self.stopped else self._read(rest, is_last=True)

    def _read(self, piece: str, is_last: bool) -> list[Text | Reasoning]:
        thought, piece = self._split_reasoning(piece, is_last)
        thought = self._without_last_calls(thought, is_last)
        thought = self._visible(thought if self.reasoning else thought.lstrip())
        piece = self._visible(self._split_calls(self._without_headers(piece, is_last), is_last))
        if self._has_thought and not self.text:
            piece = piece.lstrip()
        piece = self._stop.push(piece, is_last)
        self.reasoning += thought
        self.text += piece
        return [each for each in (Reasoning(thought), Text(piece)) if each.text]

    def _split_reasoning(self, piece: str, is_last: bool) -> tuple[str, str]:
        """Split a piece into reasoning and the rest. Only an answer's start can open reasoning."""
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
        """Return the text that is no call. From a call's start on, it waits for the end."""
        if not is_last:
            return self._held_text.push(piece)
        text, calls = self._syntax.calls.read(self._held_text.release(piece))
        self.calls = (self.calls + calls)[: self._syntax.most_calls]
        return text

    def _without_last_calls(self, thought: str, is_last: bool) -> str:
        """Take the calls out of reasoning that the model ends its turn in, without closing it.

        A call that more reasoning follows, or the closing mark, was only being considered.
        """
        if self.is_thinking and not is_last:
            return self._held_thought.push(thought)
        thought = self._held_thought.release(thought)
        if self.is_thinking and self._has_ended:
            thought, self.calls = self._syntax.calls.read_last(thought)
        return thought

    def _visible(self, text: str) -> str:
        for token in self._shown.values():
            text = text.replace(token, "")
        return text


class _Held:
    """This passes text on until a call may be starting, and keeps all from a call's start on."""

    def __init__(self, starts: Sequence[regex.Pattern[str]]) -> None:
        self.has_call = False
        self._starts = starts
        self._text = ""

    def push(self, piece: str) -> str:
        text = self._text + piece
        cut = 0 if self.has_call else len(text)
        for pattern in () if self.has_call else self._starts:
            if start := pattern.search(text, partial=True):
                cut = min(cut, start.start())
                self.has_call |= not start.partial
        self._text = text[cut:]
        return text[:cut]

    def release(self, piece: str) -> str:
        text, self._text, self.has_call = self._text + piece, "", False
        return text
