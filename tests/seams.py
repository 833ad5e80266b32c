"""Test doubles for the engine's components."""

from dataclasses import replace
from itertools import cycle

import torch

from prefetch_rag.engine.components import Components
from prefetch_rag.model.backends.compiled.backend import CompiledBackend
from prefetch_rag.model.backends.modules import ModuleBackend
from prefetch_rag.model.drafts import Drafter
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.model.sampling import Sampler


def built_from(components, kind):
    """The LLM class, with these components as they are now."""
    if (own := replace(components)) == Components():
        return kind
    return type(kind.__name__, (kind,), {"__module__": __name__, "_components": lambda _: own})


def model_of(llm):
    """The `LoadedModel` behind an LLM, which shares its runtime."""
    return LoadedModel(llm._engine_settings(), llm._components().backends)


def runtime_of(llm):
    return model_of(llm).runtime


def unprobed(backend):
    """The back end, taking every model that it can run, however slowly."""
    return type(backend.__name__, (backend,), {"is_fastest": classmethod(lambda *_: True)})


PREFER_KERNELS = (unprobed(CompiledBackend), ModuleBackend)


def watch_steps(components, before):
    """`before(tokens, steps)` runs ahead of each forward pass."""

    def watching(backend):
        class Watched(backend):
            def forward(self, tokens, steps, shift):
                before(tokens, steps)
                return super().forward(tokens, steps, shift)

        return Watched

    components.backends = tuple(map(watching, components.backends))


def watch_picks(components, after):
    """`after(token, logits)` runs behind each pick."""

    class Watched(components.sampler):
        def pick(self, logits, ids):
            after(token := super().pick(logits, ids), logits)
            return token

    components.sampler = Watched


def script(components, tokenizer, answers, repeats=False):
    """Each answer begins with the next of these. Its grammar, if any, must allow that, and goes
    on from there; otherwise the answer ends."""
    answers = cycle(answers) if repeats else iter(answers)

    class Scripted(Sampler):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self._words = tokenizer.encode(next(answers), add_special_tokens=False)

        def pick(self, logits, ids):
            wanted = self._words.pop(0) if self._words else tokenizer.eos_token_id
            return super().pick(logits.index_fill(0, torch.tensor(wanted), 1e4), ids)

    components.sampler = Scripted


def foresee(components):
    """Returns a list. While it holds a prompt and its answer, every draft is right."""
    whole = []

    class Foreseeing(Drafter):
        def draft(self, limit, likely, row_cost):
            return whole[len(self._ids) :][:limit]

    components.drafter = Foreseeing
    return whole


def first_layer(steps, length):
    """The keys and values that the last of these steps left, as `[2, heads, length, width]`."""
    return steps[-1].cache.read(0, length)[0].clone()
