"""Getting a prompt into a sequence with as little computing as the settings allow."""

import time
from collections.abc import Callable, Iterator
from typing import Literal

from prefetch_rag.chunk import content_hash
from prefetch_rag.config import Settings
from prefetch_rag.model.runtime import Runtime
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.model.text.prompt import Prompt, PromptEncoder
from prefetch_rag.reuse.assemble import plan
from prefetch_rag.reuse.find import ChunkMatch, Question, is_coincidence
from prefetch_rag.reuse.late_repair import LateRepair
from prefetch_rag.reuse.learned import CalibrationChoice
from prefetch_rag.reuse.library import Library
from prefetch_rag.reuse.preamble import preamble_ids
from prefetch_rag.reuse.prefill import Prefill, Reading
from prefetch_rag.reuse.prefixes import Prefix, Prefixes, Turn
from prefetch_rag.reuse.quick_fit import QuickFit
from prefetch_rag.reuse.retrieved import RecentRetrievals
from prefetch_rag.reuse.rewritten import Haystack
from prefetch_rag.reuse.saved_prefixes import SavedPrefixes
from prefetch_rag.scheduling.events import Steps, Wait
from prefetch_rag.store.folder import Store
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.store.remote_model_store import RemoteModelStore
from prefetch_rag.store.segments import Segments
from prefetch_rag.store.tensor_file import FORMAT

FITTED_SHARE = 0.15


