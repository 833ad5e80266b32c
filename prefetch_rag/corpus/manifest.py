"""The manifest names an index's models, its Chroma collection and its store."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from prefetch_rag.errors import PrefetchRagError

FORMAT = 1
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
PARTS = ("index.json", "chroma", "bm25", "kv", "files.json")
MANIFEST, CHROMA, KEYWORDS, STORE, LEDGER = PARTS


class Manifest(BaseModel):
    format: int = FORMAT
    model: str
    dtype: str | None = None
    embedder: str = EMBEDDER
    chroma: str | None = None
    """This is a server's URL. Without one, Chroma is embedded in the folder."""
    collection: str = "chunks"
    store: str | None = None
    """This folder or URL takes the place of the index's own store."""

    def store_for(self, folder: Path) -> str | Path:
        return self.store or folder / STORE


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST
    if not path.is_file():
        return None
    try:
        manifest = Manifest.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise PrefetchRagError(f"{path} is not a prefetch-rag manifest") from error
    if manifest.format != FORMAT:
        raise PrefetchRagError(f"{path} has format {manifest.format}; this version reads {FORMAT}")
    return manifest
