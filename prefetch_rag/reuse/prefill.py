"""One prefill over stored KV: assemble, correct, repair, and compute the rest."""

from dataclasses import dataclass, field

from torch import Tensor

from prefetch_rag.model.runtime import Runtime
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.model.text.prompt import Prompt, PromptEncoder
from prefetch_rag.reuse.assemble import Placement, assemble
from prefetch_rag.reuse.correcting import Correcting
from prefetch_rag.reuse.drift import Drift
from prefetch_rag.reuse.features import StoredRun, describe_tokens
from prefetch_rag.reuse.find import ChunkMatch, Question
from prefetch_rag.reuse.late_repair import LOOK_ALIKE_ERROR
from prefetch_rag.reuse.learned import Learned
from prefetch_rag.reuse.look_alikes import look_alike_positions, overlap_positions
from prefetch_rag.reuse.repair import choose_repairs
from prefetch_rag.reuse.staleness import Staleness
from prefetch_rag.scheduling.events import Steps

# With a learned correction, look-alikes get this many times the repair share, and no full redo.
LOOK_ALIKE_SHARES = 5


@dataclass
class Reading:
    logits: Tensor
    prefix: int = 0
    """How many tokens at the start were in place, or copied from an earlier call."""
    repaired: set[int] = field(default_factory=set)
    staleness: Staleness = field(default_factory=Staleness)
    note: str | None = None


@dataclass(frozen=True)
class Prefill:
    runtime: Runtime
    encoder: PromptEncoder
    drift: Drift
    learned: Learned | None
    share: float

    def run(
        self,
        sequence: TunedSequence,
        prompt: Prompt,
        ids: list[int],
        chunks: list[ChunkMatch],
        placements: list[Placement],
        question: Question,
        start: int,
        before: Staleness,
    ) -> Steps[Reading]:
        """Of `ids` from `start` on."""
        assemble(sequence, placements, self.runtime, self.drift, question.is_first)
        runs = [StoredRun(*run, order) for _, order, run in placements]
        stored = [run.positions for run in runs]
        alike = look_alike_positions(ids, stored, overlap_positions(prompt, chunks))
        extra = len(alike) * (min(1, LOOK_ALIKE_SHARES * self.share) - self.share)
        repairs = choose_repairs(
            self.encoder,
            ids,
            stored,
            question.text,
            self.share,
            round(extra) if self.learned else 0,
        )
        stale = sorted(set().union(*stored).difference(repairs))
        rows = sorted(set(range(start, len(ids))).difference(stale))

        if self.learned and stale:
            assert self.runtime.rotation
            tokens = describe_tokens(ids, runs, question.is_first)
            correcting = Correcting(
                self.learned.correction, sequence, self.runtime.rotation, tokens
            )
            if repairs:
                among = [at for at in rows if at < stored[-1].stop]
                yield from sequence.compute(ids, among)
                correcting.propagate(repairs)
                rows = rows[len(among) :]
            predicted = self.learned.repair.errors(tokens).tolist()
            errors, alike = dict(zip(tokens.positions.tolist(), predicted, strict=True)), set()
        else:
            errors = {at: LOOK_ALIKE_ERROR if at in alike else 1.0 for at in stale}
        logits = (yield from sequence.compute(ids, rows, keep=1))[0]
        staleness = before.extended({at: errors[at] for at in stale}, alike.intersection(stale))
        return Reading(logits, start, set(repairs), staleness)
