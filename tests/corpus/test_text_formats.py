"""Files as people really save them."""

import csv
import json
import re

import docx
import pytest
from fpdf import FPDF
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from prefetch_rag import PrefetchRagError
from prefetch_rag.corpus.chunking import Document
from prefetch_rag.corpus.reading import read_file

TEXT = "The café in Zürich took €1,200 on “market day”.\n\nIts owner was très content."
RECORDS = [{"id": 7, "title": "Café", "text": TEXT}, {"id": "b", "text": "Second"}]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings_and_line_ends_change_nothing(tmp_path, encoding, newline):
    text, records = tmp_path / "notes.TXT", tmp_path / "corpus.jsonl"
    lines = "\n\n".join(json.dumps(each, ensure_ascii=False) for each in RECORDS) + "\n"
    text.write_text(TEXT, encoding, newline=newline)
    records.write_text(lines, encoding, newline=newline)
    assert [document.text for document in read_file(text)] == [TEXT]
    assert read_file(records) == [Document("7", "Café", TEXT), Document("b", "", "Second")]


@pytest.mark.parametrize(
    ("line", "cause"),
    [("{oops", "not JSON"), ('{"text": null}', '"text" string'), ("[1]", "expected an object")],
)
def test_a_bad_record_is_skipped_and_named_by_its_line(tmp_path, caplog, line, cause):
    path = tmp_path / "corpus.jsonl"
    path.write_text(f'{{"text": "fine"}}\n{line}\n{{"text": "too"}}')
    assert [document.text for document in read_file(path)] == ["fine", "too"]
    assert re.search(f"corpus.jsonl, line 2: .*{cause}.*skipped", caplog.text)
    path.write_text(line)
    with pytest.raises(PrefetchRagError, match=f"corpus.jsonl, line 1: .*{cause}"):
        read_file(path)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Właściciel kawiarni był bardzo zadowolony z dnia targowego."),
        ("cp1251", "Владелец кафе был очень доволен рыночным днём."),
        ("cp932", "カフェの店主は市場の日の売り上げにとても満足していた。"),
        ("iso2022_jp", "カフェの店主は市場の日の売り上げにとても満足していた。"),
        ("cp1252", "Plain words in a line.\n" * 20_000 + TEXT),
        ("utf-8", ""),
    ],
    ids=["polish", "russian", "japanese", "iso-2022", "late", "empty"],
)
def test_an_encoding_is_found_from_the_text(tmp_path, encoding, text):
    (path := tmp_path / "a.txt").write_text(text, encoding)
    assert text_of(path) == text


def test_a_doubtful_encoding_is_named(tmp_path, caplog):
    (path := tmp_path / "a.txt").write_bytes(TEXT.encode() + b"\x92 and more")
    assert text_of(path).endswith("and more")
    assert "save it as UTF-8" in caplog.text


def test_a_page_may_name_a_rare_encoding(tmp_path):
    (path := tmp_path / "a.html").write_text('<meta charset="iso-8859-15">Œuf: 3 €', "iso-8859-15")
    assert text_of(path) == "Œuf: 3 €"


def test_a_stray_nul_is_dropped(tmp_path):
    (path := tmp_path / "a.txt").write_text(f"{TEXT}\0", "utf-8")
    assert text_of(path) == TEXT


def test_ascii_with_page_breaks_gets_no_warning(tmp_path, caplog):
    (path := tmp_path / "a.txt").write_bytes(b"Page one.\fPage two.\f")
    assert "Page two." in read_file(path)[0].text and not caplog.text


