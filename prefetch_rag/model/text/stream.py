"""From tokens to pieces of text that never have to be taken back."""

from collections.abc import Sequence

from tokenizers import Tokenizer

_INCOMPLETE = "\ufffd"


class TextStream:
    """Holds back half-written characters, and text that may yet become a stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str]) -> None:
        self.text = ""
        self.stopped = False
        self._tokenizer = tokenizer
        self._stop = [string for string in stop if string]
        self._held = ""
        # Decoders treat a first token specially, so each is decoded behind the ones before it.
        self._before: list[int] = []
        self._pending: list[int] = []

    def push(self, token: int) -> str:
        self._pending.append(token)
        piece = self._decode_pending()
        if not piece or piece.endswith(_INCOMPLETE):
            return ""
        self._before, self._pending = self._pending, []
        return self._release(piece, is_last=False)

    def finish(self) -> str:
        if self.stopped:
            return ""
        return self._release(self._decode_pending().rstrip(_INCOMPLETE), is_last=True)

    def _decode_pending(self) -> str:
        known = self._tokenizer.decode(self._before)
        piece: str = self._tokenizer.decode(self._before + self._pending)[len(known) :]
        return piece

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
