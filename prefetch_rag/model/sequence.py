"""A sequence is a request's handle on the KV that a back end keeps for it."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.model.attention import Step
from prefetch_rag.model.attention_weights import attention_weights
from prefetch_rag.model.hidden_states import inner_state
from prefetch_rag.model.kv_cache import KVCache
from prefetch_rag.model.kv_transfer import StoredRows
from prefetch_rag.model.scores import Scores
from prefetch_rag.scheduling.events import Compute, Preempted, Rows, Steps

if TYPE_CHECKING:
    from prefetch_rag.model.backends.base import Backend


class TunedSequence:
    """This is one request's KV, of which any rows may be computed in any state of the rest.

    Prefill, repair, replay and checking drafts are all steps. A row overwrites its own position
    and sees the positions before it.
    """

    fallback_reason = None

    def __init__(
        self, backend: "Backend", should_preempt: Callable[[], bool] | None = None, length: int = 0
    ) -> None:
        """Make a sequence with room for `length` positions. It grows if it must."""
        self.backend = backend
        self.windows: set[int | None] = set()
        """The last step met these attention windows."""
        self.chooser: Callable[[list[int], Tensor], Tensor] | None = None
        """A step may call this with a text and its last rows' logits, to choose their tokens."""
        self._should_preempt = should_preempt
        self._cache = backend.allocate(length, is_final=True) if length else backend.new_cache(0)
        self._last: Step | None = None

    @property
    def note(self) -> str | None:
        """Say why steps are slower than they should be, if they are."""
        return self.backend.note

    def reserve(self, length: int) -> None:
        if length > self._cache.capacity:
            self._cache = self.backend.grown(self._cache, length)

    def release(self) -> None:
        """Give the memory back to the back end. The sequence is empty afterwards."""
        self.backend.free(self._cache)
        self._cache, self._last = self.backend.new_cache(0), None

    def read(self, start: int, stop: int) -> Tensor:
        """Return these positions as `[layers, key or value, heads, positions, width]`.

        The result may be a view. Copy it if it must outlast the next step.
        """
        return self._cache.read(start, stop)

    def write(self, kv: Tensor, at: int = 0) -> None:
        """Put KV that `read` gave back at the position that it came from."""
        self.reserve(at + kv.shape[3])
        self._cache.write(kv, at)

    def share(self, length: int) -> KVCache:
        """Return the first positions in a form that outlives this call, for `restore`."""
        return self._cache.share(length)

    def restore(self, shared: KVCache, length: int) -> None:
        self.reserve(length)
        self._cache.restore(shared, length)

    def place(self, runs: list[StoredRows]) -> None:
        """Decode, correct and rotate stored KV into its positions."""
        self.reserve(max(run.at + run.length for run in runs))
        self.backend.place(self._cache, runs)

    def step(self, tokens: list[int], positions: list[int], keep: int, shift: int = 0) -> Tensor:
        """Compute tokens at these positions now, and return the logits of the last `keep` rows.

        The model is told that each position is `shift` further on.
        """
        return self.backend.forward(tokens, [self.begin(positions, keep)], shift)

    def begin(self, positions: list[int], keep: int, copies: Tensor | None = None) -> Step:
        """Return this sequence's part in a step that the back end is about to compute."""
        self.reserve(max(positions) + 1)
        step = Step(self._cache, positions, self._should_preempt, copies, scored=keep)
        self.windows, self._last = step.windows, step if keep else None
        return step

    def attention_weights(self, position: int) -> Tensor:
        """Return how much a row that the last step scored attends to each position."""
        return attention_weights(self._scored(), position)

    def queries(self) -> list[Tensor]:
        """Return each layer's queries of the rows last scored, as `[heads, rows, width]`."""
        return [each.rows for _, each in sorted(self._scored().queries.items())]

    def inner_state(self, position: int) -> Tensor:
        """Return what the predictor reads of a row that the last step scored."""
        if not (step := self._scored()).hidden:
            raise PrefetchRagError("this model's layers do not show their hidden states")
        return inner_state(step, position)

    def _scored(self) -> Step:
        step = self._last
        assert step
        if step.fill_signals and not step.queries:
            step.fill_signals(step)
        return step

    def compute(
        self, ids: list[int], positions: Iterable[int], keep: int = 0, rough: Iterable[int] = ()
    ) -> Steps[list[Tensor]]:
        """Compute any of the positions of `ids`, in steps that the scheduler makes.

        It returns the logits of each of the last `keep` rows. The back end may compute the
        positions in `rough` with less precision, if that is quicker.
        """
        if not (positions := list(positions)):
            return []
        return list((yield from self._scores(ids, positions, keep, frozenset(rough))))

    def check(
        self, ids: list[int], positions: list[int], keep: int, is_greedy: bool, leaves: list[int]
    ) -> Steps[Scores]:
        """Compute a draft as `compute` would. The last of `ids` stand at the positions in `leaves`.

        The logits of unlikely tokens may be less precise if the caller `is_greedy`.
        """
        return self._scores(ids, positions, keep, frozenset(), is_greedy, tuple(leaves))

    def take_leaf(self, home: int, position: int) -> None:
        """Make a leaf of the last step the text's own token, in place of the drafted one."""
        assert self._last
        self._cache.write(self._cache.read(home, home + 1), position)
        exchanged = {home: position, position: home}
        self._last.positions = [exchanged.get(at, at) for at in self._last.positions]

    def _scores(
        self,
        ids: list[int],
        positions: list[int],
        keep: int,
        rough: frozenset[int],
        is_greedy: bool = False,
        leaves: tuple[int, ...] = (),
    ) -> Steps[Scores]:
        tokens, choose = [ids[at] for at in positions], self.chooser and partial(self.chooser, ids)
        rows = Rows(self, tokens, positions, keep, rough, is_greedy, choose, leaves)
        yield (asked := Compute(rows))
        scores: Scores = asked.logits.result(timeout=0)
        return scores

    def compute_each(self, texts: list[list[int]], start: int) -> Steps[list[Tensor]]:
        """Return the KV of several texts from one step, each as if it alone stood at `start`.

        All rows are rough.
        """
        tokens = [token for text in texts for token in text]
        positions = [start + row for text in texts for row in range(len(text))]
        copies = self._cache.new_padded(len(tokens))
        while True:
            step = self.begin(positions, 0, copies)
            step.rough = frozenset(positions)
            with suppress(Preempted):
                self.backend.forward(tokens, [step], 0)
                return list(copies.split([len(text) for text in texts], dim=3))
            yield None
