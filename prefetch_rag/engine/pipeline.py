"""A request is encoded and matched, waits for KV memory, loads its chunks, and is answered."""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING

from prefetch_rag.config import ServerDecoding
from prefetch_rag.engine.components import Components
from prefetch_rag.engine.context import Context
from prefetch_rag.engine.fetching import Fetching
from prefetch_rag.engine.joining import Joiner
from prefetch_rag.engine.loop import Loop
from prefetch_rag.engine.output import conclude, output_of
from prefetch_rag.engine.recorder import Recorder
from prefetch_rag.engine.request import Call
from prefetch_rag.errors import ContextWindowError, PrefetchRagError
from prefetch_rag.model.decoder import Drafting
from prefetch_rag.model.generation_config import unsupported_note
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.model.room import Room, longest_answer, room_for
from prefetch_rag.model.text.chat import reply_key
from prefetch_rag.model.text.prompt import Prompt, is_long
from prefetch_rag.reporting.report import FinishReason
from prefetch_rag.reuse.building.background import BackgroundBuilder
from prefetch_rag.reuse.chunk_cache import ChunkCache
from prefetch_rag.reuse.matching.match import Lease, Match
from prefetch_rag.reuse.matching.matcher import match_chunks
from prefetch_rag.reuse.matching.spans import ChunkMatch
from prefetch_rag.reuse.prefill import Prefiller
from prefetch_rag.reuse.prefixes.recent import Turn
from prefetch_rag.scheduling.events import Called, Steps, Wait

if TYPE_CHECKING:
    from prefetch_rag.prefetch.prefetcher import Prefetcher


@dataclass(frozen=True)
class Pipeline:
    model: LoadedModel
    chunks: ChunkCache
    prefiller: Prefiller
    fetching: Fetching
    builder: BackgroundBuilder | None
    components: Components
    working_kv_mb: float | None

    def run(self, call: Call, recorder: Recorder) -> Steps[FinishReason]:
        """Answer a call, as one job on the model's thread."""
        runtime, report = self.model.runtime, recorder.report
        lease = Lease(call.source.scope, self.chunks.store.deletions.mark())
        matching = partial(self._encode_and_match, call)
        prompt, chunks = yield from runtime.aside(matching, is_long(call.request))
        report.prompt_tokens, call = len(prompt.ids), self._within_room(call, prompt)

        max_new_tokens = call.decoding.max_new_tokens
        with room_for(runtime, len(prompt.ids), max_new_tokens, self.working_kv_mb) as room:
            if not room.reservation.granted.done():
                yield Wait(room.reservation.granted)
                report.queued_s = recorder.elapsed()
            retrieved = call.source.retrieved
            if call.method.repair_share is None:
                yield from self.chunks.pass_over_slow(chunks)
            report.note((yield from self.chunks.download(chunks, call.source.is_wrapped)))
            chunks = self.chunks.load(chunks, room.why_plain)
            match = Match.of(
                prompt, chunks, retrieved.queries_in(prompt.text) if retrieved else [], lease
            )
            for note in (*self.model.notes, runtime.note):
                report.note(note)
            report.note(match.note)
            with room.sequence() as sequence:
                context = Context(
                    match,
                    sequence,
                    self.prefiller,
                    recorder,
                    call.request,
                    call.method.repair_share,
                )
                is_tuned = not sequence.fallback_reason
                prefetcher = yield from self.fetching.prefetcher(call, match, is_tuned, report)
                return (yield from self._generate(call, context, room, prefetcher, recorder))

    def _encode_and_match(self, call: Call) -> tuple[Prompt, list[ChunkMatch]]:
        find = cache(self.chunks.model_store.find)  # both stages search the same text
        known = partial(self.chunks.known_tokens, find)
        prompt = self.model.encoder.encode(call.request, known=known)
        self._check_length(prompt, call)
        chunks = match_chunks(prompt, find, call.source.retrieved)
        if isinstance(call.request, str):
            # Its special tokens are the template's, except within a chunk.
            prompt = self.model.encoder.protect(prompt, (range(it.start, it.stop) for it in chunks))
            self._check_length(prompt, call)
        return prompt, chunks

    def _generate(
        self,
        call: Call,
        context: Context,
        room: Room,
        prefetcher: "Prefetcher | None",
        recorder: Recorder,
    ) -> Steps[FinishReason]:
        model, decoding, report = self.model, call.decoding, recorder.report
        runtime, drafter = model.runtime, self.components.drafter
        reader, constraint, end_tokens = output_of(call, context.match.prompt, model, report)
        report.note(unsupported_note(model.generation_config, decoding))
        loop = Loop(
            context,
            Joiner(model.encoder, self.chunks, room, recorder),
            prefetcher,
            self.components.sampler(decoding, model.generation_config, constraint, runtime.device),
            Drafting(decoding.drafts, runtime.row_cost, drafter, runtime.longest_draft),
            reader,
            end_tokens,
            recorder,
        )
        asked = context.match.prompt
        whole = context.as_prefix((yield from loop.run(decoding.max_new_tokens)))
        turn = Turn.of(asked, reply_key(reader.text, reader.calls))
        report.note(self.prefiller.prefixes.keep_turn(context.sequence, whole, turn, context.match))
        report.note(context.sequence.note)
        if self.builder and not context.sequence.fallback_reason:
            report.note(self.builder.add(context.match, call.source.origin))
        conclude(call, reader, constraint, report)
        if reader.calls:
            yield Called(reader.calls)
        is_cut_off = report.output_tokens == decoding.max_new_tokens and not reader.stopped
        return "length" if is_cut_off else "stop"

    def _within_room(self, call: Call, prompt: Prompt) -> Call:
        """Lower a server's `max_new_tokens` to what there is room for."""
        if not isinstance(call.decoding, ServerDecoding):
            return call
        most = longest_answer(self.model.runtime, len(prompt.ids), self.working_kv_mb)
        lowered = {"max_new_tokens": min(call.decoding.max_new_tokens, max(most, 1))}
        return replace(call, decoding=call.decoding.model_copy(update=lowered))

    def _check_length(self, prompt: Prompt, call: Call) -> None:
        budget = self._within_room(call, prompt).decoding.max_new_tokens
        window = self.model.runtime.window
        if not prompt.ids:
            raise PrefetchRagError("the prompt is empty")
        if len(prompt.ids) + budget > window:
            raise ContextWindowError(
                f"the prompt's {len(prompt.ids)} tokens and max_new_tokens={budget} exceed the "
                f"model's window of {window} tokens: retrieve fewer chunks or lower max_new_tokens"
            )
