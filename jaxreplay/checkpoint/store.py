"""A checkpoint directory: numbered generations, each with a JSON description and named arrays.

The checkpoint is the generation with the highest number. These rules make concurrent saves and
loads safe, although none of them waits for another:

- A save reserves a number above all that are in use, so no number names two generations, and of
  overlapping saves the one that started last wins.
- A generation appears by an atomic rename, and is never modified.
- A generation is removed only after a newer one is durable, and only under its reservation.
- A load that fails while the generations change starts again.

Files in the directory that no save wrote are left as they are.
"""

import contextlib
import json
import os
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxreplay._utils import filesystem
from jaxreplay._utils.filesystem import DirectoryLockedError, list_entries
from jaxreplay.checkpoint import arrays, atomic
from jaxreplay.checkpoint.database import make_corruption_error
from jaxreplay.checkpoint.format import FORMAT, Description

_ANY_NAME = re.compile(r".*", re.DOTALL)
_GENERATION = re.compile(r"jaxreplay_[0-9]+")
_GENERATION_OR_WORKSPACE = re.compile(r"jaxreplay_[0-9]+(\.unfinished)?")
# Orbax, which wrote format 1, had its own temporary directories and two more files.
_ORBAX_TEMPORARY = re.compile(r"jaxreplay_[0-9]+\.orbax-checkpoint-tmp.*")
_GENERATION_ENTRY = re.compile(
    r"(arrays|description)(\.orbax-checkpoint-tmp.*)?|_CHECKPOINT_METADATA|commit_success\.txt"
)


def write_checkpoint(
    path: str | os.PathLike[str],
    description: Description,
    named_arrays: dict[str, Any],
    overwrite: bool,
) -> None:
    """Adds a generation, and removes the superseded ones."""
    directory = filesystem.to_local_path(path).resolve()
    writers = atomic.WriterGroup(named_arrays.values())
    with writers.synchronize_errors():  # Every process validates the path before one creates it.
        _validate_target(directory, overwrite)
    with contextlib.ExitStack() as stack:
        with writers.synchronize_errors():
            name = _reserve_generation(directory, overwrite, stack) if writers.is_leader else ""
        generation = directory / writers.broadcast_name(name)
        with atomic.write_reserved_directory(generation, writers) as temporary_directory:
            with writers.synchronize_errors():
                if writers.is_leader:
                    _write_description(temporary_directory / "description", description)
            arrays.write_arrays(temporary_directory / "arrays", named_arrays, writers)
    with writers.synchronize_errors():
        if writers.is_leader:
            _remove_superseded_generations(directory)


def read_checkpoint[T](
    path: str | os.PathLike[str], read: Callable[[Description, arrays.Reader], T]
) -> T:
    """Returns `read(description, reader)` for the newest generation.

    If a concurrent save removes that generation, `read` is called again for the new one.
    """
    directory, is_retry = filesystem.to_local_path(path).resolve(), False
    while True:
        candidates = list_entries(directory, _GENERATION)
        try:
            generation = _find_newest_generation(directory, candidates)
            with contextlib.ExitStack() as stack:
                # Without the reservation, saves that are faster than the load would starve it.
                # The first attempt writes nothing, and a read-only directory is still readable.
                if is_retry:
                    with contextlib.suppress(OSError):
                        stack.enter_context(atomic.reserve_directory(generation))
                description = _read_description(generation / "description", directory)
                with arrays.open_reader(generation / "arrays", directory) as reader:
                    return read(description, reader)
        except OSError, ValueError:
            if list_entries(directory, _GENERATION) == candidates:
                raise
        is_retry = True


def remove_checkpoint(directory: Path) -> None:
    """Removes what saves wrote in `directory`, and then `directory` if it is empty."""
    atomic.remove_stale_workspaces(directory)
    for generation in _list_generations(directory) + _list_orbax_temporaries(directory):
        with contextlib.suppress(DirectoryLockedError):  # A load is reading it.
            _remove_generation(generation)
    filesystem.remove_empty_directory(directory)


def _validate_target(directory: Path, overwrite: bool) -> None:
    """Raises `FileExistsError` unless a save may write to `directory`."""
    while directory.exists():
        entries = list_entries(directory, _ANY_NAME)
        if any(_is_generation(x) or _is_temporary(x) for x in entries) or (
            not entries and not directory.is_file()
        ):
            if overwrite:
                return
            raise _make_exists_error(directory)
        if list_entries(directory, _ANY_NAME) == entries:  # Otherwise a save has just changed it.
            raise FileExistsError(
                f"{directory} exists and is not a jaxreplay checkpoint, so it is not overwritten. "
                "Choose another path, or remove it."
            )


def _make_exists_error(directory: Path) -> FileExistsError:
    return FileExistsError(f"{directory} exists. Choose another path, or pass overwrite=True.")


