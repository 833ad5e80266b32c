"""One request's KV: its prefill, its repair while decoding, and the chunks that join it."""

from collections.abc import Callable
from contextlib import suppress

from torch import Tensor

from prefetch_rag.chunk import Chunk
from prefetch_rag.engine.recorder import Recorder
from prefetch_rag.errors import ContextWindowError, describe
from prefetch_rag.model.decoder import Decoder
from prefetch_rag.model.plain_sequence import PlainSequence
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.model.text.chat import Chat
from prefetch_rag.model.text.prompt import Request
from prefetch_rag.reuse.matching.match import Match
from prefetch_rag.reuse.matching.spans import tokens_of
from prefetch_rag.reuse.prefill import Prefiller, PrefillResult
from prefetch_rag.reuse.prefixes.recent import Prefix, Turn, shared_length
from prefetch_rag.reuse.prefixes.states import boundaries_of
from prefetch_rag.reuse.repair.decode_time import DecodeRepair
from prefetch_rag.scheduling.events import Notice, Steps


class Context:
    def __init__(
        self,
        match: Match,
        sequence: TunedSequence | PlainSequence,
        prefiller: Prefiller,
        recorder: Recorder,
        make_room: Callable[[int], bool],
        request: Request,
        repair_share: float | None,
    ) -> None:
        """`make_room` says whether the prompt may grow to so many tokens."""
        self.match = match
        self.sequence = sequence
        self._prefiller = prefiller
        self._recorder = recorder
        self._make_room = make_room
        self._request = request
        self._asked = match.prompt
        self._repair_share = repair_share
        self._repair = DecodeRepair(prefiller.planner.encoder)
        self._inherited = 0

    def prefill(self) -> Steps[tuple[list[int], Tensor]]:
        """Returns the tokens that the sequence now holds, and the scores of the next."""
        prompt, why_plain = self.match.prompt, self.sequence.fallback_reason
        result = yield from self._prefill([], held=0)
        self._inherited = result.restored
        self._repair.begin(result.staleness, self._inherited, result.share)
        self._recorder.prefilled(prompt, result)
        self._recorder.report.note(why_plain)
        for chunk in self.match.chunks:
            why = why_plain or self._prefiller.prefixes.why_missed(prompt, chunk, result.restored)
            if why_plain and result.restored >= tokens_of(prompt, chunk.start, chunk.stop).stop:
                why = None
            yield from self._recorder.chunk(chunk.id, why)
        return prompt.ids, result.logits

    def repair(self, decoder: Decoder, remaining: int, is_first: bool) -> Steps[None]:
        """Compute again the stored tokens that the next one depends on, if it is uncertain."""
        self._recorder.repaired(
            (yield from self._repair.before_token(decoder, remaining, is_first))
        )

    def join(self, fetched: list[Chunk], ids: list[int]) -> Steps[tuple[list[int], Tensor] | None]:
        """Put new chunks into the prompt, and replay what stands behind them. Returns as
        `prefill` does, or nothing if none was new."""
        before, joined = self.match.prompt, []
        for chunk in fetched:
            if not self.match.holds(chunk.text) and (yield from self._insert(chunk)):
                joined.append(chunk)
        if not joined:
            return None
        prompt, answer = self.match.prompt, ids[len(before.ids) :]
        self._recorder.joined(originals := [each.original for each in joined])
        names = [each.id for each in joined]
        yield Notice("join", {"token": len(answer), "ids": names, "documents": originals})
        held = min(shared_length(before.ids, prompt.ids), len(prompt.ids) - 1)
        result = yield from self._prefill(answer, held)
        self._inherited = min(self._inherited, held)
        self._repair.begin(result.staleness, self._inherited, result.share)
        self._recorder.replayed(result, held)
        return prompt.ids + answer, result.logits

    def keep(self, ids: list[int], answer: str) -> None:
        """Leave the KV of `ids`, which the sequence holds, for the conversation's next turn."""
        report = self._recorder.report
        if self._prefiller.prefixes.has_lapsed(self.match):
            report.note("nothing of this call was stored, because `forget` ran during it")
        elif isinstance(self.sequence, PlainSequence):
            report.note(self._prefiller.prefixes.keep_state(self.sequence, self.match))
        else:
            whole = Prefix(ids, None, self._repair.staleness)
            turn = Turn.of(self._asked, answer)
            try:
                report.note(
                    self._prefiller.prefixes.keep_turn(self.sequence, whole, turn, self.match)
                )
            except OSError as error:
                report.note(f"this prompt's KV was not saved: {describe(error)}")

    def _insert(self, chunk: Chunk) -> Steps[bool]:
        with suppress(ContextWindowError):
            match, new = self.match.with_chunk(chunk, self._prefiller.planner.encoder)
            if self._make_room(len(match.prompt.ids)):
                self.match = match
                self._prefiller.chunks.load([new], self.sequence.fallback_reason)
                yield from self._recorder.chunk(new.id, new.reason)
                return True
        reason = "left out: it arrived mid-answer and does not fit the window"
        yield from self._recorder.chunk(chunk.id, reason)
        return False

    def _prefill(self, answer: list[int], held: int) -> Steps[PrefillResult]:
        """The first `held` tokens are in place."""
        sequence, ids = self.sequence, self.match.prompt.ids + answer
        if isinstance(sequence, PlainSequence):
            request, encoder = self._request, self._prefiller.planner.encoder
            closed = (
                encoder.closed_length(request)
                if isinstance(request, Chat)
                else len(self._asked.text)
            )
            boundaries = [] if answer else boundaries_of(self.match, closed)
            return (
                yield from self._prefiller.prefill_plainly(sequence, self.match, ids, boundaries)
            )
        prefix = Prefix(ids, None, self._repair.staleness).cut(held) if held else None
        return (
            yield from self._prefiller.prefill(
                sequence, self.match, answer, self._repair_share, prefix
            )
        )