class Reader:
    def __init__(
        self,
        runtime: Runtime,
        encoder: PromptEncoder,
        store: Store,
        settings: Settings,
        calibration: CalibrationChoice,
    ) -> None:
        self._runtime = runtime
        self._encoder = encoder
        self.store = store
        self.reuse = settings.reuse
        self._calibration = calibration
        if learned := calibration.learned:
            learned.correction.to(runtime.model.device)
        share = learned.repair_share if learned else FITTED_SHARE
        self.repair_share = share if settings.repair_share is None else settings.repair_share
        half_cap = settings.memory_cap_mb * 2**20 / 2
        self.prefixes = Prefixes(0 if self.reuse == "off" else half_cap)
        self._forgetting = store.last_forget()
        preamble = preamble_ids(runtime, encoder)
        identity = f"{FORMAT} {runtime.fingerprint} {encoder.fingerprint} {preamble}"
        self.model_store = store.model_store(content_hash(identity), half_cap)
        self.model_store.refresh()  # now, so that no first token waits for a large store's names
        self.library: Library | None = None
        if runtime.rotation:
            quick_fit = QuickFit(runtime, encoder, self.model_store.path.name, calibration.folder)
            self.library = Library(
                runtime, encoder, store, self.model_store, settings.codec, quick_fit
            )
        segments = Segments(self.model_store.path, runtime.compute_config.dtype, store.quota)
        self._saved = SavedPrefixes(encoder, segments) if self.reuse == "exact" else None

    def why_no_chunks(self) -> str | None:
        """Why stored chunks cannot be put into a prompt, if they cannot."""
        if self.reuse != "repair":
            return f'reuse="{self.reuse}" does not use stored chunks'
        return self._runtime.why_not_relocatable()

    def library_in_use(self) -> Library | None:
        return None if self.why_no_chunks() else self.library

    def gather(self, prompt: Prompt, retrieved: RecentRetrievals | None) -> Steps[str | None]:
        """Bring a prompt's entries from a remote store. Returns what is wrong with that store."""
        if not isinstance(self.model_store, RemoteModelStore) or self.why_no_chunks():
            return None
        named = set()
        if retrieved:
            named = {key for _, key in retrieved.find(prompt.text)}
            named |= {ChunkKey.of(each.text) for each in retrieved.results_for(prompt.text)}
        unnamed = {key for _, key in self.model_store.find(prompt.text)} - named
        deadline = time.monotonic() + self.model_store.timeout_s
        for transfer in self.model_store.pull(named) | self.model_store.pull(
            unnamed, with_ids=True
        ):
            yield Wait(transfer, deadline)
            if not transfer.done():
                self.model_store.time_out()
        if not (self.model_store.failure or self.model_store.is_listed or retrieved):
            return (
                "the store is too large to list: only an AsyncPrefetchRetriever's chunks are found"
            )
        return self.model_store.failure

    def find(
        self, prompt: Prompt, retrieved: RecentRetrievals | None, why_not: str | None
    ) -> list[ChunkMatch]:
        """The chunks in a prompt, in order, each with its entry or the reason that it has none."""
        named = retrieved.find(prompt.text) if retrieved else {}
        stored = self.model_store.find(prompt.text)
        stored = {(at, k) for at, k in stored if not is_coincidence(prompt.text, at, at + k.length)}
        chunks: list[ChunkMatch] = []
        for start, key in sorted({*named, *stored}, key=lambda hit: (hit[0], -hit[1].length)):
            chunk = ChunkMatch(named.get((start, key)) or self.store.aliases.id_of(key), key, start)
            around = [other for other in chunks if other.covers(chunk.start, chunk.stop)]
            if not any(other.entry for other in around):
                self.look_up(chunk, why_not)
                # A chunk inside another matters only where it can stand in for a missed one.
                if chunk.entry or not around:
                    chunks.append(chunk)
        if retrieved:
            chunks += self._find_rewritten(prompt, retrieved, chunks, why_not)
        return sorted(chunks, key=lambda chunk: chunk.start)

    def _find_rewritten(
        self,
        prompt: Prompt,
        retrieved: RecentRetrievals,
        whole: list[ChunkMatch],
        why_not: str | None,
    ) -> Iterator[ChunkMatch]:
        # The latest results are this prompt's if its query was reworded, or else another user's.
        text, own = prompt.text, retrieved.results_for(prompt.text)
        likely = dict.fromkeys([*own, *retrieved.latest()])
        if not (absent := [each for each in likely if each.text not in text]):
            return
        taken = [range(each.start, each.stop) for each in whole]
        for quoting in (*prompt.replies, *retrieved.queries()):
            if (at := text.find(quoting)) >= 0:
                taken.append(range(at, at + len(quoting)))
        haystack = Haystack(text, taken)
        for each in absent:
            if form := haystack.claim(each.text, must_be_whole=each not in own):
                chunk = ChunkMatch(each.id, ChunkKey.of(each.text), form.start, rewritten=form)
                self.look_up(chunk, why_not)
                chunk.reason = chunk.reason or form.shortfall
                yield chunk

    def look_up(self, chunk: ChunkMatch, why_not: str | None) -> None:
        chunk.reason = why_not or self.why_no_chunks()
        if self.library and not chunk.reason:
            self.library.look_up(chunk)

    def late_repair(self) -> LateRepair:
        learned = self._calibration.learned
        return LateRepair(self._encoder, self.repair_share, learned and learned.repair.head_weights)

    def calibration(self) -> tuple[Literal["learned", "fitted"] | None, str | None]:
        """What corrects stored KV, and what its user should know."""
        drift = self.library and self.library.drift
        if self._calibration.learned:
            return "learned", self._calibration.note
        if drift and drift.absent_reason:
            return None, f"stored KV was used without drift correction: {drift.absent_reason}"
        return "fitted", self._calibration.note

    def read(
        self,
        sequence: TunedSequence,
        prompt: Prompt,
        chunks: list[ChunkMatch],
        question: Question,
        answer: list[int],
        kept: Prefix | None = None,
    ) -> Steps[Reading]:
        """Read the prompt and the answer so far. After a join, a prefix is `kept` in place."""
        ids = prompt.ids + answer
        sequence.reserve(len(ids))
        prefix, fault = (kept, None) if kept else self._restore(sequence, prompt, ids)
        if prefix.logits is not None:
            return Reading(prefix.logits, len(ids))
        # The last token is always computed: its scores are not stored.
        prefix, forgetting = prefix.cut(len(ids) - 1), self._forgetting
        start = len(prefix.ids)
        if placements := plan(prompt, chunks, range(start, len(ids) - 1)):
            assert self.library and self.library.drift
            learned, drift = self._calibration.learned, self.library.drift
            reading = yield from Prefill(
                self._runtime, self._encoder, drift, learned, self.repair_share
            ).run(sequence, prompt, ids, chunks, placements, question, start, prefix.staleness)
            opening = Prefix(ids[: placements[0][2].position], sequence.kv)
        else:
            logits = (yield from sequence.compute(ids, range(start, len(ids)), keep=1))[0]
            reading = Reading(logits, start, staleness=prefix.staleness)
            # A copy, because these are a view of the scores of all calls in the step.
            opening = Prefix(ids, sequence.kv, logits.clone())
        is_new = not kept and prefix.staleness.is_exact and len(opening.ids) > start
        if is_new and self.store.last_forget() == forgetting:
            self.prefixes.keep(opening)
        reading.note = fault
        return reading

    def _restore(
        self, sequence: TunedSequence, prompt: Prompt, ids: list[int]
    ) -> tuple[Prefix, str | None]:
        """Copy in the longest opening that an earlier call left. Also returns any fault."""
        if (forgetting := self.store.last_forget()) != self._forgetting:  # by any process
            self._forgetting = forgetting
            self.prefixes.clear()
        prefix = self.prefixes.longest(prompt, ids) or Prefix([], sequence.kv[..., :0, :])
        sequence.kv[..., : len(prefix.ids), :] = prefix.kv
        if not self._saved or prefix.logits is not None:
            return prefix, None
        length, fault = self._saved.load(ids, sequence.kv, len(prefix.ids))
        return Prefix(ids[:length], sequence.kv), fault

    def keep(
        self,
        written: Prefix,
        turn: Turn,
        prompt: Prompt,
        chunks: list[ChunkMatch],
        has_forgotten: Callable[[], bool],
    ) -> None:
        """Keep a prompt and its answer for the next turn. Raises `OSError`."""
        if len(written.ids) > len(prompt.ids) or not written.staleness.is_exact:
            self.prefixes.keep(written, turn)
        if self._saved:
            for chunk in chunks:  # so that `forget` finds them
                self.store.aliases.add(chunk.id, chunk.key)
            self._saved.save(prompt, chunks, list(written.ids), written.kv, has_forgotten)

    def drop_memory(self) -> None:
        self.prefixes.clear()
        self.model_store.hot.clear()
