"""An LLM in a forked or spawned process."""

import pickle
import subprocess
import sys

import pytest

import langchain_prefetch_rag
import llama_index_prefetch_rag
from tests.helpers import PATIENCE_S

FORKING = """
import os, signal, sys, torch
from langchain_prefetch_rag import PredictivePrefetchLLM

torch.set_num_threads(2)
make = lambda: PredictivePrefetchLLM(model=sys.argv[1], store=sys.argv[2], max_new_tokens=6)
llm = make()
for child_llm in (lambda: llm, make):
    torch.ones(2**20).sum()  # this thread has OpenMP threads, as after an embedding
    answer = llm.invoke("Why?").text
    if not (child := os.fork()):
        signal.alarm(int(sys.argv[3]))
        torch.ones(2**20).sum()
        sys.exit(child_llm().invoke("Why?").text != answer)
    print(os.waitpid(child, 0)[1], flush=True)
"""


def test_a_forked_child_answers_with_its_parents_llm_and_with_a_new_one(tiny_folder, store):
    command = [sys.executable, "-c", FORKING, tiny_folder, store, str(PATIENCE_S)]
    assert subprocess.check_output(command, text=True).split() == ["0", "0"]


def test_a_fork_waits_for_the_end_of_a_step():
    program = """
import contextlib, os, threading, time
from prefetch_rag.scheduling.worker import Priority, Worker

inside = threading.Event()

def steps():
    inside.set()
    time.sleep(0.3)
    inside.clear()
    yield

worker = Worker(None, None, contextlib.nullcontext())
outcome = worker.submit(steps(), Priority.BUILD)
inside.wait()
if not (child := os.fork()):
    os._exit(inside.is_set())
print(os.waitpid(child, 0)[1], outcome.result(30))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "0 None\n"


@pytest.mark.parametrize("package", [langchain_prefetch_rag, llama_index_prefetch_rag])
def test_an_llm_made_by_name_travels_as_its_settings(package, tiny_folder, store):
    llm = package.PredictivePrefetchLLM(model=str(tiny_folder), store=store, max_new_tokens=5)
    copy = pickle.loads(pickle.dumps(llm))
    answers = [
        it.invoke("Why?").text if package is langchain_prefetch_rag else it.complete("Why?").text
        for it in (llm, copy)
    ]
    assert answers[0] == answers[1] != ""
    assert (copy.store, copy.max_new_tokens) == (store, 5)
    tenant = llm.with_retriever(None)
    assert pickle.loads(pickle.dumps(tenant))._source().scope == tenant._source().scope != ""
