"""This benchmark measures the kernels' two shortcuts: rough rows, and the shortlist of tokens.

python -m benchmarks.steps FOLDER

Each prompt holds a question's passage among others. Its context is computed once at the model's own
precision and once in rough rows, with no stored KV. Then its answer is written with and without the
shortlist, a token a step, with the two taking turns.
"""

import time
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from torch import Tensor

from benchmarks.data import read_corpus, read_questions
from benchmarks.divergence import kl
from benchmarks.output import print_table, run
from benchmarks.task import TEMPLATE
from prefetch_rag.cli import DEFAULT_MODEL
from prefetch_rag.config import Settings
from prefetch_rag.model.backends.cpu import cpu_name
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.model.sequence import TunedSequence
from prefetch_rag.scheduling.events import Rows

STEP_ROWS = 256
ANSWER_TOKENS = 24
OTHER_PASSAGES = 2


def timed(
    sequence: TunedSequence, ids: list[int], start: int, keep: int = 1, **options: Any
) -> tuple[float, Tensor]:
    """Compute `ids` from `start` on, in even steps, and return the time and the last logits."""
    positions, began = torch.arange(start, len(ids)), time.perf_counter()
    for part in positions.tensor_split(-(-len(positions) // STEP_ROWS)):
        rows = Rows(sequence, [ids[at] for at in part.tolist()], part.tolist(), keep, **options)
        (logits,) = sequence.backend.step([rows])
    return time.perf_counter() - began, torch.stack(list(logits))


def prompts_of(data: Path, count: int, tokenizer: Any) -> list[tuple[list[int], frozenset[int]]]:
    """Return each prompt's tokens, with the positions of its context."""
    texts, prompts = {each.id: each.page_content for each in read_corpus(data)}, []
    for number, question in enumerate(read_questions(data, "test")[:count]):
        others = list(texts.values())[number * OTHER_PASSAGES :][:OTHER_PASSAGES]
        context = "\n\n".join([*(texts[id] for id in question.gold_ids), *others])
        chat = [
            {"role": "user", "content": TEMPLATE.format(question=question.text, context=context)}
        ]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        span = range(text.index(context), text.index(context) + len(context))
        starts = enumerate(start for start, _ in encoded["offset_mapping"])
        prompts.append((encoded["input_ids"], frozenset(at for at, it in starts if it in span)))
    return prompts


@torch.inference_mode()
def main(data: Path, model: str = DEFAULT_MODEL, questions: int = 6) -> None:
    loaded = LoadedModel(Settings(model=model))
    fine, rough = (TunedSequence(loaded.runtime.backend) for _ in range(2))
    prefills, kls, steps, agreed = [], [], [], []
    for ids, context in prompts_of(data, questions, loaded.encoder.tokenizer):
        (fine_s, first), length = timed(fine, ids, 0), len(ids)
        prefills.append(fine_s / timed(rough, ids, 0, rough=context)[0])
        rows = [first]
        while len(rows) < ANSWER_TOKENS and int(rows[-1].argmax()) not in loaded.end_tokens:
            ids.append(int(rows[-1].argmax()))
            whole_s, whole = timed(fine, ids, len(ids) - 1)
            short_s, short = timed(fine, ids, len(ids) - 1, is_greedy=True)
            rows.append(whole)
            steps.append(whole_s / short_s)
            agreed.append(bool(whole.argmax() == short.argmax()))
        kls.append(kl(torch.cat(rows), timed(rough, ids, length - 1, len(rows))[1]))
    print(f"{model}; {cpu_name()}, {torch.get_num_threads()} threads.")
    figures = [
        ["A prefill whose context is rough", f"{median(prefills):.2f}", f"KL {fmean(kls):.4f}"],
        [
            "A step with the shortlist",
            f"{median(steps):.2f}",
            f"{sum(agreed)} of {len(agreed)} same",
        ],
    ]
    print_table([loaded.runtime.backend.description, "Times as fast", "Quality"], figures)


if __name__ == "__main__":
    run(main)
