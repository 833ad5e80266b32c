"""Query-guided repair: which stored tokens to compute again.

A token deserves it when the answer will attend to it and its stored KV is far off. Both are
estimated from the words, so the prompt takes one pass. Running the question first, to read its
attention, costs as much as repairing 6% more and chooses no better.
"""

import math
from collections import Counter
from itertools import accumulate

from prefetch_rag.model.text.prompt import PromptEncoder
from prefetch_rag.reuse.repair.policy import Candidates, token_rarity

# Weights of a log-linear score, fitted to attention times squared error, and rounded.
NEAR_THE_QUESTION = 0.9
OPENS_ITS_CHUNK = 2.2
ENDS_A_SENTENCE = 1.0
IS_RARE = 0.4
ECHOES_EARLIER_TEXT = 0.6
FOLLOWS_AN_ECHO = 0.8

OPENING_TOKENS = 30
REACH_BEFORE, REACH_AFTER = 8, 12
_SENTENCE_ENDS = (".", "?", "!", "\u3002")


def query_guided(candidates: Candidates) -> dict[int, float]:
    encoder, ids, stored, question = candidates
    words = [encoder.word(id) for id in ids]
    rarity = list(map(token_rarity, ids))
    relevance = _relevance(words, rarity, _words_of(encoder, question))
    first_seen = {word: at for at, word in reversed(list(enumerate(words)))}

    scores = {}
    for run in stored:
        in_run: set[str] = set()
        after_echo = 0.0
        for at in run:
            # Read alone, the chunk could not know that this word had come up before.
            echo = rarity[at] * (first_seen[words[at]] < run.start and words[at] not in in_run)
            scores[at] = (
                NEAR_THE_QUESTION * math.log(relevance[at] + 0.02)
                + OPENS_ITS_CHUNK * math.exp((run.start - at) / OPENING_TOKENS)
                + ENDS_A_SENTENCE * words[at].endswith(_SENTENCE_ENDS)
                + IS_RARE * rarity[at]
                + ECHOES_EARLIER_TEXT * echo
                + FOLLOWS_AN_ECHO * after_echo
            )
            after_echo += 0.4 * (echo - after_echo)
            in_run.add(words[at])
    return scores


def _words_of(encoder: PromptEncoder, question: str) -> set[str]:
    # A name that was typed in lower case is cut into other tokens than in the documents.
    forms = (f" {question}", f" {question.lower()}", f" {question.title()}")
    return {encoder.word(id) for form in forms for id in encoder.encode_text(form)[0]}


def _relevance(words: list[str], rarity: list[float], asked: set[str]) -> list[float]:
    """How densely the question's telling words stand around each position."""
    counts = Counter(words)
    matches = [
        rare * (word in asked) / math.sqrt(counts[word])
        for word, rare in zip(words, rarity, strict=True)
    ]
    after, before = _fading(matches, REACH_AFTER), _fading(matches[::-1], REACH_BEFORE)[::-1]
    return [
        (left + right - own) / (REACH_BEFORE + REACH_AFTER)
        for left, right, own in zip(after, before, matches, strict=True)
    ]


def _fading(values: list[float], reach: int) -> list[float]:
    decay = math.exp(-1 / reach)
    return list(accumulate(values, lambda carried, value: carried * decay + value))
