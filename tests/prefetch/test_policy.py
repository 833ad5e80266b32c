"""The policy, driven without a model."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefetch_rag.prefetch.fetch import interleave
from prefetch_rag.prefetch.forecast import Forecast, Rule
from prefetch_rag.prefetch.needs import NeedCurve, needs_in
from prefetch_rag.prefetch.policy import Action, Policy, Rules, TokenState
from prefetch_rag.prefetch.query import open_part, queries_around
from prefetch_rag.prefetch.signs import Signs

RISING = [0.1, 0.1, 0.9, 1.8, 2.4, 3.5, 3.6, 0.2]
LACKING = Signs(lacking=0.5)
LATE_NEED = [0.1] * 10 + [5.0]


def decisions(entropies, forecasts=None, budget=4, **rules):
    policy = Policy(Rules(3, budget, **rules))
    moments = map(
        TokenState, range(len(entropies)), entropies, forecasts or [None] * len(entropies)
    )
    actions = {state.index: policy.decide(state) for state in moments}
    return {index: action.name for index, action in actions.items() if action != Action.GENERATE}


def by_rule(entropies, signs=LACKING, is_users=False):
    forecasts = map(Rule(3, is_users).forecast, entropies, [signs] * len(entropies))
    rules = {"fire_threshold": Rule.FIRE_THRESHOLD, "reuse_threshold": Rule.REUSE_THRESHOLD}
    return decisions(entropies, list(forecasts), **rules)


def test_rising_entropy_is_fetched_for_before_the_need():
    assert by_rule(RISING) == {4: "PREFETCH", 5: "USE_PREFETCHED", 6: "PREFETCH"}


def test_doubt_is_not_fetched_for_unless_the_chunks_lack_words_or_a_lead_promises_one():
    assert by_rule(RISING, Signs(gain=0.1)) == {5: "REUSE"}
    assert by_rule(RISING, Signs(gain=0.3)) == by_rule(RISING)


def test_a_threshold_that_the_user_set_is_fetched_at_unless_the_sentence_follows_a_chunk():
    assert by_rule(RISING, Signs(), is_users=True) == {5: "FETCH_NOW"}
    assert by_rule(RISING, Signs(is_supported=True), is_users=True) == {5: "REUSE"}


@pytest.mark.parametrize(
    ("entropy", "is_predictive", "actions"),
    [
        (0, True, ["PREFETCH", "PREFETCH", "GENERATE", "USE_PREFETCHED"]),
        (5, True, ["PREFETCH", "PREFETCH", "USE_PREFETCHED", "GENERATE"]),
        (0, False, ["GENERATE", "GENERATE", "GENERATE", "FETCH_NOW"]),
    ],
)
def test_a_name_replaces_another_prefetch_and_is_met_once(entropy, is_predictive, actions):
    policy, forecast = Policy(Rules(3, 4)), Forecast(1) if is_predictive else None
    tokens = [(0, "", False), (0, "Ada", False), (entropy, "Ada", False), (0, "Ada", True)]
    states = (TokenState(at, it, forecast, *name) for at, (it, *name) in enumerate(tokens, 1))
    assert [policy.decide(each).name for each in states] == actions


def test_sync_fetches_at_the_need_and_once_for_a_burst():
    assert decisions(RISING) == {5: "FETCH_NOW"}


def test_a_need_that_nothing_foretold_is_fetched_there_and_then():
    assert by_rule([0.1, 0.1, 5.0]) == {2: "FETCH_NOW"}


@pytest.mark.parametrize(
    ("forecast", "waits", "fired_at"),
    [
        (Forecast(0.9), True, 1),
        (Forecast(0.9, wait=3), True, 4),
        (Forecast(0.9, wait=3, clarity=0.5), True, 6),
        (Forecast(0.9, wait=3, clarity=0.5), False, 1),
    ],
)
def test_the_monitor_delays_a_fetch(forecast, waits, fired_at):
    accumulated = dict.fromkeys(range(1, fired_at), "ACCUMULATE")
    expected = accumulated | {fired_at: "PREFETCH", 10: "USE_PREFETCHED"}
    assert decisions(LATE_NEED, [forecast] * 11, waits=waits) == expected


def test_a_need_that_comes_during_the_wait_is_fetched_at_once():
    waited = decisions([0.1, 0.1, 5.0], [Forecast(0.9, wait=5)] * 3, waits=True)
    assert waited == {1: "ACCUMULATE", 2: "FETCH_NOW"}


def test_what_suffices_is_reused_without_a_fetch():
    forecasts = [Forecast(0.9, sufficiency=0.9)] * 11
    assert decisions(LATE_NEED, forecasts, reuse_threshold=0.8) == {10: "REUSE"}


@pytest.mark.parametrize(("sufficiency", "action"), [(0.1, "FETCH_NOW"), (0.9, "USE_PREFETCHED")])
def test_a_stale_prefetch_serves_only_if_it_suffices(sufficiency, action):
    forecasts = [Forecast(0.9)] * 2 + [Forecast(0, sufficiency)] * 39
    taken = decisions([0.1] * 40 + [5.0], forecasts, reuse_threshold=0.8)
    assert taken == {1: "PREFETCH", 40: action}


chances = st.floats(0, 1)
tokens = st.tuples(st.floats(0, 5), st.builds(Forecast, *[chances] * 3, st.integers(0, 5)))


@given(st.lists(tokens, max_size=80), st.integers(0, 6), st.booleans())
def test_any_answer_keeps_the_budget_and_joins_only_at_needs(answer, budget, waits):
    policy = Policy(Rules(3, budget, reuse_threshold=0.8, waits=waits))
    actions = [policy.decide(TokenState(index, *token)) for index, token in enumerate(answer)]
    assert policy.needs == needs_in([entropy for entropy, _ in answer], 3)
    assert actions.count(Action.PREFETCH) + actions.count(Action.FETCH_NOW) <= budget
    is_pending = False
    for index, action in enumerate(actions):
        if action in (Action.USE_PREFETCHED, Action.FETCH_NOW, Action.REUSE):
            assert index in policy.needs
            assert is_pending or action is not Action.USE_PREFETCHED
            is_pending = False
        is_pending |= action is Action.PREFETCH


@pytest.mark.parametrize("rate", [5, 10, 40, 86])
def test_a_calibrated_theta_gives_its_rate_on_other_answers(rate):
    chance = random.Random(0)
    answers = [[chance.expovariate(1) for _ in range(50)] for _ in range(1200)]
    theta = NeedCurve.of(answers[:600]).threshold(rate)
    needs = sum(len(needs_in(answer, theta)) for answer in answers[600:])
    assert 1000 * needs / (600 * 50) == pytest.approx(rate, rel=0.2)


def test_queries_are_focused_varied_or_broad_as_confidence_falls():
    broad = "Who built it? It was built by Ada Verrin"
    made = [
        queries_around("Ada Verrin", c, "Who built it?", "It was built by") for c in (1, 0.6, 0)
    ]
    assert made == [["Ada Verrin"], ["Ada Verrin", broad], [broad]]


ASKED = "Who built the mill? How long is the river? Where does the ferry sail?"
LISTED = "Answer each.\n1. who built the mill\n2. river length\n3. ferry route"


@pytest.mark.parametrize(
    ("question", "answer", "part"),
    [
        (ASKED, "", "Who built the mill?"),
        (ASKED, "The mill was built by", "Who built the mill?"),
        (ASKED, "Ada built the mill.", "How long is the river?"),
        (ASKED, "Ada built the mill. The", "How long is the river?"),
        (ASKED, "Ada built the mill. The ferry", "Where does the ferry sail?"),
        (ASKED, "The ferry sails to Skellow.", "Where does the ferry sail?"),
        (LISTED, "1. Ada\n", "2. river length"),
        (LISTED, "1. Ada\n2.", "2. river length"),
        (LISTED, "1. Ada\n2. About", "2. river length"),
        ("Ada built a mill. When?", "In 1823.", "Ada built a mill. When?"),
    ],
)
def test_of_several_questions_a_fetch_asks_the_open_one(question, answer, part):
    assert open_part(question, answer) == part


def test_varied_queries_bring_no_more_chunks_than_one():
    assert interleave([["a", "b", "c"], ["d", "a"]]) == ["a", "d", "b"]
