"""`prefetch-rag demo` answers the same questions with stock transformers and with ours."""

import json
import time
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from prefetch_rag.cli.indexing import add_documents
from prefetch_rag.cli.lookup import answer_from, make_prompt, timed_answer
from prefetch_rag.cli.stock import Stock, describe_setup
from prefetch_rag.config import Decoding, Settings
from prefetch_rag.corpus.index import Index
from prefetch_rag.corpus.locating import locate, searching
from prefetch_rag.corpus.manifest import STORE
from prefetch_rag.corpus.reading import read_file
from prefetch_rag.engine.facade import Engine
from prefetch_rag.reporting.comparison import Timed
from prefetch_rag.util.escapes import printable
from prefetch_rag.util.files import cache_dir

SAMPLE = Path(__file__).parent / "sample"
QUESTIONS = 5
TOP_K = 5
DECODING = Decoding(max_new_tokens=64)
# The demo's last step joins these sample questions into one, and retrieves too little for it.
SUBJECTS = slice(8, 11)
SUBJECTS_TOP_K = 1


def run_demo(model: str) -> None:
    console = Console(markup=False, highlight=False)
    folder = cache_dir() / "demo"
    lines = (SAMPLE / "questions.jsonl").read_text(encoding="utf-8").splitlines()
    questions = [json.loads(line) for line in lines]
    warm_up = questions[-1]["question"]

    console.print(f"1/5 Loading {printable(model)} and tuning it for this machine", style="bold")
    engine = Engine(Settings(model=model, store=folder / STORE))
    console.print("2/5 Indexing the sample corpus, whose facts are all invented", style="bold")
    console.print(add_documents(read_file(SAMPLE / "corpus.jsonl"), folder, engine))

    console.print("3/5 Loading the stock model and warming both up", style="bold")
    index, device = Index.open(folder), engine.device
    passages = index.search(warm_up, TOP_K)
    stock = Stock(model, device, make_prompt(warm_up, passages[:1]))
    timed_answer(engine, warm_up, passages, DECODING)

    console.print(f"4/5 Answering from the top {TOP_K} chunks", style="bold")
    _race(console, stock, engine, index, questions[:QUESTIONS])
    console.print("\n5/5 Fetching what the chunks lack", style="bold")
    _fetch_what_is_missing(console, engine, index, questions[SUBJECTS])


def _race(
    console: Console, stock: Stock, engine: Engine, index: Index, questions: list[dict[str, Any]]
) -> None:
    pairs = []
    for item in questions:
        passages = index.search(item["question"], TOP_K)
        theirs = stock.answer(make_prompt(item["question"], passages), DECODING.max_new_tokens)
        ours = timed_answer(engine, item["question"], passages, DECODING)
        pairs.append((theirs, ours))
        _ask(console, item["question"], [item])
        console.print(_side_by_side({"Stock transformers": theirs, "prefetch-rag": ours}))

    first = sum(t.first_token_s or 0 for t, _ in pairs) / sum(
        o.first_token_s or 0 for _, o in pairs
    )
    whole = sum(t.total_s for t, _ in pairs) / sum(o.total_s for _, o in pairs)
    console.print(f"\nFirst token {first:.1f}x sooner, whole answer {whole:.1f}x.", style="bold")
    console.print(describe_setup(stock, engine))


def _fetch_what_is_missing(
    console: Console, engine: Engine, index: Index, subjects: list[dict[str, Any]]
) -> None:
    search = searching(index, SUBJECTS_TOP_K)
    question = " ".join(item["question"] for item in subjects)
    passages = index.search(question, SUBJECTS_TOP_K)
    once = timed_answer(engine, question, passages, DECODING)
    began = time.perf_counter()
    located = locate(question, passages, search)
    ahead_s, answer = time.perf_counter() - began, answer_from(engine, question, located, DECODING)
    text, report = "".join(answer.stream()), answer.report

    _ask(console, question, subjects)
    ahead = Timed(text, ahead_s + (report.ttft_s or 0), ahead_s + report.total_s)
    console.print(_side_by_side({"Retrieving once": once, "Looking ahead": ahead}))
    for each in report.retrievals:
        found = each.error or ", ".join(each.chunk_ids) or "nothing new"
        console.print(printable(f"Fetched at token {each.fired_at} for {each.query!r}: {found}"))


def _ask(console: Console, question: str, items: list[dict[str, Any]]) -> None:
    console.print(f"\n{question}", style="bold cyan")
    console.print(f"The corpus says: {'; '.join(it['answers'][0] for it in items)}", style="dim")


def _side_by_side(columns: dict[str, Timed]) -> Table:
    table, answers = Table(expand=True), columns.values()
    for heading in columns:
        table.add_column(heading, ratio=1)
    table.add_row(*(Text(printable(answer.text.strip())) for answer in answers), end_section=True)
    table.add_row(*(f"first token {a.first_token_s:.2f} s, all {a.total_s:.2f} s" for a in answers))
    return table
