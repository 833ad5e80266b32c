"""`prefetch-rag demo`: the same questions through stock transformers and through us."""

import json
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from prefetch_rag.cli.indexing import add_documents
from prefetch_rag.cli.lookup import make_prompt, timed_answer
from prefetch_rag.cli.stock import Stock, describe_setup
from prefetch_rag.comparison import Timed
from prefetch_rag.config import Decoding, Settings
from prefetch_rag.corpus.index import Index
from prefetch_rag.corpus.manifest import STORE
from prefetch_rag.corpus.reading import read_file
from prefetch_rag.engine import Engine
from prefetch_rag.escapes import printable
from prefetch_rag.files import cache_dir

SAMPLE = Path(__file__).parent / "sample"
QUESTIONS = 5
TOP_K = 5
DECODING = Decoding(max_new_tokens=64)


def run_demo(model: str) -> None:
    console = Console(markup=False, highlight=False)
    folder = cache_dir() / "demo"
    lines = (SAMPLE / "questions.jsonl").read_text(encoding="utf-8").splitlines()
    *questions, warm_up = [json.loads(line) for line in lines[: QUESTIONS + 1]]

    console.print(f"1/4 Loading {printable(model)} and tuning it for this machine", style="bold")
    engine = Engine(Settings(model=model, store=folder / STORE))
    console.print("2/4 Indexing the sample corpus, whose facts are all invented", style="bold")
    console.print("A first run calibrates the model, which takes a few minutes.", style="dim")
    console.print(add_documents(read_file(SAMPLE / "corpus.jsonl"), folder, engine))

    console.print("3/4 Loading the stock model and warming both up", style="bold")
    index, device = Index.open(folder), engine.runtime.model.device
    passages = index.search(warm_up["question"], TOP_K)
    stock = Stock(model, device, make_prompt(warm_up["question"], passages[:1]))
    timed_answer(engine, warm_up["question"], passages, DECODING)

    console.print(f"4/4 Answering from the top {TOP_K} chunks", style="bold")
    pairs = []
    for item in questions:
        passages = index.search(item["question"], TOP_K)
        theirs = stock.answer(make_prompt(item["question"], passages), DECODING.max_new_tokens)
        ours = timed_answer(engine, item["question"], passages, DECODING)
        pairs.append((theirs, ours))
        console.print(f"\n{item['question']}", style="bold cyan")
        console.print(f"The corpus says: {item['answers'][0]}", style="dim")
        console.print(_side_by_side(theirs, ours))

    first = sum(t.first_token_s or 0 for t, _ in pairs) / sum(
        o.first_token_s or 0 for _, o in pairs
    )
    whole = sum(t.total_s for t, _ in pairs) / sum(o.total_s for _, o in pairs)
    console.print(f"\nFirst token {first:.1f}x sooner, whole answer {whole:.1f}x.", style="bold")
    console.print(describe_setup(stock, engine))


def _side_by_side(*answers: Timed) -> Table:
    table = Table(expand=True)
    for heading in ("Stock transformers", "prefetch-rag"):
        table.add_column(heading, ratio=1)
    table.add_row(*(Text(printable(answer.text.strip())) for answer in answers), end_section=True)
    table.add_row(*(f"first token {a.first_token_s:.2f} s, all {a.total_s:.2f} s" for a in answers))
    return table
