"""Every device path against plain transformers. In fp32 and two layers deep, so that a fault
cannot hide behind rounding; at the whole depth and in bf16, only the self-check runs."""

import copy
import gc
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.models import Shape, make_ids, make_model
from benchmarks.gpu.rig import Rig, prompt_of
from prefetch_rag.model.attention import KERNELS
from prefetch_rag.model.backends.selfcheck import check_resuming, error_of
from prefetch_rag.model.sequence import TunedSequence, step_together
from prefetch_rag.scheduling.events import Rows
from prefetch_rag.store.codecs import CODECS

IDS = make_ids(1100, seed=1)
TOLERANCE, CODEC_TOLERANCE = 2e-3, 0.1
Errors = Iterator[Tensor]


def checks(shape: Shape, device: torch.device) -> bool:
    hidden, inner, _, heads = shape.sizes
    model = make_model(shape._replace(sizes=(hidden, inner, 2, heads)), device, torch.float32)
    is_sound = True
    for each in CHECKS:
        try:
            error = float(torch.stack([it.cpu() for it in each(model, device)]).max())
        except Exception:
            traceback.print_exc()
            error = torch.inf
        is_sound &= (passed := error < (CODEC_TOLERANCE if each is stored_kv else TOLERANCE))
        print(
            f"{'ok    ' if passed else 'FAILED'} {each.__name__.replace('_', ' ')}: {error:.1e}",
            flush=True,
        )
    return is_sound


def _stock(model: Any, ids: list[int]) -> Any:
    return model(torch.tensor([ids], device=model.device), use_cache=True)


def _step(sequence: TunedSequence, positions: range | list[int]) -> Tensor:
    logits = sequence.step([IDS[at] for at in positions], list(positions), len(positions))
    if sequence.note:
        raise RuntimeError(sequence.note)
    return logits


def prefill_repair_and_drafts(model: Any, device: torch.device) -> Errors:
    """On CUDA the short steps are graphs, recorded and then replayed at other positions."""
    expected = _stock(model, IDS).logits[0]
    for attention in KERNELS:
        sequence = TunedSequence(Rig(model, device, attention).backend)
        for rows in (
            range(1020),
            [1020],
            [1021],
            range(1022, 1027),
            range(1027, 1032),
            [3, 500, 1032],
            [1033],
        ):
            yield error_of(_step(sequence, rows), expected[list(rows)])


def graphs_that_outlive_others(model: Any, device: torch.device) -> Errors:
    """More graphs than torch has streams, so that some share one with those that are kept."""
    backend, expected = Rig(model, device).backend, _stock(model, IDS[:9]).logits[0]
    kept = TunedSequence(backend)
    for sequence in [kept, *(None for _ in range(5))]:
        sequence = sequence or TunedSequence(backend)
        for rows in range(1, 10):
            _step(sequence, range(rows))
    del sequence
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    for rows in range(1, 10):
        yield error_of(_step(kept, range(rows)), expected[:rows])


def stored_kv(model: Any, device: torch.device) -> Errors:
    """The first layer's KV does not depend on the context."""
    rig = Rig(model, device)
    codecs = [name for name, codec in CODECS.items() if not codec.needs_transform]
    chunks = [rig.store(make_ids(70, seed), codec) for seed, codec in enumerate(codecs)]
    places = rig.load(sequence := TunedSequence(rig.backend), chunks)
    sequence.copy_stream.wait_for_all()
    output = _stock(model, prompt_of(chunks))
    layer = (output.get("cache") or output.past_key_values).layers[0]
    expected = torch.cat([layer.keys, layer.values])
    for place in map(list, places):
        yield error_of(sequence.kv[0, :, :, place], expected[:, :, place])


def loading_beside_the_step(model: Any, device: torch.device) -> Errors:
    """A chunk that stands where it was built is exact, so a layer that did not wait would show."""
    rig = Rig(model, device)
    ids = prompt_of(chunks := [rig.store(IDS, "lossless")])
    (place,) = rig.load(sequence := TunedSequence(rig.backend), chunks)
    rows = [at for at in range(len(ids)) if at not in place]
    yield error_of(
        sequence.step([ids[at] for at in rows], rows, 1), _stock(model, ids).logits[0, -1:]
    )


def shared_steps(model: Any, device: torch.device) -> Errors:
    backend, texts = Rig(model, device).backend, [IDS[:90], IDS[5:6], IDS[9:40]]
    batch = [Rows(TunedSequence(backend), it, list(range(len(it))), 1) for it in texts]
    for text, logits in zip(texts, step_together(batch), strict=True):
        yield error_of(logits, _stock(model, text).logits[0, -1:])


def calls_at_once(model: Any, device: torch.device) -> Errors:
    """How far below stock's best each token of ours scores."""
    rig = Rig(model, device)
    calls = [[rig.store(make_ids(50 + 9 * seed, seed), "lossless")] for seed in range(3)]
    for chunks, (tokens, _) in zip(calls, rig.answer(calls, 6), strict=True):
        logits = _stock(model, prompt_of(chunks) + tokens[:-1]).logits[0, -len(tokens) :]
        yield error_of(logits[range(len(tokens)), tokens], logits.amax(-1))


def attention_signals(model: Any, device: torch.device) -> Errors:
    sequence = TunedSequence(Rig(model, device).backend)
    for rows in (range(60), [60], [61]):
        _step(sequence, rows)
    (eager := copy.deepcopy(model)).set_attn_implementation("eager")
    weights = eager(torch.tensor([IDS[:62]], device=device), output_attentions=True).attentions
    yield error_of(sequence.attention_weights(61), weights[1][0, :, -1].square().mean(0).sqrt())


def the_plain_path(model: Any, device: torch.device) -> Errors:
    yield torch.tensor(float(not check_resuming(model, IDS).is_right))


CHECKS: list[Callable[[Any, torch.device], Errors]] = [
    prefill_repair_and_drafts,
    stored_kv,
    loading_beside_the_step,
    shared_steps,
    calls_at_once,
    attention_signals,
    the_plain_path,
    graphs_that_outlive_others,  # last, because a fault here would end all work on the device
]
