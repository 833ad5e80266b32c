"""The token loop."""

import time
from dataclasses import dataclass

from prefetch_rag.context import Context
from prefetch_rag.events import Steps, Text
from prefetch_rag.model.sampling import Sampler
from prefetch_rag.model.text import TextStream
from prefetch_rag.prefetch.prefetcher import Prefetcher
from prefetch_rag.report import FinishReason, Report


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
        decoder = yield from self.context.read()
        for index in range(max_new_tokens):
            yield from self.context.reconsider(decoder, max_new_tokens - index, index == 0)
            if self.prefetcher:
                needed = yield from self.prefetcher.before_token(index, decoder.logits, stream.text)
                if joined := (yield from self.context.join(needed, decoder)):
                    decoder = joined
                    yield from self.context.reconsider(decoder, max_new_tokens - index, index == 0)

            token = self.sampler.pick(decoder.logits, decoder.ids)
            if index == 0:
                report.ttft_s = time.perf_counter() - self.started
            if token in self.end_tokens:
                break
            report.output_tokens += 1
            if piece := stream.push(token):
                yield Text(piece)
            remaining = max_new_tokens - report.output_tokens
            if stream.stopped or not remaining:
                break
            report.drafted_tokens += yield from decoder.advance(token, remaining)

        if piece := stream.finish():
            yield Text(piece)
        self.context.finish(decoder)
        return "stop" if stream.stopped or report.output_tokens < max_new_tokens else "length"
