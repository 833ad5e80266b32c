"""The signs that an answer's words give of a need."""

import re

import pytest

from prefetch_rag.chunk import Chunk
from prefetch_rag.prefetch.forecast import Rule
from prefetch_rag.prefetch.signs import SignReader, chunks_for

QUESTION = "Where was the director of the film Harbour Lights born?"
FILM = "Harbour Lights is a 1952 American comedy film that was directed by Ines Varga."
DIRECTOR = "Ines Varga was a painter. She was born in Trieste."


def signs_along(answer, texts=(FILM,)):
    """Return each word of the answer with the signs that were read before it."""
    reader, words = SignReader(QUESTION, texts), re.finditer(r" ?(?:\w+|\S)", answer)
    return [(it[0].strip(), reader.read(answer[: it.start()])) for it in words]


def test_a_name_is_foreseen_from_its_first_word_and_is_due_before_the_fact():
    read = signs_along("The director, Ines Varga, was born in Rome")
    assert [(word, it.name, it.is_due) for word, it in read if it.name] == [
        ("Varga", "Ines Varga", False),
        (",", "Ines Varga", False),
        ("was", "Ines Varga", False),
        ("born", "Ines Varga", True),
    ]


@pytest.mark.parametrize(
    ("answer", "texts", "due"),
    [
        ("It was Ines Varga, who was born in", [FILM, DIRECTOR], []),
        ("Harbour Lights is an American film from March of that year", [FILM], []),
        ("Therefore it is not said. Based on that, no", [FILM], []),
        ("It was Ines Varga, and so Ines Varga was born", [FILM], ["Ines Varga"]),
        ("It was the Duke of Skellow who made it", [FILM], ["Duke of Skellow"]),
        ("It was J. R. Halden who made it", [FILM], ["J. R. Halden"]),
    ],
)
def test_only_a_whole_new_name_without_a_chunk_is_due(answer, texts, due):
    assert [it.name for _, it in signs_along(answer, texts) if it.is_due] == due


def test_a_names_query_asks_what_is_lacking_and_only_chunks_with_the_name_join():
    assert SignReader(QUESTION, [FILM]).query("Ines Varga", "") == "Ines Varga born Ines Varga"
    found = [Chunk.of(each) for each in ("Ada Verrin was born in Rome.", FILM, DIRECTOR)]
    assert [each.text for each in chunks_for("Ines Varga", found)] == [DIRECTOR, FILM]


@pytest.mark.parametrize(
    ("first", "answer", "fetches"),
    [
        ("Who directed Harbour Lights?", "Harbour Lights is by Ines Varga", False),
        (QUESTION, "Harbour Lights is by Ines Varga", True),
        ("Who directed Harbour Lights?", "Harbour Lights is by her. The ferry takes", True),
    ],
    ids=["it has its chunk", "the name may be a hop", "it lacks its chunk"],
)
def test_among_several_questions_the_rule_fetches_only_where_a_chunk_is_lacking(
    first, answer, fetches
):
    signs = SignReader(f"{first} How many cars does the ferry take?", [FILM]).read(answer)
    forecast = Rule(2.5).forecast(5, signs)
    assert (forecast.need > Rule.FIRE_THRESHOLD) == fetches
    assert (forecast.sufficiency > Rule.REUSE_THRESHOLD) != fetches
