"""DOCX files, which mammoth reads."""

import io
import logging
from pathlib import Path

import mammoth
from lxml import etree

from prefetch_rag.corpus.archives import open_archive, repacked, xml_of
from prefetch_rag.corpus.markup import markdown_of
from prefetch_rag.corpus.numbering import write_numbers

logger = logging.getLogger(__name__)


def read_docx(path: Path) -> tuple[str, str]:
    archive = open_archive(path)
    names = archive.namelist()
    bodies = {name: xml_of(archive, name) for name in names if name.startswith("word/document")}
    for body in bodies.values():
        etree.strip_tags(body, "{*}fldSimple")  # mammoth would drop the field's value with it.
        for skip in list(body.iterfind(".//{*}trPr/{*}gridBefore")):  # This row begins further in.
            cell = etree.Element(skip.tag.replace("gridBefore", "tc"))
            settings = etree.SubElement(cell, f"{cell.tag}Pr")
            etree.SubElement(settings, skip.tag.replace("Before", "Span"), skip.attrib)
            if int(*skip.attrib.values()):
                skip.getparent().addnext(cell)
        if {"word/numbering.xml", "word/styles.xml"}.issubset(names):
            lists, styles = (xml_of(archive, f"word/{it}.xml") for it in ("numbering", "styles"))
            write_numbers(body, lists, styles)
    page = mammoth.convert_to_html(
        io.BytesIO(repacked(archive, bodies)), convert_image=lambda _: []
    )
    if any("oMath" in each.message for each in page.messages):
        logger.warning("%s: its equations are not read", path)
    return "", markdown_of(page.value)
