"""The framework-neutral LLM: what both integrations and the command line call."""

import contextvars
import copy
import logging
import time
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

from prefetch_rag.chunk import Chunk
from prefetch_rag.config import Decoding, Settings
from prefetch_rag.engine.answer import Answer
from prefetch_rag.engine.context import Context
from prefetch_rag.engine.loop import Loop
from prefetch_rag.errors import ContextWindowError, PrefetchRagError, describe
from prefetch_rag.model import loading
from prefetch_rag.model.fingerprint import signature
from prefetch_rag.model.positions import context_window
from prefetch_rag.model.runtime import shared_runtime
from prefetch_rag.model.sampling import Sampler, end_tokens
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.model.text.grammar import Constraint
from prefetch_rag.model.text.prompt import Prompt, PromptEncoder, Request, is_long
from prefetch_rag.model.text.stream import TextStream
from prefetch_rag.model.text.tools import CallFormat
from prefetch_rag.prefetch.factory import PrefetcherFactory
from prefetch_rag.prefetch.fetch import IS_FETCHING, Search, Searcher
from prefetch_rag.prefetch.prefetcher import Prefetcher
from prefetch_rag.reporting.report import BuildReport, FinishReason, Report
from prefetch_rag.reuse.background import BackgroundBuilder
from prefetch_rag.reuse.learned import choose_calibration
from prefetch_rag.reuse.prebuild import prebuild
from prefetch_rag.reuse.reader import Reader
from prefetch_rag.reuse.retrieved import RecentRetrievals
from prefetch_rag.scheduling.budget import Reservation
from prefetch_rag.scheduling.events import Steps, Wait
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.store.remote_store import open_store
from prefetch_rag.util.threads import HungCalls, in_background

logger = logging.getLogger(__name__)

_SELF_CHECK_TEXT = (
    "The ferry left the north pier at 7:45 on 3 May, carrying 212 passengers, four bicycles and "
    "a crate of lemons; it was back, a little late, before dark."
)


@dataclass(frozen=True)
class Source:
    """A retriever, as the engine sees it."""

    search: Search | None
    """`None` where the LLM is only told what was retrieved, and fetches nothing itself."""
    retrieved: RecentRetrievals | None = None
    identity: int = 0
    """The same for every call to one retriever."""


@dataclass(frozen=True)
class _Call:
    request: Request
    source: Source | None
    grammar: str | None
    decoding: Decoding
    caller: contextvars.Context
    has_forgotten: Callable[[], bool]

    @property
    def retrieved(self) -> RecentRetrievals | None:
        return self.source.retrieved if self.source else None


