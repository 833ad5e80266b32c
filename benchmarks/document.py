"""This benchmark asks about one large document, through the command line's whole pipeline.

python -m benchmarks.document FOLDER
"""

import random
import shutil
import time
from pathlib import Path
from statistics import mean

from benchmarks.data import read_corpus, read_questions
from benchmarks.output import print_setup, print_table, run
from benchmarks.pipeline import TOP_K, WORK
from prefetch_rag.cli import DEFAULT_MODEL
from prefetch_rag.cli.indexing import add_documents
from prefetch_rag.cli.lookup import best_of, look_up, make_prompt
from prefetch_rag.cli.stock import Stock
from prefetch_rag.config import Decoding, Settings
from prefetch_rag.corpus.chunking import Document
from prefetch_rag.corpus.index import Index
from prefetch_rag.corpus.locating import searching
from prefetch_rag.corpus.manifest import STORE
from prefetch_rag.engine.facade import Engine
from prefetch_rag.reporting.scoring import contains_gold
from prefetch_rag.store.inspection import summarise

DECODING = Decoding(max_new_tokens=64)


def main(
    data: Path, model: str = DEFAULT_MODEL, questions: int = 20, megabytes: float = 1.3
) -> None:
    warm_up, *asked = read_questions(data, "test")[: questions + 1]
    gold = {id for question in asked for id in question.gold_ids}
    # The document is one shuffled text of the answering passages, filled up with others.
    texts, size = [], 0
    for each in sorted(read_corpus(data), key=lambda passage: passage.id not in gold):
        if size < megabytes * 1e6:
            texts.append(each.page_content)
            size += len(each.page_content.encode()) + 2
    random.Random(0).shuffle(texts)

    folder = WORK / "document"
    shutil.rmtree(folder, ignore_errors=True)
    engine = Engine(Settings(model=model, store=folder / STORE))
    engine.upkeep.prebuild([])  # A model is calibrated only once, so that is not timed.
    start = time.perf_counter()
    print(add_documents([Document("document", "", "\n\n".join(texts))], folder, engine))
    built_s, stored = time.perf_counter() - start, summarise(engine.upkeep.model_folder).bytes
    print(f"{size / 1e6:.2f} MB indexed in {built_s:.0f} s; the store is {stored / 1e9:.2f} GB.")

    index, rows = Index.open(folder), []
    search = searching(index, TOP_K)
    trial = make_prompt(warm_up.text, index.search(warm_up.text, 1))
    stock = Stock(model, engine.device, trial)
    for question in [warm_up, *asked]:
        start = time.perf_counter()
        found = index.search(question.text, 2 * TOP_K)
        located_s = time.perf_counter() - start
        top, following = found[:TOP_K], found[TOP_K:]
        attempts = list(
            look_up(engine, question.text, top, following, DECODING, lambda _: None, search)
        )
        ours_s = time.perf_counter() - start
        theirs = stock.answer(make_prompt(question.text, top), DECODING.max_new_tokens)
        right = (
            contains_gold(text, question.answers)
            for text in (theirs.text, best_of(attempts, question.text).text)
        )
        rows.append([located_s + theirs.total_s, ours_s, len(attempts), *right])

    print_setup(engine, stock.model.dtype)
    table = [*enumerate(rows[1:], start=1), ("Mean", map(mean, zip(*rows[1:], strict=True)))]
    headings = ["Question", "Stock, s", "Ours, s", "Attempts", "Stock right", "Ours right"]
    print_table(headings, ([name, *(f"{value:.3g}" for value in row)] for name, row in table))
    shutil.rmtree(folder)


if __name__ == "__main__":
    run(main)
