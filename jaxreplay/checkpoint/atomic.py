"""Creates a directory atomically, from one process or from several that write it together.

The directory `target` is written inside its *workspace*, a locked sibling directory, and then
renamed. The lock reserves the name of `target`, and distinguishes a running save from a killed
one. Nothing waits for a lock, so a save from a signal handler cannot deadlock with the save that
it interrupted.
"""

import contextlib
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxreplay._utils import filesystem

WORKSPACE = re.compile(r"jaxreplay_\w+\.unfinished")
_LOCK_NAME = ".lock"
_MAX_NAME_BYTES = 255


class WriterGroup:
    """The processes that save some arrays: all if an array spans several, otherwise this one.

    Attributes:
      is_leader: Whether this process creates, renames and removes the directories.
    """

    def __init__(self, arrays: Iterable[Any]) -> None:
        self._is_distributed = any(
            isinstance(array, jax.Array) and not array.is_fully_addressable for array in arrays
        )
        self.is_leader = not self._is_distributed or jax.process_index() == 0

    def broadcast_name(self, name: str) -> str:
        """Returns the file name that the leader passed. All writers must call this."""
        padded = np.frombuffer(name.encode().ljust(_MAX_NAME_BYTES), np.uint8)
        return self._all_gather(padded)[0].tobytes().decode().rstrip()

    @contextlib.contextmanager
    def synchronize_errors(self) -> Iterator[None]:
        """Ends the block with a barrier, and raises in every writer if it raised in any."""
        try:
            yield
        except Exception:
            self._all_gather(np.array(1, np.int32))
            raise
        if (failed := np.flatnonzero(self._all_gather(np.array(0, np.int32)))).size:
            raise OSError(f"The save failed in process {failed[0]}. See that process's error.")

    def _all_gather(self, value: np.ndarray) -> np.ndarray:
        if not self._is_distributed:
            return value[None]
        return multihost_utils.process_allgather(value[None], tiled=True)


@contextlib.contextmanager
def write_directory_atomically(target: Path, writers: WriterGroup) -> Iterator[Path]:
    """Yields an empty temporary directory, which becomes `target` unless the block raises."""
    with contextlib.ExitStack() as stack:
        with writers.synchronize_errors():
            if writers.is_leader:
                remove_stale_workspaces(target.parent)
                stack.enter_context(reserve_directory(target))
        with write_reserved_directory(target, writers) as temporary_directory:
            yield temporary_directory


@contextlib.contextmanager
def write_reserved_directory(target: Path, writers: WriterGroup) -> Iterator[Path]:
    """Like `write_directory_atomically`, for a `target` that the leader has already reserved."""
    # The name is random so that late writes of an earlier, interrupted save cannot reach it.
    temporary_directory = _get_workspace(target) / writers.broadcast_name(secrets.token_hex(4))
    with writers.synchronize_errors():
        if writers.is_leader:
            temporary_directory.mkdir()
    yield temporary_directory
    with writers.synchronize_errors():
        if writers.is_leader:
            filesystem.rename_directory_durably(temporary_directory, target)


@contextlib.contextmanager
def reserve_directory(target: Path) -> Iterator[Path]:
    """Locks and yields the workspace of `target`. On exit, removes it with all its contents.

    Raises:
      DirectoryLockedError: Another call has reserved `target`.
    """
    workspace = _get_workspace(target)
    with filesystem.lock_directory(workspace, _LOCK_NAME):
        try:
            yield workspace
        finally:
            for entry in workspace.iterdir():
                if entry.name != _LOCK_NAME:
                    shutil.rmtree(entry, ignore_errors=True)
    filesystem.remove_empty_directory(workspace)


def remove_stale_workspaces(directory: Path) -> None:
    """Removes the workspaces that killed saves left in `directory`, but none that is in use."""
    for workspace in filesystem.list_entries(directory, WORKSPACE):
        if not workspace.is_symlink():
            with contextlib.suppress(OSError), reserve_directory(workspace):
                pass


def _get_workspace(target: Path) -> Path:
    """Returns the workspace of `target`. A workspace is its own workspace."""
    return target.with_name(f"jaxreplay_{target.stem.removeprefix('jaxreplay_')}.unfinished")
