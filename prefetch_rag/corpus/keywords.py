"""BM25 searches passages by their words. Its folder can always be rebuilt from Chroma."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import bm25s

from prefetch_rag.util.files import TEMPORARY_PREFIX, make_private_dir
from prefetch_rag.util.words import search_terms

FORMAT = 4
_IDS = "ids.json"


class Keywords:
    def __init__(self, ids: list[str], scorer: Any) -> None:
        self._ids = ids
        self._scorer = scorer

    @classmethod
    def build(cls, texts: Iterable[tuple[str, str]]) -> Self:
        """Index pairs of an id and a text."""
        words = {id: found for id, text in texts if (found := search_terms(text))}
        scorer = bm25s.BM25()
        if words:
            scorer.index(list(words.values()), show_progress=False)
        return cls(list(words), scorer)

    @classmethod
    def load(cls, folder: Path, revision: str) -> Self | None:
        try:
            saved = json.loads((folder / _IDS).read_bytes())
            if (saved["format"], saved["revision"]) == (FORMAT, revision):
                return cls(saved["ids"], bm25s.BM25.load(folder, show_progress=False))
        except (OSError, ValueError, KeyError, TypeError, EOFError):
            pass
        return None

    def save(self, folder: Path, revision: str) -> None:
        unfinished = folder.with_name(TEMPORARY_PREFIX + folder.name)
        for each in (folder, unfinished):
            shutil.rmtree(each, ignore_errors=True)
        if self._ids:
            make_private_dir(unfinished)
            self._scorer.save(unfinished, show_progress=False)
            about = {"format": FORMAT, "revision": revision, "ids": self._ids}
            (unfinished / _IDS).write_text(json.dumps(about))
            unfinished.rename(folder)

    def search(self, query: str, count: int) -> list[str]:
        if not (self._ids and (words := search_terms(query))):
            return []
        scores = self._scorer.get_scores(words)
        return [self._ids[at] for at in (-scores).argsort(kind="stable")[:count] if scores[at] > 0]
