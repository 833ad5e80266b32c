"""Getting a prompt into a sequence with as little computing as the settings allow."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch import Tensor

from prefetch_rag.chunk import content_hash
from prefetch_rag.config import Settings
from prefetch_rag.events import Steps, Wait
from prefetch_rag.model.prompt import Prompt, PromptWriter
from prefetch_rag.model.runtime import Runtime
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.reuse.assemble import assemble, plan
from prefetch_rag.reuse.find import Found, Question, is_coincidence
from prefetch_rag.reuse.library import Library
from prefetch_rag.reuse.look_alikes import look_alike_positions
from prefetch_rag.reuse.preamble import preamble_ids
from prefetch_rag.reuse.prefixes import Prefixes
from prefetch_rag.reuse.repair import choose_repairs
from prefetch_rag.reuse.retrieved import Retrieved
from prefetch_rag.reuse.rewritten import Haystack
from prefetch_rag.reuse.saved_prefixes import SavedPrefixes
from prefetch_rag.store.folder import Store
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.store.sealed import FORMAT
from prefetch_rag.store.segments import Segments
from prefetch_rag.store.shared_shelf import SharedShelf


@dataclass
class Reading:
    logits: Tensor
    prefix: int = 0
    """How many tokens at the start were copied from an earlier prompt."""
    repaired: set[int] = field(default_factory=set)
    stale: set[int] = field(default_factory=set)
    """Positions that hold stored KV as it was loaded."""
    look_alike: set[int] = field(default_factory=set)
    note: str | None = None


class Reader:
    def __init__(
        self, runtime: Runtime, writer: PromptWriter, store: Store, settings: Settings
    ) -> None:
        self._runtime = runtime
        self._writer = writer
        self.store = store
        self.reuse = settings.reuse
        self.repair_share = settings.repair_share
        half_cap = settings.memory_cap_mb * 2**20 / 2
        self.prefixes = Prefixes(0 if self.reuse == "off" else half_cap)
        self._forgetting = store.last_forgetting()
        preamble = preamble_ids(runtime, writer)
        identity = f"{FORMAT} {runtime.fingerprint} {writer.fingerprint} {preamble}"
        self.shelf = store.shelf(content_hash(identity), half_cap)
        self.shelf.refresh()  # now, so that no first token waits for a large store's names
        self.library: Library | None = None
        if runtime.rotation:
            self.library = Library(runtime, writer, store, self.shelf, settings.codec)
        segments = Segments(self.shelf.path, runtime.arithmetic.dtype, store.space)
        self._saved = SavedPrefixes(writer, segments) if self.reuse == "exact" else None

    def why_no_chunks(self) -> str | None:
        """Why stored chunks cannot be put into a prompt, if they cannot."""
        if self.reuse != "repair":
            return f'reuse="{self.reuse}" does not use stored chunks'
        return self._runtime.why_fixed()

    def library_in_use(self) -> Library | None:
        return None if self.why_no_chunks() else self.library

    def gather(self, prompt: Prompt, retrieved: Retrieved | None) -> Steps[str | None]:
        """Bring a prompt's entries from a remote store. Returns what is wrong with that store."""
        if not isinstance(self.shelf, SharedShelf) or self.why_no_chunks():
            return None
        named = set()
        if retrieved:
            named = {key for _, key in retrieved.find(prompt.text)}
            named |= {ChunkKey.of(each.text) for each in retrieved.results_for(prompt.text)}
        unnamed = {key for _, key in self.shelf.find(prompt.text)} - named
        deadline = time.monotonic() + self.shelf.timeout_s
        for transfer in self.shelf.pull(named) | self.shelf.pull(unnamed, with_ids=True):
            yield Wait(transfer, deadline)
            if not transfer.done():
                self.shelf.time_out()
        if not (self.shelf.failure or self.shelf.is_listed or retrieved):
            return (
                "the store is too large to list: only an AsyncPrefetchRetriever's chunks are found"
            )
        return self.shelf.failure

    def find(self, prompt: Prompt, retrieved: Retrieved | None, why_not: str | None) -> list[Found]:
        """The chunks in a prompt, in order, each with its entry or the reason that it has none."""
        named = retrieved.find(prompt.text) if retrieved else {}
        stored = self.shelf.find(prompt.text)
        stored = {(at, k) for at, k in stored if not is_coincidence(prompt.text, at, at + k.length)}
        chunks: list[Found] = []
        for start, key in sorted({*named, *stored}, key=lambda hit: (hit[0], -hit[1].length)):
            chunk = Found(named.get((start, key)) or self.store.aliases.id_of(key), key, start)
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
        self, prompt: Prompt, retrieved: Retrieved, whole: list[Found], why_not: str | None
    ) -> Iterator[Found]:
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
                chunk = Found(each.id, ChunkKey.of(each.text), form.start, rewritten=form)
                self.look_up(chunk, why_not)
                chunk.reason = chunk.reason or form.shortfall
                yield chunk

    def look_up(self, chunk: Found, why_not: str | None) -> None:
        chunk.reason = why_not or self.why_no_chunks()
        if self.library and not chunk.reason:
            self.library.look_up(chunk)

    def read(
        self,
        sequence: TunedSequence,
        prompt: Prompt,
        chunks: list[Found],
        question: Question,
        answer: list[int],
        kept: int,
    ) -> Steps[Reading]:
        """Read the prompt and the answer so far, whose first `kept` tokens are in place already."""
        ids = prompt.ids + answer
        sequence.reserve(len(ids))
        # The last token is always computed: its scores are not stored.
        placements = plan(prompt, chunks, range(kept, len(ids) - 1))
        if not placements:
            return (yield from self._read_exactly(sequence, ids, kept, keep=1))

        assert self.library and self.library.drift
        drift, start = self.library.drift, placements[0][2].position
        reading = yield from self._read_exactly(sequence, ids[:start], kept, keep=0)
        assemble(sequence, placements, self._runtime, drift, question.is_first)
        runs = [range(at, at + length) for _, _, (at, _, length) in placements]
        repairs = choose_repairs(self._writer, ids, runs, question.text, self.repair_share)
        untouched = set().union(*runs).difference(repairs)
        rest = (at for at in range(start, len(ids)) if at not in untouched)
        reading.logits = (yield from sequence.compute(ids, rest, keep=1))[0]

        reading.repaired = set(repairs)
        reading.stale = untouched
        reading.look_alike = look_alike_positions(ids, runs)
        if drift.absent_reason:
            reading.note = f"stored KV was used without drift correction: {drift.absent_reason}"
        return reading

    def _read_exactly(
        self, sequence: TunedSequence, ids: list[int], kept: int, keep: int
    ) -> Steps[Reading]:
        if kept:  # what is in place may be approximate, so nothing behind it is remembered
            logits = yield from sequence.compute(ids, range(kept, len(ids)), keep)
            return Reading(logits.flatten())
        if (forgetting := self.store.last_forgetting()) != self._forgetting:  # by any process
            self._forgetting = forgetting
            self.prefixes.clear()
        reused, fault = 0, None
        if prefix := self.prefixes.longest(ids):
            reused = prefix.kv.shape[3]
            sequence.kv[..., :reused, :] = prefix.kv
            if prefix.logits is not None:
                return Reading(prefix.logits, reused)
        if self._saved:
            reused, fault = self._saved.load(ids, sequence.kv, reused)
        reused = min(reused, len(ids) - keep)
        logits = (yield from sequence.compute(ids, range(reused, len(ids)), keep)).flatten()
        if self.store.last_forgetting() == forgetting:
            # A copy, because these are a view of the scores of all calls in the step.
            self.prefixes.keep(ids, sequence.kv, logits.clone() if keep else None)
        return Reading(logits, reused, note=fault)

    def keep_exact(
        self,
        sequence: TunedSequence,
        prompt: Prompt,
        chunks: list[Found],
        ids: list[int],
        has_forgotten: Callable[[], bool],
    ) -> None:
        """Keep a prompt and its answer, read exactly, for the next turn. Raises `OSError`."""
        if len(ids) > len(prompt.ids):
            self.prefixes.keep(ids, sequence.kv, None)
        if self._saved:
            for chunk in chunks:  # so that `forget` finds them
                self.store.aliases.add(chunk.id, chunk.key)
            self._saved.save(prompt, chunks, ids, sequence.kv, has_forgotten)

    def drop_memory(self) -> None:
        self.prefixes.clear()
        self.shelf.hot.clear()
