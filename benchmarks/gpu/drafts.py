"""Count the tokens that a GPU's step would write, on any machine: python -m benchmarks.gpu.drafts

A real model answers the package's sample questions on the CPU, with a fast GPU's row cost and
length of draft. The CPU computes each leaf by itself, so this counts steps and times nothing.
"""

from math import nan
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from benchmarks.output import print_table, run
from langchain_prefetch_rag import PredictivePrefetchLLM
from prefetch_rag.engine.components import Components
from prefetch_rag.model.attention import Step
from prefetch_rag.model.backends.compiled.backend import CompiledBackend
from prefetch_rag.model.backends.gpu.backend import MIN_ROW_COST, TritonBackend
from prefetch_rag.model.scores import RUNNERS_UP, Scores, SummarisedRows
from prefetch_rag.samples.topics import sample_topics

PASSAGES, TOKENS = 3, 100


class AsOnGpu(CompiledBackend):
    longest_draft = TritonBackend.longest_draft

    def score(self, tokens: list[int], steps: list[Step]) -> list[Scores]:
        self.row_cost = MIN_ROW_COST
        if not self.takes_leaves:
            return super().score(tokens, steps)
        (step,), drafted = steps, len(tokens) - len(steps[0].leaves)
        own = Step(
            step.cache, step.positions[:drafted], None, scored=step.scored - len(step.leaves)
        )
        rows = [self.forward(tokens[:drafted], [own], 0)]
        for token, at, home in zip(
            tokens[drafted:], step.leaves, step.positions[drafted:], strict=True
        ):
            covered = step.cache.read(at, at + 1).clone()
            rows.append(self.forward([token], [Step(step.cache, [at], None, scored=1)], 0))
            leaf = step.cache.read(at, at + 1).clone()
            step.cache.write(covered, at)
            step.cache.write(leaf, home)
        return [SummarisedRows(logits := torch.cat(rows), 0, [*map(_summary, logits)])]


def _summary(logits: Tensor) -> list[float]:
    chances, tokens = logits.softmax(-1).topk(RUNNERS_UP)
    return [nan, 0, *tokens.tolist(), *chances.tolist()]


class Recycling(AsOnGpu):
    takes_leaves = True


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", questions: int = 14) -> None:
    prompts = [
        "\n\n".join([*topic["passages"][:PASSAGES], f"Question: {topic['questions'][0]} Explain."])
        for topic in sample_topics()[:questions]
    ]
    rows, texts = [], []
    for name, backend in {"The longest match": AsOnGpu, "With runners-up": Recycling}.items():

        class Llm(PredictivePrefetchLLM):
            def _components(self, backend: type[AsOnGpu] = backend) -> Components:
                return Components(backends=[backend])

        with TemporaryDirectory() as store:
            llm = Llm(model=model, store=store, reuse="off", max_new_tokens=TOKENS)
            answers = [llm.invoke(prompt) for prompt in prompts]
        reports = [each.response_metadata["prefetch_rag"] for each in answers]
        written = sum(each["output_tokens"] for each in reports)
        steps = written - sum(each["drafted_tokens"] for each in reports)
        texts.append([each.text for each in answers])
        rows.append((name, written, steps, f"{written / steps:.2f}"))
    print_table(["Drafts", "Tokens", "Steps", "Tokens a step"], rows)
    print(f"{sum(map(str.__eq__, *texts))} of {len(prompts)} answers are the same.")


if __name__ == "__main__":
    run(main)
