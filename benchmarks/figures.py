"""Do amounts, percentages and dates survive stored KV, among look-alike reports?

python -m benchmarks.figures
"""

import random
from collections.abc import Sequence
from statistics import mean

from benchmarks.cases import TEMPLATES, Case, answer, make_engine
from benchmarks.data import Question
from benchmarks.output import print_setup, print_table, run
from benchmarks.pipeline import TOP_K
from benchmarks.scoring import contains_gold
from prefetch_rag.chunk import Chunk
from prefetch_rag.cli import DEFAULT_MODEL
from prefetch_rag.report import Report

PLACES = ["Norvale", "Eastmere", "Calder", "Brightwater", "Halden", "Orrin", "Tesmond", "Varley"]
TRADES = ["Systems", "Foods", "Logistics", "Metals", "Energy"]
MONTHS = ["January", "February", "March", "April", "June", "July", "September", "October"]


def make_report(company: str, draw: random.Random) -> tuple[str, dict[str, str]]:
    """A company's report, and its questions with their answers."""
    revenue, before, profit, debt = draw.sample(range(101, 999), 4)
    research, exports, margin = draw.sample(range(3, 60), 3)
    meeting, filed = (f"{draw.choice(MONTHS)} {draw.randint(2, 28)}" for _ in range(2))
    facts = [
        f"Total revenue was ${revenue}M, against ${before}M the year before.",
        f"R&D was {research}% of spending, and exports made up {exports}% of sales.",
        f"Net profit came to ${profit // 10}M, at a gross margin of {margin}%.",
        f"Debt stood at ${debt}M, and the company employed {draw.randint(1100, 9900):,} people.",
        f"The accounts were filed on {filed}, and the annual meeting is on {meeting}.",
    ]
    draw.shuffle(facts)
    return " ".join([f"Annual report of {company}.", *facts]), {
        f"What was the total revenue of {company}?": str(revenue),
        f"What share of spending was R&D at {company}?": str(research),
        f"On which date is the annual meeting of {company}?": meeting,
        f"How much debt did {company} have?": str(debt),
    }


def make_cases(count: int, seed: int) -> list[Case]:
    draw = random.Random(seed)
    reports = [make_report(f"{place} {trade}", draw) for place in PLACES for trade in TRADES]
    cases = []
    for number in range(count):
        chosen = draw.sample(reports, TOP_K)
        question, gold = draw.choice(list(chosen[0][1].items()))
        asked = Question(str(number), question, [gold, f"{gold}M"])
        template = list(TEMPLATES)[number % len(TEMPLATES)]
        cases.append(Case("figures", template, asked, [Chunk.of(text) for text, _ in chosen], True))
    return cases


def main(model: str = DEFAULT_MODEL, questions: int = 48, seed: int = 1) -> None:
    cases, rows = make_cases(questions, seed), []
    for codec in ("lossless", "int8", "compact"):
        engine = make_engine(model, cases, store=f"kv-figures-{codec}", codec=codec)
        texts, reports = zip(*(answer(engine, case) for case in cases), strict=True)
        rows.append([codec, _right(texts, cases), *_costs(reports)])
    full = engine.without_reuse()
    texts, reports = zip(*(answer(full, case) for case in cases), strict=True)
    rows.append(["full prefill", _right(texts, cases), *_costs(reports)])
    print_setup(engine)
    headings = ["KV", f"Right, of {len(cases)}", "Reused", "First token, ms", "Whole answer, ms"]
    print_table(headings, rows)


def _costs(reports: Sequence[Report]) -> list[str]:
    return [
        f"{mean(each.reused_tokens / each.prompt_tokens for each in reports):.0%}",
        f"{1000 * mean(each.ttft_s or 0 for each in reports):.0f}",
        f"{1000 * mean(each.total_s for each in reports):.0f}",
    ]


def _right(texts: Sequence[str], cases: list[Case]) -> int:
    return sum(contains_gold(t, c.question.answers) for t, c in zip(texts, cases, strict=True))


if __name__ == "__main__":
    run(main)
