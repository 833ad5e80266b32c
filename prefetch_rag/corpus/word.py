"""mammoth reads DOCX files, once we have rewritten the parts that it would lose."""

import io
import logging
from pathlib import Path
from typing import Any

import mammoth
from lxml import etree

from prefetch_rag.corpus.archives import open_archive, repacked, xml_of
from prefetch_rag.corpus.markup import markdown_of
from prefetch_rag.corpus.numbering import write_numbers

logger = logging.getLogger(__name__)

# mammoth would drop these elements together with the text in them.
_WRAPPERS = ("{*}fldSimple", "{*}dir", "{*}bdo")


def read_docx(path: Path) -> tuple[str, str]:
    archive = open_archive(path)
    names = archive.namelist()
    bodies = {name: xml_of(archive, name) for name in names if name.startswith("word/document")}
    for body in bodies.values():
        etree.strip_tags(body, *_WRAPPERS)
        _fill_rows(body)
        _mark_symbols(body)
        if {"word/numbering.xml", "word/styles.xml"}.issubset(names):
            lists, styles = (xml_of(archive, f"word/{it}.xml") for it in ("numbering", "styles"))
            write_numbers(body, lists, styles)
    page = mammoth.convert_to_html(
        io.BytesIO(repacked(archive, bodies)), convert_image=lambda _: []
    )
    if any("oMath" in each.message for each in page.messages):
        logger.warning("%s: its equations are not read", path)
    return "", markdown_of(page.value)


def _fill_rows(body: Any) -> None:
    """Give an empty cell to each row that begins in a later column, or ends in an earlier one."""
    for skip in list(body.iter("{*}gridBefore", "{*}gridAfter")):
        space, settings = skip.tag.partition("grid")[0], skip.getparent()
        if settings.getparent().tag == f"{space}tr" and int(*skip.attrib.values()):
            cell = etree.Element(f"{space}tc")
            etree.SubElement(
                etree.SubElement(cell, f"{space}tcPr"), f"{space}gridSpan", skip.attrib
            )
            (settings if skip.tag.endswith("Before") else settings.getparent()[-1]).addnext(cell)


def _mark_symbols(body: Any) -> None:
    """Make a symbol of each character in a Wingdings font, so that a tick is not read as "þ"."""
    for fonts in list(body.iterfind(".//{*}r/{*}rPr/{*}rFonts")):
        space = fonts.tag.removesuffix("rFonts")
        if (font := fonts.get(f"{space}ascii", "")).startswith("Wingdings"):
            for text in fonts.getparent().getparent().findall("{*}t"):
                for character in text.text or "":
                    code = {f"{space}font": font, f"{space}char": f"{ord(character):04X}"}
                    if ord(character) >> 8 not in (0, 0xF0):  # Another font shows this one.
                        break
                    text.addprevious(etree.Element(f"{space}sym", code))
                    text.text = text.text[1:]
