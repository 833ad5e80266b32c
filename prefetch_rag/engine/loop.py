"""The token loop picks each token, and lets repairs and fetches come before it."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from prefetch_rag.engine.context import Context
from prefetch_rag.engine.joining import Joiner
from prefetch_rag.engine.recorder import Recorder
from prefetch_rag.model.decoder import Decoder, Drafting
from prefetch_rag.model.sampling import Sampler
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.model.text.reply import ReplyReader
from prefetch_rag.prefetch.fetch import Fetched
from prefetch_rag.reporting.trace import Token
from prefetch_rag.scheduling.events import Steps

if TYPE_CHECKING:
    from prefetch_rag.prefetch.prefetcher import Prefetcher


@dataclass
class Loop:
    context: Context
    joiner: Joiner
    prefetcher: "Prefetcher | None"
    sampler: Sampler
    drafting: Drafting
    reader: ReplyReader
    end_tokens: frozenset[int]
    recorder: Recorder

    def __post_init__(self) -> None:
        self.drafting = self.drafting._replace(is_greedy=self.sampler.is_greedy)
        if isinstance(self.context.sequence, TunedSequence):
            self.context.sequence.chooser = self.sampler.ahead

    def run(self, max_new_tokens: int) -> Steps[list[int]]:
        """Yield the answer's text, and return the tokens whose KV the sequence holds."""
        context, report, reader = self.context, self.recorder.report, self.reader
        decoder = Decoder(context.sequence, *(yield from self._read_prompt()), self.drafting)
        for index in range(max_new_tokens):
            remaining = max_new_tokens - index
            yield from context.repair(decoder, remaining, is_first=index == 0)
            decoder = yield from self._fetch(decoder, index, remaining)
            token = self.sampler.pick(decoder.logits, decoder.ids)
            is_end = token in self.end_tokens
            now = self.recorder.picked(is_grounded=bool(context.match.chunks) and not is_end)
            if is_end:
                break
            report.output_tokens += 1
            yield from (pieces := reader.push(token))
            need = self.prefetcher.need if self.prefetcher else None
            self.recorder.token(
                Token("".join(it.text for it in pieces), now, decoder.entropy, need)
            )
            if reader.stopped or remaining == 1:
                break
            report.drafted_tokens += yield from decoder.advance(token, remaining - 1)
        yield from reader.finish(token if is_end else None)
        if self.prefetcher:
            self.prefetcher.finish()
        return decoder.ids

    def _read_prompt(self) -> Steps[tuple[list[int], Tensor]]:
        """Prefill. The chunks of any opening fetches join before the question is read."""
        context, prefetcher = self.context, self.prefetcher
        if not (prefetcher and (yield from prefetcher.start())):
            return (yield from context.prefill())
        ids, logits = yield from context.prefill(expects_chunks=True)
        if replayed := (yield from self._join(ids, (yield from prefetcher.before_question()))):
            return replayed
        is_whole = len(ids) == len(context.match.prompt.ids)
        return (ids, logits) if is_whole else (yield from context.replay(context.match, ids))

    def _fetch(self, decoder: Decoder, index: int, remaining: int) -> Steps[Decoder]:
        """Let the prefetcher act, and return the decoder, which is a new one if chunks joined."""
        if not self.prefetcher:
            return decoder
        written = self.reader.reasoning + self.reader.text
        fetched = yield from self.prefetcher.before_token(index, decoder, written)
        if replayed := (yield from self._join(decoder.ids, fetched)):
            decoder = Decoder(self.context.sequence, *replayed, self.drafting)
            yield from self.context.repair(decoder, remaining, is_first=index == 0)
        return decoder

    def _join(
        self, ids: list[int], fetched: Fetched | None
    ) -> Steps[tuple[list[int], Tensor] | None]:
        """Return what `Context.replay` does, or `None` if no chunk joined."""
        began, match = time.perf_counter(), self.context.match
        written = len(ids[len(match.prompt.ids) :])
        if fetched and (joined := (yield from self.joiner.join(match, fetched.chunks, written))):
            replayed = yield from self.context.replay(joined, ids)
            for record in fetched.records:
                record.join_s = time.perf_counter() - began
            return replayed
        return None
