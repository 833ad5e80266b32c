"""How far each arm's scores are from the unquantised model's."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.divergence import kl
from benchmarks.peers.job import Job
from benchmarks.peers.processes import Process


@torch.inference_mode()
def divergences(
    job: Job, processes: dict[str, Process], answers: dict[str, str]
) -> dict[str, list[float]]:
    """Each arm's KL from plain transformers in fp32, along the answer to each question."""
    model: Any = AutoModelForCausalLM.from_pretrained(job.model, dtype="float32")
    tokenizer: Any = AutoTokenizer.from_pretrained(job.model)
    found: dict[str, list[float]] = {arm: [] for arm in processes}
    with tempfile.TemporaryDirectory() as folder:
        for question, text in answers.items():
            prompt = tokenizer.apply_chat_template(
                job.messages(question), add_generation_prompt=True
            )
            answer = tokenizer.encode(text, add_special_tokens=False)
            ids = torch.tensor([prompt["input_ids"] + answer[:-1]])
            reference = model(ids, logits_to_keep=len(answer)).logits[0]
            for arm, process in processes.items():
                process.save_scores(
                    question, job.chunks, answer, path := Path(folder, "scores.npy")
                )
                found[arm].append(kl(reference, torch.from_numpy(np.load(path))))
    return found
