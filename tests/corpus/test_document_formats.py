"""PDF, Office, EPUB and notebook files."""

import datetime
import json
import re
import zipfile
from pathlib import Path

import docx
import matplotlib
import openpyxl
import pptx
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from fpdf import FPDF
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.chart import BarChart
from openpyxl.styles import Font
from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils.datetime import MAC_EPOCH
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE

from prefetch_rag import PrefetchRagError
from prefetch_rag.corpus.number_formats import as_shown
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
@pytest.mark.parametrize("borders", ["ALL", "INTERNAL", "MINIMAL", "HORIZONTAL_LINES", "NONE"])
def test_a_pdf_table_keeps_its_columns(pdf, read_pdf, borders, align, rows):
    with pdf.table(TABLE[:rows], borders_layout=borders, text_align=align):
        pass
    lines = (text := read_pdf()).split("\n")
    assert [cells(line) for line in lines if "---" not in line] == TABLE[:rows], text


def table_in(text):
    return [cells(line) for line in text.split("\n") if "|" in line and "---" not in line]


@pytest.mark.parametrize("borders", ["ALL", "INTERNAL"])
def test_a_ruled_tables_cells_may_wrap_and_span_rows(pdf, read_pdf, borders):
    long = "A note that is too long for one line of its cell, and so goes on in the next."
    pdf.cell(text="Above", new_x="LMARGIN", new_y="NEXT")
    with pdf.table(borders_layout=borders) as table:
        table.row(["Town", "Note", "Sum"])
        (row := table.row()).cell("Ash", rowspan=2)
        row.cell(long)
        row.cell("1")
        table.row(["", "2"])
    pdf.cell(text="Below")
    text = read_pdf()
    assert table_in(text) == [["Town", "Note", "Sum"], ["Ash", long, "1"], ["Ash", "", "2"]]
    assert text.startswith("Above\n\n|") and text.endswith("|\n\nBelow")


@pytest.mark.parametrize("angle", [0, 90])
@pytest.mark.parametrize("is_ruled", [False, True])
def test_a_table_may_be_turned_and_drawn_column_by_column(pdf, read_pdf, angle, is_ruled):
    with pdf.rotation(angle, 100, 100):
        for x, column in zip(range(50, 150, 25), zip(*TABLE, strict=True), strict=True):
            for y, text in zip(range(50, 90, 10), column, strict=True):
                pdf.text(x + 2, y + 7, text)
                if is_ruled:
                    pdf.rect(x, y, 25, 10)
    assert table_in(read_pdf()) == TABLE


@pytest.mark.parametrize("is_drawn_across", [False, True])
def test_columns_of_prose_are_read_one_after_the_other(pdf, read_pdf, is_drawn_across):
    places = [(x, y) for x in (15, 110) for y in range(40, 70, 6)]
    lines = {place: f"and line {at} goes on to the end of it" for at, place in enumerate(places)}
    for x, y in sorted(places, key=lambda place: place[is_drawn_across]):
        pdf.text(x, y, lines[x, y])
    pdf.set_font_size(20)
    pdf.text(15, 20, "The title, drawn last")
    assert read_pdf() == f"# The title, drawn last\n\n{' '.join(lines.values())}"


PLACES = st.lists(st.tuples(st.integers(0, 5), st.integers(0, 7)), max_size=30, unique=True)


@settings(max_examples=40)
@given(words=PLACES.filter(bool), boxes=PLACES, size=st.sampled_from([8, 12]))
def test_no_layout_loses_or_parts_a_word(tmp_path_factory, words, boxes, size):
    (pdf := FPDF()).set_font("helvetica", size=size)
    pdf.add_page()
    for x, y in boxes:
        pdf.rect(20 + 20 * x, 20 + 6 * y, 20, 6)
    for x, y in words:
        pdf.text(22 + 20 * x, 24.5 + 6 * y, f"w{x}{y}")
    pdf.output(path := tmp_path_factory.getbasetemp() / "layout.pdf")
    assert set(re.findall(r"\w+", text_of(path))) == {f"w{x}{y}" for x, y in words}


@pytest.fixture
def shaped(pdf):
    pdf.add_font("sans", fname=Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))
    pdf.set_font("sans")
    pdf.set_text_shaping(True)
    return pdf


