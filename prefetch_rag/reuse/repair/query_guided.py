"""Query-guided repair chooses the stored tokens to compute again by their words.

A token deserves it when the answer will attend to it and its stored KV is far off. Both are
estimated from the words, so the prompt takes one pass. Running the question first, to read its
attention, costs as much as repairing 6% more and chooses no better.
"""

import numpy as np
from numpy.typing import NDArray

from prefetch_rag.model.text.prompt import PromptEncoder
from prefetch_rag.reuse.repair.policy import Candidates, token_rarity
from prefetch_rag.reuse.repair.words import first_places, words_of

# Weights of a log-linear score, fitted to attention times squared error, and rounded.
NEAR_THE_QUESTION = 0.9
OPENS_ITS_CHUNK = 2.2
ENDS_A_SENTENCE = 1.0
IS_RARE = 0.4
ECHOES_EARLIER_TEXT = 0.6
FOLLOWS_AN_ECHO = 0.8

OPENING_TOKENS = 30
REACH_BEFORE, REACH_AFTER = 8, 12
# What has faded for this many times its reach no longer counts.
_REACHES = 16
_NEARNESS = np.exp(
    np.r_[
        np.arange(-_REACHES * REACH_BEFORE, 0) / REACH_BEFORE,
        -np.arange(0, _REACHES, 1 / REACH_AFTER),
    ]
) / (REACH_BEFORE + REACH_AFTER)
_AFTER_ECHO = np.r_[0, 0.4 * 0.6 ** np.arange(2 * _REACHES)]


def query_guided(candidates: Candidates) -> NDArray[np.float64]:
    encoder, ids, stored, question = candidates
    tokens = np.array(ids + _tokens_of(encoder, question))
    words, ends_sentence = words_of(encoder, tokens)
    words, asked = np.split(words, [len(ids)])
    rarity, first_seen = token_rarity(tokens[: len(ids)]), first_places(words)
    scores = (
        NEAR_THE_QUESTION * np.log(_relevance(words, rarity, asked) + 0.02)
        + ENDS_A_SENTENCE * ends_sentence[: len(ids)]
        + IS_RARE * rarity
    )
    for run in stored:
        own, offsets = slice(run.start, run.stop), np.arange(len(run))
        # Read alone, the chunk could not know that this word had come up before.
        echo = rarity[own] * ((first_seen[own] < run.start) & (first_places(words[own]) == offsets))
        scores[own] += (
            OPENS_ITS_CHUNK * np.exp(-offsets / OPENING_TOKENS)
            + ECHOES_EARLIER_TEXT * echo
            + FOLLOWS_AN_ECHO * np.convolve(echo, _AFTER_ECHO)[: len(run)]
        )
    of_stored: NDArray[np.float64] = scores[candidates.positions]
    return of_stored


def _tokens_of(encoder: PromptEncoder, question: str) -> list[int]:
    # A name that was typed in lower case is cut into other tokens than in the documents.
    forms = (f" {question}", f" {question.lower()}", f" {question.title()}")
    return [id for form in forms for id in encoder.encode_text(form)[0]]


def _relevance(
    words: NDArray[np.int64], rarity: NDArray[np.float64], asked: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return how densely the question's telling words stand around each position."""
    matches = rarity * np.isin(words, asked) / np.sqrt(np.bincount(words)[words])
    return np.convolve(matches, _NEARNESS)[_REACHES * REACH_BEFORE :][: len(words)]
