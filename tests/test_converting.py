"""PDF, Office, EPUB and notebook files."""

import datetime
import json
import zipfile

import docx
import openpyxl
import pptx
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from fpdf import FPDF
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont

from prefetch_rag import PrefetchRagError
from prefetch_rag.corpus.outline import cells
from prefetch_rag.corpus.reading import read_file

TABLE = [
    ["Town", "2021", "2022", "2023"],
    ["Ash", "10", "", "30"],
    ["Elm", "", "21", "31"],
    ["Oak", "12", "22", ""],
]


def text_of(path):
    (document,) = read_file(path)
    return document.text


@pytest.fixture
def pdf():
    pdf = FPDF()
    pdf.set_font("helvetica")
    pdf.add_page()
    return pdf


@pytest.fixture
def read_pdf(pdf, tmp_path):
    def read():
        pdf.output(tmp_path / "a.pdf")
        return text_of(tmp_path / "a.pdf")

    return read


@pytest.mark.parametrize("start", ["It left ", "The ship, which was new, left the busy quay at "])
@pytest.mark.parametrize(
    ("broken", "whole"),
    [
        ("South-\nampton", "Southampton"),
        ("Zü-\nrich", "Zürich"),
        ("SOUTH-\nAMPTON", "SOUTHAMPTON"),
        ("1990-\n1995", "1990-1995"),
        ("COVID-\n19", "COVID-19"),
        ("Anglo-\nSaxon", "Anglo-Saxon"),
        ("state-of-the-\nart", "state-of-the-art"),
        ("sea-\nlane and sea-lane", "sea-lane and sea-lane"),
        ("pre- and post-war", "pre- and post-war"),
    ],
)
def test_a_word_at_a_lines_end_is_whole(pdf, read_pdf, start, broken, whole):
    pdf.multi_cell(0, text=f"{start}{broken} in April.", align="L")
    assert read_pdf() == f"{start}{whole} in April."


@pytest.mark.parametrize(
    ("before", "mark", "after"),
    [
        ("It has 83,190,556", "2", " people."),
        ("It was 3.5", "12", ""),
        ("It was in 1990.", "4", " Then it ended."),
        ("Not 106 but 10", "6", " and 106."),
        ("As Smith", "1,2", " says."),
        ("It is 10", "-3", " wide."),
    ],
)
def test_a_raised_mark_is_no_digit(pdf, read_pdf, before, mark, after):
    pdf.write_html(f"{before}<sup>{mark}</sup>{after}")
    assert read_pdf() == f"{before}^{mark}^{after}"


def test_signs_in_a_pdf_are_not_taken_for_ligatures(pdf, read_pdf):
    pdf.cell(text=(text := 'We see a*b*c, Sheet!Area, page#top and a"e in it.'))
    assert read_pdf() == text


@pytest.mark.parametrize("rows", [3, 4])
@pytest.mark.parametrize("align", ["LEFT", "RIGHT"])
@pytest.mark.parametrize("borders", ["ALL", "HORIZONTAL_LINES", "NONE"])
def test_a_pdf_table_keeps_its_columns(pdf, read_pdf, borders, align, rows):
    with pdf.table(TABLE[:rows], borders_layout=borders, text_align=align):
        pass
    lines = (text := read_pdf()).split("\n")
    assert [cells(line) for line in lines if "---" not in line] == TABLE[:rows], text


def test_figures_at_a_pages_edge_and_on_every_page_are_kept(pdf, read_pdf):
    for page in range(5):
        pdf.text(20, 8, "Total due")
        pdf.text(20, 100, f"Invoice for customer {page}")
        pdf.text(20, 150, f"77{page}")
        pdf.text(20, 292, "Pay within 30 days")
        pdf.add_page()
    text = read_pdf()
    assert [text.count(each) for each in ("Total due", "30 days", "77")] == [5, 5, 5]


def test_a_forms_values_are_read(tmp_path):
    objects = [
        "/Type/Catalog/Pages 2 0 R/AcroForm<</Fields[4 0 R]>>",
        "/Type/Pages/Kids[3 0 R]/Count 1",
        "/Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Annots[4 0 R]",
        "/Type/Annot/Subtype/Widget/FT/Tx/T(Name)/V(Ada Lovelace)/Rect[50 700 250 720]/P 3 0 R",
    ]
    data, table = "%PDF-1.4\n", "xref\n0 5\n0000000000 65535 f \n"
    for number, each in enumerate(objects, start=1):
        table += f"{len(data):010} 00000 n \n"
        data += f"{number} 0 obj\n<<{each}>>\nendobj\n"
    end = f"trailer\n<</Size 5/Root 1 0 R>>\nstartxref\n{len(data)}\n%%EOF\n"
    (path := tmp_path / "a.pdf").write_bytes((data + table + end).encode())
    assert text_of(path).endswith("Name: Ada Lovelace")


def test_a_docx_list_goes_on_after_a_paragraph(tmp_path):
    document = docx.Document()
    for text, style in [("A", "List Number"), ("B", None), ("C", "List Number")]:
        document.add_paragraph(text, style)
    document.add_paragraph("D", "List Bullet")
    document.save(path := tmp_path / "a.docx")
    assert text_of(path) == "1. A\n\nB\n\n2. C\n\n* D"


