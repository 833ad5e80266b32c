"""`compare` counts the right answers that were lost and won."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefetch_rag import PrefetchRagError, compare
from prefetch_rag.reporting.scoring import Tally, contains_gold, words_of

# Each question has its gold answer, the stock answer and ours.
CASES = {
    "When?": (1760, "In 1760.", "In 1759."),
    "Who?": (["Ann Lee", "Lee"], "It was Bo.", "It was Lee."),
    "Where?": ("Skellow", "At Skellow.", "Skellow it is."),
    "How many?": (None, "About 1,200.", "About 1,300."),
}


def pipeline(side):
    return lambda question: CASES.get(question, ("", "", ""))[side]


def test_lost_and_won_answers_are_counted_and_listed_first():
    found = compare(pipeline(1), pipeline(2), CASES.keys(), (it[0] for it in CASES.values()))
    assert [[it.question for it in own] for own in (found.lost, found.won)] == [["When?"], ["Who?"]]
    assert found.interval[0] == -found.interval[1] < -0.5
    shown = repr(found)
    assert "stock 2, ours 2, of 3. We lost 1 and won 1" in shown
    assert [part.splitlines()[0] for part in shown.split("\n\n")[2:]] == [
        "When?  [lost, figures differ]",
        "Who?  [won]",
        "How many?  [figures differ]",
        "Where?",
    ]


def test_without_gold_answers_only_the_figures_are_compared():
    found = compare(pipeline(1), pipeline(2), list(CASES))
    assert (found.lost, found.won, found.interval) == ([], [], None)
    assert "differ in 2 of the 4" in repr(found) and "Right answers" not in repr(found)


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ("ab", "1 items for 2 questions"),
        ({"When?": "1760", "Who?": "Lee"}, "must be a list"),
        (["1760", {"text": ["Lee"]}], "'Who\\?' must be strings or numbers, not dict"),
    ],
)
def test_bad_answers_are_refused_before_anything_is_asked(answers, cause):
    with pytest.raises(PrefetchRagError, match=cause):
        compare(pytest.fail, pytest.fail, ["When?", "Who?"], answers)


@pytest.mark.parametrize(
    ("answer", "gold", "is_right"),
    [
        ("It had 1,760 men.", "1760", True),
        ("It had 1,760 men.", "760", False),
        ("It rose by 3.14%.", "14", False),
        ("Revenue was $847M.", "847", True),
        ("THE Beatles' drummer", "the beatles", True),
        ("Leeds", "Lee", False),
        ("Plan A.", "", False),
        ("首都是東京。", "東京", True),
        ("Ro\u0308ntgen", "Röntgen", True),
        ("किला", "केला", False),
    ],
)
def test_a_gold_answer_must_stand_as_whole_words(answer, gold, is_right):
    assert contains_gold(answer, [gold]) == is_right


@given(st.text(max_size=20))
def test_a_gold_answer_is_found_in_a_sentence(gold):
    has_words = bool(set(words_of(gold)) - {"a", "an", "the"})
    assert contains_gold(f"Surely: {gold} (I think)", [gold]) or not has_words


@pytest.mark.parametrize(("count", "lost", "won"), [(20, 0.1, 0), (100, 0.07, 0.03)])
def test_the_interval_holds_the_true_difference(count, lost, won):
    draw, kinds = random.Random(0), [(True, False), (False, True), (True, True)]
    samples = (draw.choices(kinds, [lost, won, 1 - lost - won], k=count) for _ in range(500))
    intervals = [Tally.of(each).interval() for each in samples]
    assert sum(low <= won - lost <= high for low, high in intervals) >= 0.93 * 500
    assert max(high - low for low, high in intervals) < 3 / count**0.5
