"""Office and EPUB files are zipped XML, and are opened within a limit on their unpacked size."""

import io
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lxml import etree

from prefetch_rag.corpus.files import MAX_MARKUP_MB, read_bytes
from prefetch_rag.errors import PrefetchRagError

_OLD_OFFICE = b"\xd0\xcf\x11\xe0"
# The "Strict" kind of Office file has other namespaces, which the libraries do not know.
_STRICT = re.compile(rb"(?<=[\"']http://)purl\.oclc\.org/ooxml/(\w+)/")
_MEDIA = (
    *(".png", ".jpg", ".jpeg", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".emf", ".wmf"),
    *(".mp3", ".mp4", ".m4a", ".mov", ".wav", ".wmv", ".avi", ".ttf", ".otf", ".odttf"),
)


def open_archive(path: Path) -> zipfile.ZipFile:
    if (data := read_bytes(path)).startswith(_OLD_OFFICE):
        raise PrefetchRagError(f"{path}: it has a password, or is an old {path.suffix[:4]} file")
    archive = zipfile.ZipFile(io.BytesIO(data))
    if sum(part.file_size for part in _markup(archive)) > MAX_MARKUP_MB * 2**20:
        raise PrefetchRagError(f"{path}: it unpacks to more than {MAX_MARKUP_MB} MB; split it")
    return archive


def _markup(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    return [part for part in archive.infolist() if not _is_media(part.filename)]


def _is_media(name: str) -> bool:
    return name.lower().endswith(_MEDIA) or "/media/" in name or "/embeddings/" in name


def unpacked(archive: zipfile.ZipFile, part: zipfile.ZipInfo) -> bytes:
    with archive.open(part) as file:
        return file.read(part.file_size)  # It reads no further, even if that size is a lie.


def xml_of(archive: zipfile.ZipFile, name: str) -> Any:
    parser = etree.XMLParser(resolve_entities=False, huge_tree=True)
    return etree.fromstring(unpacked(archive, archive.getinfo(name)), parser)


def repacked(archive: zipfile.ZipFile, edited: Mapping[str, Any] = {}) -> bytes:
    """Copy an archive with empty media, so that a library sees only what was within the limit."""
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as copy:
        for name, part in {part.filename: part for part in archive.infolist()}.items():
            if name in edited:
                copy.writestr(name, etree.tostring(edited[name], encoding="utf-8"))
            else:
                data = b"" if _is_media(name) else unpacked(archive, part)
                copy.writestr(name, _STRICT.sub(rb"schemas.openxmlformats.org/\1/2006/", data))
    return packed.getvalue()
