"""A case is a prompt in one of four templates. Its full-prefill answer is kept between runs."""

import json
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from benchmarks.data import Question, Split, read_questions
from benchmarks.divergence import Scorer
from benchmarks.pipeline import TOP_K, WORK
from benchmarks.task import TEMPLATE
from benchmarks.vectors import open_chroma
from prefetch_rag.chunk import Chunk, content_hash
from prefetch_rag.config import Decoding, Settings
from prefetch_rag.engine.facade import Engine
from prefetch_rag.engine.request import Source
from prefetch_rag.model.text.chat import Message
from prefetch_rag.reporting.report import Report
from prefetch_rag.reuse.matching.retrievals import RecentRetrievals
from prefetch_rag.store.tensor_file import (
    MissError,
    TensorFile,
    read_tensor_file,
    write_tensor_file,
)

MAX_NEW_TOKENS = 64


def _filled(template: str) -> Callable[[str, list[str]], list[Message]]:
    return lambda question, texts: [
        Message("user", template.format(question=question, context="\n\n".join(texts)))
    ]


def _llama_index_default(question: str, texts: list[str]) -> list[Message]:
    from llama_index.core.prompts.chat_prompts import CHAT_TEXT_QA_PROMPT

    chat = CHAT_TEXT_QA_PROMPT.format_messages(query_str=question, context_str="\n\n".join(texts))
    return [Message(each.role.value, each.content or "") for each in chat]


def _tagged(question: str, texts: list[str]) -> list[Message]:
    tagged = [f'<doc id="{n}">\n{text}\n</doc>' for n, text in enumerate(texts, start=1)]
    task = "\n".join(["<docs>", *tagged, "</docs>", f"<ask>{question}</ask>"])
    return [
        Message("system", "Reply to the ask in one sentence, from the docs."),
        Message("user", task),
    ]


# Neither the calibration nor the choice of repairs was fitted on anything like "tagged".
TEMPLATES = {
    "context first": _filled(TEMPLATE),
    "question first": _filled(
        "You answer questions from retrieved context. If it does not hold the answer, say that "
        "you do not know. Keep to three sentences at most.\nQuestion: {question}\n"
        "Context: {context}\nAnswer:"
    ),
    "LlamaIndex default": _llama_index_default,
    "tagged": _tagged,
}


@dataclass
class Case:
    data: str
    template: str
    question: Question
    chunks: list[Chunk]
    """The chunks are in the retriever's order, with the best first."""
    is_shuffled: bool = False
    messages: list[Message] = field(init=False)

    def __post_init__(self) -> None:
        texts = [chunk.text for chunk in self.chunks]
        if self.is_shuffled:
            random.Random(self.question.id).shuffle(texts)
        self.messages = TEMPLATES[self.template](self.question.text, texts)


def make_cases(data: Path, split: Split, count: int) -> list[Case]:
    """Make a case of each question, with the templates in turn and half the prompts shuffled."""
    chroma, names, cases = open_chroma(data), list(TEMPLATES), []
    for number, question in enumerate(read_questions(data, split)[:count]):
        found = chroma.similarity_search(question.text, TOP_K)
        chunks = [Chunk.of(each.page_content, each.id) for each in found]
        turn, template = divmod(number, len(names))
        cases.append(Case(data.name, names[template], question, chunks, bool(turn % 2)))
    return cases


def open_engine(model: str, store: str = "kv", **settings: Any) -> Engine:
    return Engine(Settings(model=model, store=WORK / store, build_misses=False, **settings))


def make_engine(model: str, cases: list[Case], store: str = "kv", **settings: Any) -> Engine:
    """Return a calibrated engine that has stored every chunk of these cases."""
    engine = open_engine(model, store, **settings)
    chunks = list(dict.fromkeys(chunk for case in cases for chunk in case.chunks))
    engine.upkeep.prebuild(chunks, len(chunks))
    return engine


def answer(engine: Engine, case: Case, max_new_tokens: int = MAX_NEW_TOKENS) -> tuple[str, Report]:
    retrieved = RecentRetrievals()
    retrieved.record(case.question.text, case.chunks)
    engine.upkeep.unload_chunks()
    decoding = Decoding(max_new_tokens=max_new_tokens)
    call = engine.answer(case.messages, decoding, Source(None, retrieved))
    return "".join(call.stream()), call.report


@dataclass(frozen=True)
class Reference:
    """A reference is the greedy answer after a full prefill, with each token's scores."""

    text: str
    logits: Tensor


def reference(engine: Engine, case: Case) -> Reference:
    messages = [message.as_dict() for message in case.messages]
    identity = [engine.fingerprint, engine.backend_description, messages]
    path = WORK / "references" / f"{content_hash(json.dumps(identity))}.safetensors"
    with suppress(MissError):
        saved = read_tensor_file(path)
        return Reference(saved.metadata["text"], saved.tensors["logits"])
    logits, _ = Scorer(engine, reuse="off").scores(case.messages, "", MAX_NEW_TOKENS)
    text = engine.tokenizer.decode(logits.argmax(-1), skip_special_tokens=True)
    write_tensor_file(path, TensorFile({"logits": logits}, {"text": text}))
    return Reference(text, logits)
