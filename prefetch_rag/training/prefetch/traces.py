"""A trace holds the model's answer, its signals, and what a fetch brings at each likely need."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from pydantic import BaseModel
from torch import Tensor

from prefetch_rag.corpus.chunking import Passage
from prefetch_rag.corpus.index import Index
from prefetch_rag.model.decoder import Decoder, decode_greedily
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.model.scores import entropy
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.model.text.chat import Message
from prefetch_rag.prefetch.lexical import LexicalFeatures
from prefetch_rag.prefetch.needs import HORIZON_TOKENS, NEED_GAP_TOKENS
from prefetch_rag.prefetch.signals import read_signals
from prefetch_rag.prefetch.signs import SignReader, Signs, chunks_for
from prefetch_rag.reuse.prefixes.recent import shared_length
from prefetch_rag.scheduling.events import Steps
from prefetch_rag.store.tensor_file import TensorFile, read_tensor_file, write_tensor_file
from prefetch_rag.training.prefetch.questions import Question

VERSION = 3
ANSWER_TOKENS = 64
# A fetch is tried at this many of an answer's names, and at this many of its highest entropies.
PAIRED_RUNS = 2
MAX_PAIRED_CHUNKS = 2
TOP_KS = (1, 2, 3, 5)
TEMPLATES = (
    "Use the passages to answer the question.\n\n{context}\n\nQuestion: {question}",
    "Context:\n---\n{context}\n---\nGiven only that, answer.\nQuery: {question}\nAnswer:",
    "Answer briefly from the sources.\nQuestion: {question}\nSources: {context}\nAnswer:",
    "{context}\n\nQuestion: {question}\nExplain your answer step by step.",
)
_TITLE_WORDS = 8


class Pair(BaseModel):
    """This scores the token at `at` without a retrieval and with one."""

    at: int
    rankings: list[list[str]]
    """The plain query retrieves these ids at each token of the horizon, and last at `at`."""
    new: dict[str, str]
    """This maps the id of each chunk that joined to its title."""
    entropy_after: float | None
    """This is `None` if the retrieval brought nothing new, or if gold chunks judge it."""

    @property
    def first(self) -> int:
        return self.at + 1 - len(self.rankings)


class TraceRecord(BaseModel):
    question: str
    top_k: int
    has_gold: bool
    missing: dict[str, str]
    """This maps the id of each gold chunk that the prompt lacked to its title."""
    pieces: list[str]
    entropies: list[float]
    signs: list[Signs]
    is_cut: bool
    pairs: list[Pair] = []

    @property
    def named(self) -> list[int]:
        """Return the tokens at which a name is due."""
        return [index for index, each in enumerate(self.signs) if each.is_due]

    def before(self, index: int) -> str:
        return "".join(self.pieces[:index])


@dataclass(frozen=True)
class Trace:
    account: TraceRecord
    signals: Tensor
    """This has a row for each token but the first."""

    @classmethod
    def load(cls, path: Path) -> Self:
        tensors, metadata = read_tensor_file(path)
        return cls(TraceRecord.model_validate_json(metadata["account"]), tensors["signals"])

    def save(self, path: Path) -> None:
        metadata = {"account": self.account.model_dump_json()}
        write_tensor_file(path, TensorFile({"signals": self.signals}, metadata))


def trace(model: LoadedModel, index: Index, question: Question) -> Steps[Trace | None]:
    """Answer and label a question. Return `None` if it does not fit with its best chunk."""
    chance = random.Random(question.number)
    template, top_k = chance.choice(TEMPLATES), chance.choice(TOP_KS)
    runs = _Runs(model, index, question, template)
    passages = runs.fitting(index.search(question.text, top_k))
    if not passages:
        return None
    with model.runtime.tuned_sequence() as sequence:
        return (yield from runs.label(sequence, passages))


@dataclass
class _Runs:
    model: LoadedModel
    index: Index
    question: Question
    template: str

    def prompt(self, passages: list[Passage]) -> list[int]:
        context = "\n\n".join(passage.chunk.text for passage in passages)
        text = self.template.format(context=context, question=self.question.text)
        return self.model.encoder.encode([Message("user", text)]).ids

    def fitting(self, passages: list[Passage]) -> list[Passage]:
        room = min(self.model.runtime.capabilities.tuned_length, self.model.runtime.window)
        if self.model.encoder.cannot_fit(self.question.text):
            return []
        while passages and len(self.prompt(passages)) + ANSWER_TOKENS > room:
            passages = passages[:-1]
        return passages

    def label(self, sequence: TunedSequence, passages: list[Passage]) -> Steps[Trace]:
        model, prompt = self.model, self.prompt(passages)
        lexical = LexicalFeatures(model.encoder, self.question.text)
        reader = SignReader(self.question.text, (each.chunk.text for each in passages))
        entropies: list[float] = []
        signs: list[Signs] = []
        rows: list[Tensor] = []

        def watch(decoder: Decoder) -> None:
            signs.append(reader.read(model.encoder.backend.decode(decoder.ids[len(prompt) :])))
            rows.append(read_signals(decoder, len(entropies), lexical, signs[-1].as_features()))
            entropies.append(decoder.entropy)

        ends, last = model.end_tokens, len(prompt) - 1
        # A chunk's KV is rough in use too, where it comes from the store.
        yield from sequence.compute(prompt, range(last), rough=range(1, last))
        answer = yield from decode_greedily(sequence, prompt, ends, ANSWER_TOKENS, watch, last)
        gold = self.index.passages_of(list(self.question.gold_ids))
        account = TraceRecord(
            question=self.question.text,
            top_k=len(passages),
            has_gold=bool(gold),
            missing=_titles(sorted(gold.difference(passages), key=lambda each: each.chunk.id)),
            pieces=[model.encoder.backend.decode([token]) for token in answer],
            entropies=entropies,
            signs=signs,
            is_cut=answer[-1] not in ends,
        )
        in_place = prompt
        for at in _likely_needs(account):
            tokens = range(max(1, at - HORIZON_TOKENS), at + 1)
            rankings = self.index.rank(
                [query_at(account, reader, it) for it in tokens], account.top_k
            )
            new = self._new(rankings[-1], signs[at].name, passages)
            joined, after = self.fitting(passages + new[:MAX_PAIRED_CHUNKS]), None
            if (new := joined[len(passages) :]) and not gold:
                ids = self.prompt(joined) + answer[:at]
                rest = range(min(shared_length(in_place, ids), len(ids) - 1), len(ids))
                after, in_place = entropy((yield from sequence.compute(ids, rest, keep=1))[0]), ids
            account.pairs.append(
                Pair(at=at, rankings=rankings, new=_titles(new), entropy_after=after)
            )
        limit = torch.finfo(torch.float16).max
        return Trace(account, torch.stack(rows)[1:].clamp(-limit, limit).half())

    def _new(self, ids: list[str], name: str, passages: list[Passage]) -> list[Passage]:
        """Return those results of a fetch that would join the prompt."""
        found = {each.chunk: each for each in self.index.passages(ids)}
        return [found[it] for it in chunks_for(name, list(found)) if found[it] not in passages]


def query_at(account: TraceRecord, reader: SignReader, index: int) -> str:
    """Return the query that a fetch would send just before this token."""
    return reader.query(account.signs[index].name, account.before(index))


def _likely_needs(account: TraceRecord) -> list[int]:
    entropies, unsure = account.entropies, list[int]()
    for at in sorted(range(1, len(entropies)), key=lambda at: -entropies[at]):
        if not account.signs[at].name and all(abs(at - it) >= NEED_GAP_TOKENS for it in unsure):
            unsure.append(at)
    return account.named[:PAIRED_RUNS] + unsure[:PAIRED_RUNS]


def _titles(passages: list[Passage]) -> dict[str, str]:
    return {
        each.chunk.id: each.title or " ".join(each.chunk.text.split()[:_TITLE_WORDS])
        for each in passages
    }
