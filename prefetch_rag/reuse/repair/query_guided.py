"""Query-guided repair chooses the stored tokens to compute again by their words.

A token deserves it when the answer will attend to it and its stored KV is far off. Both are
estimated from the words, so the prompt takes one pass. Running the question first, to read its
attention, costs as much as repairing 6% more and chooses no better.
"""

import numpy as np
from numpy.typing import NDArray

from prefetch_rag.model.text.prompt import PromptEncoder
from prefetch_rag.reuse.repair.policy import Candidates, token_rarity
from prefetch_rag.reuse.repair.words import previous_places, words_of

# These are the weights of a log-linear score, fitted to attention times squared error, and rounded.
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
    rarity, at = token_rarity(tokens[: len(ids)]), candidates.positions
    scores = (
        NEAR_THE_QUESTION * np.log(_relevance(words, rarity, asked) + 0.02)
        + ENDS_A_SENTENCE * ends_sentence[: len(ids)]
        + IS_RARE * rarity
    )
    lengths = [len(run) for run in stored]
    starts, before = np.repeat([run.start for run in stored], lengths), previous_places(words)[at]
    # Read alone, the chunk could not know that this word had come up before.
    echo = rarity[at] * ((before >= 0) & (before < starts))
    by_run = np.split(echo, np.cumsum(lengths[:-1], dtype=np.int64))
    after_echo = np.concatenate([np.convolve(it, _AFTER_ECHO)[: len(it)] for it in by_run])
    of_stored: NDArray[np.float64] = scores[at] + (
        OPENS_ITS_CHUNK * np.exp((starts - at) / OPENING_TOKENS)
        + ECHOES_EARLIER_TEXT * echo
        + FOLLOWS_AN_ECHO * after_echo
    )
    return of_stored


def _tokens_of(encoder: PromptEncoder, question: str) -> list[int]:
    # A name that was typed in lower case is cut into other tokens than in the documents.
    forms = (f" {question}", f" {question.lower()}", f" {question.title()}")
    return [id for form in forms for id in encoder.encode_text(form)[0]]


def _relevance(
    words: NDArray[np.int64], rarity: NDArray[np.float64], asked: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return how densely the question's telling words stand around each position."""
    counts = np.bincount(words, minlength=asked.max(initial=0) + 1)
    is_asked, matches = np.zeros(len(counts), bool), np.zeros(len(words))
    is_asked[asked] = True
    at = np.flatnonzero(is_asked[words])
    matches[at] = rarity[at] / np.sqrt(counts[words[at]])
    return np.convolve(matches, _NEARNESS)[_REACHES * REACH_BEFORE :][: len(words)]
