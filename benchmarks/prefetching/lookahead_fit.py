"""This module fits the shipped weights of looking ahead, on the `train` split of question sets."""

import random
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from benchmarks.data import Question, read_corpus, read_questions
from benchmarks.prefetching.composed import composed_questions
from benchmarks.prefetching.rewrites import REWRITES, Rewrite
from benchmarks.prefetching.scorer_fit import Example, fit_scorer
from benchmarks.prefetching.word_table import write_word_table
from benchmarks.vectors import BatchSearch
from prefetch_rag.chunk import Chunk
from prefetch_rag.prefetch.chains.leads import Proposal, Proposer
from prefetch_rag.prefetch.chains.pool import Pool
from prefetch_rag.prefetch.chains.scorers import Features, Scorer, Scorers
from prefetch_rag.prefetch.chains.search import ChainSearch
from prefetch_rag.prefetch.chains.text import Text

HIDDEN_UNITS = 6
# A lead can only be right if a missing passage has this much of its phrase. Others are not run.
MIN_SHARE = 0.6


class Episode(NamedTuple):
    """This is a question as one user might meet it, with their `k` and their kind of text."""

    question: str
    gold: dict[str, Text]
    search: BatchSearch
    k: int
    rewrite: Rewrite

    def find(self, query: str) -> list[Chunk]:
        found = self.search([query], 5)[0][: self.k]
        return [Chunk(each.id, REWRITES[self.rewrite](each.text)) for each in found]


State = tuple[Pool, Episode]


def fit(data: list[Path], out: Annotated[Path, typer.Option(help="The weights' folder.")]) -> None:
    """Write the word table and the scorers. The shipped scorers choose the first leads."""
    write_word_table([it.page_content for each in data for it in read_corpus(each)], out)
    episodes = [each for folder in data for each in _episodes(folder)]
    scorers = Scorers.shipped()
    searches = [ChainSearch(it.question, it.find(it.question), scorers) for it in episodes]
    leads = [each.next_leads(4) for each in searches]
    _search_all([(it, lead.query) for it, own in zip(episodes, leads, strict=True) for lead in own])
    later = []
    for episode, search, own in zip(episodes, searches, leads, strict=True):
        for lead in own:
            search.pool.add(lead, episode.find(lead.query))
        later += [(search.pool, episode)] if own else []
    first = [(Pool(each.question, each.find(each.question)), each) for each in episodes]
    alone, chained = _fit_ranking(first + later)
    states = first + later[::2]
    subject, bridge = (_lead_examples(states, it) for it in (Proposer.subjects, Proposer.bridges))
    fitted = Scorers(
        alone=alone,
        chained=chained,
        subject=fit_scorer(subject, HIDDEN_UNITS),
        bridge=fit_scorer(bridge, HIDDEN_UNITS),
    )
    (out / "lookahead.json").write_text(fitted.model_dump_json() + "\n")


def _episodes(folder: Path) -> list[Episode]:
    search, chance = BatchSearch(folder), random.Random(0)
    texts = {str(each.id): each.page_content for each in read_corpus(folder)}
    read = cache(lambda id: Text(texts[id]))

    def episode(question: Question, k: int, rewrite: Rewrite) -> Episode:
        return Episode(
            question.text, {id: read(id) for id in question.gold_ids}, search, k, rewrite
        )

    written = read_questions(folder, "train")
    asked = written + composed_questions(folder)
    search([each.text for each in asked], 5)
    rewrites: list[Rewrite] = ["as it is", *REWRITES]
    return [episode(it, 5, "as it is") for it in written] + [
        episode(it, chance.choice([1, 2, 3, 4, 5]), chance.choice(rewrites)) for it in asked
    ]


def _search_all(queries: list[tuple[Episode, str]]) -> None:
    """Run queries in batches, which is quicker. Each search remembers its results."""
    for search in {episode.search for episode, _ in queries}:
        search([query for episode, query in queries if episode.search is search], 5)


def _fit_ranking(states: list[State]) -> tuple[Scorer, Scorer]:
    """Fit both rankers, and leave each pool ranked by them."""
    labels = [each.chunk.id in it.gold for pool, it in states for each in pool.candidates]
    pools = [pool for pool, _ in states]

    def fitted(rows: list[list[Features]], hidden: int) -> Scorer:
        scorer = fit_scorer(list(zip(chain(*rows), labels, strict=True)), hidden)
        for pool, own in zip(pools, rows, strict=True):
            pool.set_chances(scorer.chances(own))
        return scorer

    alone = fitted(rows := [pool.features_alone() for pool in pools], 0)
    return alone, fitted(list(map(Pool.features_chained, pools, rows)), HIDDEN_UNITS)


def _lead_examples(
    states: list[State], propose: Callable[[Proposer], Iterator[Proposal]]
) -> list[Example]:
    """Label each lead by whether it fetches a gold passage that the pool lacks."""
    rows = []
    for pool, episode in states:
        missing = episode.gold.keys() - {each.chunk.id for each in pool.candidates}
        for lead, features in propose(Proposer(pool)):
            wanted = {id for id in missing if episode.gold[id].share_of(lead.phrase) > MIN_SHARE}
            rows.append((features, episode, lead.query, wanted))
    _search_all([(episode, query) for _, episode, query, wanted in rows if wanted])
    return [
        (features, bool(wanted) and any(each.id in wanted for each in episode.find(query)))
        for features, episode, query, wanted in rows
    ]