def test_docx_numbers_are_those_that_word_shows(tmp_path):
    document, w = docx.Document(), nsdecls("w")
    levels = "".join(
        f'<w:lvl w:ilvl="{depth}"><w:start w:val="{start}"/><w:numFmt w:val="{form}"/>'
        f'<w:lvlText w:val="{text}"/></w:lvl>'
        for depth, start, form, text in [
            (0, 4, "upperRoman", "%1."),
            (1, 1, "lowerLetter", "%1(%2)"),
        ]
    )
    shape = '<w:abstractNumId w:val="90"/>'
    restart = '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="1"/></w:lvlOverride>'
    for each in (
        f'<w:abstractNum {w} w:abstractNumId="90">{levels}</w:abstractNum>',
        f'<w:num {w} w:numId="90">{shape}</w:num>',
        f'<w:num {w} w:numId="91">{shape}{restart}</w:num>',
    ):
        document.part.numbering_part.element.append(parse_xml(each))
    for id, depth in [(90, 0), (90, 1), (90, 1), (90, 0), (90, 1), (91, 0), (91, 0)]:
        place = f'<w:numPr {w}><w:ilvl w:val="{depth}"/><w:numId w:val="{id}"/></w:numPr>'
        document.add_paragraph("x")._p.get_or_add_pPr().append(parse_xml(place))
    document.save(path := tmp_path / "a.docx")
    assert text_of(path).split()[::2] == ["IV.", "IV(a)", "IV(b)", "V.", "V(a)", "I.", "II."]


def test_each_row_of_each_sheet_is_a_document(tmp_path):
    book = openpyxl.Workbook()
    book.active.title = "Sales"
    raised = CellRichText("10", TextBlock(InlineFont(vertAlign="superscript"), "6"))
    rows = [["Town", "Day", "Sum"], ["a|b", None, raised], ["007", datetime.date(2024, 2, 1), 5]]
    for row in rows:
        book.active.append(row)
    book.create_sheet("Notes").append(["Unaudited"])
    book.create_sheet("Empty")
    book.save(path := tmp_path / "a.xlsx")
    assert [(each.title, each.text) for each in read_file(path)] == [
        ("Sales", "Town: a|b\nSum: 10^6^"),
        ("Sales", "Town: 007\nDay: 2024-02-01\nSum: 5"),
        ("Notes", "Unaudited"),
    ]


def test_slides_are_read_with_their_tables_and_notes(tmp_path):
    deck = pptx.Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[5])
    slide.shapes.title.text = "Plan"
    slide.notes_slide.notes_text_frame.text = "Speak up"
    table = slide.shapes.add_table(2, 2, 0, 3_000_000, 999_999, 999_999).table
    for cell, text in zip(table.iter_cells(), ["a", "b", "", "1"], strict=True):
        cell.text = text
    deck.save(path := tmp_path / "a.pptx")
    assert text_of(path).split("\n\n") == [
        *("## Plan", "| a | b |\n| --- | --- |\n|  | 1 |"),
        *("## Notes on slide 1", "Speak up"),
    ]


def test_a_book_is_read_in_its_own_order(tmp_path):
    items = (
        f'<item id="{it}" href="{it}.xhtml" media-type="application/xhtml+xml"/>' for it in "ab"
    )
    with zipfile.ZipFile(path := tmp_path / "a.epub", "w") as book:
        book.writestr("mimetype", "application/epub+zip")
        book.writestr(
            "META-INF/container.xml",
            '<container><rootfiles><rootfile full-path="a.opf"/></rootfiles></container>',
        )
        book.writestr(
            "a.opf",
            '<package xmlns:dc="http://purl.org/dc/elements/1.1/">'
            f"<metadata><dc:title>Tides</dc:title></metadata><manifest>{''.join(items)}</manifest>"
            '<spine><itemref idref="b"/><itemref idref="a"/></spine></package>',
        )
        book.writestr("a.xhtml", "<html><body><p>10<sup>6</sup></p></body></html>")
        book.writestr("b.xhtml", "<html><body><h1>One</h1></body></html>")
    assert [(it.title, it.text) for it in read_file(path)] == [("Tides", "# One\n\n10^6^")]


def test_a_notebook_is_read_with_its_outputs(tmp_path):
    output = {"output_type": "stream", "name": "stdout", "text": ["42\n"]}
    cells = [
        {"cell_type": "markdown", "source": ["# Sums"]},
        {"cell_type": "code", "source": "print(6 * 7)", "outputs": [output]},
    ]
    (path := tmp_path / "a.ipynb").write_text(json.dumps({"nbformat": 4, "cells": cells}))
    assert text_of(path) == "# Sums\n\n```\nprint(6 * 7)\n```\n\n42"


@pytest.mark.parametrize("kind", ["docx", "xlsx", "pptx", "epub"])
def test_an_archive_that_unpacks_too_far_is_refused(tmp_path, kind):
    with zipfile.ZipFile(path := tmp_path / f"a.{kind}", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.xml", bytes(65 * 2**20), compresslevel=1)
    with pytest.raises(PrefetchRagError, match="unpacks to more than 64 MB"):
        read_file(path)


@pytest.mark.parametrize("kind", ["xlsx", "pptx", "epub", "ipynb", "json"])
def test_a_file_of_another_kind_than_its_name_says_is_refused(tmp_path, kind):
    (path := tmp_path / f"a.{kind}").write_text("Plain text")
    with pytest.raises(PrefetchRagError, match=f"not {kind.upper()}"):
        read_file(path)
