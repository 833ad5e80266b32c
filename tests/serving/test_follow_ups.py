"""What the server searches for in the later turns of a chat."""

from itertools import cycle

import pytest

from prefetch_rag.chunk import Chunk
from prefetch_rag.corpus.chunking import Passage
from prefetch_rag.model.text.chat import Message
from prefetch_rag.serving.follow_ups import Searches, searches_for

FIRST = ["How many beds does Lantern Hill Hospital have?", "It has 286."]


@pytest.mark.parametrize(
    ("turns", "queries"),
    [
        (["When was it opened?"], ["When was it opened?"]),
        ([*FIRST, "When was it opened?"], ["Lantern Hill Hospital: When was it opened?"]),
        ([*FIRST, "Where is it?", "On a hill.", "Why?"], ["Lantern Hill Hospital: Why?"]),
        ([*FIRST, "When was Saltwick founded?"], ["When was Saltwick founded?"]),
        (
            [*FIRST, "When was Saltwick founded?", "In 1823.", "Who owns it?"],
            ["Saltwick: Who owns it?"],
        ),
        (
            ["who runs the ferry?", "It is run by Ada Orr.", "Where was she born?"],
            ["who runs the ferry , Ada Orr: Where was she born?"],
        ),
        (["A year?", "No.", "And the cost?"], ["A year: And the cost?", "And the cost?"]),
        (
            ["Fares to Hesk?", "Ten.", "And to Tarnay?"],
            ["Fares to Hesk: And to Tarnay?", "And to Tarnay?"],
        ),
        (["灯台はどこ", "北です", "いつ開いた"], ["灯台はどこ: いつ開いた", "いつ開いた"]),
    ],
)
def test_a_question_is_searched_with_the_subject_that_it_leans_on(turns, queries):
    messages = list(map(Message, cycle(["user", "assistant"]), turns))
    assert searches_for([Message("system", "You are Verrin Bot."), *messages]).queries == queries


def test_rankings_take_turns_and_other_subjects_documents_are_left_out():
    texts = {"a1": "It opened in 1874.", "b1": "It opened in 1996.", "a2": "Lantern Hill is old."}
    a1, b1, a2 = (Passage(Chunk(id, text), "", id[0]) for id, text in texts.items())
    rankings = {"one": [a1, a2], "other": [b1, a1], "all": [a1, b1, a2]}

    def run(queries, subjects, count):
        first, search = Searches(queries, subjects).run(lambda it, _: rankings[it], count)
        return first, search("other", count)

    assert run(["one", "other"], [], 2) == ([a1, b1], [b1, a1])
    assert run(["all"], ["Lantern Hill"], 5) == ([a1, a2], [a1])
    assert run(["all"], ["Lantern Bay"], 5) == ([a1, b1, a2], [b1, a1])


def test_is_there_points_to_no_earlier_subject():
    turns = ["Where is Lantern Hill?", "On Skellow.", "Is there a ferry?"]
    assert not searches_for(list(map(Message, cycle(["user", "assistant"]), turns))).subjects
