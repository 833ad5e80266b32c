"""The match stage finds which stored or retrieved chunks a prompt holds, and where."""

from collections.abc import Callable, Iterator

from prefetch_rag.model.text.prompt import Prompt
from prefetch_rag.reuse.matching.retrievals import RecentRetrievals
from prefetch_rag.reuse.matching.rewritten import Haystack
from prefetch_rag.reuse.matching.spans import ChunkMatch
from prefetch_rag.store.keys import ChunkKey

PHRASE_CHARACTERS = 32

# This returns where stored chunks stand in a text.
Find = Callable[[str], set[tuple[int, ChunkKey]]]


def match_chunks(
    prompt: Prompt, find: Find, retrieved: RecentRetrievals | None
) -> list[ChunkMatch]:
    """Return the chunks in order, each before those that lie inside it. This reads no entry."""
    named = retrieved.find(prompt.text) if retrieved else {}
    stored = {hit for hit in find(prompt.text) if not _is_coincidence(prompt.text, *hit)}
    places = sorted({*named, *stored}, key=lambda hit: (hit[0], -hit[1].length))
    chunks = [
        ChunkMatch(named.get((start, key), key.digest), key, start, (start, key) in named)
        for start, key in places
    ]
    if retrieved:
        chunks += list(_match_rewritten(prompt, retrieved, chunks))
        for chunk in (each for each in chunks if each.is_retrieved):
            chunk.sources, chunk.retrieved_ns = retrieved.arrival(chunk.id, chunk.key)
    if prompt.escaped_results:
        chunks += list(_match_escaped_results(prompt, find, chunks))
    return sorted(chunks, key=lambda chunk: chunk.start)


def _is_coincidence(text: str, start: int, key: ChunkKey) -> bool:
    """Say whether a stored text is just a phrase of some line here, as a stored heading may be."""
    stop = start + key.length
    return key.length < PHRASE_CHARACTERS and text[stop : stop + 1] not in ("", "\n", "<")


def _match_rewritten(
    prompt: Prompt, retrieved: RecentRetrievals, whole: list[ChunkMatch]
) -> Iterator[ChunkMatch]:
    # The latest results are this prompt's if its query was reworded, or else another user's.
    text, queries = prompt.text, retrieved.queries_in(prompt.text)
    own = retrieved.results_of(max(queries, key=len, default=""))
    found = {text[each.start : each.stop] for each in whole}
    likely = (each for each in dict.fromkeys([*own, *retrieved.latest()]) if each.text not in found)
    if not (absent := [each for each in likely if each.text not in text]):
        return
    taken = [range(each.start, each.stop) for each in whole]
    for quoting in (*prompt.replies, *queries):
        if (at := text.find(quoting)) >= 0:
            taken.append(range(at, at + len(quoting)))
    haystack = Haystack(text, taken)
    for each in absent:
        if form := haystack.claim(each.text, must_be_whole=each not in own):
            yield ChunkMatch(each.id, ChunkKey.of(each.text), form.start, rewritten=form)


def _match_escaped_results(
    prompt: Prompt, find: Find, known: list[ChunkMatch]
) -> Iterator[ChunkMatch]:
    haystack = Haystack(prompt.text, [range(each.start, each.stop) for each in known])
    for result in prompt.escaped_results:
        for start, key in sorted(find(result), key=lambda hit: (hit[0], -hit[1].length)):
            if form := haystack.claim(result[start : start + key.length], must_be_whole=True):
                yield ChunkMatch(key.digest, key, form.start, is_retrieved=False, rewritten=form)