@pytest.mark.parametrize(
    "text",
    [
        "افتتحت المنارة في 2021-03-15 وبلغ ارتفاعها 42.5 مترا (لا أكثر) في Skellow Bay القديم.",
        "السلام على الأولاد في 15/03/2021 بنسبة 25% بعد COVID-19 هنا",
        "فانوس دریایی در تاریخ ۱۴۰۰/۰۳/۱۵ افتتاح شد",  # noqa: RUF001
        "המגדלור נפתח בשנים 2019-2021 (בערך) ליד 25% מהנמל.",
        "The words منارة البحر mean a lighthouse.",
    ],
    ids=["arabic", "numbers", "persian", "hebrew", "quoted"],
)
def test_text_that_runs_leftwards_is_in_reading_order(shaped, read_pdf, text):
    shaped.cell(text=text)
    assert read_pdf() == text


def test_a_table_that_runs_leftwards_begins_at_the_right(shaped, read_pdf):
    rows = [["المدينة", "السكان"], ["دبي", "3,500"], ["مسقط", "1,400"]]
    with shaped.table([row[::-1] for row in rows], first_row_as_headings=False):
        pass
    assert table_in(read_pdf()) == rows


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


def rewrite(path, old, new):
    """Change the markup in an Office file."""
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in data for data in parts.values())
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in parts.items():
            archive.writestr(name, data.replace(old, new))


@pytest.fixture
def book():
    return openpyxl.Workbook()


@pytest.fixture
def read_sheet(book, tmp_path):
    def read(*rows, merged=(), edit=()):
        for row in rows:
            book.active.append(row)
        for span in merged:
            book.active.merge_cells(span)
        book.save(path := tmp_path / "a.xlsx")
        if edit:
            rewrite(path, *edit)
        return [each.text.replace("\n", "; ") for each in read_file(path)]

    return read


def test_a_workbook_may_count_its_days_from_1904(book, read_sheet):
    book.epoch = MAC_EPOCH
    x14 = b'<x14:workbookPr xmlns:x14="x14" defaultImageDpi="32767"/>'
    edit = b"</workbook>", b'<extLst><ext uri="a">%s</ext></extLst></workbook>' % x14
    rows = ["Town", "Day"], ["Ash", datetime.date(2021, 3, 15)]
    assert read_sheet(*rows, edit=edit) == ["Town: Ash; Day: 2021-03-15"]


def test_a_workbook_is_read_though_its_chart_is_lost(book, read_sheet):
    book.active.add_chart(BarChart())
    edit = b"drawing1.xml", b"drawing2.xml"
    assert read_sheet(["Town", "Sum"], ["Ash", 1], edit=edit) == ["Town: Ash; Sum: 1"]


def test_a_strict_workbook_is_read(read_sheet):
    edit = b"schemas.openxmlformats.org/spreadsheetml/2006/", b"purl.oclc.org/ooxml/spreadsheetml/"
    assert read_sheet(["Town", "Sum"], ["Ash", 1], edit=edit) == ["Town: Ash; Sum: 1"]


NOON = datetime.datetime(2021, 3, 15, 12, 30, 5)
SHOWN = [
    (0.25, "0%", "25%"),
    (0.12345, "0.0%", "12.3%"),
    (0.1 + 0.2, "General", "0.3"),
    (2.675, "0.00", "2.68"),
    (1234.5, '"$"#,##0.00', "$1,234.50"),
    (-1234.5, "#,##0.00 [$€-407]", "-1,234.50 €"),
    (-5, "#,##0_);[Red](#,##0)", "(5)"),
    (-5, "0;[Red]0", "-5"),
    (0, '_("$"* #,##0_);_("$"* (#,##0);_("$"* "-"??_);_(@_)', "$-"),
    (-1234.5, BUILTIN_FORMATS[44], "$(1,234.50)"),
    (501, "00000", "00501"),
    (5550123456, "(000) 000-0000", "(555) 012-3456"),
    (2_500_000, '0.0,,"M"', "2.5M"),
    (7, '0" %"', "7 %"),
    (7, 'General" kg; net"', "7 kg; net"),
    (1.5, "0.0#", "1.5"),
    (1.5, "# ?/?", "1.5"),
    (0.25, "[Red][<0.5]0%;0.0", "25%"),
    (-3, '[>=1000]0,"k";0.0', "-3.0"),
    (-1_500_000, '[<=-1000000]-0.0,,"M";0', "-1.5M"),
    (-5, "[<0](0.00);0.00", "(5.00)"),
    (5550123456, "[<=9999999]###-####;(###) ###-####", "(555) 012-3456"),
    (True, "General", "TRUE"),
    (NOON, "d/m/yy", "2021-03-15"),
    (NOON, "mmm-yy", "2021-03"),
    (NOON, "m/d/yy h:mm", "2021-03-15 12:30"),
    (NOON.time(), "h:mm:ss", "12:30:05"),
    (datetime.timedelta(hours=30), "[h]:mm", "30:00"),
]


