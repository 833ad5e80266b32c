"""Replayed steps. On a CPU, a recording of torch's operations stands in for a CUDA graph."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from prefetch_rag.model.backends.graphs import RECORDERS
from tests.helpers import ask, rag_prompt
from tests.model.test_families import PROMPT, reference
from tests.tiny import A, B, stock_text, tiny_tokenizer

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class Recording(TorchDispatchMode):
    """Like a graph, it replays operations on the same memory, and none of the Python."""

    replays = 0

    @classmethod
    def of_each(cls, works, device):
        return list(map(cls, works))

    def __init__(self, work):
        super().__init__()
        self.operations = []
        with self:
            self.result = work()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        if isinstance(result, bool | int | float):
            raise RuntimeError("a value was read during the recording")
        self.operations.append((operation, arguments, options or {}, result))
        return result

    def __call__(self):
        Recording.replays += 1
        for operation, arguments, options, result in self.operations:
            again = operation(*arguments, **options)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return self.result


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2"])
def test_replayed_steps_write_stocks_answer(make_llm, monkeypatch, name, device):
    monkeypatch.setitem(RECORDERS, "cpu", Recording.of_each)
    model = reference(name)
    llm = make_llm(model, device=device, max_new_tokens=30)
    before = Recording.replays
    for prompt in (PROMPT, rag_prompt(A)):
        text, report = ask(llm, prompt)
        assert (text, report.notes) == (stock_text(model, tiny_tokenizer(), prompt, 30), [])
    assert device == "cuda" or Recording.replays - before > 30


def refusing(works, device):
    raise RuntimeError("operation not permitted when stream is capturing")


def wrong(works, device):
    return [lambda work=work: -work() for work in works]


def empty(works, device):
    return [lambda result=result: result for result in [work() for work in works]]


@pytest.mark.parametrize(
    ("recorder", "cause"), [(refusing, "not permitted"), (wrong, "differ"), (empty, "differ")]
)
def test_a_step_that_cannot_be_replayed_runs_as_usual(make_llm, monkeypatch, recorder, cause):
    monkeypatch.setitem(RECORDERS, "cpu", recorder)
    model = reference("llama")
    text, report = ask(make_llm(model), PROMPT)
    assert text == stock_text(model, tiny_tokenizer(), PROMPT, 12)
    assert cause in report.notes[0]


@needs_cuda
def test_kv_that_is_placed_on_cuda_gives_the_cpus_answer(make_llm):
    on_cpu, on_cuda = (make_llm(device=device) for device in ("cpu", "cuda"))
    on_cpu.prebuild([A, B])
    text, report = ask(on_cuda, PROMPT)
    assert (text, report.exact) == (ask(on_cpu, PROMPT)[0], False)