def _reserve_generation(directory: Path, overwrite: bool, stack: contextlib.ExitStack) -> str:
    """Returns the name of the next generation, which stays reserved until `stack` exits."""
    number = 1
    if overwrite:
        atomic.remove_stale_workspaces(directory)
    while True:
        if overwrite:
            number = _get_highest_number(directory, _GENERATION_OR_WORKSPACE) + 1
        generation = directory / f"jaxreplay_{number}"
        with contextlib.suppress(DirectoryLockedError), contextlib.ExitStack() as attempt:
            attempt.enter_context(atomic.reserve_directory(generation))
            # Another save may have used this number, and finished, before the lock was acquired.
            if _get_highest_number(directory, _GENERATION) < number:
                stack.push(attempt.pop_all())
                return generation.name
        if not overwrite:
            raise _make_exists_error(directory)


def _remove_superseded_generations(directory: Path) -> None:
    """Removes all generations but the newest, which may be another save's."""
    if superseded := _list_generations(directory)[:-1] + _list_orbax_temporaries(directory):
        filesystem.sync_directory_and_parents(directory)  # That save may not have flushed yet.
    for generation in superseded:
        # The save has succeeded. A generation that is in use now is left for the next save.
        with contextlib.suppress(OSError):
            _remove_generation(generation)


def _remove_generation(generation: Path) -> None:
    """Moves what a save wrote in `generation` to its workspace, which is then removed."""
    if generation.is_symlink():  # No save creates a link, so its target belongs to the user.
        return
    with atomic.reserve_directory(generation) as workspace:
        if _has_only_generation_entries(generation):
            generation.rename(workspace / "removed")
            return
        (workspace / "removed").mkdir()
        entries = list_entries(generation, _GENERATION_ENTRY)
        # The description is last, so that the next save recognizes a partly removed generation.
        for entry in sorted(entries, key=lambda entry: entry.name == "description"):
            entry.rename(workspace / "removed" / entry.name)


def _find_newest_generation(directory: Path, candidates: list[Path]) -> Path:
    if generations := list(filter(_is_generation, candidates)):
        return max(generations, key=_parse_number)
    if not directory.exists():
        raise FileNotFoundError(f"There is no checkpoint at {directory}: the path is missing.")
    if any((candidate / "arrays" / "manifest.ocdbt").exists() for candidate in candidates):
        raise make_corruption_error(directory, "description")
    if any(map(_is_temporary, list_entries(directory, _ANY_NAME))):
        raise ValueError(
            f"The checkpoint at {directory} is incomplete: its first save was killed, or is "
            "still running."
        )
    raise ValueError(
        f"{directory} is not a jaxreplay checkpoint. Pass the path that was given to save()."
    )


def _parse_number(entry: Path) -> int:
    return int(entry.stem.rpartition("_")[2])


def _get_highest_number(directory: Path, pattern: re.Pattern[str]) -> int:
    return max(map(_parse_number, list_entries(directory, pattern)), default=0)


def _list_generations(directory: Path) -> list[Path]:
    """Returns the generations in `directory`, oldest first."""
    return sorted(filter(_is_generation, list_entries(directory, _GENERATION)), key=_parse_number)


def _list_orbax_temporaries(directory: Path) -> list[Path]:
    return list(filter(_is_temporary, list_entries(directory, _ORBAX_TEMPORARY)))


def _is_generation(entry: Path) -> bool:
    return (
        bool(_GENERATION.fullmatch(entry.name)) and (entry / "description" / "metadata").is_file()
    )


def _is_temporary(entry: Path) -> bool:
    """Returns whether `entry` belongs to a running or killed save."""
    if _ORBAX_TEMPORARY.fullmatch(entry.name):
        return entry.is_dir() and _has_only_generation_entries(entry)
    return bool(atomic.WORKSPACE.fullmatch(entry.name))


def _has_only_generation_entries(directory: Path) -> bool:
    return all(_GENERATION_ENTRY.fullmatch(x.name) for x in list_entries(directory, _ANY_NAME))


def _compute_checksum(data: bytes) -> bytes:
    return b"%08x" % zlib.crc32(data)


def _write_description(directory: Path, description: Description) -> None:
    text = json.dumps(description).encode()
    filesystem.write_file_atomically(directory / "metadata", text)
    filesystem.write_file_atomically(directory / "crc32", _compute_checksum(text))


def _read_description(directory: Path, checkpoint: Path) -> Description:
    text, checksum_file = (directory / "metadata").read_bytes(), directory / "crc32"
    if checksum_file.exists() and checksum_file.read_bytes() != _compute_checksum(text):
        raise make_corruption_error(checkpoint, "description")
    try:
        description: Description = json.loads(text)
        is_newer = description["jaxreplay_format"] > FORMAT
    except (ValueError, KeyError, TypeError) as error:
        raise make_corruption_error(checkpoint, "description") from error
    if is_newer:
        raise ValueError(
            f"The checkpoint at {checkpoint} has format {description['jaxreplay_format']}, which "
            f"is newer than this jaxreplay's format {FORMAT}. Upgrade jaxreplay to load it."
        )
    return description
