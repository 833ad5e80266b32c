"""DOCX files. mammoth reads them, as xberg misreads raised digits in tables and moved text."""

import io
import logging
from pathlib import Path

import mammoth
from lxml import etree

from prefetch_rag.corpus.archives import open_archive, repacked, xml_of
from prefetch_rag.corpus.markup import as_markdown, parse
from prefetch_rag.corpus.numbering import write_numbers
from prefetch_rag.errors import PrefetchRagError

logger = logging.getLogger(__name__)


def read_docx(path: Path) -> tuple[str, str]:
    archive = open_archive(path)
    names = archive.namelist()
    bodies = {name: xml_of(archive, name) for name in names if name.startswith("word/document")}
    for body in bodies.values():
        etree.strip_tags(body, "{*}fldSimple")  # mammoth would drop the field's value with it
        if {"word/numbering.xml", "word/styles.xml"}.issubset(names):
            lists, styles = (xml_of(archive, f"word/{it}.xml") for it in ("numbering", "styles"))
            write_numbers(body, lists, styles)
    page = mammoth.convert_to_html(
        io.BytesIO(repacked(archive, bodies)), convert_image=lambda _: []
    )
    if any("oMath" in each.message for each in page.messages):
        logger.warning("%s: its equations are not read", path)
    if not (text := as_markdown(parse(f"<body>{page.value}</body>")[1])):
        raise PrefetchRagError(f"{path}: it has no text")
    return "", text
