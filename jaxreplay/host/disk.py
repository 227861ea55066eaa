"""An `ObservationStorage` in memory-mapped files.

The files are anonymous, so they cannot collide with a user's, and the operating system frees them
when the process ends, however it ends. Only a checkpoint is persistent.
"""

import contextlib
import errno
import mmap
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Self

import jax
import numpy as np

from jaxreplay._utils import filesystem, formatting
from jaxreplay.buffer import observations
from jaxreplay.buffer.state import Config
from jaxreplay.inputs.dispatch import count_bytes

_LOCK_NAME = ".jaxreplay.lock"
_ZERO_BLOCK_BYTES = 2**24


def acquire_directory(directory: Path, resources: contextlib.ExitStack) -> None:
    """Creates `directory`, and locks it against other buffers until `resources` is closed."""
    try:
        resources.enter_context(filesystem.lock_directory(directory, _LOCK_NAME))
    except filesystem.DirectoryLockedError:
        raise BlockingIOError(
            f"{directory} is in use by another HostBuffer. Close that one, or pass a different "
            "directory."
        ) from None


class DiskStorage:
    """One file for each observation ring. The files are deleted with their last reference."""

    def __init__(self, directory: Path, config: Config) -> None:
        self._directory, self._config = directory, config
        # Slot -1 reads this extra last row, which stays zero.
        shapes = [
            x.update(shape=(x.shape[0] + 1, x.shape[1]))
            for x in observations.get_ring_shapes(config)
        ]
        required_bytes, free_bytes = (
            sum(map(count_bytes, shapes)),
            shutil.disk_usage(directory).free,
        )
        try:
            if required_bytes > free_bytes:  # An attempt would briefly fill the disk for others.
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._padded_rings = [_map_temporary_file(directory, x) for x in shapes]
        except OSError as error:
            raise OSError(
                error.errno,
                f"{error.strerror}: the observations need "
                f"{formatting.format_bytes(required_bytes)} in {directory}, which has "
                f"{formatting.format_bytes(free_bytes)} free. Free disk space, pass another "
                "directory, lower capacity, or increase min_mean_episode_length.",
            ) from error
        self.rings = [x[:-1] for x in self._padded_rings]

    def write_rows(self, slots: np.ndarray, rows: Sequence[np.ndarray]) -> None:
        for ring, ring_rows in zip(self.rings, rows, strict=True):
            ring[slots] = ring_rows

    def read_rows(self, slots: np.ndarray) -> list[np.ndarray]:
        return [ring.take(slots, axis=0, mode="wrap") for ring in self._padded_rings]

    def create_empty(self) -> Self:
        return type(self)(self._directory, self._config)


def _map_temporary_file(directory: Path, like: jax.ShapeDtypeStruct) -> np.ndarray:
    if not (size := count_bytes(like)):
        return np.zeros(like.shape, like.dtype)
    with tempfile.TemporaryFile(dir=directory, prefix="jaxreplay_") as file:
        _preallocate_file(file, size)
        memory = mmap.mmap(file.fileno(), size)
    return np.ndarray(like.shape, like.dtype, memory)


def _preallocate_file(file: IO[bytes], size: int) -> None:
    """Allocates all blocks now, because a write to a mapped file on a full disk raises SIGBUS."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
        return
    for start in range(0, size, _ZERO_BLOCK_BYTES):
        file.write(bytes(min(_ZERO_BLOCK_BYTES, size - start)))
    file.flush()
