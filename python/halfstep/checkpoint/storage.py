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
_PASSWORD = re.compile(r"://[^/:@]*(:(?:(?!::).)*)@")
_QUERY = re.compile(r"\?(?:(?!::).)+")


def _without_secrets(text: str, url: str) -> str:
    for secret in (*_PASSWORD.findall(url), *_QUERY.findall(url)):
        text = text.replace(secret, "")
    return printable(text)


class Store:
    """The calls of the core's `Store`, on an fsspec file system.

    The core knows the folder by `name`, which has no password, and so neither do its errors.
    """

    def __init__(self, files: Any, root: str, url: str) -> None:
        self._files = files
        self._root = root.rstrip("/")
        self._url = url
        self.name = _without_secrets(url, url).rstrip("/")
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
        from fsspec.spec import AbstractBufferedFile

        if not isinstance(upload, AbstractBufferedFile):
            upload.close()
            return
        upload.closed = True  # Or the garbage collector would finish the upload.
        upload.discard()

    def rename(self, source: str, target: str) -> None:
        from fsspec import AbstractFileSystem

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
        return _without_secrets(f"{type(error).__name__}: {error}", self._url)

    def url_of(self, child: str) -> str:
        """The URL of a folder in this one."""
        links = self._url.split("::")
        first = next(
            i for i, link in enumerate(links) if link.partition("://")[2] or i + 1 == len(links)
        )
        # Some schemes take a question mark for a part of the path.
        base, mark, query = (
            (links[first], "", "") if "?" in self._root else links[first].partition("?")
        )
        links[first] = f"{base.removesuffix('/')}/{child}{mark}{query}"
        return "::".join(links)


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


def place_of(path: "PathLike | Place", storage_options: Mapping[str, Any] | None) -> Place:
    if isinstance(path, Place):
        return path
    if not _URL.match(url := os.fsdecode(path) if isinstance(path, bytes) else str(path)):
        if storage_options:
            raise ArgumentError(f"storage_options are for a URL, and {path!r} is a local path.")
        return Place(local_path(path))
    try:
        import fsspec
        from fsspec.implementations.cached import CachingFileSystem
        from fsspec.implementations.local import LocalFileSystem

        files, root = fsspec.core.url_to_fs(url, **(storage_options or {}))
    except ImportError as error:
        text = f"'{url}' needs fsspec and the package for its scheme, such as s3fs: {error}"
        raise UnavailableError(_without_secrets(text, url)) from None
    except Exception as error:
        raise ArgumentError(_without_secrets(f"fsspec cannot open '{url}': {error}", url)) from None
    if type(files) is LocalFileSystem:
        return Place(local_path(root))
    inner = files
    while inner is not None:
        if isinstance(inner, CachingFileSystem):
            text = f"'{url}' has a cache, which would go on giving an old manifest. Leave it out."
            raise ArgumentError(_without_secrets(text, url))
        inner = getattr(inner, "fs", None)
    store = Store(files, root, url)
    return Place(store.name.encode(), store)
