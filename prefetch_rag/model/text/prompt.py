"""Chat messages are turned into exactly the tokens that the stock model would see."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeAlias

from tokenizers import Encoding, Tokenizer

from prefetch_rag.chunk import content_hash, well_formed
from prefetch_rag.errors import ContextWindowError, PrefetchRagError
from prefetch_rag.model.text.chat import BLANK, Chat, Message, history_keys, render
from prefetch_rag.model.text.reasoning import reasoning_style
from prefetch_rag.model.text.splicing import Known, can_splice, spliced
from prefetch_rag.model.text.tools import ToolStyle, uses_tools

# This Unicode noncharacter follows the first character of a special token's text where a user
# wrote that text, so that we can still tell it from the template's own after rendering.
_LITERAL = "\ufdd0"
LONG_CHARACTERS = 50_000


# A string is taken as already rendered.
Request: TypeAlias = Chat | Sequence[Message] | str
# It returns the chunks in a text whose tokens are known.
FindKnown: TypeAlias = Callable[[str], Iterable[Known]]


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: list[int]
    ends: list[int]
    """Each token ends at this offset in `text`."""
    user_turn: range
    """The last user message stands here in `text`."""
    literals: list[int]
    """At these offsets, the text of a special token must be read as ordinary text."""
    adds_bos: bool
    replies: Sequence[str] = ()
    """These are the texts of the assistant's earlier turns."""
    history: Sequence[str] = ()
    """These name the conversation up to each of its messages."""
    has_results: bool = False
    """This says whether any message is a tool's result."""
    escaped_results: Sequence[str] = ()
    """The template has rewritten these results of tools, such as by quoting them in JSON."""