class Engine:
    def __init__(self, settings: Settings) -> None:
        self.store = open_store(settings)
        dtype = loading.parse_dtype(settings.dtype)
        device = loading.parse_device(settings.device, settings.model)
        model = loading.load_model(settings.model, dtype)
        tokenizer = loading.load_tokenizer(settings.tokenizer, settings.model)
        is_ours = loading.is_name(settings.model)

        self.name = str(settings.model if is_ours else model.name_or_path or type(model).__name__)
        self.encoder = PromptEncoder(tokenizer, context_window(model.config))
        sample = self.encoder.encode_text(_SELF_CHECK_TEXT)[0]
        self.runtime = shared_runtime(model, is_ours, device, dtype, sample)
        self._check_weights = loading.watch_weights([] if is_ours else model.parameters())
        self.signature = signature(model)
        self.calibration = choose_calibration(settings.calibration, self.signature, self.name)
        self.reader = Reader(self.runtime, self.encoder, self.store, settings, self.calibration)
        self.builder: BackgroundBuilder | None = None
        if settings.build_misses and (library := self.reader.library_in_use()):
            self.builder = BackgroundBuilder(library)
            weakref.finalize(self, self.builder.stop)
        self._max_calls, self._working_kv_mb = settings.max_calls, settings.working_kv_mb
        self._hung_calls = HungCalls()
        self._generation = copy.deepcopy(model.generation_config)
        self.end_tokens = end_tokens(self._generation, tokenizer)
        self.prefetchers = PrefetcherFactory(
            settings.prefetch, self.runtime, self.encoder, self.signature, self.end_tokens
        )

    @cached_property
    def call_format(self) -> CallFormat:
        return CallFormat.of(self.encoder.tokenizer, self.encoder.backend)

    @cached_property
    def _vocabulary(self) -> Any:
        from llguidance import LLTokenizer

        return LLTokenizer(self.encoder.backend.to_str(), eos_token=sorted(self.end_tokens))

    def bind(self, source: Source | None) -> None:
        """Get ready to fetch from a source, and to load the KV of whatever it returns."""
        if source and source.search:
            self.prefetchers.prepare()
        if source and source.retrieved and (library := self.reader.library_in_use()):
            source.retrieved.subscribe(library.start_preload)

    def without_reuse(self) -> Self:
        """A copy that computes every token."""
        twin = copy.copy(self)
        off = Settings(model=None, reuse="off")
        twin.reader = Reader(self.runtime, self.encoder, self.store, off, self.calibration)
        twin.builder = None
        return twin

    def answer(
        self,
        request: Request,
        decoding: Decoding,
        source: Source | None = None,
        grammar: str | None = None,
    ) -> Answer:
        self._check_weights()
        caller, watch = contextvars.copy_context(), self.store.watch_forgets()
        call = _Call(request, source, grammar, decoding, caller, watch)
        return Answer(self.runtime, partial(self._admit, call), self._max_calls)

    def _admit(self, call: _Call, report: Report, started: float) -> Steps[FinishReason]:
        budget = call.decoding.max_new_tokens
        if is_long(call.request):  # the other calls must not wait while it is tokenised
            yield Wait(written := in_background(partial(self._prompt, call)))
            prompt = written.result()
        else:
            prompt = self._prompt(call)
        prompt = self._checked(prompt, budget)
        report.prompt_tokens = len(prompt.ids)
        size = self.runtime.kv_bytes(len(prompt.ids) + budget)
        with self.runtime.room.place(size, self._working_kv_mb) as place:
            if not place.granted.done():
                yield Wait(place.granted)
                report.queued_s = time.perf_counter() - started
            report.note((yield from self.reader.gather(prompt, call.retrieved)))
            return (yield from self._write(call, prompt, place, report, started))

    def _write(
        self, call: _Call, prompt: Prompt, place: Reservation, report: Report, started: float
    ) -> Steps[FinishReason]:
        budget, runtime = call.decoding.max_new_tokens, self.runtime
        constraint = Constraint(self._vocabulary, call.grammar, report) if call.grammar else None
        report.note(runtime.note)
        with runtime.call_sequence(len(prompt.ids) + budget) as sequence:
            is_tuned = isinstance(sequence, TunedSequence)
            room = (runtime.capabilities.tuned_length if is_tuned else runtime.window) - budget
            context = Context(
                self.encoder,
                self.reader,
                sequence,
                prompt,
                call.retrieved,
                room,
                call.decoding.drafts,
                report,
                call.has_forgotten,
                lambda tokens: runtime.room.grow(place, runtime.kv_bytes(tokens)),
            )
            prefetcher = self._prefetcher(call, context, is_tuned, report)
            sampler = Sampler(call.decoding, self._generation, constraint)
            stop, ends = call.decoding.stop or (), call.decoding.stopping_ids or ()
            if constraint:  # only its grammar ends it
                stop = ends = ()
            stream, end_tokens = TextStream(self.encoder.backend, stop), self.end_tokens.union(ends)
            loop = Loop(context, prefetcher, sampler, stream, end_tokens, report, started)
            reason = yield from loop.write(budget)
            report.note(sequence.note if isinstance(sequence, TunedSequence) else None)
        if is_tuned:
            self._build_later(context, report)
        if constraint:
            constraint.require_whole(budget)
        return reason

    def _prompt(self, call: _Call) -> Prompt:
        prompt = self.encoder.encode(call.request)
        if not isinstance(call.request, str):
            return prompt
        # Its special tokens are the template's, except within a chunk.
        chunks = self.reader.find(prompt, call.retrieved, "only located")
        return self.encoder.protect(prompt, (range(each.start, each.stop) for each in chunks))

    def _build_later(self, context: Context, report: Report) -> None:
        missed = context.missed()
        if not (missed and self.builder and self.reader.library) or context.has_forgotten():
            return
        failure = self.builder.failure
        try:
            self.reader.model_store.introduce(self.name)
            for chunk in missed:
                self.reader.library.name(chunk)
            self.builder.add([] if context.has_forgotten() else missed)
        except OSError as error:
            failure = describe(error)
        if not (failure or self.reader.library.drift or self.calibration.folder):
            report.note(
                "missed chunks are stored in the background once the model is calibrated, which "
                "can take minutes and resumes in the next process; `prebuild` does it now"
            )
        report.note(failure and f"missed chunks are not being stored: {failure}")

    def _checked(self, prompt: Prompt, budget: int) -> Prompt:
        if not prompt.ids:
            raise PrefetchRagError("the prompt is empty")
        if len(prompt.ids) + budget > self.runtime.window:
            raise ContextWindowError(
                f"the prompt's {len(prompt.ids)} tokens and max_new_tokens={budget} exceed the "
                f"model's window of {self.runtime.window} tokens: retrieve fewer chunks or lower "
                f"max_new_tokens"
            )
        return prompt

    def _prefetcher(
        self, call: _Call, context: Context, is_tuned: bool, report: Report
    ) -> Prefetcher | None:
        if not (call.source and call.source.search) or self.prefetchers.config.mode == "off":
            return None
        if call.caller.get(IS_FETCHING):
            report.note("nothing was fetched, because this call was made by a fetch")
            return None
        searcher = Searcher(partial(self._search_and_load, call.source), call.caller)
        question, budget = context.question.text, call.decoding.max_new_tokens
        if self.prefetchers.config.eager_start and not context.chunks:
            question = context.user_turn()
        return self.prefetchers.prefetcher(
            searcher, question, bool(context.chunks), is_tuned, budget, report
        )

    def _search_and_load(self, source: Source, query: str) -> list[Chunk]:
        assert source.search
        with self._hung_calls.watch(source.identity, self.prefetchers.config.timeout_s):
            chunks = source.search(query)
        if library := self.reader.library_in_use():
            library.preload([ChunkKey.of(chunk.text) for chunk in chunks])
        return chunks

    def prebuild(self, chunks: Iterable[Chunk], total: int | None = None) -> BuildReport:
        self._check_weights()
        if (library := self.reader.library) is None:
            reason = str(self.runtime.why_not_relocatable())
            logger.warning("nothing was stored: %s", reason)
            return BuildReport(skipped={chunk.id: reason for chunk in chunks})
        try:
            self.reader.model_store.introduce(self.name)
            return prebuild(library, chunks, total)
        except OSError as error:
            raise PrefetchRagError(f"cannot build {self.store.name}: {describe(error)}") from error

    def forget(self, ids: Iterable[str], source: Source | None = None) -> int:
        # A chunk may be known to the caller only by the id that its retriever gave it.
        seen = source.retrieved.keys_by_id() if source and source.retrieved else {}
        try:
            return self.store.forget(ids, seen)
        except OSError as error:
            raise PrefetchRagError(f"cannot delete from the store: {describe(error)}") from error
        finally:
            self.reader.drop_memory()
