"""A scan decides what an index should hold, from what it holds and what some paths hold today."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import xxhash

from prefetch_rag.corpus.chunking import Passage, split
from prefetch_rag.corpus.cutting import BY_CHARACTERS, cutter_for
from prefetch_rag.corpus.files import NotTextError, read_bytes
from prefetch_rag.corpus.ledger import seal
from prefetch_rag.corpus.listing import empty_folder_above, files_in, is_gone, is_under, source_of
from prefetch_rag.corpus.manifest import EMBEDDER
from prefetch_rag.corpus.reading import is_readable_kind, read_file
from prefetch_rag.errors import PrefetchRagError

logger = logging.getLogger(__name__)


class Scan:
    """This reads the files in some paths, and compares them with an index's passages.

    Without an embedder, chunks are cut by their characters. Unless `allow_empty` is set, a folder
    or file that has lost all of its documents is a problem, and the documents stay.
    """

    def __init__(
        self,
        paths: list[Path],
        leave_out: Iterable[Path] = (),
        held: Iterable[Passage] = (),
        ledger: Mapping[str, str] | None = None,
        embedder: str | None = EMBEDDER,
        allow_empty: bool = False,
    ) -> None:
        self.problems: list[str] = []
        self.skipped: Counter[str] = Counter()
        """This counts, by suffix, the files in folders that are of a kind that is not read."""
        self.outward_links: set[str] = set()
        """These links lead out of their folder, and were not followed."""
        self.ledger = dict(ledger or {})
        self._embedder = embedder
        self._named = {source_of(path) for path in paths}
        self._held: defaultdict[str, list[Passage]] = defaultdict(list)
        for passage in held:
            self._held[passage.source].append(passage)
        self._owners = {it.chunk.id: it.source for each in self._held.values() for it in each}

        files = self._files(paths, {each.resolve() for each in leave_out})
        read = self._read_all(files)
        unread = [source for source in self._held if source not in read]
        leaving = {source for source in unread if self._leaves(source, source in files)}
        if not allow_empty:
            leaving -= (spared := self._emptied(leaving, files, read))
            read = {source: each for source, each in read.items() if source not in spared}
        self.others = [
            passage
            for source, each in self._held.items()
            if source not in read and source not in leaving
            for passage in each
        ]
        """These passages stay, though their files were not read."""
        self._owners = {id: source for id, source in self._owners.items() if source not in leaving}
        self.passages = [it for source in read for it in self._placed(source, *read[source])]
        """These passages come from the files that were read."""
        sources = {passage.source for passage in (*self.passages, *self.others)}
        self.ledger = {source: each for source, each in self.ledger.items() if source in sources}

    def _files(self, paths: list[Path], leave_out: set[Path]) -> dict[str, Path]:
        """Return the files to read, by their sources."""

        def unlisted(error: OSError) -> None:
            self.problems.append(f"{error.filename}: {error.strerror}")

        found: dict[str, Path] = {}
        for path in paths:
            if path.is_dir():
                listed = files_in(path, leave_out, unlisted, self.outward_links.add)
                found |= {source: file for file, source in listed}
            elif path.exists():
                found[source_of(path)] = path
            elif not any(is_under(source, {source_of(path)}) for source in self._held):
                raise PrefetchRagError(f"{path} does not exist")
        for source, path in list(found.items()):
            if not (source in self._named or is_readable_kind(path)):
                self.skipped[found.pop(source).suffix.lower()] += 1
        return found

    def _read_all(self, files: Mapping[str, Path]) -> dict[str, tuple[str, list[Passage]]]:
        """Return the hash and the passages of each file that can be read."""
        read = {}
        for source, path in files.items():
            try:
                read[source] = self._read(path, source)
            except PrefetchRagError as error:
                if isinstance(error, NotTextError) and not (path.suffix or source in self._named):
                    self.skipped["with no extension"] += 1
                else:
                    self.problems.append(str(error))
        return read

    def _read(self, path: Path, source: str) -> tuple[str, list[Passage]]:
        digest = xxhash.xxh3_128_hexdigest(read_bytes(path)) if is_readable_kind(path) else ""
        if self.ledger.get(source) == seal(digest, held := self._held.get(source, [])):
            return digest, held
        documents: dict[str, list[Passage]] = {}
        chunk_ids: set[str] = set()
        for document in read_file(path):
            cutter = cutter_for(self._embedder) if self._embedder else BY_CHARACTERS
            passages = split(document, cutter, source)
            own = {passage.chunk.id for passage in passages}
            if document.id not in documents and chunk_ids.isdisjoint(own):
                documents[document.id] = passages
                chunk_ids |= own
            elif documents.get(document.id) != passages:
                self.problems.append(f"{path}: the id {document.id!r} is taken by another document")
                digest = ""  # This breaks the seal, so that the next run names the problem again.
        return digest, [passage for each in documents.values() for passage in each]

    def _leaves(self, source: str, is_listed: bool) -> bool:
        """Say whether the passages of a file that was not read should leave the index."""
        if not is_listed and is_under(source, self.outward_links):
            return True
        if not is_gone(source):
            return False
        if not (is_named := is_under(source, self._named)):
            logger.warning("%s is gone; name it or its folder to remove it", source)
        return is_named

    def _emptied(
        self,
        leaving: set[str],
        files: Iterable[str],
        read: Mapping[str, tuple[str, list[Passage]]],
    ) -> set[str]:
        """Return the sources that look like an unmounted share or a failed export, and say so.

        Those are the files of a named folder that has none left. Any other folder or file counts
        only if it lost several documents, since deleting the last one is an everyday thing.
        """
        bare = self._named - {it.as_posix() for source in files for it in Path(source).parents}
        places = defaultdict(list)
        for source in sorted(leaving):
            named = next((it for up in Path(source).parents if (it := up.as_posix()) in bare), None)
            if place := named or (is_gone(source) and empty_folder_above(source)):
                places[place].append(source)
        places.update({it: [it] for it in read if it in self._held and not read[it][1]})
        spared: set[str] = set()
        for place, sources in places.items():
            count = len({(it, each.document_id) for it in sources for each in self._held[it]})
            if count > 1 or (place in bare and place not in read):
                spared.update(sources)
                self.problems.append(
                    f"{place} is empty or missing, so the index keeps its {count} "
                    f"document{'s' * (count > 1)}; pass --allow-empty to remove what it held"
                )
        return spared

    def _placed(self, source: str, digest: str, passages: list[Passage]) -> list[Passage]:
        """Seal a file's passages. An id that another file has taken gets this file's name."""
        placed, own = [], {passage.chunk.id for passage in passages}
        for passage in passages:
            id = passage.chunk.id
            while self._owners.setdefault(id, source) != source or (
                id != passage.chunk.id and id in own
            ):
                id = f"{source}#{id}"
            placed.append(replace(passage, chunk=replace(passage.chunk, id=id)))
        self.ledger[source] = seal(digest, placed)
        return placed
