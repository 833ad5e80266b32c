"""Tokens are turned into pieces of text that never have to be taken back."""

from collections.abc import Mapping, Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_INCOMPLETE = "\ufffd"


class Detokenizer:
    """This holds back half-written characters, and drops special tokens that are not `shown`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        shown: Mapping[int, str] | None = None,
        before: Sequence[int] = (),
    ) -> None:
        """Start a text. If it continues the tokens `before`, its first word keeps its space."""
        self._tokenizer = tokenizer
        self._shown = shown or {}
        self._decoder = DecodeStream(list(before), skip_special_tokens=True)
        self._pending: list[int] = []  # the decoder cannot be asked for what it holds back

    def push(self, token: int) -> str:
        if token in self._shown:
            return self._shown[token]
        self._pending.append(token)
        try:
            piece = self._decoder.step(self._tokenizer, token)
        except Exception:  # SentencePiece lets a bad byte spoil bytes that are out already
            piece = self._tokenizer.decode(self._pending)
            self._decoder = DecodeStream([token], skip_special_tokens=True)
        if piece:
            self._pending.clear()
        return piece or ""

    def finish(self) -> str:
        rest: str = self._tokenizer.decode(self._pending)
        return rest.rstrip(_INCOMPLETE)


class Delimited:
    """This passes text on up to the first of some strings, and holds what may become one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self.rest: str | None = None
        """Once one of the strings has come, this is the text that stood behind it."""
        self._strings = [each for each in strings if each]
        self._held = ""

    def push(self, piece: str, is_last: bool = False) -> str:
        if self.rest is not None:
            return ""
        if not self._strings:
            return piece
        text = self._held + piece
        if found := [(at, each) for each in self._strings if (at := text.find(each)) >= 0]:
            cut, string = min(found)
            self.rest = text[cut + len(string) :]
        elif is_last:
            cut = len(text)
        else:
            cut = next(at for at in range(len(text) + 1) if self._may_begin(text[at:]))
        self._held = text[cut:]
        return text[:cut]

    def _may_begin(self, tail: str) -> bool:
        return not tail or any(each.startswith(tail) for each in self._strings)
