"""The token loop."""

import time
from dataclasses import dataclass

from prefetch_rag.engine.context import Context
from prefetch_rag.model.decoder import Decoder
from prefetch_rag.model.sampling import Sampler
from prefetch_rag.model.text.stream import TextStream
from prefetch_rag.prefetch.prefetcher import Prefetcher
from prefetch_rag.reporting.report import FinishReason, Report
from prefetch_rag.reporting.trace import Token
from prefetch_rag.scheduling.events import Steps, Text


@dataclass
class Loop:
    context: Context
    prefetcher: Prefetcher | None
    sampler: Sampler
    stream: TextStream
    end_tokens: frozenset[int]
    report: Report
    started: float

    def write(self, max_new_tokens: int) -> Steps[FinishReason]:
        report, stream = self.report, self.stream
        if self.prefetcher:
            yield from self.prefetcher.start()
        decoder = yield from self.context.read()
        for index in range(max_new_tokens):
            yield from self.context.reconsider(decoder, max_new_tokens - index, index == 0)
            decoder = yield from self._look_up(decoder, index, max_new_tokens - index)
            token = self.sampler.pick(decoder.logits, decoder.ids)
            now = self._note_time(token)
            if token in self.end_tokens:
                break
            report.output_tokens += 1
            if piece := stream.push(token):
                yield Text(piece)
            self._trace(piece, now, decoder)
            remaining = max_new_tokens - report.output_tokens
            if stream.stopped or not remaining:
                break
            report.drafted_tokens += yield from decoder.advance(token, remaining)

        if piece := stream.finish():
            yield Text(piece)
        self.context.finish(decoder.ids, stream.text)
        if self.prefetcher:
            self.prefetcher.finish()
        return "stop" if stream.stopped or report.output_tokens < max_new_tokens else "length"

    def _look_up(self, decoder: Decoder, index: int, remaining: int) -> Steps[Decoder]:
        """Let the policy act. Returns the decoder to go on with, a new one if chunks joined."""
        if not self.prefetcher:
            return decoder
        fetch = yield from self.prefetcher.before_token(index, decoder, self.stream.text)
        began = time.perf_counter()
        if not (fetch and (joined := (yield from self.context.join(fetch.chunks, decoder)))):
            return decoder
        yield from self.context.reconsider(joined, remaining, index == 0)
        fetch.record.join_s = time.perf_counter() - began
        return joined

    def _note_time(self, token: int) -> float:
        report, now = self.report, time.perf_counter() - self.started
        report.ttft_s = report.ttft_s or now
        if self.context.chunks and token not in self.end_tokens:
            report.first_grounded_s = report.first_grounded_s or now
        return now

    def _trace(self, piece: str, at_s: float, decoder: Decoder) -> None:
        need = self.prefetcher.need if self.prefetcher else None
        self.report._trace.tokens.append(Token(piece, at_s, decoder.entropy, need))
