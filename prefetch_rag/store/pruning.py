"""Pruning deletes the chunks that have left a source, and no chunk of any other source."""

import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from prefetch_rag.chunk import Chunk, content_hash
from prefetch_rag.store.aliases import Alias
from prefetch_rag.store.deletions import text_name
from prefetch_rag.store.folder import Store
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.store.origins import Claim, Origin, claim_name, hashed


@dataclass
class Listing:
    """A listing has the texts and ids that a source or a store holds."""

    keys: set[ChunkKey] = field(default_factory=set)
    ids: set[Alias] = field(default_factory=set)
    sources: set[Alias] = field(default_factory=set)

    def add(self, chunk: Chunk) -> None:
        self.keys.add(key := ChunkKey.of(chunk.text))
        self.ids.add(Alias(content_hash(chunk.id), key))
        self.sources.update(Alias(content_hash(source), key) for source in chunk.sources)


class Pruned(NamedTuple):
    deleted: int
    spared: int
    """These chunks are not in the source, but did not come from it either."""
    unknown: int
    """These are the spared chunks of which nothing says where they came from."""


class Pruning:
    """Make this before the source is read, because what is stored meanwhile is not outdated."""

    def __init__(
        self, store: Store, entries: set[ChunkKey], origin: Origin, others: Collection[Origin]
    ) -> None:
        """Note what the store holds now.

        `entries` are one model's, and `others` are sources that are known not to be this one.
        """
        self._store = store
        self._origin = origin
        self._others = set(map(hashed, others))
        self._before = Listing(
            entries, store.all_aliases.everything(), store.all_sources.everything()
        )
        self._began_ns = time.time_ns()

    def finish(self, listed: Listing) -> Pruned:
        store, before = self._store, self._before
        claims = store.origins.claims()
        exact = claims.get(hashed(self._origin), Claim())
        held = {*map(claim_name, listed.keys), *exact.times}
        own = {it: claim for it, claim in claims.items() if self._is_own(it, claim, held)}
        ours = self._claimed([*own.values()])
        theirs = self._claimed([claim for it, claim in claims.items() if it not in own])

        # An evicted chunk has left its ids. One that only other models hold may be theirs.
        absent = {it.key for it in before.ids | before.sources} - before.keys - listed.keys
        absent = {
            key for key in absent if claim_name(key) in exact.times or not store.has_entry(key)
        }
        unlisted = (before.keys - listed.keys) | absent
        unknown = unlisted - ours - theirs - self._outdated_parts(listed)
        if not store.is_default:  # a store that the user has named is taken to be this source's
            unknown = set()
        doomed = unlisted - theirs - unknown

        if doomed:
            store.forget((), doomed, is_prune=True)
        else:
            store.deletions.note_prune()
        if self._origin.kind != "list":  # a list may hold bare texts
            self._drop_outdated_ids(listed, listed.keys - theirs)
        with suppress(OSError):  # a full disk must not fail what has been deleted
            kept = store.claim(self._origin, listed.keys, self._began_ns)
            store.origins.delete(it for claim in own.values() for it in claim.records if it != kept)
        return Pruned(len(doomed), len(unlisted - doomed), len(unknown))

    def _is_own(self, other: Origin, claim: Claim, held: set[str]) -> bool:
        """Say whether a claim is this source's, perhaps under an earlier name or under none."""
        if other == hashed(self._origin):
            return True
        # A list may stand for any vector store, but only in a store that the user has named.
        may_be_any = self._origin.kind == "list" and not self._store.is_default
        if (other.kind == "lasting" or other in self._others) and not may_be_any:
            return False
        return 2 * len(held.intersection(claim.times)) > min(len(held), len(claim.times))

    def _claimed(self, claims: list[Claim]) -> set[ChunkKey]:
        """Return the texts that any of these origins has brought since they were last deleted."""
        latest: dict[str, int] = {}
        for name, at in (each for claim in claims for each in claim.times.items()):
            latest[name] = max(at, latest.get(name, 0))
        deleted, before = self._store.deletions.tombstones(), self._before
        known = before.keys | {it.key for it in before.ids | before.sources}
        return {it for it in known if latest.get(claim_name(it), 0) > deleted.get(text_name(it), 0)}

    def _outdated_parts(self, listed: Listing) -> set[ChunkKey]:
        """Return the texts that were cut from a document which the source holds."""
        documents = {it.id_hash for it in listed.sources}
        return {it.key for it in self._before.sources if it.id_hash in documents}

    def _drop_outdated_ids(self, listed: Listing, keys: set[ChunkKey]) -> None:
        """Delete the ids of records that have left the source, although their texts remain."""
        for aliases, outdated in (
            (self._store.all_aliases, self._before.ids - listed.ids),
            (self._store.all_sources, self._before.sources - listed.sources),
        ):
            for alias in outdated:
                if alias.key in keys:
                    aliases.remove(alias)
