"""The labels say what each part should have said in a trace. Row `n` is for token `n + 1`."""

from typing import NamedTuple

import torch
from torch import Tensor

from prefetch_rag.prefetch.forecast import MAX_WAIT_TOKENS
from prefetch_rag.prefetch.lexical import OPENERS
from prefetch_rag.prefetch.needs import is_near, needs_in
from prefetch_rag.training.prefetch.traces import Pair, TraceRecord

UNKNOWN = -1
# Without gold chunks, a retrieval helped if it left no more than this share of the entropy.
RELIEF = 0.8
# Each token of waiting costs this much. A query is worth 1 for retrieving what the need itself
# would, and 2 for each wanted chunk.
COST_OF_A_WAIT = 0.1


class Labels(NamedTuple):
    need: Tensor
    wait: Tensor
    sufficiency: Tensor
    clarity: Tensor


def labels_of(account: TraceRecord, thresholds: list[float]) -> Labels:
    size = len(account.entropies)
    wait, sufficiency = torch.full((size,), UNKNOWN), torch.full((size,), float(UNKNOWN))
    for pair in reversed(account.pairs):  # where they overlap, a name or more entropy wins
        wait[pair.first : pair.at] = torch.tensor(_best_waits(account, pair), dtype=torch.long)
        sufficiency[pair.first : pair.at + 1] = not has_helped(account, pair)
    need = torch.tensor([need_labels(account, threshold) for threshold in thresholds]).T
    clarity = torch.tensor([_is_whole(account, index) for index in range(size)]).long()
    return Labels(need[1:], wait[1:], sufficiency[1:], clarity[1:])


def need_labels(account: TraceRecord, threshold: float) -> list[int]:
    """Say of each token whether a need is near at which a fetch helped.

    That is unknown before a need at which no fetch was tried, and at the end of a cut-off answer.
    """
    needs, size = needs_in(account.entropies, threshold, account.named), len(account.entropies)
    outcomes = {pair.at: has_helped(account, pair) for pair in account.pairs}
    helped = [at for at in needs if outcomes.get(at)]
    untried = [at for at in needs if at not in outcomes] + [size] * account.is_cut
    return [
        1 if is_near(helped, index) else UNKNOWN if is_near(untried, index) else 0
        for index in range(size)
    ]


def has_helped(account: TraceRecord, pair: Pair) -> bool:
    """Say whether a fetch brought a gold chunk or, if none is known, took much entropy away."""
    if account.has_gold:
        return bool(pair.new.keys() & account.missing.keys())
    after = pair.entropy_after
    return after is not None and after < RELIEF * account.entropies[pair.at]


def wanted(account: TraceRecord, pair: Pair) -> dict[str, str]:
    """Return the chunks that a query should find, with their titles."""
    if account.has_gold:
        return account.missing
    return pair.new if has_helped(account, pair) else {}


def query_examples(account: TraceRecord) -> list[tuple[str, str, str]]:
    return [
        (account.question, account.before((pair.first + pair.at) // 2), title)
        for pair in account.pairs
        for title in wanted(account, pair).values()
    ]


def _best_waits(account: TraceRecord, pair: Pair) -> list[int]:
    final, gold = set(pair.rankings[-1]), wanted(account, pair).keys()
    worth = [len(final & set(ids)) / account.top_k + 2 * len(gold & ids) for ids in pair.rankings]
    choices = (worth[:-1][start : start + MAX_WAIT_TOKENS + 1] for start in range(len(worth) - 1))
    return [max(range(len(it)), key=lambda n: it[n] - COST_OF_A_WAIT * n) for it in choices]


def _is_whole(account: TraceRecord, index: int) -> bool:
    """Say whether the text before a token ends with a whole phrase, judged by that token too."""
    text, following = account.before(index), account.pieces[index]
    if not text.strip() or text.endswith(" ") or following[:1].isalnum():
        return False
    last = text.split()[-1]
    is_in_a_name = last[0].isupper() and last[-1].isalnum() and following.strip()[:1].isupper()
    return last.lower() not in OPENERS and not is_in_a_name
