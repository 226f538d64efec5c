"""Atomic writes of one or several files."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from visitant.errors import InputError

_STAGING_PREFIX = ".visitant-"
_STALE_SECONDS = 86_400


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Expand a leading ``~`` to the home directory."""
    # `Path.expanduser` raises on a file name such as "~old.toml".
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def stage_files(directory: Path) -> Iterator[Path]:
    """Yield a staging directory whose files are moved into `directory` on success.

    A file inherits the permissions of the file that it replaces.
    """
    try:
        directory.mkdir(parents=True, exist_ok=True)
        _remove_stale_directories(directory)
        with TemporaryDirectory(prefix=_STAGING_PREFIX, dir=directory) as staging_directory:
            yield Path(staging_directory)
            files = sorted(Path(staging_directory).iterdir())
            for file in files:
                with file.open("r+b") as stream:
                    os.fsync(stream.fileno())
                _copy_permissions(directory / file.name, file)
            _commit_files(files, directory)
    except OSError as error:
        if directory.name.startswith(_STAGING_PREFIX):
            raise  # A nested write: the outer one reports the destination directory.
        failed_path = error.filename2 or directory
        reason = os.strerror(error.errno) if error.errno else error
        raise InputError(f"Cannot write to {failed_path}: {reason}.") from error


def write_file(path: str | os.PathLike[str], data: bytes | memoryview, overwrite: bool) -> None:
    """Write one file atomically, following a symbolic link."""
    path = expand_path(path)
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists already. Choose another name, or pass overwrite=True.")
    if path.is_symlink():
        path = path.resolve()
    with stage_files(path.parent) as staging_directory:
        (staging_directory / path.name).write_bytes(data)


def _copy_permissions(source: Path, target: Path) -> None:
    if not source.is_file():
        return
    status = source.stat()
    if hasattr(os, "chown"):
        # Only root can set the owner, and only a member can set the group.
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(target, owner, group)
    with suppress(OSError):  # Some network and FAT file systems have no permissions.
        shutil.copystat(source, target)  # Unlike `copymode`, this copies access control lists.
        os.utime(target)


def _commit_files(files: list[Path], directory: Path) -> None:
    """Move `files` into `directory`; roll back if a move fails, as on a locked file."""
    with TemporaryDirectory(prefix=_STAGING_PREFIX, dir=directory) as backup_directory:
        new_files = [file for file in files if not (directory / file.name).exists()]
        for file in files:
            # Back up by hard link, where supported, so that the destination always exists.
            with suppress(OSError):
                Path(backup_directory, file.name).hardlink_to(directory / file.name)
        try:
            for file in files:
                file.replace(directory / file.name)
        except BaseException:
            for moved in (file for file in files if not file.exists()):
                if moved in new_files:
                    (directory / moved.name).unlink()
                elif Path(backup_directory, moved.name).exists():
                    Path(backup_directory, moved.name).replace(directory / moved.name)
            raise


def _remove_stale_directories(directory: Path) -> None:
    """Remove the staging directories of killed processes. A recent one may still be in use."""
    for staging_directory in directory.glob(f"{_STAGING_PREFIX}{'?' * 8}"):
        with suppress(OSError):
            if time.time() - staging_directory.stat().st_mtime > _STALE_SECONDS:
                shutil.rmtree(staging_directory)
