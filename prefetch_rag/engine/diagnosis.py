"""A diagnosis says which path a model gets on this machine, and what keeps it from a faster one."""

import shlex

import torch
from pydantic import BaseModel

from prefetch_rag.model.backends.cpu import cpu_name
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.model.text.chat import Chat
from prefetch_rag.reuse.calibration.folder import learned_transform


class Obstacle(BaseModel):
    cause: str
    fix: str | None
    """This is a command or a setting that helps, or `None` if only another model would."""


class Diagnosis(BaseModel):
    model: str
    machine: str
    device: str
    backend: str
    loop: str
    reuse: str
    calibration: str | None
    tools: str
    reasoning: bool
    obstacles: list[Obstacle]


def diagnose(model: LoadedModel) -> Diagnosis:
    runtime, encoder = model.runtime, model.encoder
    capabilities, calibration = runtime.capabilities, None
    obstacles = list(_backend_obstacles(model))
    reuse = (
        "none" if capabilities.plain_reason and not capabilities.can_resume else "exact prefixes"
    )
    if why_not := runtime.why_not_relocatable():
        obstacles.append(Obstacle(cause=why_not, fix=None))
    else:
        is_learned = learned_transform("auto", model.signature) is not None
        reuse, calibration = "stored chunks at any position", "learned" if is_learned else "fitted"
        if not is_learned:
            fix = f"prefetch-rag calibrate --model {shlex.quote(model.name)}"
            obstacles.append(
                Obstacle(cause="it has no learned codec, which about halves the store", fix=fix)
            )
        if capabilities.tuned_length < runtime.window:
            cause = f"calls of over {capabilities.tuned_length} tokens take the plain path"
            obstacles.append(Obstacle(cause=cause, fix="fewer chunks, or a lower max_new_tokens"))
    return Diagnosis(
        model=model.name,
        machine=f"{cpu_name()}, {torch.get_num_threads()} threads",
        device=str(runtime.device),
        backend=runtime.backend.description,
        loop="plain" if capabilities.plain_reason else "tuned",
        reuse=reuse,
        calibration=calibration,
        tools="by its template" if encoder.tool_style(Chat([])).lists_tools else "by prompt",
        reasoning=encoder.reasoning.is_expected,
        obstacles=obstacles,
    )


def _backend_obstacles(model: LoadedModel) -> list[Obstacle]:
    runtime, obstacles = model.runtime, [Obstacle(cause=it, fix=None) for it in model.notes]
    if runtime.note:
        cause = runtime.note.replace("this call ran", "it runs")
        compiler = "apt-get install gcc (Debian, Ubuntu) or xcode-select --install (macOS)"
        obstacles.append(
            Obstacle(
                cause=cause, fix=compiler if "compiler" in cause.partition("because")[2] else None
            )
        )
    if why := runtime.why_no_kernels:
        fix = 'dtype="int8", or a bf16 checkpoint' if "16-bit" in why else None
        obstacles.append(Obstacle(cause=f"it runs without the compiled kernels: {why}", fix=fix))
    return obstacles
