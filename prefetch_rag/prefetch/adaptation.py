"""Online adaptation keeps what it has learnt in one file."""

from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from prefetch_rag.errors import PrefetchRagError, describe
from prefetch_rag.prefetch.bandit import Bandit, Episode, SampledChoice
from prefetch_rag.reporting.report import Report
from prefetch_rag.util.files import make_private_dir, write_atomically

FORMAT = 1
LOCK_TIMEOUT_S = 1.0


class _Header(BaseModel):
    adaptation_format: int
    subject: str


class _Saved(_Header):
    bandit: Bandit


class Adaptation:
    """The file is adaptation's only state, so processes may share it and deleting it resets it."""

    def __init__(self, path: Path, subject: str) -> None:
        self._path = path.expanduser().absolute()
        self._subject = subject
        self._read()

    def begin(self, report: Report) -> Episode | None:
        try:
            return Episode(self._read(), self._keep)
        except PrefetchRagError as error:
            report.note(f"this answer did not adapt: {error}")
            return None

    def reset(self) -> None:
        try:
            with self._lock():
                self._path.unlink(missing_ok=True)
        except OSError as error:
            raise PrefetchRagError(f"cannot delete {self._path}: {describe(error)}") from error

    def _keep(self, rewarded: list[tuple[SampledChoice, float]], report: Report) -> None:
        try:
            with self._lock():
                bandit = self._read()  # Read it again, as another answer may have ended meanwhile.
                bandit.learn(rewarded)
                saved = _Saved(adaptation_format=FORMAT, subject=self._subject, bandit=bandit)
                write_atomically(self._path, saved.model_dump_json().encode())
        except (OSError, PrefetchRagError) as error:
            report.note(f"what this answer taught was not saved: {describe(error)}")

    def _lock(self) -> FileLock:
        make_private_dir(self._path.parent)
        return FileLock(self._path.with_name(f".{self._path.name}.lock"), LOCK_TIMEOUT_S, 0o600)

    def _read(self) -> Bandit:
        try:
            if not (data := self._path.read_bytes()):
                return Bandit()
            header = _Header.model_validate_json(data)
            if (found := header.adaptation_format) != FORMAT:
                raise PrefetchRagError(f"{self._path} has format {found}; this reads {FORMAT}")
            if header.subject != self._subject:
                raise PrefetchRagError(f"{self._path} was learnt with another model or predictor")
            return _Saved.model_validate_json(data).bandit
        except FileNotFoundError:
            return Bandit()
        except OSError as error:
            raise PrefetchRagError(f"cannot read {self._path}: {error.strerror}") from error
        except ValidationError as error:
            raise PrefetchRagError(f"{self._path} is damaged, or not an adaptation file") from error
