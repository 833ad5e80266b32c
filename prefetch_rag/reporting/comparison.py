"""The same questions through a stock pipeline and through ours."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.reporting.report import Report, collect_reports
from prefetch_rag.util.escapes import printable
from prefetch_rag.util.progress import progress

# Not one of the user's, whose prompt would then be remembered.
WARM_UP = "What is this about?"
_ANSWER_KEYS = ("answer", "result", "output", "text")


@dataclass(frozen=True)
class Timed:
    text: str
    first_token_s: float | None
    """`None` where the pipeline does not stream."""
    total_s: float


@dataclass(frozen=True)
class Pair:
    question: Any
    stock: Timed
    ours: Timed
    reports: list[Report]

    @property
    def is_same(self) -> bool:
        return self.stock.text.split() == self.ours.text.split()

    @property
    def overlap(self) -> float:
        """The F1 of the two answers' words."""
        stock, ours = (Counter(each.text.lower().split()) for each in (self.stock, self.ours))
        total = stock.total() + ours.total()
        return 2 * (stock & ours).total() / total if total else 1.0


@dataclass(frozen=True, repr=False)
class Comparison:
    pairs: list[Pair]

    def __repr__(self) -> str:
        return printable("\n".join([*self._figures(), *self._misses(), *self._differences()]))

    def _figures(self) -> Iterator[str]:
        yield f"{f'Mean of {len(self.pairs)}':<14}{'Stock':>9}{'Ours':>9}"
        for name, field in (("First token", "first_token_s"), ("Whole answer", "total_s")):
            stock = [getattr(pair.stock, field) for pair in self.pairs]
            ours = [getattr(pair.ours, field) for pair in self.pairs]
            if None in stock + ours:
                yield f"{name:<14}not timed: both pipelines must stream"
            else:
                ratio = fmean(stock) / fmean(ours)
                yield f"{name:<14}{fmean(stock):7.2f} s{fmean(ours):7.2f} s   {ratio:.1f}x"
        stock_words = fmean(len(pair.stock.text.split()) for pair in self.pairs)
        our_words = fmean(len(pair.ours.text.split()) for pair in self.pairs)
        yield f"{'Words':<14}{stock_words:9.1f}{our_words:9.1f}"
        yield (
            f"\n{sum(pair.is_same for pair in self.pairs)} of {len(self.pairs)} answers are the "
            f"same; their words overlap by {fmean(pair.overlap for pair in self.pairs):.0%}."
        )

    def _misses(self) -> Iterator[str]:
        if not (reports := [report for pair in self.pairs for report in pair.reports]):
            yield "The second pipeline made no call to a prefetch-rag LLM."
            return
        reused, tokens = (
            sum(r.reused_tokens for r in reports),
            sum(r.prompt_tokens for r in reports),
        )
        yield f"{reused} of {tokens} prompt tokens were reused."
        reasons = Counter(it.reason for report in reports for it in report.chunks if not it.hit)
        yield from (f"{count} chunks missed: {reason}" for reason, count in reasons.items())
        notes = dict.fromkeys(note for report in reports for note in report.notes)
        yield from (f"Note: {note}" for note in notes)

    def _differences(self) -> Iterator[str]:
        for pair in sorted(self.pairs, key=lambda pair: pair.overlap):
            if not pair.is_same:
                yield f"\n{pair.question}"
                yield f"  Stock: {' '.join(pair.stock.text.split())}"
                yield f"  Ours:  {' '.join(pair.ours.text.split())}"


def compare(stock: Any, ours: Any, questions: Iterable[Any]) -> Comparison:
    """Each pipeline is a chain, a query engine or a function, and gets each question as it is."""
    ask_stock, ask_ours = _asker(stock), _asker(ours)
    if not (questions := [questions] if isinstance(questions, str | Mapping) else list(questions)):
        raise PrefetchRagError("there are no questions to compare on")
    for ask in (ask_stock, ask_ours):
        _timed(ask, _like(questions[0]))
    pairs = []
    with progress("Comparing", len(questions)) as advance:
        for number, question in enumerate(questions):
            early = _timed(ask_stock, question) if number % 2 else None  # they take turns to lead
            with collect_reports() as reports:
                answer = _timed(ask_ours, question)
            pairs.append(Pair(question, early or _timed(ask_stock, question), answer, reports))
            advance()
    return Comparison(pairs)


def _like(question: Any) -> Any:
    if isinstance(question, Mapping):
        return {key: _like(value) for key, value in question.items()}
    # A single word may be a setting beside the question.
    return WARM_UP if isinstance(question, str) and " " in question else question


def _asker(pipeline: Any) -> Callable[[Any], Any]:
    for ask in (getattr(pipeline, "stream", None), getattr(pipeline, "query", None), pipeline):
        if callable(ask):
            return ask  # type: ignore[no-any-return]
    raise PrefetchRagError(
        f"expected a chain, a query engine or a function, got {type(pipeline).__name__}"
    )


def _timed(ask: Callable[[Any], Any], question: Any) -> Timed:
    start, first_token_s, texts = time.perf_counter(), None, []
    if isinstance(result := ask(question), Timed):
        return result
    pieces, piece = getattr(result, "response_gen", result), None
    for piece in pieces if isinstance(pieces, Iterator) else [pieces]:
        texts.append(_text_of(piece))
        if texts[-1] and first_token_s is None:
            first_token_s = time.perf_counter() - start
    if not any(texts) and isinstance(piece, Mapping):
        raise PrefetchRagError(
            f"a pipeline gave a dict with no text under {', '.join(_ANSWER_KEYS)}: pass a function "
            f"that returns its answer"
        )
    is_streamed = len(texts) > 1
    return Timed(
        "".join(texts), first_token_s if is_streamed else None, time.perf_counter() - start
    )


def _text_of(piece: Any) -> str:
    if not isinstance(piece, Mapping):
        return str(getattr(piece, "text", piece))
    return next((_text_of(piece[key]) for key in _ANSWER_KEYS if key in piece), "")
