"""A training run indexes the corpus, labels the questions, and fits, judges and saves the parts."""

import logging
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from prefetch_rag.chunk import content_hash
from prefetch_rag.config import DEFAULT_NEED_RATE
from prefetch_rag.corpus.chunking import Passage
from prefetch_rag.corpus.index import Index
from prefetch_rag.corpus.manifest import Manifest
from prefetch_rag.errors import PrefetchRagError
from prefetch_rag.model.loaded import LoadedModel
from prefetch_rag.prefetch import generator as query_generator
from prefetch_rag.prefetch.generator import QueryGenerator
from prefetch_rag.prefetch.needs import NeedCurve
from prefetch_rag.prefetch.parts import GENERATOR, Label, Parts
from prefetch_rag.store.tensor_file import MissError
from prefetch_rag.training.prefetch import traces
from prefetch_rag.training.prefetch.figures import HeldOut, PartScore
from prefetch_rag.training.prefetch.fit import fit
from prefetch_rag.training.prefetch.labels import query_examples
from prefetch_rag.training.prefetch.questions import Question
from prefetch_rag.training.prefetch.traces import Trace
from prefetch_rag.util import scratch
from prefetch_rag.util.files import make_private_dir
from prefetch_rag.util.progress import progress

logger = logging.getLogger(__name__)

MIN_QUESTIONS = 5
HOLD_OUT_ONE_IN = 5
PUBLISHED_RATE = 86
RATES = (PUBLISHED_RATE, 40, 20, 10, 5)
FIRE_THRESHOLD = 0.2
# Few fetches help, and a miss costs more than a fetch.
REUSE_THRESHOLD = 0.9


@dataclass(frozen=True)
class Outcome:
    label: Label
    trained_on: int
    held_out: int
    part_scores: list[PartScore]


def train(
    model: LoadedModel, passages: list[Passage], questions: list[Question], out: Path
) -> Outcome:
    if reason := model.runtime.capabilities.plain_reason:
        raise PrefetchRagError(f"this model gives no inner signals to train on, because {reason}")
    work = work_folder(passages)
    make_private_dir(work)
    try:
        with FileLock(work / scratch.LOCK, timeout=0), torch.random.fork_rng([]):
            index = open_index(work, passages)
            labelled = label_all(model, index, questions, work)
            torch.manual_seed(0)
            outcome = _fit_and_save(model, index, labelled, out)
            scratch.empty(work)
            return outcome
    except Timeout:
        raise PrefetchRagError("another process is training on this corpus") from None


def work_folder(passages: list[Passage]) -> Path:
    names = sorted(content_hash(f"{each.chunk.id} {each.titled_text}") for each in passages)
    return scratch.training_folder() / content_hash("".join(names))


def open_index(work: Path, passages: list[Passage]) -> Index:
    # A process cannot open a new Chroma where it has used an earlier one.
    folder = next(work.glob("index*"), work / f"index-{uuid.uuid4().hex}")
    index = Index.create(folder, Manifest(model=""))
    present = index.passages_of(list({each.document_id for each in passages}))
    index.update([], [each for each in passages if each not in present])
    return index


def label_all(
    model: LoadedModel, index: Index, questions: list[Question], work: Path
) -> list[Trace]:
    """Return each question's trace. Each is saved as it is made, so that a killed run resumes."""
    labeller = f"{traces.VERSION} {model.runtime.fingerprint} {model.encoder.fingerprint}"
    labelled = []
    with progress("Labelling", len(questions)) as advance:
        for question in questions:
            path, trace = (
                work / "traces" / f"{content_hash(f'{labeller} {question}')}.safetensors",
                None,
            )
            with suppress(MissError):
                trace = Trace.load(path)
            if not trace and (
                trace := model.runtime.worker.run(traces.trace(model, index, question))
            ):
                trace.save(path)
            if trace and len(trace.signals):
                labelled.append(trace)
            advance()
    if left_out := len(questions) - len(labelled):
        logger.warning("%d questions were too long for the model, or got no answer", left_out)
    return labelled


def _fit_and_save(model: LoadedModel, index: Index, labelled: list[Trace], out: Path) -> Outcome:
    if len(labelled) < MIN_QUESTIONS:
        raise PrefetchRagError(f"{len(labelled)} questions got an answer; {MIN_QUESTIONS} must")
    held_out = labelled[::HOLD_OUT_ONE_IN]
    fitted = [each for number, each in enumerate(labelled) if number % HOLD_OUT_ONE_IN]
    curve = NeedCurve.of([each.account.entropies for each in fitted])
    label = Label(
        model=model.name,
        signature=model.signature,
        curve=curve,
        levels=[curve.threshold(rate) for rate in RATES],
        fire_threshold=FIRE_THRESHOLD,
        reuse_threshold=REUSE_THRESHOLD,
    )
    generator = None
    if any(query_examples(each.account) for each in fitted):
        generator = QueryGenerator.untrained(query_generator.BASE)
    else:
        logger.warning("no query generator was trained: no question lacked a chunk that it needed")
    parts = Parts(out, label, fit(fitted, label.levels, generator))

    judge = HeldOut(parts, held_out)
    part_scores = [*judge.need(DEFAULT_NEED_RATE), *judge.need(PUBLISHED_RATE)]
    label.beats_the_rule = part_scores[1].is_won
    if not label.beats_the_rule:
        logger.warning("the predictor did not beat the untrained rule: train on more questions")
    sufficiency, waiting = judge.sufficiency(), judge.waiting()
    part_scores += [sufficiency, judge.clarity(), waiting]
    label.reuse_threshold = REUSE_THRESHOLD if sufficiency.is_won else 1
    label.waits = waiting.is_won
    if generator:
        part_scores.append(judge.queries(generator, index))
        label.generates_queries = part_scores[-1].is_won
        generator.save(out / GENERATOR)
    else:
        (out / GENERATOR).unlink(missing_ok=True)
    parts.save()
    return Outcome(label, len(fitted), len(held_out), part_scores)
