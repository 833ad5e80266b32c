"""`Transfers` reaches the files behind an fsspec URL by the paths of their local copies."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from prefetch_rag.errors import PrefetchRagError, describe, how_to_install
from prefetch_rag.util.threads import HungCalls
from prefetch_rag.util.urls import without_secrets

T = TypeVar("T")

# This limit is for work that no answer waits for. An answer has its own, shorter timeout.
TRANSFER_TIMEOUT_S = 60.0


class Transfers:
    """This reads and writes remote files. Every method may block, or raise `OSError`."""

    def __init__(self, url: str, folder: Path) -> None:
        import fsspec  # a local store never needs it

        self.name = without_secrets(url)
        self._url = url
        self._folder = folder
        self._is_bucket_seen = False
        self._hung_calls = HungCalls()
        protocol = url.partition("://")[0].split("::")[-1]
        try:
            self._is_object_store = fsspec.get_filesystem_class(protocol).async_impl
        except (ImportError, ValueError) as error:
            advice = how_to_install("s3") if protocol == "s3" else error
            raise PrefetchRagError(f"cannot open the store {self.name}: {advice}") from error

    def get(self, paths: list[Path], limit: int | None = None) -> list[bytes | None]:
        """Return the bytes of each file, up to a limit, or `None` where there is no such file."""

        def fetch(system: Any, *names: str) -> list[bytes | None]:
            starts, ends = [0 if limit else None] * len(names), [limit] * len(names)
            results = system.cat_ranges(list(names), starts, ends, on_error="return")
            for each in results:
                if isinstance(each, Exception) and not isinstance(each, FileNotFoundError):
                    raise each
            return [None if isinstance(each, Exception) else each for each in results]

        return self._call(fetch, *paths)

    def put(self, path: Path, data: bytes, replaces: bool = True) -> None:
        def send(system: Any, name: str) -> None:
            if not system.async_impl:  # an object store has no folders, and would make a bucket
                system.makedirs(name.rpartition("/")[0], exist_ok=True)
            system.pipe_file(name, data, **({} if replaces else {"mode": "create"}))

        try:
            self._call(send, path)
        except OSError:  # not every file system says `FileExistsError`
            if replaces or not self.has(path):
                raise

    def has(self, path: Path) -> bool:
        # This avoids fsspec's `exists`, which takes any failure for absence.
        return self._if_present(lambda system, name: system.info(name), path) is not None

    def delete(self, path: Path) -> bool:
        """Delete a file, and say whether it was there."""
        if is_there := self.has(path):
            self._if_present(lambda system, name: system.rm_file(name), path)
        return is_there

    def delete_if_empty(self, folder: Path) -> None:
        if not self._is_object_store:  # An object store has no folders.
            with suppress(OSError):
                self._call(lambda system, name: system.rmdir(name), folder)

    def names(self, folder: Path, exists: bool = False) -> set[str]:
        if not (exists or self.has(folder)):  # s3fs would look for it by listing all of its parent
            return set()
        found = self._if_present(lambda system, name: system.ls(name, detail=False), folder)
        return {each.rstrip("/").rpartition("/")[2] for each in found or []}

    def _if_present(self, work: Callable[[Any, str], T], path: Path) -> T | None:
        def attempt(system: Any, name: str) -> T | None:
            with suppress(FileNotFoundError):
                return work(system, name)
            return None

        return self._call(attempt, path)

    def _require_bucket(self, system: Any, bucket: str) -> None:
        """Refuse a mistyped bucket, in which every file would merely seem absent."""
        if bucket and ":" not in bucket and not self._is_bucket_seen:
            try:
                system.info(bucket)
            except FileNotFoundError:
                raise PrefetchRagError(f"there is no bucket {bucket!r}") from None
            except PermissionError:  # a login may be for one folder in it
                pass
            self._is_bucket_seen = True

    def _call(self, work: Callable[..., T], *paths: Path) -> T:
        import fsspec

        def connected() -> T:
            # Other file systems hand an option that they do not know on to their client.
            options = {"use_listings_cache": False} if self._is_object_store else {}
            system, root = fsspec.url_to_fs(self._url, **options)
            if self._is_object_store:
                self._require_bucket(system, root.partition("/")[0])
            else:
                system.invalidate_cache()
            parts = (path.relative_to(self._folder).as_posix() for path in paths)
            return work(system, *(f"{root.rstrip('/')}/{part}" for part in parts))

        try:
            return self._hung_calls.call(connected, TRANSFER_TIMEOUT_S)
        except Exception as error:
            cause = f"the store {self.name} failed ({describe(error)})"
            raise OSError(without_secrets(cause)) from error
