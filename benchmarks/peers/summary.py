"""From the samples to the tables and the JSON file."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks.data import Question
from benchmarks.output import print_table
from benchmarks.peers.lineup import LIMIT, OURS, WIDTHS
from benchmarks.peers.processes import Sample
from benchmarks.scoring import ratio_text
from prefetch_rag.reporting.scoring import contains_gold, f1

TIMES_MS: dict[str, Callable[[Sample], float]] = {
    "First token": lambda sample: 1000 * sample.first_token_s,
    "Each later token": lambda sample: 1000 * sample.token_s,
    "Whole answer": lambda sample: 1000 * sample.total_s,
}


@dataclass
class Round:
    """Every arm's answers with one number of chunks."""

    chunks: int
    questions: list[Question]
    samples: dict[str, list[Sample]] = field(default_factory=dict)
    kl: dict[str, list[float]] = field(default_factory=dict)

    def times_ms(self, arm: str) -> dict[str, list[float]]:
        titles = list(TIMES_MS)[: 2 if arm.startswith(LIMIT) else None]
        return {title: list(map(TIMES_MS[title], self.samples[arm])) for title in titles}

    def figures(self, arm: str) -> dict[str, Any]:
        samples = self.samples[arm]
        figures: dict[str, Any] = {
            title: {"median_ms": np.median(ms), "p95_ms": np.percentile(ms, 95), "each_ms": ms}
            for title, ms in self.times_ms(arm).items()
        }
        answers = [(it.text, q.answers) for it, q in zip(samples, self.questions, strict=True)]
        return figures | {
            "gold": fmean(contains_gold(*each) for each in answers),
            "f1": fmean(f1(*each) for each in answers),
            "tokens": fmean(each.tokens for each in samples),
            "kl": fmean(self.kl[arm]) if arm in self.kl else None,
            "peak_mb": samples[-1].peak_mb,
            "libraries_mb": samples[-1].libraries_mb,
            "answers": [each.text for each in samples],
            "reports": [each.report.model_dump() for each in samples if each.report],
        }

    def print_tables(self) -> None:
        print(f"\nTop {self.chunks}, {len(self.questions)} questions. Median, 95th percentile:")
        headings = [*(f"{title}, ms" for title in TIMES_MS), "Tokens", "KL", "Gold", "F1"]
        print_table(["", *headings, "Peak MB; above libraries"], map(self._row, self.samples))
        for own in (f"{OURS}, {width}" for width in WIDTHS):
            if own in self.samples:
                rows = map(partial(self._ratios, own), (arm for arm in self.samples if arm != own))
                print_table([f"Mean, over that of {own}", *TIMES_MS], rows)

    def _row(self, arm: str) -> list[str]:
        it = self.figures(arm)
        times = [f"{it[t]['median_ms']:,.0f}, {it[t]['p95_ms']:,.0f}" for t in TIMES_MS if t in it]
        if arm.startswith(LIMIT):
            return [arm, *times, *"------"]
        memory = f"{it['peak_mb']:,.0f}; {it['peak_mb'] - it['libraries_mb']:,.0f}"
        divergence = "-" if it["kl"] is None else f"{it['kl']:.4f}"
        return [
            arm,
            *times,
            f"{it['tokens']:.0f}",
            divergence,
            f"{it['gold']:.2f}",
            f"{it['f1']:.2f}",
            memory,
        ]

    def _ratios(self, own: str, arm: str) -> list[str]:
        ours, theirs = self.times_ms(own), self.times_ms(arm)
        return [arm, *(ratio_text(theirs[t], ours[t]) if t in theirs else "-" for t in TIMES_MS)]
