"""A run's checkpoints. `STEP/learner` is written after `STEP/buffer`, and marks it complete."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import jaxreplay as replay
from jaxreplay._utils import filesystem
from jaxreplay.checkpoint import arrays, atomic, store
from jaxreplay.train.errors import UsageError
from jaxreplay.train.learner import RunState
from jaxreplay.types import PyTree

_STEP_NAME = re.compile(r"[1-9][0-9]*")
# The suffix is that of a temporary directory in format 1.
_LEARNER_NAME = re.compile(r"learner(\.orbax-checkpoint-tmp.*)?")
_ABSENT_IN_FORMAT_1 = {"shared.logged"}  # Initialised to zero.


def find_latest_step(root: Path) -> int:
    """Returns the step of the newest complete checkpoint, or 0."""
    paths = filesystem.list_entries(root, _STEP_NAME)
    return max((int(path.name) for path in paths if (path / "learner").is_dir()), default=0)


def delete_other_checkpoints(root: Path, step: int) -> None:
    """Deletes all other checkpoints, complete or not, and keeps the user's files in them."""
    for path in filesystem.list_entries(root, _STEP_NAME):
        if int(path.name) != step and not path.is_symlink():
            for learner in filesystem.list_entries(path, _LEARNER_NAME):
                shutil.rmtree(learner)
            atomic.remove_stale_workspaces(path)
            store.remove_checkpoint(path / "buffer")
            filesystem.remove_empty_directory(path)


def get_buffer_path(root: Path, step: int) -> Path:
    """Returns the path that `replay.load` opens."""
    return root / str(step) / "buffer"


def save_checkpoint(root: Path, step: int, state: RunState) -> None:
    """Writes a checkpoint. All processes must call it."""
    path, leaves = get_buffer_path(root, step), _get_named_leaves(state)
    writers = atomic.WriterGroup(leaves.values())
    try:
        if isinstance(state.buffer, replay.HostBuffer):
            state.buffer.save(path, overwrite=True)
        else:
            replay.save(path, state.buffer, overwrite=True)
        with atomic.write_directory_atomically(
            path.with_name("learner"), writers
        ) as temporary_directory:
            arrays.write_arrays(temporary_directory, leaves, writers)
    except OSError as error:
        raise UsageError(
            f"Failed to write the checkpoint for step {step:,} to {path.parent}: {error}. The "
            "previous checkpoint is intact. Fix the error, and rerun with --resume."
        ) from error


def load_checkpoint(root: Path, step: int, like: RunState) -> RunState:
    """Reads a checkpoint into the shardings of `like`, whatever devices wrote it.

    If `like` has no buffer, none is read.
    """
    path, expected = get_buffer_path(root, step).with_name("learner"), _get_named_leaves(like)
    try:
        with arrays.open_reader(path, path) as reader:
            stored = reader.list_names()
            _validate_array_names(path, stored, {name for name, x in expected.items() if x.size})
            leaves = [
                reader.array(name, x, x.sharding, 0)
                if name in stored
                else jnp.zeros(x.shape, x.dtype, device=x.sharding)
                for name, x in expected.items()
            ]
    except arrays.MismatchError as error:
        raise UsageError(
            f"{error} It does not fit the run's settings.json: undo any change to that file, or "
            "to the environment."
        ) from error
    except ValueError as error:
        raise UsageError(str(error)) from error
    state = jax.tree.unflatten(jax.tree.structure(like.replace(buffer=None)), leaves)
    if like.buffer is None:
        return state
    return state.replace(
        buffer=load_buffer(root, step, lambda path: replay.load(path, like.buffer))
    )


def load_buffer(root: Path, step: int, load: Callable[[Path], Any]) -> Any:
    """Reads only a checkpoint's buffer, with `load`."""
    try:
        return load(get_buffer_path(root, step))
    except ValueError as error:
        raise UsageError(str(error)) from error


def _validate_array_names(path: Path, stored: set[str], required: set[str]) -> None:
    if differing := sorted((stored ^ required) - _ABSENT_IN_FORMAT_1):
        verb = "has an unexpected" if differing[0] in stored else "lacks the"
        raise arrays.MismatchError(f"The checkpoint at {path} {verb} array {differing[0]}.")


def _get_named_leaves(state: RunState) -> dict[str, PyTree]:
    """Returns the arrays by their stored names, which consist of the records' field names."""
    leaves = jax.tree.leaves_with_path(state.replace(buffer=None))
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