class PromptEncoder:
    def __init__(self, tokenizer: Any, window: int) -> None:
        self.tokenizer = tokenizer
        # We use copies, since the user's tokenizer is not thread-safe and may truncate or pad.
        definition = tokenizer.backend_tokenizer.to_str()
        self.backend, self._literal = Tokenizer.from_str(definition), Tokenizer.from_str(definition)
        for copy in (self.backend, self._literal):
            copy.no_truncation()
            copy.no_padding()
        self._literal.encode_special_tokens = True
        self.fingerprint = content_hash(self.backend.to_str())
        # A large vocabulary takes 50 MB, and is only read, so the copies share the user's.
        self.backend.model = self._literal.model = tokenizer.backend_tokenizer.model

        added = self.backend.get_added_tokens_decoder()
        self.special = {id: token.content for id, token in added.items() if token.special}
        self.added = {token.content: id for id, token in added.items()}
        self.reasoning = reasoning_style(tokenizer)
        alternatives = "|".join(map(re.escape, self.special.values())) or "(?!)"
        self._any_special = re.compile(alternatives)
        self._special_start = re.compile(f"(?={alternatives})(.)", re.DOTALL)
        self._words: dict[int, str] = {}
        self._window = window
        vocabulary = self.backend.get_vocab()
        self._max_characters = window * max(map(len, vocabulary))
        self._can_splice = can_splice(self.backend, vocabulary, self._tokens)

    @cached_property
    def _tool_style(self) -> ToolStyle:
        return ToolStyle.of(self.tokenizer)

    def tool_style(self, chat: Chat) -> ToolStyle:
        return ToolStyle.by_prompt() if chat.layout else self._tool_style

    def encode(
        self, request: Request, today: datetime | None = None, known: FindKnown | None = None
    ) -> Prompt:
        if isinstance(request, str):
            text = well_formed(request)
            return self._encode(text, [], range(len(self._bos(text)), len(text)), True, known)
        chat = request if isinstance(request, Chat) else Chat(request)
        if not chat.messages:
            raise PrefetchRagError("there are no messages to answer")
        given, chat = chat, self._marked(chat)
        text, literals = _unmark(self._render(chat, today))
        # A chat template writes its own BOS, if the model wants one.
        adds_bos = bool(chat.layout or not self.tokenizer.chat_template)
        prompt = self._encode(text, literals, self._user_turn(chat, text, today), adds_bos, known)
        own = [each for each in given.messages if each.role == "assistant"]
        replies = [well_formed(each.content).strip() for each in own]
        results = [well_formed(each.content) for each in given.messages if each.role == "tool"]
        return replace(
            prompt,
            replies=replies,
            history=history_keys(given),
            has_results=bool(results),
            escaped_results=[each for each in results if each.strip() not in text],
        )

    def closed_length(self, chat: Chat) -> int:
        """Return where the last message ends. A later turn may rewrite whatever follows it."""
        return len(_unmark(self._render(self._marked(chat), None, is_open=False))[0])

    def _marked(self, chat: Chat) -> Chat:
        messages = [Message(it.role, *self._mark([it.content, it.extras])) for it in chat.messages]
        tools, template_kwargs = self._mark([chat.tools, chat.template_kwargs])
        return replace(chat, messages=messages, tools=tools, template_kwargs=template_kwargs)

    def _render(self, chat: Chat, today: datetime | None, is_open: bool = True) -> str:
        chat = self.tool_style(chat).adapt(chat) if uses_tools(chat) else chat
        return render(self.tokenizer, chat, today, is_open)

    def _user_turn(self, chat: Chat, text: str, today: datetime | None) -> range:
        blanked = list(chat.messages)
        last = max((at for at, each in enumerate(blanked) if each.role == "user"), default=-1)
        turn = _unmark(blanked[last].content)[0].strip()
        # A short message may also be found in the template's own words, so ask where it goes.
        blanked[last] = blanked[last]._replace(content=BLANK)
        around = self._render(replace(chat, messages=blanked), today)
        opening = _unmark(around)[0].rfind(BLANK)
        start = text.find(turn, opening) if opening >= 0 else -1
        start = start if start >= 0 else max(0, text.rfind(turn))
        return range(start, start + len(turn))

    def insert(self, prompt: Prompt, at: int, addition: str) -> Prompt:
        """Return the prompt with a user's text added at a character offset."""
        addition, literals = _unmark(self._mark(addition))

        def moved(offset: int) -> int:
            return offset + len(addition) if offset >= at else offset

        return self._encode(
            prompt.text[:at] + addition + prompt.text[at:],
            sorted([*map(moved, prompt.literals), *(at + offset for offset in literals)]),
            range(moved(prompt.user_turn.start), moved(prompt.user_turn.stop)),
            prompt.adds_bos,
        )

    def protect(self, prompt: Prompt, spans: Iterable[range]) -> Prompt:
        """Return the prompt with any special token in these stretches read as ordinary text."""
        search = self._special_start.finditer
        spans = (it for it in spans if self._any_special.search(prompt.text, it.start, it.stop))
        literals = {
            it.start() for span in spans for it in search(prompt.text, span.start, span.stop)
        }
        if not literals:
            return prompt
        literals.update(prompt.literals)
        return self._encode(prompt.text, sorted(literals), prompt.user_turn, prompt.adds_bos)

    def encode_text(self, text: str) -> tuple[list[int], list[int]]:
        """Tokenise a user's text on its own, and return the ids and their end offsets."""
        encoding = _encoded(self._literal, well_formed(text))
        return encoding.ids, [end for _, end in encoding.offsets]

    def word(self, id: int) -> str:
        """Return a token's text, without its case or the space around it."""
        if id not in self._words:
            text = self.backend.decode([id]).strip().lower()
            self._words[id] = f"<{id}>" if "\ufffd" in text else text
        return self._words[id]

    def cannot_fit(self, text: str) -> bool:
        """Say whether a text is so long that no tokenisation of it could fit the window."""
        return len(text) > self._max_characters

    def _mark(self, value: Any) -> Any:
        """Mark each special token's text in a user's string, or in JSON that holds strings."""
        if isinstance(value, str):
            text = well_formed(value).replace(_LITERAL, "")
            is_plain = not self._any_special.search(text)  # that is far quicker than `sub`
            return text if is_plain else self._special_start.sub(rf"\1{_LITERAL}", text)
        if isinstance(value, Mapping):
            return {self._mark(key): self._mark(each) for key, each in value.items()}
        return list(map(self._mark, value)) if isinstance(value, list | tuple) else value

    def _bos(self, text: str) -> str:
        bos: str = self.tokenizer.bos_token or ""
        return bos if text.startswith(bos) else ""

    def _encode(
        self,
        text: str,
        literals: list[int],
        user_turn: range,
        adds_bos: bool,
        known: FindKnown | None = None,
    ) -> Prompt:
        if self.cannot_fit(text):
            raise ContextWindowError(
                f"a prompt of {len(text)} characters cannot fit the model's window of "
                f"{self._window} tokens"
            )
        adds_special = adds_bos and not self._bos(text)
        if known and self._can_splice and not literals:
            # A chunk on its own is tokenised with any special token in it read as text.
            plain = (it for it in known(text) if not self._any_special.search(text, *it[:2]))
            ids, ends = spliced(text, plain, self._tokens, adds_special)
            return Prompt(text, ids, ends, user_turn, literals, adds_bos)
        encoding = _encoded(self.backend, text, adds_special)
        tokens = list(zip(encoding.ids, encoding.offsets, strict=True))
        if literals:
            tokens = self._demote(text, tokens, literals)
        ends = list(accumulate((end for _, (_, end) in tokens), max))
        return Prompt(text, [id for id, _ in tokens], ends, user_turn, literals, adds_bos)

    def _tokens(self, text: str, adds_special: bool) -> tuple[list[int], list[int]]:
        encoding = _encoded(self.backend, text, adds_special)
        return encoding.ids, [end for _, end in encoding.offsets]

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
            if id != -1 and (id not in self.special or has_literal(start, end)):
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


def is_long(request: Request) -> bool:
    if isinstance(request, str):
        return len(request) > LONG_CHARACTERS
    chat = request if isinstance(request, Chat) else Chat(request)
    others = [chat.tools, chat.template_kwargs, *(each.extras for each in chat.messages)]
    return sum(len(each.content) for each in chat.messages) + len(str(others)) > LONG_CHARACTERS


def _encoded(tokenizer: Tokenizer, text: str, adds_special: bool = False) -> Encoding:
    if len(text) > LONG_CHARACTERS:  # only the batch call lets other threads run
        return tokenizer.encode_batch([text], add_special_tokens=adds_special)[0]
    return tokenizer.encode(text, add_special_tokens=adds_special)
