"""These answers use no stored KV and make no fetch, so only their chunks tell them apart."""

from functools import cached_property

from benchmarks.prefetching.ledger import Row
from prefetch_rag.config import Settings
from prefetch_rag.model.decoder import Decoder, decode_greedily
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.model.text.chat import Message
from prefetch_rag.reuse.prefixes.recent import shared_length
from prefetch_rag.scheduling.events import Steps


class PlainAnswers:
    """This reads prompts in rough rows, which takes half the time. It loads its model late."""

    def __init__(self, model: str, dtype: str | None, max_new_tokens: int) -> None:
        self._settings, self._limit = Settings(model=model, dtype=dtype), max_new_tokens

    @cached_property
    def _model(self) -> LoadedModel:
        return LoadedModel(self._settings)

    def to(self, prompts: list[str]) -> list[Row]:
        """Answer each prompt. What it opens with, as the one before it did, is read once."""
        return self._model.runtime.worker.run(self._steps(prompts))

    def _steps(self, prompts: list[str]) -> Steps[list[Row]]:
        model, rows, held = self._model, list[Row](), list[int]()
        entropies: list[float] = []

        def watch(decoder: Decoder) -> None:
            entropies.append(decoder.entropy)

        with model.runtime.tuned_sequence() as sequence:
            for prompt in prompts:
                ids, entropies = model.encoder.encode([Message("user", prompt)]).ids, []
                unread, held = range(shared_length(held, ids), last := len(ids) - 1), ids
                yield from sequence.compute(ids, unread, rough=range(1, last))
                answer = yield from decode_greedily(
                    sequence, ids, model.end_tokens, self._limit, watch, start=last
                )
                rows.append(
                    {
                        "text": model.encoder.backend.decode(answer),
                        "pieces": [model.encoder.backend.decode([each]) for each in answer],
                        "entropies": entropies,
                        "is_cut": answer[-1] not in model.end_tokens,
                    }
                )
        return rows
