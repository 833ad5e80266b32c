"""An EPUB file is read chapter by chapter, in the book's own order."""

import posixpath
from pathlib import Path
from urllib.parse import unquote

from prefetch_rag.corpus.archives import open_archive, unpacked, xml_of
from prefetch_rag.corpus.markup import as_markdown, parse
from prefetch_rag.errors import PrefetchRagError


def read_book(path: Path) -> tuple[str, str]:
    archive = open_archive(path)
    root = xml_of(archive, "META-INF/container.xml").find(".//{*}rootfile").get("full-path")
    package, names = xml_of(archive, root), set(archive.namelist())
    files = {
        item.get("id"): posixpath.normpath(posixpath.join(root, "..", unquote(item.get("href"))))
        for item in package.iter("{*}item")
        if "ml" in item.get("media-type", "html")
    }
    order = (files.get(each.get("idref")) for each in package.iter("{*}itemref"))
    chapters = [name for name in dict.fromkeys(order) if name in names]
    if (locks := "META-INF/encryption.xml") in names:
        locked = {
            unquote(it.get("URI")) for it in xml_of(archive, locks).iter("{*}CipherReference")
        }
        if locked.intersection(chapters):
            raise PrefetchRagError(f"{path}: it is copy-protected")
    texts = (as_markdown(parse(unpacked(archive, archive.getinfo(it)))[1]) for it in chapters)
    return (package.findtext(".//{*}title") or "").strip(), "\n\n".join(filter(None, texts))
