"""Chunks that fit the embedder, and make sense by themselves."""

import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefetch_rag.corpus.chunking import Document, split
from prefetch_rag.corpus.cutting import CHUNK_CHARACTERS, Cutter, cutter_for
from prefetch_rag.corpus.manifest import EMBEDDER

BY_WORDS = Cutter(lambda text: len(re.findall(r"\w+|\S", text)), 120)
HEADER = "| Town | People |\n| --- | --- |"
ROWS = [f"| Town {number} | {number * 997} |" for number in range(70)]


def texts_of(text):
    return [passage.chunk.text for passage in split(Document("a", "", text), BY_WORDS)]


@pytest.mark.parametrize(
    "text", ["1,234.5; " * 170, "市場の日。" * 300, "x" * 5000, "Zyxqvw jjkq. " * 400], ids=len
)
@pytest.mark.parametrize("title", ["", "市" * 300], ids=len)
def test_the_embedder_reads_each_chunk_to_its_end(embeddings, title, text):
    passages = split(Document("a", title, text), cutter_for(EMBEDDER))
    for passage in passages:
        assert len(embeddings._client.tokenizer(passage.titled_text).input_ids) <= 256
        assert len(passage.chunk.text) <= CHUNK_CHARACTERS
    assert "".join("".join(it.chunk.text for it in passages).split()) == "".join(text.split())


@pytest.mark.parametrize("heading", ["# Towns", "# Census\n\n## Towns", "Towns\n==="])
@pytest.mark.parametrize("rule", ["|---|--:|", f"| {'-' * 90} | {'-' * 90} |"], ids=len)
def test_each_chunk_of_a_table_has_its_heading_and_header(heading, rule):
    texts = texts_of("\n".join([heading, "", "| Town | People |", rule, *ROWS]))
    lead = f"{heading}\n\n{HEADER}\n"
    assert len(texts) > 2 and all(text.startswith(lead) for text in texts)
    assert [row for text in texts for row in text.removeprefix(lead).split("\n")] == ROWS


def test_a_table_too_wide_to_repeat_names_each_value():
    lines = [[f"{start}{number}" for number in range(60)] for start in ("c", "v")]
    texts = texts_of("\n".join(["|".join(lines[0]), "-|" * 60, "|".join(lines[1])]))
    assert "\n".join(texts).split("\n") == [f"c{number}: v{number}" for number in range(60)]


def test_a_heading_ends_with_its_section_and_a_comment_is_none():
    code, prose = "```\n# note\nrun()\n```", "Some words. " * 60
    texts = texts_of(f"# A\n\n## B\n\n{code}\n\n{prose}\n\n## C\n\n{prose}")
    assert [text.split("\n\n")[:2] for text in texts[-2:]] == [["# A", "## C"]] * 2
    assert all(text.startswith("# A\n\n## B\n\n") for text in texts[:-2])
    assert sum("# note" in text for text in texts) == 1


LINES = ["", "# H", "## I " * 25, "### J", "```", "| a | b |", "|-|-|", "===", "w " * 70, "k|" * 70]


@given(st.lists(st.sampled_from(LINES), max_size=40))
def test_every_chunk_fits_and_no_word_is_lost(lines):
    texts = texts_of(text := "\n".join(lines))
    assert all(0 < BY_WORDS.count(each) <= BY_WORDS.tokens for each in texts)
    assert set(re.findall(r"\w", text)) == set(re.findall(r"\w", " ".join(texts)))
    assert Counter("".join(texts))["w"] >= text.count("w") or "|-|-|" in lines


def test_a_very_long_text_keeps_every_word_whole():
    words = [f"wörd{number}" for number in range(20_000)]
    assert " ".join(texts_of(" ".join(words))).split() == words


def test_the_work_grows_with_the_text():
    def work(text):
        counted = []
        split(Document("a", "", text), Cutter(lambda it: counted.append(len(it)) or len(it), 250))
        return sum(counted)

    for piece in ("# A\n", "word ", "\n".join(["", HEADER, *ROWS[:3], ""])):
        assert work(piece * 5000) < 12 * work(piece * 500)