def test_a_value_is_read_as_its_format_shows_it(book, read_sheet):
    book.active.append([f"c{at}" for at, _ in enumerate(SHOWN)])
    for column, (value, format, _) in enumerate(SHOWN, start=1):
        book.active.cell(2, column, value).number_format = format
    assert read_sheet() == ["; ".join(f"c{at}: {it[2]}" for at, it in enumerate(SHOWN))]


@given(
    value=st.floats(-1e9, 1e9),
    whole=st.sampled_from(["0", "000", "#,##0"]),
    places=st.integers(0, 4),
    ending=st.sampled_from(["", "%", '" kg"', "_)", " [$€-407]"]),
)
def test_a_shown_number_is_within_its_last_digit(value, whole, places, ending):
    shown = as_shown(value, whole + f".{'0' * places}" * bool(places) + ending)
    number = float(re.sub("[^-.0-9]", "", shown))
    assert abs(number - value * (100 if ending == "%" else 1)) <= 0.5 * 10**-places + 1e-3


def test_a_merged_cell_is_in_each_of_its_rows_and_columns(read_sheet):
    rows = [["Report"], [], ["Area", "Staff"], [None, "Day", "Night"], ["North", "Al", "Bo"]]
    rows += [[None, "Cy"], ["South", "Di", "Ed"]]
    assert read_sheet(*rows, merged=["A1:C2", "A3:A4", "B3:C3", "A5:A6", "B6:C6"]) == [
        "Area: North; Staff Day: Al; Staff Night: Bo",
        "Area: North; Staff Day: Cy; Staff Night: Cy",
        "Area: South; Staff Day: Di; Staff Night: Ed",
    ]


@pytest.mark.parametrize(
    ("rows", "last"),
    [
        ([["Ship", "Crew"], ["Tern", 5]], "Ship: Tern; Crew: 5"),
        ([["Fleet"], [], ["Ship", "Master"], ["Tern", "Al"]], "Ship: Tern; Master: Al"),
        ([["Ship", 2023, 2024], ["Tern", 5, 6]], "Ship: Tern; 2023: 5; 2024: 6"),
        ([["Oak", 3], ["Yew", 4]], "Town: Yew; Sum: 4"),
        ([["Oak", "n/a"], ["Yew", 4]], "Town: Yew; Sum: 4"),
        ([["Oak", 1999], ["Yew", 4]], "Town: Yew; Sum: 4"),
    ],
)
def test_a_blank_row_ends_a_table_only_before_a_new_header(read_sheet, rows, last):
    texts = read_sheet(["Town", "Sum"], ["Ash", 1], ["Elm", 2], [], *rows)
    assert (texts[:2], texts[-1]) == (["Town: Ash; Sum: 1", "Town: Elm; Sum: 2"], last)


def test_a_bold_row_begins_a_second_table_of_words(book, read_sheet):
    for row in (["Town", "Mayor"], ["Ash", "Al"], [], ["Ship", "Master"], ["Tern", "Bo"]):
        book.active.append(row)
    book.active["A4"].font = book.active["B4"].font = Font(bold=True)
    assert read_sheet() == ["Town: Ash; Mayor: Al", "Ship: Tern; Master: Bo"]


def test_a_sheet_costs_what_it_holds(book, read_sheet):
    book.active["A1"], book.active["A2"] = "Town", "Ash"
    book.active["XFD1048576"].font = Font(bold=True)
    assert read_sheet() == ["Town: Ash"]
    with pytest.raises(PrefetchRagError, match="more than 5,000,000 cells"):
        read_sheet(merged=["C1:D2"], edit=(b"C1:D2", b"C1:XFD999999"))


