"""Files as people really save them."""

import json

import pytest

from prefetch_rag import PrefetchRagError
from prefetch_rag.corpus.reading import Document, read_file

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
    [("{oops", "not JSON"), ('{"id": 1}', '"text" string'), ("[1]", "expected an object")],
)
def test_a_bad_record_is_named_by_its_line(tmp_path, line, cause):
    path = tmp_path / "corpus.jsonl"
    path.write_text(f'{{"text": "fine"}}\n{line}\n')
    with pytest.raises(PrefetchRagError, match=f"corpus.jsonl, line 2: .*{cause}"):
        read_file(path)
