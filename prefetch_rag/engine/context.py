"""A context holds a call's prompt, and the sequence that has its KV."""

from torch import Tensor

from prefetch_rag.engine.recorder import Recorder
from prefetch_rag.model.decoder import Decoder
from prefetch_rag.model.plain_sequence import PlainSequence
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.model.text.prompt import Request
from prefetch_rag.reuse.matching.match import Match
from prefetch_rag.reuse.prefill import Prefiller, PrefillResult
from prefetch_rag.reuse.prefixes.recent import Prefix, shared_length
from prefetch_rag.reuse.repair.decode_time import DecodeRepair
from prefetch_rag.scheduling.events import Steps


class Context:
    """This keeps a prompt and its KV in step while the answer is written and chunks join."""

    def __init__(
        self,
        match: Match,
        sequence: TunedSequence | PlainSequence,
        prefiller: Prefiller,
        recorder: Recorder,
        request: Request,
        repair_share: float | None,
    ) -> None:
        self.match = match
        self.sequence = sequence
        self._prefiller = prefiller
        self._recorder = recorder
        self._request = request
        self._repair_share = repair_share
        self._repair = DecodeRepair(prefiller.planner.encoder)

    def prefill(self, expects_chunks: bool = False) -> Steps[tuple[list[int], Tensor]]:
        """Return the tokens that the sequence now holds, and the scores of the next.

        If it `expects_chunks`, it may stop where they would join. `replay` then computes the rest.
        """
        prompt = self.match.prompt
        result = yield from self._prefill([], held=0, may_stop=expects_chunks)
        self._repair.begin(result.staleness, result.share)
        self._recorder.prefilled(prompt, result)
        for chunk, why_missed in zip(self.match.chunks, result.misses, strict=True):
            yield from self._recorder.chunk(chunk.id, why_missed)
        return prompt.ids[: len(prompt.ids) - result.unread], result.logits

    def repair(self, decoder: Decoder, remaining: int, is_first: bool) -> Steps[None]:
        """Compute again the stored tokens that the next one depends on, if it is uncertain."""
        self._recorder.repaired(
            (yield from self._repair.before_token(decoder, remaining, is_first))
        )

    def replay(self, match: Match, ids: list[int]) -> Steps[tuple[list[int], Tensor]]:
        """Go over to a prompt that chunks have joined, and compute what stands behind them.

        `ids` are the tokens that the sequence holds. It returns what `prefill` does.
        """
        before, prompt, self.match = self.match.prompt, match.prompt, match
        answer = ids[len(before.ids) :]
        held = min(shared_length(before.ids, prompt.ids), len(prompt.ids) - 1, len(ids))
        result = yield from self._prefill(answer, held)
        # The chunks before the join are as stale as they were, and keep their share.
        self._repair.begin(result.staleness, max(result.share, self._repair.share))
        self._recorder.replayed(result, held)
        return prompt.ids + answer, result.logits

    def as_prefix(self, ids: list[int]) -> Prefix:
        """Describe these tokens, which the sequence holds, with what is approximate in them."""
        return Prefix(ids, None, self._repair.staleness)

    def _prefill(
        self, answer: list[int], held: int, may_stop: bool = False
    ) -> Steps[PrefillResult]:
        """Compute the prompt and the answer so far, whose first `held` tokens are in place."""
        sequence, match = self.sequence, self.match
        if isinstance(sequence, PlainSequence):
            return self._prefiller.prefill_plainly(sequence, match, answer, self._request)
        prefix = self.as_prefix(match.prompt.ids + answer).cut(held) if held else None
        return self._prefiller.prefill(
            sequence, match, answer, self._repair_share, prefix, may_stop
        )
