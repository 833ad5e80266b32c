"""Tool calls in a model's own wording, which is read off its chat template."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple, Self

from tokenizers import Tokenizer

from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.model.text.chat import Chat, Message, render
from prefetch_rag.model.text.grammar import json_rule

_NAME, _ARGUMENTS = "probe_tool", {"probe_key": "probe_value"}
_PARAMETERS = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "A key."}},
    "required": ["probe_key"],
}
_TOOL = {
    "type": "function",
    "function": {"name": _NAME, "description": "A probe.", "parameters": _PARAMETERS},
}
_WORD = re.compile(r"\w+")
_NO_PARAMETERS = {"type": "object", "properties": {}}


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]

    def for_template(self, id: str) -> dict[str, Any]:
        return {"type": "function", "id": id, "function": self._asdict()}


@dataclass(frozen=True)
class CallFormat:
    """A call is the opening, a name, the middle, its arguments as JSON, and the closing."""

    opening: str
    middle: str
    closing: str
    backend: Tokenizer

    @classmethod
    def of(cls, tokenizer: Any, backend: Tokenizer) -> Self:
        def ending_with(reply: Message) -> str:
            return render(tokenizer, Chat([Message("user", "Hi"), reply], [_TOOL]), is_open=False)

        if _NAME not in (plain := ending_with(Message("assistant", "\ufdd1"))):
            raise PrefetchRagError("this model's chat template has no place for tools")
        # Some templates insist on an id of nine characters.
        calls = [ToolCall(_NAME, _ARGUMENTS).for_template("probe0000")]
        called = ending_with(Message("assistant", "", {"tool_calls": calls}))
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(plain, called, strict=False))
        call = called[len(list(shared)) :]
        arguments = r'\{\s*"probe_key":\s*"probe_value"\s*\}'
        if not (parts := re.match(f"(.*?){_NAME}(.*?){arguments}", call, re.DOTALL)):
            raise PrefetchRagError("this model's template does not write tool arguments as JSON")
        return cls(parts[1].lstrip(), parts[2], call[parts.end() :], backend)

    def grammar(self, tools: Sequence[Mapping[str, Any]]) -> str:
        """For exactly one call, of any of these tools."""
        functions = [tool["function"] for tool in tools]
        rules = [f"start: {self._terms(self.opening)} ({_choice(len(functions))})"]
        for number, function in enumerate(functions):
            rules += [
                f"call{number}: {self._terms(function['name'] + self.middle)} arguments{number}",
                f"arguments{number}: {json_rule(function.get('parameters') or _NO_PARAMETERS)}",
            ]
        return "\n".join(rules)

    def plain_length(self, text: str) -> int:
        """How much of an unfinished answer cannot be part of a call."""
        first = self._shown(self.opening).strip()[:1]
        return len(text.partition(first)[0]) if first else 0

    def parse(self, text: str, names: Collection[str]) -> tuple[str, list[ToolCall]]:
        """An answer's calls of these tools, and the text around them."""
        opening, middle = (_loosely(self._shown(it)) for it in (self.opening, self.middle))
        # Where calls stand in one list, only the first has the whole opening.
        later = _loosely(self._shown(self.opening[max(self.opening.rfind("{"), 0) :]))
        rest = rf"({'|'.join(map(re.escape, names))}){middle}(?=\{{)"
        calls: list[ToolCall] = []
        around, end, at = [], 0, 0
        while found := re.compile((later if calls else opening) + rest).search(text, at):
            at = found.end()
            with suppress(ValueError, RecursionError):
                arguments, at = json.JSONDecoder().raw_decode(text, at)
                calls.append(ToolCall(found[1], arguments))
                around.append(text[end : found.start()])
                end = at
        before, *after = *around, text[end:]
        return before + "".join(filter(self._says_something, after)), calls

    def _says_something(self, text: str) -> bool:
        return not set(_WORD.findall(text)) <= set(_WORD.findall(self.opening + self.closing))

    def _shown(self, text: str) -> str:
        """As it stands in an answer, which has no special tokens."""
        shown: str = self.backend.decode(self.backend.encode(text, add_special_tokens=False).ids)
        return shown

    def _terms(self, text: str) -> str:
        added = {it.content: id for id, it in self.backend.get_added_tokens_decoder().items()}
        pattern = "|".join(map(re.escape, sorted(added, key=len, reverse=True))) or "(?!)"
        parts = filter(None, re.split(f"({pattern})", text))
        return " ".join(f"<[{added[it]}]>" if it in added else json.dumps(it) for it in parts)


def _choice(count: int) -> str:
    return " | ".join(f"call{number}" for number in range(count))


def _loosely(text: str) -> str:
    """A pattern for a text with any spacing after its characters."""
    return "".join(rf"{re.escape(each)}\s*" for each in "".join(text.split()))
