"""Small things that many tests need."""

import time

from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever

from prefetch_rag import Report

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Only a test that is failing waits this long.
PATIENCE_S = 30
# With these settings, a report's reused tokens are those of the prompt's stored chunks, and all.
COUNTABLE = {
    "repair_share": 0,
    "memory_cap_mb": 0,
    "max_new_tokens": 4,
    "prefetch": {"mode": "off"},
}


def until(is_true, patience_s=PATIENCE_S):
    deadline = time.monotonic() + patience_s
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def ask(llm, prompt, **options):
    message = llm.invoke(prompt, **options)
    return message.text, Report(**message.response_metadata["prefetch_rag"])


def rag_prompt(*chunks, question="What was the total?"):
    return "Use this context.\n\n" + "\n\n".join(chunks) + f"\n\nQuestion: {question}"


def is_mostly_reused(report):
    """Say whether nearly all of the prompt was loaded, and repair left over a quarter of that."""
    loaded = report.reused_tokens + report.repaired_tokens
    return loaded > 0.8 * report.prompt_tokens and report.reused_tokens > 0.25 * loaded


def faults(report):
    """The notes, but for the advice that every uncalibrated model gets."""
    return [note for note in report.notes if "`prefetch-rag calibrate" not in note]


def hits(report):
    return [(chunk.id, chunk.hit) for chunk in report.chunks]


def documents(**texts):
    return [Document(text, id=id) for id, text in texts.items()]


def retriever_of(search):
    class Scripted(BaseRetriever):
        def _get_relevant_documents(self, query, *, run_manager):
            return search(query)

    return Scripted()


def snapshot(folder):
    """Every file's identity and time, to show that none was written."""
    stats = {path: path.stat() for path in folder.rglob("*") if path.is_file()}
    return {path: (stat.st_ino, stat.st_mtime_ns) for path, stat in stats.items()}


def entries(store):
    return sorted(store.rglob("chunks/*/*.safetensors"))


def holds(folder, text):
    return any(text.encode() in path.read_bytes() for path in folder.rglob("*") if path.is_file())
