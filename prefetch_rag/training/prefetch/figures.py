"""Each trained part is scored against its simplest stand-in, on answers that it has not seen."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import NamedTuple

from sklearn.metrics import roc_auc_score

from prefetch_rag.corpus.index import Index
from prefetch_rag.prefetch.fetch import interleave
from prefetch_rag.prefetch.forecast import Forecast, Rule
from prefetch_rag.prefetch.generator import QueryGenerator
from prefetch_rag.prefetch.lexical import OPENERS
from prefetch_rag.prefetch.parts import Parts
from prefetch_rag.prefetch.policy import CLEAR, UNCLEAR_WAIT_TOKENS
from prefetch_rag.training.prefetch.labels import (
    UNKNOWN,
    has_helped,
    labels_of,
    need_labels,
    wanted,
)
from prefetch_rag.training.prefetch.traces import Pair, Trace, TraceRecord

# A trained part costs time or lead, so a near tie goes to its stand-in.
WINNING_MARGIN = 0.02
WINNING_ERRORS = 2


class PartScore(NamedTuple):
    """This compares a part with its stand-in. A figure with too few held-out cases is `None`."""

    figure: str
    cases: int
    trained: float | None
    stand_in: float | None
    stand_in_name: str
    error: float = 0.0
    """This is the standard error of the difference, where the cases are paired."""

    @property
    def is_won(self) -> bool:
        margin = max(WINNING_MARGIN, WINNING_ERRORS * self.error)
        return (self.trained or 0) > (self.stand_in or 0) + margin


def auroc(labels: Sequence[int], scores: Sequence[float]) -> float | None:
    known = [pair for pair in zip(labels, scores, strict=True) if pair[0] != UNKNOWN]
    if len({label for label, _ in known}) < 2:
        return None
    return float(roc_auc_score(*zip(*known, strict=True)))


def stand_ins(
    accounts: Sequence[TraceRecord], threshold: float
) -> tuple[list[int], list[float], list[float]]:
    """Return the label, the entropy and the rule's forecast for each token but the first."""
    labels, entropies, by_rule = list[int](), list[float](), list[float]()
    for account in accounts:
        forecasts = map(Rule(threshold).forecast, account.entropies, account.signs)
        labels += need_labels(account, threshold)[1:]
        entropies += account.entropies[1:]
        by_rule += [each.need for each in forecasts][1:]
    return labels, entropies, by_rule


@dataclass
class HeldOut:
    parts: Parts
    traces: Sequence[Trace]

    def forecasts(self, threshold: float = 0) -> Iterator[tuple[TraceRecord, list[Forecast]]]:
        """Yield each answer with its forecasts. Forecast `n` is for token `n + 1`."""
        network = self.parts.network
        for each in self.traces:
            scores = network(network.windows(each.signals.float()))
            yield each.account, self.parts.forecasts(scores, threshold)

    def need(self, rate: float) -> list[PartScore]:
        threshold = self.parts.label.curve.threshold(rate)
        labels, entropies, rule = stand_ins([each.account for each in self.traces], threshold)
        trained = [each.need for _, forecasts in self.forecasts(threshold) for each in forecasts]
        figure = f"AUROC of a need within 10 tokens at which a fetch helps, at {rate:g} in 1,000"
        cases, ours = sum(label != UNKNOWN for label in labels), auroc(labels, trained)
        return [
            PartScore(figure, cases, ours, auroc(labels, entropies), "entropy alone"),
            PartScore(figure, cases, ours, auroc(labels, rule), "the untrained rule"),
        ]

    def sufficiency(self) -> PartScore:
        pairs = list(self._pairs())
        labels = [int(not has_helped(account, pair)) for account, pair, _ in pairs]
        trained = auroc(
            labels, [forecasts[pair.at - 1].sufficiency for _, pair, forecasts in pairs]
        )
        return PartScore(
            "AUROC of a fetch not helping", len(pairs), trained, 0.5, "always fetching"
        )

    def clarity(self) -> PartScore:
        labels, trained, by_word = [], [], []
        for account, forecasts in self.forecasts():
            labels += labels_of(account, [0]).clarity.tolist()
            trained += [each.clarity for each in forecasts]
            by_word += [float(it.strip().lower() not in OPENERS) for it in account.pieces[:-1]]
        scores = auroc(labels, trained), auroc(labels, by_word)
        return PartScore("AUROC of a whole phrase", len(labels), *scores, "a list of words")

    def waiting(self) -> PartScore:
        waited, at_once = [], []
        for account, pair, forecasts in self._pairs():
            if gold := wanted(account, pair):
                asked = forecasts[pair.first - 1].wait
                is_unclear = forecasts[min(pair.first + asked, pair.at) - 1].clarity < CLEAR
                wait = asked + UNCLEAR_WAIT_TOKENS * is_unclear
                is_ahead = pair.first + wait < pair.at
                waited.append(_recall(gold, pair.rankings[wait]) if is_ahead else 0)
                at_once.append(_recall(gold, pair.rankings[0]))
        return _of_recalls("Recall after the monitor's wait", waited, at_once, "no wait")

    def queries(self, generator: QueryGenerator, index: Index) -> PartScore:
        generated, plain = [], []
        for account, pair, _ in self._pairs():
            if gold := wanted(account, pair):
                middle = (pair.first + pair.at) // 2
                queries = generator.queries(account.question, account.before(middle))
                generated.append(_recall(gold, interleave(index.rank(queries, account.top_k))))
                plain.append(_recall(gold, pair.rankings[middle - pair.first]))
        stand_in = "question and last sentence"
        return _of_recalls("Recall of generated queries", generated, plain, stand_in)

    def _pairs(self) -> Iterator[tuple[TraceRecord, Pair, list[Forecast]]]:
        for account, forecasts in self.forecasts():
            yield from ((account, pair, forecasts) for pair in account.pairs)


def _recall(gold: dict[str, str], ranking: list[str]) -> float:
    return len(gold.keys() & ranking) / len(gold)


def _of_recalls(figure: str, ours: list[float], theirs: list[float], stand_in: str) -> PartScore:
    if not ours:
        return PartScore(figure, 0, None, None, stand_in)
    error = pstdev(a - b for a, b in zip(ours, theirs, strict=True)) / len(ours) ** 0.5
    return PartScore(figure, len(ours), fmean(ours), fmean(theirs), stand_in, error)
