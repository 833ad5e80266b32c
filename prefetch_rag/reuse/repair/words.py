"""This module turns a text's tokens into arrays of the words that they stand for."""

import threading
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from prefetch_rag.model.text.prompt import PromptEncoder

_SENTENCE_ENDS = (".", "?", "!", "\u3002")


class _Lexicon:
    """This numbers a tokenizer's words as they come up. Tokens of one word share its number."""

    def __init__(self, size: int) -> None:
        self.words = np.full(size, -1)
        self.ends_sentence = np.zeros(size, bool)
        self.numbers: dict[str, int] = {}


_lexicons: WeakKeyDictionary[PromptEncoder, _Lexicon] = WeakKeyDictionary()
_numbering = threading.Lock()


def words_of(
    encoder: PromptEncoder, ids: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Return a number for each token's word, and whether the token ends a sentence."""
    with _numbering:  # several calls may be planned at once
        lexicon = _lexicons.get(encoder)
        if not lexicon or len(lexicon.words) <= ids.max():
            lexicon = _lexicons[encoder] = _Lexicon(2 * int(ids.max()) + 1)
        for id in set(ids[lexicon.words[ids] < 0].tolist()):
            word = encoder.word(id)
            lexicon.ends_sentence[id] = word.endswith(_SENTENCE_ENDS)
            lexicon.words[id] = lexicon.numbers.setdefault(word, len(lexicon.numbers))
        return lexicon.words[ids], lexicon.ends_sentence[ids]


def first_places(words: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return, for each of these small numbers, the place where it first stands."""
    first = np.full(words.max() + 1, len(words))
    np.minimum.at(first, words, np.arange(len(words)))
    return first[words]


def previous_places(words: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return, for each number, the last place before it where it stands too, or -1."""
    bits = len(words).bit_length()
    keys = np.sort(words << bits | np.arange(len(words)))
    ordered, places, previous = keys >> bits, keys & (2**bits - 1), np.full(len(words), -1)
    previous[places[1:]] = np.where(ordered[1:] == ordered[:-1], places[:-1], -1)
    return previous
