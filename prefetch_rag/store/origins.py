"""The store records which chunks came from which source, so that pruning one spares the others."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from prefetch_rag.chunk import content_hash
from prefetch_rag.store.deletions import Deletions
from prefetch_rag.store.keys import ChunkKey
from prefetch_rag.store.records import Records

ORIGINS = "origins"
_DIGITS = 12


class Origin(NamedTuple):
    """An origin is a source that chunks come from."""

    kind: Literal["lasting", "passing", "list"]
    """A lasting source, such as a collection on disk, has the same name in every process. A
    passing one, such as a vector store in memory, may have another the next time that its program
    runs. A list has no name at all."""
    name: str = ""


LIST = Origin("list")


def claim_name(key: ChunkKey) -> str:
    return key.digest[:_DIGITS]


@dataclass
class Claim:
    """A claim lists the chunks that one origin has brought, and when it last did so."""

    times: dict[str, int] = field(default_factory=dict)
    records: list[str] = field(default_factory=list)


class Origins:
    """This records which chunks each origin brought, by short hashes of both."""

    def __init__(self, records: Records, deletions: Deletions) -> None:
        self._records = records
        self._deletions = deletions

    def add(self, origin: Origin, keys: Iterable[ChunkKey], at_ns: int) -> str:
        """Note that an origin held these chunks at that time, and return the record's name."""
        chunks = sorted(set(map(claim_name, keys)))
        name = content_hash(f"{origin} {chunks}")
        own = hashed(origin).name if origin.name else name
        # A deletion voids the claims before it, so only a deletion makes a record outdated.
        last_deletion = max(self._deletions.tombstones().values(), default=0)
        known = self._records.read([name]).get(name)
        if chunks and not (known and known["at"] > last_deletion):
            record = {"kind": origin.kind, "origin": own, "at": at_ns, "chunks": chunks}
            self._records.write(name, record)
        return name

    def claims(self) -> dict[Origin, Claim]:
        """Return the claim of each origin, under its hashed name. Each list has its own."""
        claims: defaultdict[Origin, Claim] = defaultdict(Claim)
        records = self._records.read(self._records.names())
        for name, record in sorted(records.items(), key=lambda each: each[1]["at"]):
            claim = claims[Origin(record["kind"], record["origin"])]
            claim.times |= dict.fromkeys(record["chunks"], record["at"])
            claim.records.append(name)
        return dict(claims)

    def delete(self, records: Iterable[str]) -> None:
        for name in records:
            self._records.delete(name)


def hashed(origin: Origin) -> Origin:
    return origin._replace(name=content_hash(origin.name))