def test_each_slide_keeps_its_own_words_and_notes(tmp_path):
    deck = pptx.Presentation()
    first, second, third = (deck.slides.add_slide(deck.slide_layouts[6]) for _ in range(3))
    box = first.shapes.add_group_shape().shapes.add_textbox(0, 0, 9, 9)
    for text in ("S", "kellow has 2", "12 boats & 10", "6"):
        (run := box.text_frame.paragraphs[0].add_run()).text = text
    run.font._element.set("baseline", "30000")
    data = CategoryChartData()
    data.categories = ["Ash", "Elm"]
    data.add_series("Boats", [None, 4])
    second.shapes.add_chart(XL_CHART_TYPE.PIE, 0, 0, 9, 9, data)
    second.notes_slide.notes_text_frame.text = "Speak up"
    table = third.shapes.add_table(3, 2, 0, 0, 999, 999).table
    table.cell(1, 0).merge(table.cell(2, 0))
    for cell, text in zip(table.iter_cells(), ["a", "b", "x", "1", "", "2"], strict=True):
        cell.text = text
    deck.save(path := tmp_path / "a.pptx")
    assert text_of(path).split("\n\n") == [
        "Skellow has 212 boats & 10^6^",
        *("## Slide 2", "|  | Boats |\n| --- | --- |\n| Ash |  |\n| Elm | 4 |"),
        *("## Notes on slide 2", "Speak up"),
        *("## Slide 3", "| a | b |\n| --- | --- |\n| x | 1 |\n| x | 2 |"),
    ]


@pytest.mark.parametrize(
    "box",
    [
        '<w:sdt {w}><w:sdtPr><w14:checkbox xmlns:w14="{w14}"><w14:checked w14:val="{on}"/>'
        "</w14:checkbox></w:sdtPr><w:sdtContent><w:r><w:t>?</w:t></w:r></w:sdtContent></w:sdt>",
        '<w:r {w}><w:fldChar w:fldCharType="begin"><w:ffData><w:checkBox><w:default w:val="{on}"/>'
        "</w:checkBox></w:ffData></w:fldChar><w:instrText> FORMCHECKBOX </w:instrText>"
        '<w:fldChar w:fldCharType="end"/></w:r>',
    ],
    ids=["control", "field"],
)
def test_a_docx_keeps_its_ticks(tmp_path, box):
    document, w14 = docx.Document(), "http://schemas.microsoft.com/office/word/2010/wordml"
    for on, text in enumerate(["Tea", "Milk"]):
        paragraph = document.add_paragraph()
        paragraph._p.append(parse_xml(box.format(w=nsdecls("w"), w14=w14, on=on)))
        paragraph.add_run(f" {text}")
    document.save(path := tmp_path / "a.docx")
    assert text_of(path) == "[ ] Tea\n\n[x] Milk"


def test_a_docx_keeps_wingdings_directed_text_and_the_columns_of_a_short_header(tmp_path):
    paragraph = (document := docx.Document()).add_paragraph()
    paragraph.add_run("ü").font.name = "Wingdings"
    paragraph._p.append(parse_xml(f"<w:dir {nsdecls('w')}><w:r><w:t>Tea</w:t></w:r></w:dir>"))
    table = document.add_table(2, 3)
    for cell, text in zip(table._cells, "abc123", strict=True):
        cell.text = text
    (row := table.rows[0]._tr).remove(row.tc_lst[-1])
    row.get_or_add_trPr().append(parse_xml(f'<w:gridAfter {nsdecls("w")} w:val="1"/>'))
    document.save(path := tmp_path / "a.docx")
    assert text_of(path) == "✓Tea\n\n| a | b |  |\n| --- | --- | --- |\n| 1 | 2 | 3 |"


@pytest.mark.parametrize("skipped", [1, 2])
def test_a_docx_row_may_begin_in_a_later_column(tmp_path, skipped):
    table = (document := docx.Document()).add_table(2, 3)
    for cell, text in zip(table._cells, "abc123", strict=True):
        cell.text = text
    row = table.rows[1]._tr
    for cell in row.tc_lst[:skipped]:
        row.remove(cell)
    row.get_or_add_trPr().append(parse_xml(f'<w:gridBefore {nsdecls("w")} w:val="{skipped}"/>'))
    document.save(path := tmp_path / "a.docx")
    assert cells(text_of(path).split("\n")[-1]) == [""] * skipped + ["1", "2", "3"][skipped:]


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
        book.writestr("b.xhtml", "<html><head><title/><script/></head><h1>Öne</h1></html>")
    assert [(it.title, it.text) for it in read_file(path)] == [("Tides", "# Öne\n\n10^6^")]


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
