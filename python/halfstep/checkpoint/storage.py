"""Where a checkpoint is: a local folder, or a URL that fsspec opens."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from halfstep._values import PathLike, local_path, printable
from halfstep.errors import ArgumentError, UnavailableError

_URL = re.compile(r"([\w+.-]+::)*[a-zA-Z][\w+.-]*://")
_SECRETS = re.compile(r"(://[^/:@]*):[^/]*(?=@)|\?.*")


class Store:
    """The calls of the core's `Store`, on an fsspec file system.

    The core knows the folder by `name`, which has no password, and so neither do its errors.
    """

    def __init__(self, files: Any, root: str, name: str) -> None:
        self._files = files
        self._root = root.rstrip("/")
        self.name = name
        self.interrupt: BaseException | None = None

    def _path(self, path: str) -> str:
        return self._root + path.removeprefix(self.name)

    def _uncached(self, path: str) -> str:
        self._files.invalidate_cache(path := self._path(path))
        return path

    def size(self, file: str) -> int | None:
        try:
            info = self._files.info(self._uncached(file))
        except FileNotFoundError:
            return None
        return None if info["type"] == "directory" else int(info["size"])

    def entries(self, folder: str) -> list[tuple[str, int]]:
        try:
            found = self._files.ls(self._uncached(folder), detail=True)
        except FileNotFoundError:
            return []
        return [(e["name"].rstrip("/").rpartition("/")[2], int(e["size"] or 0)) for e in found]

    def read(self, file: str, starts: list[int], ends: list[int]) -> list[bytes]:
        texts = self._files.cat_ranges([self._path(file)] * len(starts), starts, ends)
        for text in texts:
            if isinstance(text, BaseException):
                raise text
        return [*map(bytes, texts)]

    def create(self, file: str) -> Any:
        path = self._path(file)
        # Not makedirs first, which would make a misspelt bucket.
        with suppress(FileNotFoundError):
            return self._files.open(path, "wb")
        self._files.makedirs(path.rpartition("/")[0], exist_ok=True)
        return self._files.open(path, "wb")

    @staticmethod
    def discard(upload: Any) -> None:
        from fsspec.spec import AbstractBufferedFile  # noqa: PLC0415

        if not isinstance(upload, AbstractBufferedFile):
            upload.close()
            return
        upload.closed = True  # Or the garbage collector would finish the upload.
        upload.discard()

    def rename(self, source: str, target: str) -> None:
        from fsspec import AbstractFileSystem  # noqa: PLC0415

        source, target = self._path(source), self._path(target)
        if type(self._files).mv is not AbstractFileSystem.mv:
            self._files.mv(source, target)
            return
        # The default `mv` does the same, but takes a bracket in a name for a pattern.
        self._files.cp_file(source, target)
        self._files.rm_file(source)

    def remove(self, file: str) -> None:
        with suppress(FileNotFoundError):
            self._files.rm_file(self._path(file))

    def explain(self, error: BaseException) -> str:
        if not isinstance(error, Exception):
            self.interrupt = error
        return printable(f"{type(error).__name__}: {error}")


@dataclass(frozen=True)
class Place:
    """A folder, as the core takes it."""

    folder: bytes
    store: Store | None = None

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """A Ctrl-C during a request fails the call on all ranks, and is then raised on this one."""
        try:
            yield
        finally:
            if self.store is not None and (interrupt := self.store.interrupt) is not None:
                self.store.interrupt = None
                raise interrupt


def url_of(path: object) -> str | None:
    text = os.fsdecode(path) if isinstance(path, bytes) else str(path)
    return text.rstrip("/") if _URL.match(text) else None


def place_of(path: PathLike, storage_options: Mapping[str, Any] | None) -> Place:
    if (url := url_of(path)) is None:
        if storage_options:
            raise ArgumentError(f"storage_options are for a URL, and {path!r} is a local path.")
        return Place(local_path(path))
    name = printable(_SECRETS.sub(lambda secret: secret[1] or "", url)).rstrip("/")
    try:
        import fsspec  # noqa: PLC0415
        from fsspec.implementations.local import LocalFileSystem  # noqa: PLC0415

        files, root = fsspec.core.url_to_fs(url, **(storage_options or {}))
    except ImportError as error:
        raise UnavailableError(
            f"'{name}' needs fsspec and the package for its scheme, such as s3fs: {error}"
        ) from error
    except Exception as error:
        raise ArgumentError(f"fsspec cannot open '{name}': {error}") from error
    if type(files) is LocalFileSystem:
        return Place(local_path(root))
    return Place(name.encode(), Store(files, root, name))
