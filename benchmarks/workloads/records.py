"""This module makes look-alike records, which are company reports that differ in their figures."""

import random

from langchain_core.documents import Document

from benchmarks.data import Question

RECORDS = 4
PLACES = ["Norvale", "Eastmere", "Calder", "Brightwater", "Halden", "Orrin", "Tesmond", "Varley"]
TRADES = ["Systems", "Foods", "Logistics", "Metals", "Energy"]
MONTHS = ["January", "February", "March", "April", "June", "July", "September", "October"]


def make_report(company: str, draw: random.Random) -> tuple[str, dict[str, str]]:
    """Return a company's report, and its questions with their answers."""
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


def make_records(count: int, seed: int) -> list[tuple[Question, list[Document]]]:
    """Return questions, each with the records that are retrieved for it, in shuffled order."""
    draw = random.Random(seed)
    reports = [make_report(f"{place} {trade}", draw) for place in PLACES for trade in TRADES]
    asked = []
    for number in range(count):
        chosen = draw.sample(reports, RECORDS)
        question, gold = draw.choice(list(draw.choice(chosen)[1].items()))
        records = [Document(text) for text, _ in chosen]
        asked.append((Question(str(number), question, [gold, f"{gold}M"]), records))
    return asked
