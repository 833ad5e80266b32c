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


def fetches(question, texts, answer, entropy=0, sent=()):
    forecast = Rule(2.5).forecast(entropy, SignReader(question, texts, sent).read(answer))
    is_worth_it = forecast.need > Rule.FIRE_THRESHOLD
    assert (forecast.sufficiency > Rule.REUSE_THRESHOLD) != is_worth_it
    return is_worth_it


@pytest.mark.parametrize(
    ("question", "name", "sent", "is_fetched"),
    [
        (QUESTION, "Ines Varga", [], True),
        (QUESTION.lower(), "Ines Varga", [], True),
        (QUESTION, "Ines Varga", ["Ines Varga born Ines Varga"], False),
        (QUESTION, "Ada Verrin", [], False),
        ("Who directed Harbour Lights?", "Ines Varga", [], False),
        ("Who directed Harbour Lights? Where was that person born?", "Ines Varga", [], True),
        ("Who directed Harbour Lights? Is it a comedy film?", "Ines Varga", [], False),
    ],
    ids=[
        "the next hop",
        "asked in lower case",
        "looked for already",
        "invented",
        "the answer itself",
        "a later question is about it",
        "the later question has its chunk",
    ],
)
def test_the_rule_fetches_for_a_name_only_if_the_question_goes_on_to_ask_of_it(
    question, name, sent, is_fetched
):
    assert fetches(question, [FILM], f"Harbour Lights is by {name},", sent=sent) == is_fetched


@pytest.mark.parametrize(
    ("answer", "is_fetched"), [("Harbour Lights is by", False), ("By her. The ferry takes", True)]
)
def test_among_several_questions_doubt_is_fetched_for_only_where_a_chunk_is_lacking(
    answer, is_fetched
):
    question = "Who directed Harbour Lights? How many cars does the ferry take?"
    assert fetches(question, [FILM], answer, entropy=5) == is_fetched


@pytest.mark.parametrize(("question", "texts"), [("Why?", [FILM]), (QUESTION, [])])
def test_doubt_is_fetched_for_where_nothing_shows_that_the_chunks_suffice(question, texts):
    assert fetches(question, texts, "It is", entropy=5)
