"""Spilling of values to temporary files, whose array buffers are memory-mapped on load."""

import mmap
import pickle
import shutil
import socket
import time
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from tempfile import NamedTemporaryFile, gettempdir, mkdtemp
from typing import Any, cast

from filelock import BaseFileLock, FileLock

from visitant.errors import InputError

_ALIGNMENT = 64
_LENGTH_BYTES = 8
_LOCK_NAME = "in-use.lock"
_GRACE_SECONDS = 60  # between the creation of a directory and its lock


class ScratchDirectory:
    """A private temporary directory, removed on garbage collection or at exit.

    Creating one also removes those that killed processes left in `parent`.
    """

    def __init__(self, parent: str | PathLike[str] | None) -> None:
        parent = Path(parent or gettempdir()).expanduser().absolute()
        # Locks may be invisible across hosts, so only this host's directories are removed.
        prefix = f"visitant-{zlib.crc32(socket.gethostname().encode()):08x}-"
        for path in parent.glob(f"{prefix}*"):
            with suppress(OSError):
                _remove_if_stale(path)
        with _translate_write_errors(parent):
            self.path = Path(mkdtemp(prefix=prefix, dir=parent))
            lock = _acquire_lock(self.path)
            self.remove = weakref.finalize(self, _remove_directory, self.path, lock)


def _acquire_lock(directory: Path) -> BaseFileLock:
    lock = FileLock(directory / _LOCK_NAME, blocking=False, thread_local=False)
    lock.acquire()
    return lock


def _remove_directory(directory: Path, lock: BaseFileLock) -> None:
    lock.release()
    shutil.rmtree(directory, ignore_errors=True)


def _remove_if_stale(directory: Path) -> None:
    if not directory.is_symlink() and time.time() - directory.stat().st_mtime > _GRACE_SECONDS:
        _remove_directory(directory, _acquire_lock(directory))


def store_value(value: object, directory: Path) -> Path:
    """Write `value` to a new file, so that a retried task cannot corrupt an earlier result."""
    buffers: list[pickle.PickleBuffer] = []
    pickled, spans = pickle.dumps(value, 5, buffer_callback=buffers.append), []
    with (
        _translate_write_errors(directory.parent),
        NamedTemporaryFile(dir=directory, delete=False) as file,
    ):
        for buffer in buffers:
            start = file.seek(-file.tell() % _ALIGNMENT, 1)
            spans.append((start, start + file.write(buffer.raw())))
        length = file.write(pickle.dumps((pickled, spans)))
        file.write(length.to_bytes(_LENGTH_BYTES))
    return Path(file.name)


def load_value(path: Path) -> Any:
    """Load a file that `store_value` wrote."""
    try:
        with path.open("rb") as file:
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    except FileNotFoundError as error:
        raise InputError(
            f"The temporary file {path} is missing. Set scratch= (--scratch) to a persistent "
            "directory that every worker sees at the same path."
        ) from error
    length = int.from_bytes(data[-_LENGTH_BYTES:])
    pickled, spans = pickle.loads(data[-_LENGTH_BYTES - length : -_LENGTH_BYTES])
    return pickle.loads(pickled, buffers=[data[start:end] for start, end in spans])


def copy_deeply[T](value: T) -> T:
    """Copy by pickling, since any view of a loaded value keeps its whole file mapped."""
    return cast(T, pickle.loads(pickle.dumps(value, pickle.HIGHEST_PROTOCOL)))


@contextmanager
def _translate_write_errors(directory: str | PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"Cannot write temporary files in {directory}: {error.strerror or error}."
        raise InputError(f"{message} Set scratch= (--scratch) to another directory.") from error
