"""Next-token scores, one token at a time, from steps that check several at once."""

from collections import deque

from torch import Tensor

from prefetch_rag.events import Steps
from prefetch_rag.model.drafts import Drafter
from prefetch_rag.model.sequence import PlainSequence, TunedSequence


class Decoder:
    """Continues a text that has been read. `logits` always scores the token after `ids`.

    The caller picks every token from true scores, so drafts change the speed and nothing else.
    """

    def __init__(
        self, sequence: TunedSequence | PlainSequence, ids: list[int], logits: Tensor, drafts: bool
    ) -> None:
        self.ids = list(ids)
        self.logits = logits
        self._sequence = sequence
        self._drafter = Drafter(self.ids) if drafts else None
        self._checked: deque[tuple[int, Tensor]] = deque()

    def advance(self, token: int, remaining: int) -> Steps[bool]:
        """Append a token, with `remaining` more to come at most. Says whether it was drafted."""
        self.ids.append(token)
        if self._checked and self._checked[0][0] == token:
            self.logits = self._checked.popleft()[1]
            return True
        yield None
        draft = self._drafter.draft(remaining - 1) if self._drafter else []
        # A wrong draft's KV needs no undoing: the next step overwrites those positions.
        start = len(self.ids) - 1
        positions = list(range(start, start + 1 + len(draft)))
        self.logits, *later = self._sequence.step([token, *draft], positions, len(positions))
        self._checked = deque(zip(draft, later, strict=True))
        return False
