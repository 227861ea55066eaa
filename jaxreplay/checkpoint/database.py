"""Opens a directory as a TensorStore key-value store (OCDBT), and translates its errors."""

import contextlib
import ctypes
import errno
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorstore as ts

from jaxreplay._utils.filesystem import list_entries

_MANIFEST = "manifest.ocdbt"
_PER_PROCESS_DATABASE = re.compile(r"ocdbt\.process_\d+")
# TensorStore treats a backslash as a separator, reserves ".__lock", and requires UTF-8.
_UNSUPPORTED_PATH = re.compile(r"\\|\.__lock(/|$)|[\ud800-\udfff]")
_OS_ERROR_CODE = re.compile(r"os_error_code='(\d+)'")
# An array that Orbax stored with one chunk per row has a large index, which is slow to decode.
_INDEX_CACHE_BYTES = 2**30


def make_corruption_error(checkpoint: Path, part: str) -> ValueError:
    """Returns the error for a checkpoint whose `part` is missing or fails its checksum."""
    return ValueError(
        f"The checkpoint at {checkpoint} is corrupt or truncated: its {part} cannot be read. "
        "Copy the complete directory again, or load an earlier checkpoint."
    )


def extract_os_error(error: ValueError, path: Path) -> OSError | None:
    """Returns the file-system error behind a TensorStore error, unless a file is just missing."""
    match = _OS_ERROR_CODE.search(str(error))
    if not match:
        return None
    code = int(match[1])
    if sys.platform == "win32":  # The code is from GetLastError, and is not an errno.
        cause = ctypes.WinError(code)
    else:
        cause = OSError(code, os.strerror(code))
    cause.filename = str(path)
    return None if cause.errno == errno.ENOENT else cause


@contextlib.contextmanager
def open_for_writing(directory: Path) -> Iterator[ts.KvStore]:
    """Yields the database in `directory`. Several processes may write to it concurrently."""
    with _create_spec(directory) as spec:
        yield ts.KvStore.open(spec).result()


@contextlib.contextmanager
def open_for_reading(directory: Path) -> Iterator[ts.KvStore]:
    """Yields the database in `directory`, or the union of those that Orbax left unmerged."""
    context = ts.Context({"cache_pool": {"total_bytes_limit": _INDEX_CACHE_BYTES}})
    with contextlib.ExitStack() as stack:
        spec, *others = (stack.enter_context(_create_spec(x)) for x in _find_databases(directory))
        if others:
            layers = [
                {"exact": key.decode(), "strip_prefix": 0, "base": other}
                for other in others
                for key in ts.KvStore.open(other, context=context).result().list().result()
            ]
            spec = {"driver": "kvstack", "layers": [{"base": spec}, *layers]}
        yield ts.KvStore.open(spec, context=context).result()


def _find_databases(directory: Path) -> list[Path]:
    """Returns the directories that hold the data of the database in `directory`.

    Orbax, which wrote format 1, creates one database per process and then merges them. Under a
    path with brackets or a backslash it skipped the merge. With a backslash it also wrote the data
    to the path that has a slash instead, and left it there under its temporary names.
    """
    if (directory / _MANIFEST).exists():
        return [directory]
    slashed, suffix = Path(directory.as_posix().replace("\\", "/")), ".orbax-checkpoint-tmp"
    candidates = [directory]
    if slashed != directory:
        parents = (slashed.parent, Path(f"{slashed.parent}{suffix}"))
        candidates += [parent / (slashed.name + suffix) for parent in parents]
    for candidate in candidates:
        if databases := list_entries(candidate, _PER_PROCESS_DATABASE):
            return databases
    return [directory]


@contextlib.contextmanager
def _create_spec(directory: Path) -> Iterator[dict[str, Any]]:
    """Yields the spec of `directory`, through a symlink if TensorStore cannot use its path."""
    with contextlib.ExitStack() as stack:
        directory = directory.resolve()
        if _UNSUPPORTED_PATH.search(directory.as_posix()):
            link = Path(stack.enter_context(tempfile.TemporaryDirectory()), "link")
            link.symlink_to(directory)
            directory = link
        yield {"driver": "ocdbt", "base": {"driver": "file", "path": f"{directory.as_posix()}/"}}
