"""A prompt is tokenised around its stored chunks, whose tokens are already known.

Tokenising takes longer than a fast GPU needs to place the same text's KV. Most tokenizers never
join a letter to the space behind it, so a text may be cut there and tokenised in parts.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import NamedTuple

from tokenizers import Tokenizer, models

# A cut lies behind the match, and within this many characters of a chunk's edge.
_CUT, _REACH = re.compile(r"[A-Za-z](?= [A-Za-z])"), 200
_LAST_CUT = re.compile(f".*{_CUT.pattern}", re.DOTALL)
# A vocabulary writes a space as itself, as a byte-level stand-in, or as SentencePiece does.
_JOINS = re.compile("[A-Za-z][ \u0120\u2581]")
_PROBE = "It's a ferry,\n\n which left at 7:45 on the NORTH pier: caf\u00e9 au lait.  The end"

Encode = Callable[[str, bool], tuple[list[int], list[int]]]


class Known(NamedTuple):
    """This is a chunk's place in a text, with the ids and end offsets that it has on its own."""

    start: int
    stop: int
    ids: list[int]
    ends: list[int]


def can_splice(tokenizer: Tokenizer, vocabulary: Iterable[str], encode: Encode) -> bool:
    """Say whether this tokenizer gives a text's parts the tokens that it gives the whole."""
    added = tokenizer.get_added_tokens_decoder().values()
    if not isinstance(tokenizer.model, models.BPE) or _JOINS.search("\n".join(vocabulary)):
        return False
    if any(each.rstrip and each.content[-1].isalpha() for each in added):
        return False
    whole = encode(_PROBE, True)
    for cut in (found.end() for found in _CUT.finditer(_PROBE)):
        (ids, ends), (more, later) = encode(_PROBE[:cut], True), encode(_PROBE[cut:], False)
        if (ids + more, ends + [cut + end for end in later]) != whole:
            return False
    return True


def spliced(
    text: str, known: Iterable[Known], encode: Encode, adds_special: bool
) -> tuple[list[int], list[int]]:
    """Return a text's ids and end offsets. Only what lies between the chunks is tokenised."""
    ids, ends, done = list[int](), list[int](), 0

    def add(own_ids: list[int], own_ends: list[int], offset: int) -> None:
        ids.extend(own_ids)
        ends.extend([end + offset for end in own_ends])

    for chunk in sorted(known, key=lambda each: (each.start, -each.stop)):
        if chunk.start >= done and (rows := _inner_rows(text, chunk)):
            add(*encode(text[done : chunk.start + chunk.ends[rows.start - 1]], adds_special), done)
            add(chunk.ids[rows], chunk.ends[rows], chunk.start)
            done, adds_special = chunk.start + chunk.ends[rows.stop - 1], False
    add(*encode(text[done:], adds_special), done)
    return ids, ends if ends == sorted(ends) else list(accumulate(ends, max))


def _inner_rows(text: str, chunk: Known) -> slice | None:
    """Return the chunk's tokens from its first cut to its last, if it has two."""
    start, stop, _, ends = chunk
    first = _CUT.search(text, start, min(stop, start + _REACH))
    last = _LAST_CUT.match(text, max(start, stop - _REACH), stop)
    if not (first and last) or first.end() >= last.end():
        return None
    cuts = [each.end() - start for each in (first, last)]
    before, within = (bisect_left(ends, cut) for cut in cuts)
    # A letter is one byte, so exactly one token ends with it.
    is_aligned = within < len(ends) and [ends[before], ends[within]] == cuts
    return slice(before + 1, within + 1) if is_aligned else None
