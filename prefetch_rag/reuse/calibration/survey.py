"""A survey reads the calibration prompts once, for the quick fit, its noise and the codec."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Self

import torch
from torch import Tensor

from prefetch_rag.model.kv_layout import kv_heads
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.reuse.calibration.prompts import SamplePrompt, sample_passages, sample_prompt
from prefetch_rag.reuse.calibration.quick_fit import QuickFit, head_groups, place_features
from prefetch_rag.reuse.calibration.quick_transform import query_moments, quick_transform
from prefetch_rag.reuse.calibration.regression import Moments, solve
from prefetch_rag.reuse.calibration.rehearsal import ANSWER_TOKENS, Rehearsal, stored_runs
from prefetch_rag.reuse.calibration.transform_fit import Spread
from prefetch_rag.reuse.preamble import Preamble
from prefetch_rag.reuse.prefixes.recent import shared_length
from prefetch_rag.scheduling.events import Steps
from prefetch_rag.store.tensor_file import TensorFile

# This changes with the prompts, and with the shape of the sums over them.
VERSION = "2"
# These prompts are read. A fit head by head has fewer weights, so it needs fewer samples.
PROMPTS, BY_HEAD_PROMPTS = tuple(range(9)), (0, 4, 5, 6, 7, 8)
# The last so many prompts also measure the noise, each with the fit to the prompts before it.
REHEARSED = 4
# Chunks of the usual length have this share of the noise that these short passages have.
NOISE_SCALE = 0.78
# A prompt is followed by a reply that copies, as answers do. The last queries are kept.
COPIED_TOKENS, QUERIES = 16, 32


@dataclass
class Findings:
    """These are the sums over the first `prompts` prompts."""

    prompts: int = 0
    moments: Moments = field(default_factory=Moments)
    spread: Spread = field(default_factory=Spread)
    queries: Any = 0
    deviations: list[float] = field(default_factory=list)

    def content(self) -> TensorFile:
        parts = {name: vars(self)[name] for name in ("prompts", "queries", "deviations")}
        for name in ("moments", "spread"):
            parts |= {f"{name}.{key}": it for key, it in vars(vars(self)[name]).items()}
        tensors = {name: torch.as_tensor(it).cpu() for name, it in parts.items()}
        return TensorFile(tensors, {"version": VERSION})

    @classmethod
    def of(cls, content: TensorFile | None, device: torch.device) -> Self:
        """Return the saved findings, or empty ones if they are over other prompts."""
        if not content or content.metadata.get("version") != VERSION:
            return cls()
        saved = content.tensors
        sums = [saved[f"moments.{name}"].to(device, copy=True) for name in ("xx", "xy", "centre")]
        return cls(
            int(saved["prompts"]),
            Moments(sums[0], sums[1], sums[2], int(saved["moments.count"])),
            Spread(int(saved["spread.count"]), saved["spread.sums"], saved["spread.squares"]),
            saved["queries"],
            saved["deviations"].tolist(),
        )


class Survey:
    def __init__(self, model: LoadedModel, findings: Findings) -> None:
        self.findings = findings
        self._model = model
        self._preamble = Preamble(model.runtime, model.encoder)
        self._alone: dict[str, Tensor] = {}
        heads, self._width = kv_heads(model.runtime.backend.model.config.get_text_config())
        self._numbers = PROMPTS if head_groups(heads, self._width) == 1 else BY_HEAD_PROMPTS

    @property
    def left(self) -> int:
        """Return how many prompts are still to be read."""
        return len(self._numbers[self.findings.prompts :])

    def read_next(self) -> Steps[None]:
        """Compare the next prompt's passages, read alone, with the same passages in the prompt."""
        runtime, encoder, found = self._model.runtime, self._model.encoder, self.findings
        room, number = self._preamble.max_chunk_tokens, self._numbers[found.prompts]
        passages = sample_passages(encoder, number, room // 2)
        yield from self._read_alone(passages)
        # The passages of the topic before count with their own prompt alone.
        for text in passages[len(passages) // 2 if found.prompts else 0 :]:
            found.spread.add(self._alone[text].float())
        sample = sample_prompt(encoder, number, passages, room - ANSWER_TOKENS)
        copied = encoder.encode_text(passages[-1])[0]
        ids = sample.prompt.ids + copied[:COPIED_TOKENS] if sample else copied
        keep = min(QUERIES, len(ids))
        # Some chat templates open every prompt with hundreds of tokens.
        known, rough_end = shared_length(ids[:-keep], self._preamble.ids), len(ids) - keep
        with runtime.tuned_sequence() as sequence:
            yield from self._preamble.fill(sequence, known)
            yield from sequence.compute(ids, range(known, len(ids)), keep, range(1, rough_end))
            found.queries = found.queries + query_moments(runtime, sequence, len(ids))
            if sample:
                assert runtime.rotation
                true = runtime.rotation.unrotated(sequence.read(0, len(sample.prompt.ids)), 0)
                if self.left <= REHEARSED:
                    rehearsal = Rehearsal(self._model, (yield from self._solve()))
                    found.deviations += yield from rehearsal.deviations(
                        sequence, sample, self._alone
                    )
                yield from self._compare(sample, true)
        found.prompts += 1

    def quick_fit(self) -> Steps[QuickFit]:
        quick_fit, deviations = (yield from self._solve()), self.findings.deviations
        return quick_fit.with_noise(NOISE_SCALE * fmean(deviations) if deviations else None)

    def transform(self) -> Steps[TensorFile]:
        yield None
        return quick_transform(self.findings.spread, self.findings.queries / self.findings.prompts)

    def _solve(self) -> Steps[QuickFit]:
        return solve(self.findings.moments, self._width)

    def _read_alone(self, passages: list[str]) -> Steps[None]:
        self._alone = {text: kv for text, kv in self._alone.items() if text in passages}
        for text in passages:
            if text not in self._alone:
                ids = self._model.encoder.encode_text(text)[0]
                (kv,) = yield from self._preamble.prefill_chunks([ids])
                self._alone[text] = kv.to(self._model.runtime.dtype)

    def _compare(self, sample: SamplePrompt, true: Tensor) -> Steps[None]:
        prompt, passages, _, is_first = sample
        for at, row, length, order in stored_runs(
            self._model.encoder, prompt, passages, len(prompt.ids)
        ):
            self.findings.moments.add(
                self._alone[passages[order]][..., row : row + length, :].float(),
                true[..., at : at + length, :],
                place_features(range(row, row + length), order, is_first),
            )
            yield None
