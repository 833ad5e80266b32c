"""`prefetch-rag ask`."""

import json
from pathlib import Path

from prefetch_rag.answer import Answer
from prefetch_rag.chunk import well_formed
from prefetch_rag.cli.terminal import printable, warn
from prefetch_rag.config import Decoding, Reuse, Settings
from prefetch_rag.corpus.chunking import Passage
from prefetch_rag.corpus.index import Index
from prefetch_rag.corpus.manifest import STORE
from prefetch_rag.engine import Engine, Source
from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.model.prompt import Message
from prefetch_rag.report import Report
from prefetch_rag.reuse.retrieved import Retrieved


def make_prompt(question: str, passages: list[Passage]) -> list[Message]:
    context = "\n\n".join(f"{each.title}\n{each.chunk.text}".strip() for each in passages)
    task = f"Answer the question using only these passages.\n\n{context}\n\nQuestion: {question}"
    return [Message("user", task)]


def answer_from(
    engine: Engine, question: str, passages: list[Passage], decoding: Decoding
) -> Answer:
    retrieved = Retrieved()
    retrieved.record(question, [passage.chunk for passage in passages])
    return engine.answer(make_prompt(question, passages), decoding, Source(None, retrieved))


def ask_index(
    folder: Path, question: str, top_k: int, max_new_tokens: int, reuse: Reuse, as_json: bool
) -> None:
    if not (question := well_formed(question).strip()):
        raise PrefetchRagError("the question is empty")
    index = Index.open(folder)
    if not (passages := index.search(question, top_k)):
        raise PrefetchRagError(f"the index in {folder} is empty")
    engine = Engine(Settings(model=index.manifest.model, store=folder / STORE, reuse=reuse))
    answer = answer_from(engine, question, passages, Decoding(max_new_tokens=max_new_tokens))

    if as_json:
        text = "".join(answer.stream())
        sources = [{"id": each.chunk.id, "text": each.chunk.text} for each in passages]
        print(
            json.dumps({"answer": text, "sources": sources, "report": answer.report.model_dump()})
        )
        return
    for piece in answer.stream():
        print(printable(piece), end="", flush=True)
    print(printable(f"\n\nSources: {', '.join(each.chunk.id for each in passages)}"), flush=True)
    _summarise(answer.report)


def _summarise(report: Report) -> None:
    for chunk in report.chunks:
        if not chunk.hit:
            warn(f"miss: {chunk.id}: {chunk.reason}")
    for note in report.notes:
        warn(f"note: {note}")
    warn(
        f"First token {report.ttft_s:.2f} s, whole answer {report.total_s:.2f} s; "
        f"{report.reused_tokens} of {report.prompt_tokens} prompt tokens reused."
    )
