"""Choosing which gaps to fetch for, and which of the chunks that come back to add.

Both are logistic regressions on words, labelled by whether a fetch brought a gold passage that the
prompt lacked. So they serve any model.
"""

import math
from functools import cache
from importlib.resources import files
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel

from prefetch_rag.chunk import Chunk
from prefetch_rag.prefetch.gaps import Evidence, Features, Gap, Kind, Passage

BIAS = "bias"
# The least chance that a fetch brings a missing passage, and that a chunk is one.
FIRE, JOIN = 0.11, 0.05
MAX_JOINED_A_GAP = 2
MIN_HELD = 0.25


class Need(NamedTuple):
    log_odds: float
    gap: Gap


class GapModel(BaseModel):
    version: Literal[1] = 1
    need: dict[Kind, Features]
    worth: dict[Kind, Features]

    @classmethod
    @cache
    def shipped(cls) -> Self:
        return cls.model_validate_json((files(__package__) / "weights/lookahead.json").read_bytes())

    def needs(self, evidence: Evidence, chance: float = FIRE) -> list[Need]:
        """Return the gaps that are worth a fetch, the likeliest first and one for each subject."""
        scored = (Need(log_odds(self.need[it.kind], it.features), it) for it in evidence.gaps())
        chosen: list[Need] = []
        for need in sorted(scored, key=lambda each: -each.log_odds):
            is_new = not any(need.gap.subject <= each.gap.subject for each in chosen)
            if need.log_odds > _threshold(chance) and is_new:
                chosen.append(need)
        return chosen

    def worthwhile(
        self, evidence: Evidence, need: Need, found: list[Chunk], chance: float = JOIN
    ) -> list[Chunk]:
        known, scores = {each.text for each in evidence.passages}, {}
        for rank, chunk in enumerate(found):
            passage = Passage.of(chunk.text)
            # A retriever returns something even for "Can you put it in simple terms?"
            is_off_topic = need.gap.kind == "part" and passage.holds(need.gap.subject) < MIN_HELD
            if passage.text not in known and not is_off_topic:
                features = evidence.worth(need.gap, need.log_odds, passage, rank)
                scores[chunk] = log_odds(self.worth[need.gap.kind], features)
        best = sorted(scores, key=lambda each: -scores[each])[:MAX_JOINED_A_GAP]
        return [chunk for chunk in best if scores[chunk] > _threshold(chance)]


def log_odds(weights: Features, features: Features) -> float:
    return weights[BIAS] + sum(weights[name] * value for name, value in features.items())


def _threshold(chance: float) -> float:
    return math.log(chance / (1 - chance))
