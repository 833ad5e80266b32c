"""Compile the Triton kernels for NVIDIA GPUs on a machine that has none, and print what each needs.

The product's own functions launch them, so Triton specialises them as it would on the device.
"""

import json
import sys
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from prefetch_rag.model.backends.gpu import attending, placing, rowwise
from prefetch_rag.model.backends.gpu.attending import Heads
from prefetch_rag.model.backends.gpu.batches import Inputs
from prefetch_rag.model.backends.gpu.devices import Device
from prefetch_rag.model.kv_transfer import StoredRows
from prefetch_rag.model.scores import SUMMARY_WIDTH

# The shared memory is NVIDIA's limit for one block.
GPUS = {
    80: (Device("A100", 108, 163 * 1024), torch.bfloat16),
    86: (Device("A10", 72, 99 * 1024), torch.float16),
    89: (Device("L4", 58, 99 * 1024), torch.bfloat16),
    90: (Device("H100", 132, 227 * 1024), torch.bfloat16),
}
LLAMA, GEMMA, PHI = Heads(32, 8, 128), Heads(8, 4, 256), Heads(32, 32, 80)


def launch_all(device, dtype):
    def blank(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype)

    def norm(size, has_bias=False):
        weight = blank(size, dtype=torch.float32)
        return rowwise.Norm(weight, weight if has_bias else None, 1e-5)

    inputs = Inputs(*blank(len(Inputs._fields), 2048, dtype=torch.int64))
    residual, branch = blank(2, 2560, dtype=torch.float32), blank(2, 2560)
    # Between them, the GPUs get each kernel with and without its optional parts.
    is_llama = device.name.endswith("100")
    extra_norm = None if is_llama else norm(2560)
    rowwise.add_and_normalise(residual, branch, extra_norm, 1.0, norm(2560, has_bias=not is_llama))
    rowwise.activate(branch, branch if is_llama else None, is_gelu=not is_llama)
    logits, summaries = (blank(2, it, dtype=torch.float32) for it in (128256, SUMMARY_WIDTH))
    rowwise.summarise(logits, inputs.scored, summaries)
    # The widest heads need the most shared memory. Between them, the GPUs get every other tiling.
    other = {"A100": (LLAMA, 1), "A10": (PHI, 64)}.get(device.name, (LLAMA, 2048))
    for heads, rows in ((GEMMA, 256), other):
        queries = blank(rows, heads.queries, heads.width)
        attending.attend(queries, inputs, 3, heads, 0.1, None, device, queries)
    heads, pairs = (LLAMA, 64) if is_llama else (PHI, 16)
    width, table = heads.width, blank(2, pairs, dtype=torch.float32)
    norms = None if is_llama else (norm(width), norm(width))
    tables = None if device.name == "L4" else (table, table)
    attending.rotate_and_write([branch] * 3, inputs, 3, heads, norms, tables, device, branch)
    stored = {"codes": blank(500, dtype=torch.int8), "basis": blank(1, dtype=torch.bfloat16)}
    stored |= {"steps": table, "means": table}
    run = StoredRows(stored, None, slice(0, 500), 0, residual[:, :3], tables and table, "transform")
    placing.place(run, inputs.tables, blank(2, 2, heads.keys, device.page_tokens, width), table)


def main(capabilities):
    run = JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        built = run(kernel, *arguments, warmup=True, **options)
        ptx = built.asm["ptx"]
        facts = {
            "kernel": kernel.__name__,
            "capability": capability,
            "spare_bytes": device.shared_bytes - built.metadata.shared,
            "uses_tensor_cores": "mma." in ptx or "wgmma" in ptx,
            "loads_ahead": "cp.async" in ptx,
        }
        print(json.dumps(facts), flush=True)

    JITFunction.run = compile_only
    stand_in = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    driver.set_active(stand_in)
    for capability in capabilities:
        device, dtype = GPUS[capability]
        launch_all(device, dtype)


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])) or GPUS)
