"""The text that one answer is written from: its prompt, and the chunks that join it later."""

from collections.abc import Callable, Iterable

from prefetch_rag.chunk import Chunk
from prefetch_rag.errors import ContextWindowError, describe
from prefetch_rag.model.decoder import Decoder
from prefetch_rag.model.sequence import PlainSequence, TunedSequence
from prefetch_rag.model.text.prompt import Prompt, PromptEncoder
from prefetch_rag.reporting.report import ChunkReport, Report
from prefetch_rag.reporting.trace import Origin
from prefetch_rag.reuse.find import ChunkMatch, find_question, sources_of, tokens_of
from prefetch_rag.reuse.prefill import Reading
from prefetch_rag.reuse.prefixes import Prefix, Turn, shared_length
from prefetch_rag.reuse.reader import Reader
from prefetch_rag.reuse.retrieved import RecentRetrievals
from prefetch_rag.reuse.saved_prefixes import MIN_TOKENS
from prefetch_rag.scheduling.events import Notice, Steps
from prefetch_rag.store.keys import ChunkKey

SEPARATOR = "\n\n"
# A user's turn with more than this beside its question was probably meant to hold chunks.
TEMPLATE_CHARACTERS = 400


class Context:
    def __init__(
        self,
        encoder: PromptEncoder,
        reader: Reader,
        sequence: TunedSequence | PlainSequence,
        prompt: Prompt,
        retrieved: RecentRetrievals | None,
        max_prompt_tokens: int,
        drafts: bool,
        report: Report,
        has_forgotten: Callable[[], bool],
        on_growth: Callable[[int], None],
    ) -> None:
        self._encoder = encoder
        self._reader = reader
        self._sequence = sequence
        self._prompt = prompt
        self._max_prompt_tokens = max_prompt_tokens
        self._report = report
        self._why_plain = sequence.reason if isinstance(sequence, PlainSequence) else None
        self._drafts = drafts
        self._late = reader.late_repair()
        self._asked = prompt
        self._inherited = 0
        self._counted = len(prompt.ids)
        self.has_forgotten = has_forgotten
        self._on_growth = on_growth
        self.chunks = reader.find(prompt, retrieved, self._why_plain)
        queries = retrieved.queries() if retrieved else []
        sources = sources_of(prompt, self.chunks, queries)
        self.question = find_question(prompt, sources, queries)
        self._sources_end = max((chunk.stop for chunk in sources), default=None)
        around = len(prompt.user_turn) - len(self.question.text)
        if not sources and self.question.text in queries and around > TEMPLATE_CHARACTERS:
            report.note(
                "no chunk that was retrieved for this question was found in the prompt: if they "
                "are summarised, translated or escaped on the way, index them in that form"
            )

    def read(self) -> Steps[Decoder]:
        reading = yield from self._read([], kept=None)
        trace, prompt = self._report._trace, self._prompt
        trace.prompt, trace.ends = prompt.text, prompt.ends
        trace.origins = [Origin.COMPUTED] * len(prompt.ids)
        self._count([*range(reading.prefix), *reading.staleness.errors], Origin.REUSED)
        self._count(reading.repaired, Origin.REPAIRED)
        self._report.note(self._why_plain)
        for chunk in self.chunks:
            if self._reader.reuse == "exact" and not self._why_plain:
                tokens = tokens_of(self._prompt, chunk.start, chunk.stop)
                # Its last few tokens may share a saved segment with whatever followed it.
                is_cached = reading.prefix > max(
                    tokens.start + len(tokens) // 2, tokens.stop - MIN_TOKENS
                )
                chunk.reason = None if is_cached else "no earlier prompt began with the same tokens"
            yield from self._record(chunk.id, chunk.reason)
        return Decoder(self._sequence, self._prompt.ids, reading.logits, self._drafts)

    def reconsider(self, decoder: Decoder, remaining: int, is_first: bool) -> Steps[None]:
        """Repair what the next token hangs on, if the model is unsure of it."""
        repairs = yield from self._late.before_token(decoder, remaining, is_first)
        if repairs:
            self._count((at for at in repairs if at < self._counted), Origin.REPAIRED)
        if self._late.redid_look_alikes:
            self._report.note(
                "chunks that repeat the wording before them were computed again in full, because "
                "stored KV confuses look-alikes"
            )

    def join(self, fetched: list[Chunk], decoder: Decoder) -> Steps[Decoder | None]:
        """Put new chunks behind the prompt's last one, and replay what stood after it."""
        before, joined = self._prompt, []
        rewritten = {each.rewritten.text for each in self.chunks if each.rewritten}
        for chunk in fetched:
            is_new = chunk.text not in self._prompt.text and chunk.text not in rewritten
            if is_new and (yield from self._insert(chunk)):
                joined.append(chunk)
        if not joined:
            return None
        self._on_growth(len(self._prompt.ids) - len(before.ids))
        answer = decoder.ids[len(before.ids) :]
        self._report._trace.joined += (originals := [each.original for each in joined])
        ids = [each.id for each in joined]
        yield Notice("join", {"token": len(answer), "ids": ids, "documents": originals})
        kept = min(shared_length(before.ids, self._prompt.ids), len(self._prompt.ids) - 1)
        self._counted = min(self._counted, kept)  # the report counts the caller's prompt
        reading = yield from self._read(answer, kept)
        return Decoder(self._sequence, self._prompt.ids + answer, reading.logits, self._drafts)

    def finish(self, ids: list[int], answer: str) -> None:
        """Keep what the next call can use. The sequence holds the KV of `ids`."""
        if self.has_forgotten():
            self._report.note("nothing of this call was stored, because `forget` ran during it")
        elif isinstance(self._sequence, TunedSequence):
            written = Prefix(ids, self._sequence.kv, None, self._late.staleness)
            turn = Turn.of(self._asked, answer)
            try:
                self._reader.keep(written, turn, self._prompt, self.chunks, self.has_forgotten)
            except OSError as error:
                self._report.note(f"this prompt's KV was not saved: {describe(error)}")

    def user_turn(self) -> str:
        return self._prompt.text[self._prompt.user_turn.start : self._prompt.user_turn.stop]

    def missed(self) -> list[Chunk]:
        text = self._prompt.text
        return [
            Chunk(it.id, it.rewritten.text if it.rewritten else text[it.start : it.stop])
            for it in self.chunks
            if not it.entry
        ]

    def _count(self, positions: Iterable[int], origin: Origin) -> None:
        origins = self._report._trace.origins
        for at in positions:
            origins[at] = origin
        self._report.reused_tokens = origins.count(Origin.REUSED)
        self._report.repaired_tokens = origins.count(Origin.REPAIRED)

    def _insert(self, chunk: Chunk) -> Steps[bool]:
        text = self._prompt.text
        at = self._sources_end or self._prompt.user_turn.start
        lead = SEPARATOR if self._sources_end else ""
        trail = "" if lead and text.startswith(SEPARATOR, at) else SEPARATOR
        try:
            prompt = self._encoder.insert(self._prompt, at, lead + chunk.text + trail)
        except ContextWindowError:
            prompt = None
        if prompt is None or len(prompt.ids) > self._max_prompt_tokens:
            reason = "left out: it arrived mid-answer and does not fit the window"
            yield from self._record(chunk.id, reason)
            return False
        found = ChunkMatch(chunk.id, ChunkKey.of(chunk.text), at + len(lead))
        self._reader.look_up(found, self._why_plain)
        yield from self._record(found.id, found.reason)
        for quoted in self.chunks:
            quoted.start += len(prompt.text) - len(text) if quoted.start >= at else 0
        self._prompt, self._sources_end = prompt, found.stop
        self.chunks = sorted([*self.chunks, found], key=lambda each: each.start)
        return True

    def _record(self, id: str, reason: str | None) -> Steps[None]:
        self._report.chunks.append(ChunkReport(id=id, hit=reason is None, reason=reason))
        if reason:
            yield Notice("miss", {"id": id, "reason": reason})

    def _read(self, answer: list[int], kept: int | None) -> Steps[Reading]:
        """After a join, the first `kept` tokens are in place."""
        sequence, prompt = self._sequence, self._prompt
        if isinstance(sequence, PlainSequence):
            ids = prompt.ids + answer
            return Reading((yield from sequence.compute(ids, range(len(ids)), keep=1))[0])
        held = Prefix(prompt.ids, sequence.kv, None, self._late.staleness)
        reading = yield from self._reader.read(
            sequence, prompt, self.chunks, self.question, answer, held.cut(kept) if kept else None
        )
        self._inherited = reading.prefix if kept is None else min(self._inherited, kept)
        self._late.begin(reading.staleness, self._inherited)
        self._report.note(reading.note)
        if not reading.staleness.is_exact:
            self._report.exact = False
            self._report.calibration, note = self._reader.calibration()
            self._report.note(note)
        return reading