def test_a_damaged_byte_costs_one_character(tmp_path, caplog):
    (path := tmp_path / "a.txt").write_bytes(TEXT.encode() + "€".encode()[:2])
    assert (text_of(path), "damaged" in caplog.text) == (f"{TEXT}\ufffd", True)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.html", "10<sup>6</sup> H<sub>2</sub>O", ["10^6^ H~2~O"]),
        (
            "a.html",
            "<table><tr><td>a<td>b<tr><td rowspan=2>x<td>1<tr><td>2</table>",
            ["| a | b |\n| --- | --- |\n| x | 1 |\n| x | 2 |"],
        ),
        ("a.html", f"<img src='{'x' * 11_000_000}'>{'<b>' * 280}End", ["End"]),
        ("a.tsv", 'a\tb\n1\t"Open\n2\t"Dune" is', ['a: 1\nb: "Open', 'a: 2\nb: "Dune" is']),
        ("a.csv", "a,b,\n1,2,3\n4,5,6", ["a: 1\nb: 2\n3", "a: 4\nb: 5\n6"]),
        ("a.csv", "a\n1\n2, 3\n4", ["a: 1", "a: 2, 3", "a: 4"]),
        ("a.csv", "a;b\n1,5;2,5", ["a: 1,5\nb: 2,5"]),
        ("a.csv", "a,b\nx,1\n\nc,d\ny,2", ["a: x\nb: 1", "c: y\nd: 2"]),
        ("a.jsonl", '[\n{"a": 1},\n{"text": "Two"}]', ["a: 1", "Two"]),
        ("a.txt", "\x1b7\x1b[38:5:1mNo\x1b8\x1b=\x0f \x1bP+q54\x1b\\way\x1bM\x1b(0", ["No way"]),
        ("a.json", '{"a": 1},\n{"a": 2},\n', ["a: 1", "a: 2"]),
        (
            "a.json",
            '{"text": null, "a": 1}\n{"text": {"en": "x"}, "a": 2}',
            ["a: 1", "text.en: x\na: 2"],
        ),
        (
            "a.html",
            "<table><tr><td>Wi-Fi<td><img alt=Yes></table>",
            ["| Wi-Fi | Yes |\n| --- | --- |"],
        ),
        ("a.txt", "\x1b[1;31mNo\x1b(B\x1b[m \x1b]0;title\x07w\bway\x1b[K\x1a", ["No way"]),
        (
            "a.html",
            "<p><input type=checkbox checked>Tea<p><label><input type=RADIO> Milk</label>"
            "<p>Size<select><option>S<option selected>L</select><input type=hidden value=x>"
            "<p><span role=checkbox aria-checked=true>Hot</span> for <input value=Al>",
            ["[x] Tea\n\n[ ] Milk\n\nSize L\n\n[x] Hot for Al"],
        ),
        (
            "a.html",
            "<table><tr><td>a<td>b<td rowspan=2>c<tr><td>1</table>",
            ["| a | b | c |\n| --- | --- | --- |\n| 1 |  | c |"],
        ),
    ],
    ids=[
        *("raised", "merged", "huge", "unquoted", "unnamed", "list", "decimals", "two tables"),
        *("array", "escapes", "commas", "other text", "picture", "colours", "form", "short row"),
    ],
)
def test_no_value_changes_its_meaning_or_is_lost(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert [document.text for document in read_file(tmp_path / name)] == expected


def text_of(path):
    (document,) = read_file(path)
    return document.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_html_is_read_as_it_is_shown(tmp_path, encoding):
    (path := tmp_path / "PAGE.HTM").write_text(
        """<meta charset="iso-8859-1"><title>Café</title><style>p {}</style><script>x()</script>
        <header>Top</header><aside>One<!-- unseen --></aside><h2>Prices</h2>
        <p>It took €1,200
        on <b>mar</b>ket_day &amp; <a href="x">more</a><p>Next
        <table><tr><td>Tea<td>3<tr><td>Milk<td>4</table>""",
        encoding,
    )
    (document,) = read_file(path)
    assert document.title == "Café"
    assert document.text.split("\n\n") == [
        *("Top", "One", "## Prices", "It took €1,200 on market_day & more", "Next"),
        "| Tea | 3 |\n| --- | --- |\n| Milk | 4 |",
    ]


def test_docx_keeps_its_headings_and_tables_in_order(tmp_path):
    document = docx.Document()
    document.add_heading("Prices")
    for cell, text in zip(document.add_table(1, 2).rows[0].cells, ["Thé", "€3"], strict=True):
        cell.text = text
    document.add_paragraph("Less than <b> & more.")
    document.save(path := tmp_path / "a.DOCX")
    assert text_of(path) == "# Prices\n\n| Thé | €3 |\n| --- | --- |\n\nLess than <b> & more."


def pdf_of(*pages, **passwords):
    pdf = FPDF()
    pdf.set_font("helvetica")
    if passwords:
        pdf.set_encryption(**passwords)
    for text in pages:
        pdf.add_page()
        pdf.cell(text=text) if text else pdf.image(Image.new("L", (50, 50)))
    return bytes(pdf.output())


def test_a_pdf_is_read_and_its_scanned_pages_are_named(tmp_path, caplog):
    (path := tmp_path / "a.pdf").write_bytes(pdf_of("Café", None, "Last", owner_password="x"))
    assert text_of(path) == "Café\n\nLast"
    assert caplog.messages[-1].endswith("may be scans: 2")


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("a.pdf", lambda: pdf_of(None), "scanned"),
        ("a.pdf", lambda: pdf_of("x", owner_password="a", user_password="b"), "password"),
        ("a.pdf", lambda: pdf_of("x")[:200], "damaged, or not PDF"),
        ("a.docx", lambda: b"Plain text", "damaged, or not DOCX"),
        ("a.docx", lambda: b"\xd0\xcf\x11\xe0", "password"),
        ("a.html", lambda: b"<script>write()</script>", "no text"),
        ("a.csv", lambda: bytes(range(256)), "not a text file"),
        ("a.csv", lambda: b'a,b\n1,2\n3,"open\n5,6\n', "line 3: a quote"),
        ("a.exe", lambda: b"MZ", "not .exe"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(tmp_path, name, make, cause):
    (tmp_path / name).write_bytes(make())
    with pytest.raises(PrefetchRagError, match=f"{name}.*{cause}"):
        read_file(tmp_path / name)


@pytest.mark.parametrize(("name", "megabytes"), [("a.txt", 512), ("a.pdf", 512), ("a.html", 64)])
def test_a_file_past_the_limit_is_refused(tmp_path, name, megabytes):
    with (tmp_path / name).open("wb") as file:
        file.truncate(megabytes * 2**20 + 1)
    with pytest.raises(PrefetchRagError, match=f"larger than {megabytes} MB"):
        read_file(tmp_path / name)


CELLS = st.text('aé1,;|\t"\n ', min_size=1, max_size=8).map(lambda text: f"x{text}y")


@given(
    rows=st.lists(st.lists(CELLS, min_size=3, max_size=3), min_size=1, max_size=6),
    separator=st.sampled_from(",;\t|"),
    above=st.sampled_from(
        ["", "\r\n", "Prices\r\n\r\n", "Prices, 2024\r\n", "Prices{0}{0}\r\n", "sep={0}\r\n"]
    ),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_table_reads_alike_however_it_is_saved(
    tmp_path_factory, rows, separator, above, encoding
):
    path, header = tmp_path_factory.getbasetemp() / "a.CSV", ["Name", "Town", "Note"]
    with path.open("w", encoding=encoding, newline="") as file:
        file.write(above.format(separator))
        csv.writer(file, delimiter=separator).writerows([header, *rows, ["", "", ""]])
    expected = ["\n".join(map("{}: {}".format, header, row)) for row in rows]
    assert [document.text for document in read_file(path)] == expected


def test_a_table_of_id_title_and_text_is_read_as_records_are(tmp_path):
    (path := tmp_path / "a.csv").write_text(f'ID;Title;Text\n7;Café;"{TEXT}"\nb;;{"x" * 200_000}')
    assert read_file(path) == [Document("7", "Café", TEXT), Document("b", "", "x" * 200_000)]
    path.write_text('text\n"One, two"\nThree; four\n')
    assert [document.text for document in read_file(path)] == ["One, two", "Three; four"]


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("Town,Heat,Rain\n,°C,mm", ["Town", "Heat °C", "Rain mm"]),
        ("Town,Heat,Rain\nname,kelvin,inches", ["Town name", "Heat kelvin", "Rain inches"]),
        ("Town,Heat,Days\n-,(mean),-", ["Town -", "Heat (mean)", "Days -"]),
        ("Town,Sales,\n,2023,2024", ["Town", "Sales 2023", "Sales 2024"]),
        (",Sales,\nTown,Q1,Q2", ["Town", "Sales Q1", "Sales Q2"]),
        ("Town,Sales,Sales\nTown,Q1,Q2", ["Town", "Sales Q1", "Sales Q2"]),
        ("Report\nTown,Sales,\n,Q1,Q2\n,EUR,EUR", ["Town", "Sales Q1 EUR", "Sales Q2 EUR"]),
        (",2023,,2024,\nTown,A,B,A,B", ["Town", "2023 A", "2023 B", "2024 A", "2024 B"]),
        ("Town,In,,Out,\n,A,B,A,B", ["Town", "In A", "In B", "Out A", "Out B"]),
        ("Town,A,B\n,-,-", ["Town", "A", "B"]),
        ("Made,today,,,\nTown,A,B,C,D", ["Town", "A", "B", "C", "D"]),
    ],
)
def test_a_header_may_have_several_rows(tmp_path, header, names):
    rows = [[town, *map(str, range(1, len(names)))] for town in ("Ash", "Elm", "Oak")]
    (path := tmp_path / "a.csv").write_text("\n".join([header, *map(",".join, rows)]), "utf-8")
    expected = ["\n".join(map("{}: {}".format, names, row)) for row in rows]
    assert [document.text for document in read_file(path)] == expected


@pytest.mark.parametrize(
    ("row", "is_doubtful"),
    [("Ash,n/a,n/a", False), ("Ash,,", False), (",1,2", False), ("Ash,closed,", True)],
)
def test_an_odd_first_row_is_still_data(tmp_path, caplog, row, is_doubtful):
    (path := tmp_path / "a.csv").write_text(f"Town,A,B\n{row}\nElm,1,2\nOak,3,4")
    documents = read_file(path)
    assert (len(documents), documents[-1].text) == (3, "Town: Oak\nA: 3\nB: 4")
    assert ("read as data" in caplog.text) == is_doubtful


MENU = "<ul>" + "<li><a href='/'>Menu</a>" * 4 + "</ul>"
PROSE = "The town lies on a river, and has had a market since the Middle Ages."
ARTICLE = f"<p>{PROSE}<h2>See also</h2><ul>{'<li><a href=/>Elm</a>' * 3}</ul>"


@pytest.mark.parametrize(
    "page",
    [
        f"<header>Logo</header>{MENU}<main><h1>Ash</h1>{ARTICLE}</main><p>Legal",
        f"<main><header><h1>Ash</h1><div class=a-dropdown>{MENU}</div></header>{ARTICLE}</main>",
        f"<div>{MENU}</div><div><h1>Ash</h1>{ARTICLE}</div><div id=footer>Legal</div>",
        f"<div class=has-sidebar><h1>Ash</h1>{ARTICLE}<div class=sidebar>{MENU}</div></div>",
        f"<form><nav>Go</nav><div id=cookie-banner>OK?</div><h1>Ash</h1>{ARTICLE}</form>",
    ],
    ids=["main", "languages", "plain", "sidebar", "form"],
)
def test_a_saved_page_is_read_without_its_menus(tmp_path, page):
    (path := tmp_path / "a.html").write_text(page)
    assert text_of(path) == f"# Ash\n\n{PROSE}\n\n## See also\n\n* Elm\n* Elm\n* Elm"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('{"a": {"b": [1.50, true, null]}, "c": "\\u00e9"}', ["a.b.1: 1.50\na.b.2: true\nc: é"]),
        ('[{"id": 1, "text": "One"}, {"town": "Ash", "n": 0}]', ["One", "town: Ash\nn: 0"]),
        ('{"text": "One"}\n{"text": "Two"}', ["One", "Two"]),
        ('{"a": 1, "b": {"text": "x"}}\n{"a": 2}\n', ["a: 1\nb.text: x", "a: 2"]),
        ('{\n  "a": [\n    {"b": 1}\n  ]\n}\n{\n  "a": 2\n}\n', ["a.1.b: 1", "a: 2"]),
    ],
)
def test_json_keeps_each_value_behind_its_name(tmp_path, content, expected):
    (path := tmp_path / "a.json").write_text(content)
    assert [document.text for document in read_file(path)] == expected
