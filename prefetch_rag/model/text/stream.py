"""From tokens to pieces of text that never have to be taken back."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_INCOMPLETE = "\ufffd"


class TextStream:
    """Holds back half-written characters, and text that may yet become a stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str]) -> None:
        self.text = ""
        self.stopped = False
        self._tokenizer = tokenizer
        self._stop = [string for string in stop if string]
        self._held = ""
        self._decoder = DecodeStream(skip_special_tokens=True)
        self._pending: list[int] = []  # the decoder cannot be asked for what it holds back

    def push(self, token: int) -> str:
        self._pending.append(token)
        try:
            piece = self._decoder.step(self._tokenizer, token)
        except Exception:  # SentencePiece lets a bad byte spoil bytes that are out already
            piece = self._tokenizer.decode(self._pending)
            self._decoder = DecodeStream([token], skip_special_tokens=True)
        if not piece:
            return ""
        self._pending.clear()
        return self._release(piece, is_last=False)

    def finish(self) -> str:
        if self.stopped:
            return ""
        rest = self._tokenizer.decode(self._pending).rstrip(_INCOMPLETE)
        return self._release(rest, is_last=True)

    def _release(self, piece: str, is_last: bool) -> str:
        text = self._held + piece
        if stops := [at for string in self._stop if (at := text.find(string)) >= 0]:
            self.stopped, cut = True, min(stops)
        elif is_last:
            cut = len(text)
        else:
            cut = next(at for at in range(len(text) + 1) if self._may_stop(text[at:]))
        self._held = text[cut:]
        self.text += text[:cut]
        return text[:cut]

    def _may_stop(self, tail: str) -> bool:
        return not tail or any(string.startswith(tail) for string in self._stop)
