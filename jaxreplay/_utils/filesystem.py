"""Local paths, atomic and durable writes, and directory locks."""

import contextlib
import errno
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

# `Path` shortens "gs://bucket" to "gs:/bucket", so well-known schemes also match with one slash.
_URL = re.compile(r"[a-z][a-z0-9+.-]+://|(gs|gcs|s3|az|abfss?|hdfs|https?|file):/", re.IGNORECASE)
# The directory is not readable, or its file system does not support fsync on directories.
_SYNC_UNSUPPORTED = (errno.EACCES, errno.EPERM, errno.EINVAL, errno.ENOTSUP, errno.EROFS)
_MAX_LOCK_ATTEMPTS = 100


class DirectoryLockedError(BlockingIOError):
    """`lock_directory` found the lock held, by this process or another."""


def to_local_path(path: str | os.PathLike[str]) -> Path:
    """Returns `path` with `~` expanded. Raises `ValueError` if it is a URL."""
    text = os.fspath(path)
    if _URL.match(text):
        raise ValueError(
            f"{text} is a URL, but jaxreplay reads and writes only the local file system. Mount "
            "the storage, or use a local directory and copy it. If a local directory has this "
            "name, pass its absolute path."
        )
    return Path(os.path.expanduser(text))


def list_entries(directory: Path, pattern: re.Pattern[str]) -> list[Path]:
    """Returns the sorted entries whose names match `pattern`, or `[]` if there is no directory."""
    try:
        return sorted(entry for entry in directory.iterdir() if pattern.fullmatch(entry.name))
    except FileNotFoundError, NotADirectoryError:
        return []


def remove_empty_directory(directory: Path) -> None:
    """Removes `directory` if it exists and is empty."""
    with contextlib.suppress(OSError):
        directory.rmdir()


@contextlib.contextmanager
def replace_file_atomically(target: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yields a temporary path to write, which replaces `target` unless the block raises.

    The temporary path has the suffix of `target`, in lower case. Missing parents are created.
    Without `overwrite`, raises `FileExistsError` if `target` exists when the block ends.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as directory:
        temporary_file = Path(directory, "temporary" + target.suffix.lower()).absolute()
        yield temporary_file
        with temporary_file.open("r+b") as file:
            os.fsync(file.fileno())
        if overwrite:
            temporary_file.replace(target)
        else:
            _create_file_exclusively(temporary_file, target)
    sync_directory_and_parents(target.parent)


def _create_file_exclusively(source: Path, target: Path) -> None:
    """Gives `target` the contents of `source`. Of concurrent calls, exactly one succeeds."""
    try:
        os.link(source, target)
    except OSError:
        # `target` exists, or the file system has no hard links (FAT, many FUSE mounts). Exclusive
        # creation raises in the first case, and reserves the name in the second.
        target.touch(exist_ok=False)
        source.replace(target)


def write_file_atomically(path: Path, data: bytes, *, overwrite: bool = True) -> None:
    """Creates or replaces the file at `path`, and returns when it is durable."""
    with replace_file_atomically(path, overwrite=overwrite) as temporary_file:
        temporary_file.write_bytes(data)


def rename_directory_durably(source: Path, target: Path) -> None:
    """Renames a directory atomically, and returns when a power failure can no longer undo that."""
    _sync_directory(source)
    source.rename(target)
    sync_directory_and_parents(target.parent)


def sync_directory_and_parents(directory: Path) -> None:
    """Flushes `directory` and its ancestors up to the mount point.

    A directory's own entry is stored in its parent. Any ancestor may be new and not yet flushed,
    even if this process did not create it.
    """
    directory = directory.resolve()
    for ancestor in (directory, *directory.parents):
        _sync_directory(ancestor)
        if os.path.ismount(ancestor):
            break


def _sync_directory(directory: Path) -> None:
    if os.name != "posix":  # Windows cannot open a directory.
        return
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _SYNC_UNSUPPORTED:
            raise


@contextlib.contextmanager
def lock_directory(directory: Path, lock_name: str) -> Iterator[None]:
    """Creates `directory` if it is missing, and holds an exclusive lock on it. Never waits.

    On exit, which may be in another thread, the lock file is removed, and so are the directories
    that this call created, if they are empty. The operating system releases the lock of a killed
    process. A forked child does not hold the lock, and removes nothing.

    Args:
      directory: The directory to lock.
      lock_name: The name of the lock file in `directory`.

    Raises:
      DirectoryLockedError: The lock is held, by this process or another.
      NotADirectoryError: `directory` or one of its ancestors is a file.
    """
    import filelock

    directory, owner_pid = directory.absolute(), os.getpid()
    lock = filelock.FileLock(directory / lock_name, thread_local=False)
    created: set[Path] = set()
    try:
        for attempt in range(1, _MAX_LOCK_ATTEMPTS + 1):
            try:
                created.update(x for x in (directory, *directory.parents) if not x.exists())
                _create_directory(directory)
                lock.acquire(blocking=False)
                break
            except filelock.Timeout:
                raise DirectoryLockedError(f"{directory} is locked.") from None
            except FileNotFoundError, FileExistsError:  # The previous holder has just removed it.
                if attempt == _MAX_LOCK_ATTEMPTS:
                    raise
        yield
    finally:
        if os.getpid() == owner_pid:
            if lock.is_locked:
                # Unlinking after the release could remove the next holder's file. Windows cannot
                # unlink an open file; filelock removes it there.
                with contextlib.suppress(OSError):
                    (directory / lock_name).unlink()
                lock.release()
            for path in sorted(created, reverse=True):
                remove_empty_directory(path)


def _create_directory(directory: Path) -> None:
    if directory.is_file():
        raise NotADirectoryError(f"{directory} is a file. Pass the path of a directory.")
    directory.mkdir(parents=True, exist_ok=True)
