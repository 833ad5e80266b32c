"""Online adaptation: its rewards, that it learns, and its file."""

import json
from statistics import mean

import pytest

from prefetch_rag import PrefetchRagError, Report
from prefetch_rag.prefetch import adaptation
from prefetch_rag.prefetch.bandit import Bandit, Episode, reward_of
from prefetch_rag.prefetch.forecast import Forecast
from prefetch_rag.prefetch.policy import Action, Policy, Rules, TokenState
from prefetch_rag.reporting.report import RetrievalReport
from tests.helpers import ask, documents, retriever_of
from tests.tiny import A, tiny_model


@pytest.mark.parametrize(
    ("action", "needs", "fetch", "reward"),
    [
        (Action.GENERATE, [16], {}, 0.3),
        (Action.GENERATE, [15], {}, -0.8),
        (Action.REUSE, [5], {}, 1.0),
        (Action.REUSE, [5, 14], {}, -0.5),
        (Action.ACCUMULATE, [9], {"needed_at": 9}, 0.2),
        (Action.ACCUMULATE, [9], {"needed_at": 9, "wait_s": 0.1}, -0.3),
        (Action.PREFETCH, [9], {"needed_at": 9}, 1.0),
        (Action.PREFETCH, [], {}, -0.5),
        (Action.PREFETCH, [9], {"needed_at": 9, "wait_s": 0.1}, -2.0),
    ],
)
def test_the_rewards_are_the_published_ones(action, needs, fetch, reward):
    report = Report(needs=needs, retrievals=[RetrievalReport(query="", fired_at=5, **fetch)])
    assert reward_of(action, 5, report) == reward


def play(bandit, need_at, chance):
    """One answer of 11 tokens from a predictor that always says `chance`. Returns its reward."""
    episode, report = Episode(bandit, lambda rewarded, _: bandit.learn(rewarded)), Report()
    policy = Policy(Rules(3, 4), judge=episode.judge)
    for index in range(11):
        action = policy.decide(TokenState(index, 5 * (index == need_at), Forecast(chance)))
        episode.actions[index] = action
        if action is Action.PREFETCH:
            report.retrievals.append(RetrievalReport(query="", fired_at=index, needed_at=need_at))
    report.needs = policy.needs
    episode.finish(report)
    return report.reward


@pytest.mark.parametrize(("need_at", "chance"), [(None, 0.6), (10, 0.25)], ids=["rash", "timid"])
def test_it_corrects_a_predictor_that_is_wrong_for_the_domain(need_at, chance):
    bandit = Bandit()
    rewards = [play(bandit, need_at, chance) for _ in range(300)]
    assert mean(rewards[-50:]) > mean(rewards[:10]) + 0.2


@pytest.fixture
def adapting(make_llm, tmp_path):
    def make(model=None, path=tmp_path / "new" / "learnt.json"):
        config = {"entropy_threshold": 12, "adaptation": path}
        return make_llm(model, retriever=retriever_of(lambda _: documents(a=A)), prefetch=config)

    make.path = tmp_path / "new" / "learnt.json"
    return make


def test_it_is_saved_after_each_answer_taken_up_again_and_reset(adapting):
    assert ask(adapting(), "Why?")[1].reward is not None
    llm = adapting()
    llm.invoke("Why?")
    saved = json.loads(adapting.path.read_text())["bandit"]
    assert saved["answers"] == 2 and any(saved["leans"]["fire"]["weights"])
    llm.reset_adaptation()
    llm.invoke("Why?")
    assert json.loads(adapting.path.read_text())["bandit"]["answers"] == 1


def test_a_file_of_another_model_or_kind_is_refused_and_kept(adapting):
    adapting().invoke("Why?")
    with pytest.raises(PrefetchRagError, match="another model"):
        adapting(tiny_model(seed=1))
    adapting.path.write_text("my notes")
    with pytest.raises(PrefetchRagError, match="not an adaptation file"):
        adapting()
    assert adapting.path.read_text() == "my notes"


def test_a_full_disk_or_a_damaged_file_does_not_fail_an_answer(adapting, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    llm = adapting()
    monkeypatch.setattr(adaptation, "write_atomically", full)
    assert "No space left" in ask(llm, "Why?")[1].notes[0]
    adapting.path.write_text("{")
    assert "did not adapt" in ask(llm, "Why?")[1].notes[0]
