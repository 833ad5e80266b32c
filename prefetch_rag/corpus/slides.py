"""python-pptx reads PPTX files. Each slide's title is a heading, and its notes follow it."""

import io
from collections.abc import Iterable, Iterator
from html import escape
from itertools import groupby, zip_longest
from pathlib import Path
from typing import Any

import pptx
from pptx.enum.shapes import PP_PLACEHOLDER
from pptx.oxml import parse_xml
from pptx.shapes.group import GroupShape

from prefetch_rag.corpus.archives import open_archive, repacked
from prefetch_rag.corpus.markup import markdown_of

_RELATION = "{http://schemas.openxmlformats.org/officeDocument/2006/relationships}"
_NOT_CONTENT = (PP_PLACEHOLDER.SLIDE_NUMBER, PP_PLACEHOLDER.HEADER, PP_PLACEHOLDER.SLIDE_IMAGE)


def read_slides(path: Path) -> tuple[str, str]:
    deck, parts = pptx.Presentation(io.BytesIO(repacked(open_archive(path)))), list[str]()
    for number, slide in enumerate(deck.slides, start=1):
        # python-pptx passes over these, which wrap any shape that holds an equation.
        for choice in list(slide.element.iterfind(".//{*}AlternateContent/{*}Choice/{*}sp")):
            choice.getparent().getparent().addprevious(choice)
        title = slide.shapes.title
        heading = " ".join(map(_line, title.element.iter("{*}p"))).strip() if title else ""
        body = "".join(_shapes(shape for shape in slide.shapes if shape != title))
        if heading or (body and parts):
            parts.append(f"<h2>{heading.replace('<br>', ' ') or f'Slide {number}'}</h2>")
        parts += filter(None, [body])
        if slide.has_notes_slide and (notes := "".join(_shapes(slide.notes_slide.shapes))):
            parts.append(f"<h2>Notes on slide {number}</h2>{notes}")
    return "", markdown_of("".join(parts))


def _shapes(shapes: Iterable[Any]) -> Iterator[str]:
    for shape in shapes:
        if isinstance(shape, GroupShape):
            yield from _shapes(shape.shapes)
        elif getattr(shape, "has_table", False):
            yield _table(map(_cells, shape.table.rows))
        elif shape.has_chart:
            yield from _chart(shape.chart.part.chart.element)
        elif (diagram := shape.element.find(".//{*}relIds")) is not None:  # This is SmartArt.
            yield _text(parse_xml(shape.part.related_part(diagram.get(f"{_RELATION}dm")).blob))
        elif not (shape.is_placeholder and shape.placeholder_format.type in _NOT_CONTENT):
            yield _text(shape.element)


def _cells(row: Any) -> Iterator[str]:
    for cell in row.cells:
        if not cell.is_spanned:
            spans = f"rowspan={cell.span_height} colspan={cell.span_width}"
            yield f"<td {spans}>{_text(cell._tc)}</td>"


def _chart(chart: Any) -> Iterator[str]:
    """Yield a chart's titles, and a table with a row for each of its series."""

    def values(series: Any, *names: str) -> list[str]:
        points = (it for name in names for it in series.iterfind(f"{{*}}{name}//{{*}}pt"))
        known = {int(it.get("idx")): escape(it.findtext("{*}v") or "") for it in [*points][::-1]}
        return [known.get(at, "") for at in range(min(max(known, default=-1) + 1, 10_000))]

    yield _text(chart)
    for series in chart.iter("{*}ser"):
        pairs = zip_longest(values(series, "cat", "xVal"), values(series, "val", "yVal"))
        rows = [("", " ".join(values(series, "tx"))), *pairs]
        yield _table((f"<td>{cell or ''}</td>" for cell in row) for row in rows)


def _table(rows: Iterable[Iterable[str]]) -> str:
    return f"<table>{''.join('<tr>' + ''.join(row) + '</tr>' for row in rows)}</table>"


def _text(element: Any) -> str:
    paragraphs = (it for it in element.iter("{*}p") if _line(it).strip())
    runs = groupby(paragraphs, lambda it: it.find("{*}pPr/{*}buAutoNum") is not None)
    return "".join(
        f"<ol>{''.join(f'<li>{_line(it)}</li>' for it in run)}</ol>"
        if is_numbered
        else "".join(f"<p>{_line(it)}</p>" for it in run)
        for is_numbered, run in runs
    )


def _line(paragraph: Any) -> str:
    pieces = []
    for each in paragraph.iter("{*}t", "{*}br"):
        style = each.getparent().find("{*}rPr")
        rise = 0 if style is None else float(style.get("baseline", "0").rstrip("%"))
        text = "<br>" if each.tag.endswith("br") else escape(each.text or "")
        pieces.append(f"<sup>{text}</sup>" if rise > 0 else f"<sub>{text}</sub>" if rise else text)
    return "".join(pieces).replace("</sup><sup>", "")
