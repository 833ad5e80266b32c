"""This benchmark counts how often the server finds the gold passages for a chat's last turn.

The folder holds `corpus.jsonl`, and `questions.jsonl` with a `history` of messages in each row.
The rule was chosen on every other question, and this reports on the rest.
"""

import tempfile
from pathlib import Path
from statistics import mean

from benchmarks.data import read_rows
from benchmarks.output import print_table, run
from prefetch_rag.chunk import Chunk
from prefetch_rag.corpus.chunking import Passage
from prefetch_rag.corpus.index import Index
from prefetch_rag.corpus.manifest import Manifest
from prefetch_rag.model.text.chat import Message
from prefetch_rag.serving.follow_ups import Searches, searches_for


def _ids_found(index: Index, searches: Searches, top_k: int) -> list[str]:
    return [each.chunk.id for each in searches.run(index.search, top_k)[0]]


def compare(index: Index, folder: Path, top_k: int) -> None:
    rows = [row for row in read_rows(folder / "questions.jsonl") if row["history"]][1::2]
    asked = [[*row["history"], {"role": "user", "content": row["question"]}] for row in rows]
    arms = {
        "The last message alone": [Searches([row["question"]]) for row in rows],
        "With the earlier turns": [searches_for([Message(**it) for it in each]) for each in asked],
    }
    table, golds = [], [set(row["gold_ids"]) for row in rows]
    for name, searches in arms.items():
        found = [_ids_found(index, each, top_k) for each in searches]
        pairs = list(zip(found, golds, strict=True))
        recall = mean(len(gold.intersection(ids)) / len(gold) for ids, gold in pairs)
        first = mean(ids[0] in gold for ids, gold in pairs)
        table.append([name, len(rows), f"{recall:.0%}", f"{first:.0%}"])
    print_table(["Searching", "Chats", "Gold passages found", "The first is gold"], table)


def main(folder: Path, top_k: int = 5) -> None:
    passages = [
        Passage(Chunk(row["id"], row["text"]), row.get("title", ""), row["id"])
        for row in read_rows(folder / "corpus.jsonl")
    ]
    with tempfile.TemporaryDirectory() as place:
        index = Index.create(Path(place), Manifest(model="none"))
        index.update([], passages)
        compare(index, folder, top_k)


if __name__ == "__main__":
    run(main)
