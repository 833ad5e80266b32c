"""This benchmark measures how far our scores on a GGUF file are from llama.cpp's on the same file.

python -m benchmarks.gguf_agreement FOLDER FILE...

It needs `llama-server` on the PATH. Both programs round activations to 8 bits, so both are also
compared with the file's weights in fp32.
"""

from pathlib import Path
from statistics import fmean
from typing import Any

import httpx
import torch
from torch import Tensor

from benchmarks.cases import TEMPLATES, open_engine
from benchmarks.data import read_corpus, read_questions
from benchmarks.divergence import Scorer
from benchmarks.output import print_table, run
from benchmarks.peers.servers import llama_server
from prefetch_rag.model.loading import load_stock
from prefetch_rag.model.text.chat import Message

ANSWER_TOKENS = 24
# The server tells only the likeliest tokens' probabilities, so all others count as one.
TOLD_TOKENS = 40


def their_prompt(client: httpx.Client, messages: list[Message]) -> list[int]:
    chat = {"messages": [each.as_dict() for each in messages]}
    text = client.post("/apply-template", json=chat).json()["prompt"]
    return list(client.post("/tokenize", json={"content": text}).json()["tokens"])


def their_answer(client: httpx.Client, ids: list[int], tokens: int) -> tuple[Tensor, Tensor]:
    """Return the likeliest tokens at each step of a greedy answer, and their probabilities."""
    asked = {"prompt": ids, "n_predict": tokens, "temperature": 0, "n_probs": TOLD_TOKENS}
    steps: Any = client.post("/completion", json=asked).json()["completion_probabilities"]
    told = [[(it["id"], it["logprob"]) for it in step["top_logprobs"]] for step in steps]
    best, logs = torch.tensor(told, dtype=torch.float64).unbind(-1)
    return best.long(), logs.exp()


def kl_of(expected: Tensor, actual: Tensor) -> float:
    expected, actual = (
        torch.cat([each, 1 - each.sum(-1, keepdim=True)], -1).clamp_min(1e-9)
        for each in (expected, actual)
    )
    return float((expected * (expected / actual).log()).sum(-1).mean())


@torch.inference_mode()
def measure(file: Path, chats: list[list[Message]]) -> list[object]:
    engine, plain = open_engine(str(file), reuse="off"), load_stock(str(file), torch.float32).model
    scorer, same_prompts, kls, agreed = Scorer(engine), 0, [], []
    with (
        llama_server(file) as server,
        httpx.Client(base_url=server.url, timeout=None, trust_env=False) as client,
    ):
        for messages in chats:
            chat = [each.as_dict() for each in messages]
            ids = engine.tokenizer.apply_chat_template(chat, add_generation_prompt=True)[
                "input_ids"
            ]
            same_prompts += ids == their_prompt(client, messages)
            best, theirs = their_answer(client, ids, ANSWER_TOKENS)
            answer = best[:, 0].tolist()
            logits = scorer.scores(messages, "", len(answer), answer)[0]
            whole = plain(torch.tensor([ids + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
            ours, exact = (each.double().softmax(-1).gather(1, best) for each in (logits, whole))
            kls.append((kl_of(theirs, ours), kl_of(exact, ours), kl_of(exact, theirs)))
            agreed += (logits.argmax(-1) == best[:, 0]).tolist()
    figures = [f"{fmean(each):.4f}" for each in zip(*kls, strict=True)]
    counts = (f"{same_prompts} of {len(chats)}", f"{sum(agreed)} of {len(agreed)}")
    return [file.name, engine.backend_description, *counts, *figures]


def main(data: Path, files: list[Path], questions: int = 12) -> None:
    texts = {each.id: each.page_content for each in read_corpus(data)}
    chats = [
        TEMPLATES["context first"](each.text, [texts[id] for id in each.gold_ids])
        for each in read_questions(data, "test")[:questions]
    ]
    headings = ["File", "Ours", "Same prompt", "Same best token", "KL, ours from llama.cpp"]
    headings += ["Ours from fp32", "llama.cpp from fp32"]
    print_table(headings, [measure(file, chats) for file in files])


if __name__ == "__main__":
    run(main)
