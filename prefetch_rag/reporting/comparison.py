"""`compare` sends the same questions through a stock pipeline and through ours."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from numbers import Real
from statistics import fmean
from typing import Any

from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.reporting.report import Report, collect_reports
from prefetch_rag.reporting.scoring import Tally, contains_gold, figures_of, words_of
from prefetch_rag.util.escapes import printable
from prefetch_rag.util.progress import progress

# The warm-up asks none of the user's questions, because its prompt would be remembered.
WARM_UP = "What is this about?"
_LABELS = {(True, False): "lost", (False, True): "won"}
_ANSWER_KEYS = ("answer", "result", "output", "text")


@dataclass(frozen=True)
class Timed:
    text: str
    first_token_s: float | None
    """This is `None` where the pipeline does not stream."""
    total_s: float


@dataclass(frozen=True)
class Pair:
    question: Any
    stock: Timed
    ours: Timed
    reports: list[Report]
    answers: tuple[str, ...] = ()
    """These are the gold answers, if any were given. An answer that holds one is right."""

    @property
    def verdict(self) -> tuple[bool, bool]:
        """Return whether the stock answer is right, and whether ours is."""
        return contains_gold(self.stock.text, self.answers), contains_gold(
            self.ours.text, self.answers
        )

    @property
    def figures_differ(self) -> bool:
        return figures_of(self.stock.text) != figures_of(self.ours.text)

    @property
    def is_same(self) -> bool:
        return self.stock.text.split() == self.ours.text.split()

    @property
    def overlap(self) -> float:
        """Return the F1 of the two answers' words."""
        stock, ours = (Counter(each.text.lower().split()) for each in (self.stock, self.ours))
        total = stock.total() + ours.total()
        return 2 * (stock & ours).total() / total if total else 1.0


@dataclass(frozen=True, repr=False)
class Comparison:
    pairs: list[Pair]

    @property
    def lost(self) -> list[Pair]:
        """Return the pairs in which only the stock answer is right."""
        return [pair for pair in self.pairs if pair.verdict == (True, False)]

    @property
    def won(self) -> list[Pair]:
        """Return the pairs in which only our answer is right."""
        return [pair for pair in self.pairs if pair.verdict == (False, True)]

    @property
    def interval(self) -> tuple[float, float] | None:
        """Return a 95% interval for our share of right answers less stock's, given gold answers."""
        return tally.interval() if sum(tally := self._tally()) else None

    def _tally(self) -> Tally:
        return Tally.of([pair.verdict for pair in self.pairs if pair.answers])

    def __repr__(self) -> str:
        lines = [*self._times(), *self._counts(), *self._misses(), *self._differences()]
        return printable("\n".join(lines))

    def _times(self) -> Iterator[str]:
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

    def _counts(self) -> Iterator[str]:
        yield (
            f"\n{sum(pair.is_same for pair in self.pairs)} of {len(self.pairs)} answers are the "
            f"same; their words overlap by {fmean(pair.overlap for pair in self.pairs):.0%}."
        )
        differing = sum(pair.figures_differ for pair in self.pairs)
        yield f"The figures differ in {differing} of the {len(self.pairs)}."
        if count := sum(tally := self._tally()):
            low, high = tally.interval()
            yield (
                f"Right answers: stock {tally.both + tally.lost}, ours {tally.both + tally.won}, "
                f"of {count}. We lost {tally.lost} and won {tally.won}: a difference of "
                f"{(tally.won - tally.lost) / count:+.1%} (95% interval {low:+.1%} to {high:+.1%})."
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
        """List lost answers first, then won ones, then those whose figures differ."""

        def rank(pair: Pair) -> tuple[bool, bool, bool, float]:
            lost, won = (pair.verdict == it for it in _LABELS)
            return not lost, not won, not pair.figures_differ, pair.overlap

        for pair in sorted(self.pairs, key=rank):
            if not pair.is_same:
                labels = [_LABELS.get(pair.verdict), pair.figures_differ and "figures differ"]
                label = ", ".join(each for each in labels if each)
                yield f"\n{pair.question}" + (f"  [{label}]" if label else "")
                if pair.answers:
                    yield f"  Gold:  {' | '.join(' '.join(it.split()) for it in pair.answers)}"
                yield f"  Stock: {' '.join(pair.stock.text.split())}"
                yield f"  Ours:  {' '.join(pair.ours.text.split())}"


def compare(
    stock: Any, ours: Any, questions: Iterable[Any], answers: Iterable[Any] | None = None
) -> Comparison:
    """Ask two pipelines the same questions, and compare their times and their answers.

    Each pipeline is a chain, a query engine or a function, and gets each question as it is.
    `answers` holds, for each question, its gold answer, a list of accepted ones, or None.
    """
    ask_stock, ask_ours = _asker(stock), _asker(ours)
    if not (questions := [questions] if isinstance(questions, str | Mapping) else list(questions)):
        raise PrefetchRagError("there are no questions to compare on")
    golds = _golds_of_each(questions, answers)
    for ask in (ask_stock, ask_ours):
        _timed(ask, _like(questions[0]))
    pairs = []
    with progress("Comparing", len(questions)) as advance:
        for number, question in enumerate(questions):
            early = _timed(ask_stock, question) if number % 2 else None  # they take turns to lead
            with collect_reports() as reports:
                answer = _timed(ask_ours, question)
            theirs = early or _timed(ask_stock, question)
            pairs.append(Pair(question, theirs, answer, reports, golds[number]))
            advance()
    return Comparison(pairs)


def _golds_of_each(questions: list[Any], answers: Any) -> list[tuple[str, ...]]:
    if answers is None:
        return [()] * len(questions)
    if isinstance(answers, Mapping | Set) or not isinstance(answers, Iterable):
        raise PrefetchRagError("answers must be a list, in the order of the questions")
    answers = [answers] if isinstance(answers, str) else list(answers)
    if len(answers) != len(questions):
        raise PrefetchRagError(
            f"answers has {len(answers)} items for {len(questions)} questions: give one for each, "
            f"which may be a list of accepted answers, or None"
        )
    return list(map(gold_answers, questions, answers))


def gold_answers(question: Any, given: Any) -> tuple[str, ...]:
    """Return a question's accepted answers as text, without blank ones."""
    is_many = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    golds = []
    for gold in given if is_many else [given]:
        if gold is None or gold != gold:  # a table's empty cell is NaN
            continue
        if isinstance(gold, bool) or not isinstance(gold, str | Real):
            raise PrefetchRagError(
                f"the answers to {question!r} must be strings or numbers, not {type(gold).__name__}"
            )
        golds.append(gold if isinstance(gold, str) else str(gold).removesuffix(".0"))
    return tuple(gold for gold in golds if words_of(gold))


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
