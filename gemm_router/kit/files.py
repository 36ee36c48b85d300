"""Versioned JSON files that many processes share."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


class NewerFile(Exception):
    """A later release wrote the file, so it must be left as it is."""


def read_bytes(path: Path, limit: int) -> bytes:
    """The whole file. Raises `OSError`, also if it is longer than `limit`."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size  # a pipe's is zero
        if size <= limit and len(text := file.read(limit + 1)) <= limit:
            return text
    raise OSError(errno.EFBIG, f"it is longer than the limit of {limit:,} bytes")


def replace(path: Path, text: bytes) -> None:
    """Write the file in one step, so that neither a reader nor a crash finds half of it."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)


@contextlib.contextmanager
def locked(path: Path, seconds: float) -> Iterator[None]:
    """Hold the file's lock, which the system frees if this process dies. Raises `OSError`."""
    from filelock import FileLock

    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock"), timeout=seconds):
        yield
