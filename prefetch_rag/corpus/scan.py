"""What an index should hold, given what it holds and what some paths hold today."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import xxhash

from prefetch_rag.corpus.chunking import Passage, split
from prefetch_rag.corpus.cutting import BY_CHARACTERS, cutter_for
from prefetch_rag.corpus.files import NotTextError, read_bytes
from prefetch_rag.corpus.listing import files_in, is_gone, source_of
from prefetch_rag.corpus.manifest import EMBEDDER
from prefetch_rag.corpus.reading import is_readable_kind, read_file
from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.util.files import write_atomically

logger = logging.getLogger(__name__)

LEDGER_FORMAT = 1
# Part of each seal. Raise it when files are read or cut in a new way, so that they are read again.
READING = 2


class Scan:
    """The ledger has a seal of each file's bytes together with its passages. So it can only spare
    a file its parsing: whatever is lost or half done in Chroma breaks the seal."""

    def __init__(
        self,
        paths: list[Path],
        leave_out: Iterable[Path] = (),
        held: Iterable[Passage] = (),
        ledger: Mapping[str, str] | None = None,
        embedder: str | None = EMBEDDER,
    ) -> None:
        """Without an embedder, chunks are cut by their characters."""
        self.problems: list[str] = []
        self.skipped: Counter[str] = Counter()
        """By suffix, the files in folders that are of a kind that is not read."""
        self._embedder = embedder
        self.ledger = dict(ledger or {})
        self._held: defaultdict[str, list[Passage]] = defaultdict(list)
        self._documents: dict[str, list[Passage]] = {}
        self._chunk_ids: set[str] = set()
        for passage in held:
            self._held[passage.source].append(passage)
        named = {source_of(path) for path in paths}
        for path, source in self._files(paths, {each.resolve() for each in leave_out}):
            if not (source in named or is_readable_kind(path)):
                self.skipped[path.suffix.lower()] += 1
                continue
            try:
                self._add(path, self._read(path, source))
                self._held.pop(source, None)
            except PrefetchRagError as error:  # what the index has of it stays
                if isinstance(error, NotTextError) and not (path.suffix or source in named):
                    self.skipped["with no extension"] += 1
                else:
                    self.problems.append(str(error))
        self.passages = [passage for each in self._documents.values() for passage in each]
        """Of the files that were read."""
        self.others = list(self._others(named))
        """What stays of other files."""
        sources = {passage.source for passage in (*self.passages, *self.others)}
        self.ledger = {source: seal for source, seal in self.ledger.items() if source in sources}

    def _files(self, paths: list[Path], leave_out: set[Path]) -> list[tuple[Path, str]]:
        def unlisted(error: OSError) -> None:
            self.problems.append(f"{error.filename}: {error.strerror}")

        found: dict[str, Path] = {}
        for path in paths:
            if path.is_dir():
                found |= {source: file for file, source in files_in(path, leave_out, unlisted)}
            elif path.exists():
                found[source_of(path)] = path
            elif not any(_is_under(source, {source_of(path)}) for source in self._held):
                raise PrefetchRagError(f"{path} does not exist")
        return [(path, source) for source, path in found.items()]

    def _read(self, path: Path, source: str) -> list[Passage]:
        digest = xxhash.xxh3_128_hexdigest(read_bytes(path)) if is_readable_kind(path) else ""
        if self.ledger.get(source) == _seal(digest, held := self._held.get(source, [])):
            return held
        documents: dict[str, list[Passage]] = {}
        for document in read_file(path):
            cutter = cutter_for(self._embedder) if self._embedder else BY_CHARACTERS
            passages = split(document, cutter, source)
            if documents.setdefault(document.id, passages) != passages:
                self._is_taken(path, document.id)
                digest = ""  # so that the next run names it again
        passages = [passage for each in documents.values() for passage in each]
        self.ledger[source] = _seal(digest, passages)
        return passages

    def _add(self, path: Path, passages: list[Passage]) -> None:
        for id, own in _by_document(passages).items():
            chunk_ids = {passage.chunk.id for passage in own}
            if id not in self._documents and self._chunk_ids.isdisjoint(chunk_ids):
                self._documents[id] = own
                self._chunk_ids |= chunk_ids
            elif _content(self._documents.get(id, [])) != _content(own):
                self._is_taken(path, id)

    def _is_taken(self, path: Path, id: str) -> None:
        self.problems.append(f"{path}: the id {id!r} is taken by another document")

    def _others(self, roots: set[str]) -> Iterator[Passage]:
        for source, passages in self._held.items():
            if is_lost := is_gone(source):
                if _is_under(source, roots):
                    continue
                logger.warning("%s is gone; name it or its folder to remove it", source)
            ids = (p.document_id for p in passages if p.chunk.id in self._chunk_ids)
            replaced = {*ids, *(self._documents.keys() & {p.document_id for p in passages})}
            if replaced and not is_lost:
                logger.warning("%s: %d documents were replaced by id", source, len(replaced))
            yield from (passage for passage in passages if passage.document_id not in replaced)


def _is_under(source: str, roots: set[str]) -> bool:
    return source in roots or any(each.as_posix() in roots for each in Path(source).parents)


def _by_document(passages: list[Passage]) -> dict[str, list[Passage]]:
    documents = defaultdict(list)
    for passage in passages:
        documents[passage.document_id].append(passage)
    return documents


def _content(passages: list[Passage]) -> list[tuple[str, str, str]]:
    return sorted((each.chunk.id, each.title, each.chunk.text) for each in passages)


def _seal(digest: str, passages: list[Passage]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps([READING, digest, _content(passages)]).encode())


def read_ledger(path: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        if (saved := json.loads(path.read_bytes()))["format"] == LEDGER_FORMAT:
            return dict(saved["files"])
    return {}


def write_ledger(path: Path, ledger: Mapping[str, str]) -> None:
    write_atomically(path, json.dumps({"format": LEDGER_FORMAT, "files": ledger}).encode())
