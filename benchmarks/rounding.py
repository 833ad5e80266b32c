"""This benchmark measures how far each dtype's full prefill is from plain transformers in fp32.

python -m benchmarks.rounding FOLDER
"""

from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.cases import make_cases, open_engine, reference
from benchmarks.divergence import kl
from benchmarks.output import print_setup, print_table, run
from prefetch_rag.cli import DEFAULT_MODEL
from prefetch_rag.reporting.scoring import contains_gold


@torch.inference_mode()
def main(data: Path, model: str = DEFAULT_MODEL, questions: int = 12) -> None:
    plain: Any = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    cases, rows = make_cases(data, "test", questions), []
    for dtype in (None, "int8", "int4"):
        engine = open_engine(model, dtype=dtype, reuse="off")
        kls, agreed, golds = [], [], []
        for case in cases:
            ours = reference(engine, case)
            answer = ours.logits.argmax(-1).tolist()
            chat = [each.as_dict() for each in case.messages]
            ids = engine.tokenizer.apply_chat_template(chat, add_generation_prompt=True)[
                "input_ids"
            ]
            ids += answer[:-1]
            logits = plain(torch.tensor([ids]), logits_to_keep=len(answer)).logits[0]
            kls.append(kl(logits, ours.logits))
            agreed += (logits.argmax(-1) == torch.tensor(answer)).tolist()
            golds.append(contains_gold(ours.text, case.question.answers))
        figures = (f"{fmean(kls):.4f}", f"{fmean(agreed):.1%}", f"{fmean(golds):.2f}")
        rows.append([engine.backend_description, len(agreed), *figures])
    print_setup(engine)
    print_table(["Arithmetic", "Tokens", "KL", "Same best token", "Gold"], rows)


if __name__ == "__main__":
    run(main)
