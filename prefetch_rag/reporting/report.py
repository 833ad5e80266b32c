"""A report says what happened in a call, and `collect_reports` gathers them for the caller."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, PlainSerializer, PrivateAttr

from prefetch_rag.chunk import well_formed
from prefetch_rag.reporting.drawing import as_page, draw
from prefetch_rag.reporting.trace import Trace

FinishReason = Literal["stop", "length", "cancelled"]
# JSON cannot hold a lone surrogate, which a user's id, query or error may.
UsersText = Annotated[str, PlainSerializer(well_formed, when_used="json")]


class ChunkReport(BaseModel):
    """This describes a chunk that stood in the prompt, or that arrived during the answer."""

    id: UsersText
    hit: bool
    reason: UsersText | None = None


class RetrievalReport(BaseModel):
    """This describes one fetch. `fired_at` and `needed_at` are places in the answer's tokens."""

    query: UsersText
    fired_at: int
    needed_at: int | None = None
    duration_s: float | None = None
    """This is the time from the start of the fetch until its chunks were loaded."""
    lead_s: float = 0.0
    """The model went on for this long between the start of the fetch and its need."""
    wait_s: float = 0.0
    join_s: float = 0.0
    """The answer paused this long to read the new chunks."""
    cached: bool = False
    """If true, this answer had made the same query before, so the retriever was not called."""
    finished: bool = False
    """If false, the fetch was still running when it timed out or when the answer ended."""
    chunk_ids: list[UsersText] = []
    error: UsersText | None = None


class Report(BaseModel):
    """This says what one LLM call reused, computed and fetched, and how long it took."""

    prompt_tokens: int = 0
    reused_tokens: int = 0
    """This many prompt tokens were not computed for this call."""
    repaired_tokens: int = 0
    """This many prompt tokens were loaded and then computed again."""
    output_tokens: int = 0
    drafted_tokens: int = 0
    """This many output tokens were guessed ahead and confirmed, and so cost no step."""
    exact: bool = True
    """If true, no approximate KV was used."""
    calibration: Literal["fitted"] | None = None
    """This is `"fitted"` if the quick fit corrected stored KV, and otherwise `None`."""
    ttft_s: float | None = None
    """This is the time to the first token, or `None` if the call was cancelled before it."""
    first_grounded_s: float | None = None
    """This is the time to the first token that was picked with a known chunk in the prompt."""
    total_s: float = 0.0
    retrieval_wait_s: float = 0.0
    queued_s: float = 0.0
    """The call waited this long for room under `working_kv_mb`."""
    chunks: list[ChunkReport] = []
    retrievals: list[RetrievalReport] = []
    predictor: Literal["trained", "rule"] | None = None
    entropy_threshold: float | None = None
    needs: list[int] = []
    """At these tokens of the answer, the entropy passed `entropy_threshold` or a name was due."""
    reward: float | None = None
    """With online adaptation, this is the mean reward of the answer's decisions."""
    finish_reason: FinishReason = "cancelled"
    notes: list[UsersText] = []
    """Each note names a fallback that the call took, and says why."""
    _trace: Trace = PrivateAttr(default_factory=Trace)

    @property
    def joined(self) -> list[Any]:
        """Return the Documents or nodes that joined the prompt during the answer."""
        return list(self._trace.joined)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the report's picture as an HTML page."""
        Path(path).write_text(as_page(self._repr_html_()), encoding="utf-8")

    def _repr_html_(self) -> str:
        return draw(self.model_dump(), self._trace)

    def note(self, message: str | None) -> None:
        if message and message not in self.notes:
            self.notes.append(message)


class BuildReport(BaseModel):
    """This says what `prebuild` did."""

    built: int = 0
    already_stored: int = 0
    evicted: int = 0
    """This many entries, old or new, were deleted to stay under the disk cap."""
    pruned: int = 0
    """This many chunks were deleted because the source no longer holds them."""
    spared: int = 0
    """`prune` left this many chunks that the source lacks, because they did not come from it."""
    skipped: dict[UsersText, str] = {}
    """This maps the id of each chunk that was not stored to the reason."""

    def _add(self, other: "BuildReport") -> None:
        self.built += other.built
        self.already_stored += other.already_stored
        self.evicted += other.evicted
        self.skipped |= other.skipped


_collectors: ContextVar[tuple[list[Report], ...]] = ContextVar("report_collectors", default=())


@contextmanager
def collect_reports() -> Iterator[list[Report]]:
    """Gather the report of every LLM call that starts in this context."""
    reports: list[Report] = []
    token = _collectors.set((*_collectors.get(), reports))
    try:
        yield reports
    finally:
        _collectors.reset(token)


def current_collectors() -> tuple[list[Report], ...]:
    return _collectors.get()
