"""From chat messages to exactly the tokens that the stock model would see."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import accumulate
from typing import Any, NamedTuple

import jinja2
from tokenizers import Tokenizer

from prefetch_rag.chunk import content_hash, well_formed
from prefetch_rag.errors import ContextWindowError, PrefetchRagError, describe

# A Unicode noncharacter. It follows the first character of a special token's text where a user
# wrote that text, so that we can still tell it from the template's own after rendering.
_LITERAL = "\ufdd0"
_BLANK = "\ufdd1"


class Message(NamedTuple):
    role: str
    content: str


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: list[int]
    ends: list[int]
    """Where each token ends in `text`."""
    user_turn: range
    """Where the last user message stands in `text`."""
    literals: list[int]
    """Where special-token text begins that must be read as ordinary text."""
    replies: Sequence[str] = ()
    """The assistant's earlier turns."""


class PromptWriter:
    def __init__(self, tokenizer: Any, window: int) -> None:
        self._tokenizer = tokenizer
        # Private copies: the user's tokenizer is not thread-safe and may truncate or pad.
        definition = tokenizer.backend_tokenizer.to_str()
        self.backend, self._literal = Tokenizer.from_str(definition), Tokenizer.from_str(definition)
        for copy in (self.backend, self._literal):
            copy.no_truncation()
            copy.no_padding()
        self._literal.encode_special_tokens = True
        self.fingerprint = content_hash(self.backend.to_str())

        added = self.backend.get_added_tokens_decoder()
        self._special = {id: token.content for id, token in added.items() if token.special}
        alternatives = "|".join(map(re.escape, self._special.values())) or "(?!)"
        self._special_start = re.compile(f"(?={alternatives})(.)", re.DOTALL)
        self._words: dict[int, str] = {}
        self._window = window
        self._max_characters = window * max(map(len, self.backend.get_vocab()))

    def write(self, request: Sequence[Message] | str, today: datetime | None = None) -> Prompt:
        """Render messages with the chat template. A string is taken as already rendered."""
        if isinstance(request, str):
            text = well_formed(request)
            return self._encode(text, [], range(len(self._bos(text)), len(text)))
        if not request:
            raise PrefetchRagError("there are no messages to answer")
        messages = [Message(role, self._mark(content)) for role, content in request]
        marked = self._render(messages, today)
        text, literals = _unmark(marked)
        prompt = self._encode(text, literals, self._user_turn(messages, text, today))
        replies = [_unmark(content)[0].strip() for role, content in messages if role == "assistant"]
        return replace(prompt, replies=replies)

    def _user_turn(self, messages: list[Message], text: str, today: datetime | None) -> range:
        last = max((at for at, m in enumerate(messages) if m.role == "user"), default=-1)
        role, content = messages[last]
        turn, blanked = _unmark(content)[0].strip(), list(messages)
        # A short message may also be found in the template's own words, so ask where it goes.
        blanked[last] = Message(role, _BLANK)
        opening = _unmark(self._render(blanked, today))[0].rfind(_BLANK)
        start = text.find(turn, opening) if opening >= 0 else -1
        start = start if start >= 0 else max(0, text.rfind(turn))
        return range(start, start + len(turn))

    def insert(self, prompt: Prompt, at: int, addition: str) -> Prompt:
        """The prompt with a user's text added at a character offset."""
        addition, literals = _unmark(self._mark(addition))

        def moved(offset: int) -> int:
            return offset + len(addition) if offset >= at else offset

        return self._encode(
            prompt.text[:at] + addition + prompt.text[at:],
            sorted([*map(moved, prompt.literals), *(at + offset for offset in literals)]),
            range(moved(prompt.user_turn.start), moved(prompt.user_turn.stop)),
        )

    def encode_text(self, text: str) -> tuple[list[int], list[int]]:
        """The ids and end offsets of a user's text on its own."""
        encoding = self._literal.encode(well_formed(text), add_special_tokens=False)
        return encoding.ids, [end for _, end in encoding.offsets]

    def word(self, id: int) -> str:
        """A token's text, without its case or the space around it."""
        if id not in self._words:
            text = self.backend.decode([id]).strip().lower()
            self._words[id] = f"<{id}>" if "\ufffd" in text else text
        return self._words[id]

    def is_hopeless(self, text: str) -> bool:
        """Whether a text is so long that no tokenisation of it could fit the window."""
        return len(text) > self._max_characters

    def _mark(self, text: str) -> str:
        return self._special_start.sub(rf"\1{_LITERAL}", well_formed(text).replace(_LITERAL, ""))

    def _bos(self, text: str) -> str:
        bos: str = self._tokenizer.bos_token or ""
        return bos if text.startswith(bos) else ""

    def _render(self, messages: list[Message], today: datetime | None) -> str:
        if not self._tokenizer.chat_template:
            return _transcript(_fold_system(messages))
        clock = {"strftime_now": today.strftime} if today else {}
        problem = "it leaves out one of them"
        for attempt in (messages, _fold_system(messages)):
            try:
                text: str = self._tokenizer.apply_chat_template(
                    [message._asdict() for message in attempt],
                    tokenize=False,
                    add_generation_prompt=True,
                    **clock,
                )
            except jinja2.TemplateError as error:
                problem = describe(error)
                continue
            if all(content.strip() in text for role, content in attempt if role == "system"):
                return text
        raise PrefetchRagError(f"the model's chat template refuses these messages: {problem}")

    def _encode(self, text: str, literals: list[int], user_turn: range) -> Prompt:
        if self.is_hopeless(text):
            raise ContextWindowError(
                f"a prompt of {len(text)} characters cannot fit the model's window of "
                f"{self._window} tokens"
            )
        # A chat template writes its own BOS, if the model wants one.
        add_bos = not self._tokenizer.chat_template and not self._bos(text)
        encoding = self.backend.encode(text, add_special_tokens=add_bos)
        tokens = list(zip(encoding.ids, encoding.offsets, strict=True))
        if literals:
            tokens = self._demote(text, tokens, literals)
        ends = list(accumulate((end for _, (_, end) in tokens), max))
        return Prompt(text, [id for id, _ in tokens], ends, user_turn, literals)

    def _demote(
        self, text: str, tokens: list[tuple[int, tuple[int, int]]], literals: list[int]
    ) -> list[tuple[int, tuple[int, int]]]:
        """Tokenise again, as ordinary text, each stretch that holds a user's special token."""

        def has_literal(start: int, end: int) -> bool:
            return bisect_left(literals, start) < bisect_left(literals, end)

        result: list[tuple[int, tuple[int, int]]] = []
        stretch: list[tuple[int, tuple[int, int]]] = []
        begin = 0
        for id, (start, end) in [*tokens, (-1, (len(text), len(text)))]:
            if id != -1 and (id not in self._special or has_literal(start, end)):
                stretch.append((id, (start, end)))
                continue
            if has_literal(begin, start):
                ids, ends = self.encode_text(text[begin:start])
                stretch = [(i, (begin, begin + e)) for i, e in zip(ids, ends, strict=True)]
            result += [*stretch, (id, (start, end))]
            stretch, begin = [], end
        return result[:-1]


def _unmark(marked: str) -> tuple[str, list[int]]:
    pieces = marked.split(_LITERAL)
    return "".join(pieces), [end - 1 for end in accumulate(map(len, pieces[:-1]))]


def _fold_system(messages: list[Message]) -> list[Message]:
    """Move all system text into the first user turn."""
    system = [content for role, content in messages if role == "system"]
    others = [message for message in messages if message.role != "system"]
    for index, (role, content) in enumerate(others):
        if role == "user":
            others[index] = Message(role, "\n\n".join([*system, content]))
            return others
    return [Message("user", "\n\n".join(system)), *others] if system else others


def _transcript(messages: list[Message]) -> str:
    """The prompt for a model that has no chat template."""
    if len(messages) == 1:
        return messages[0].content
    turns = [f"{role.capitalize()}: {content}" for role, content in messages]
    return "\n\n".join([*turns, "Assistant:"])
