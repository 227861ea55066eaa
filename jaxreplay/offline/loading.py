"""Loads recorded steps of any format: validates their columns, and builds a buffer that fits them.

A *column* is a NumPy array with one row per step.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

import jaxreplay as replay
from jaxreplay import State, Transition
from jaxreplay.inputs import casting
from jaxreplay.inspection import access
from jaxreplay.types import PyTree

# Chunks of this size bound the temporary memory, and fit the CPU's cache.
_CHUNK_BYTES = 2**22

# Maps positions in `[0, N)`, of any shape, to the steps at those positions.
type StepReader = Callable[[np.ndarray], Transition]


def to_columns(name: str, tree: Any, row_count: int) -> PyTree:
    """Returns `tree` as a pytree of columns. A mapping that is not a pytree becomes a dict."""

    def convert_leaf(path: Any, value: Any) -> PyTree:
        label = name + jax.tree_util.keystr(path)
        if isinstance(value, Mapping):
            return to_columns(label, dict(value), row_count)
        array = casting.to_numeric_array(label, value)
        if array.shape[:1] != (row_count,):
            raise ValueError(
                f"{label} has shape {array.shape}, but must have {row_count:,} rows along its "
                "first axis, to match the rewards. Slice it to the same steps."
            )
        return array

    return jax.tree.map_with_path(
        convert_leaf, tree, is_leaf=lambda x: isinstance(x, list) and is_column(x, row_count)
    )


def is_column(value: Any, row_count: int) -> bool:
    """Returns whether `value` is one column, such as a list of rows, and not a pytree of columns.

    A list or tuple is a pytree only if its length is not `row_count`, but that of each leaf is.
    """
    if type(value) not in (list, tuple):
        return hasattr(value, "__array__")
    if len(value) == row_count:
        return True
    return {getattr(x, "shape", ())[:1] for x in jax.tree.leaves(value)} != {(row_count,)}


def to_reward_columns(name: str, value: Any, row_count: int) -> PyTree:
    """Returns rewards as columns. A single column of `[N, 1]` becomes `[N]`."""
    convert = _to_squeezed_column if is_column(value, row_count) else to_columns
    return convert(name, value, row_count)


def to_flag_column(name: str, value: Any, row_count: int) -> np.ndarray:
    """Returns `[N]` or `[N, 1]` flags as a new `[N]` bool array."""
    array = _to_squeezed_column(name, value, row_count)
    if array.ndim != 1:
        raise ValueError(
            f"{name} has shape {array.shape}, but must be [N] or [N, 1]: one flag for each step. "
            "Concatenate the episodes along the first axis."
        )
    flags: np.ndarray = casting.cast_to_bool(name, array)
    return flags


def _to_squeezed_column(name: str, value: Any, row_count: int) -> np.ndarray:
    array: np.ndarray = to_columns(name, casting.to_numeric_array(name, value), row_count)
    return array[:, 0] if array.shape[1:] == (1,) else array


def take_rows(tree: PyTree, rows: np.ndarray | slice) -> PyTree:
    return jax.tree.map(lambda x: x[rows], tree)


def build_buffer(
    read_steps: StepReader,
    may_end: np.ndarray,
    capacity: float | None,
    options: dict[str, Any],
    trust_flags: bool = False,
) -> State:
    """Returns a buffer that holds all N steps. It fills one ring, and resizes that if necessary.

    Args:
      read_steps: Reads the steps.
      may_end: `[N]` true wherever an episode may end, and at the last step. It sizes the
        observation rings, so a false positive only costs memory.
      capacity: The capacity, or `None` for one at which no episode is split.
      options: Options of `init`.
      trust_flags: Whether the flags mark exactly where episodes end. If so, `add` does not compare
        observations, because its tolerance would count nearly equal rows as suspect resets.
    """
    example, step_count = read_steps(np.zeros((), int)), len(may_end)
    # Tracing `init` validates the options and allocates nothing.
    abstract_state = jax.eval_shape(
        lambda: replay.init(example, 1 if capacity is None else capacity, **options)
    )
    if capacity is not None and replay.capacity(abstract_state) < step_count:
        raise ValueError(
            f"capacity={capacity} is too small for these {step_count:,} steps. Raise it, omit it, "
            "or pass fewer steps."
        )
    lengths = np.diff(np.flatnonzero(may_end), prepend=-1)
    num_rings, mean_length = options.get("num_envs") or 1, step_count // len(lengths)
    # With several rings, one of them may receive all of the shortest episodes.
    min_mean_length = mean_length if num_rings == 1 else int(lengths.min())
    options = {
        "num_envs": None,
        "sharding": None,
        "continuity": "observations",
        "min_mean_episode_length": min_mean_length if capacity is None else 1,
    } | options
    # The steps are added under these options. If `options` differ, `resize` applies them afterward.
    add_options: dict[str, Any] = {"num_envs": None, "sharding": None}
    if trust_flags:
        add_options["continuity"] = "flags"

    if all(options[name] == value for name, value in add_options.items()):
        state = replay.init(example, capacity or step_count, **options)
        state = _add_steps(state, read_steps, step_count)
    else:
        add_options = options | add_options | {"min_mean_episode_length": mean_length}
        state = _add_steps(replay.init(example, step_count, **add_options), read_steps, step_count)
        capacity = capacity or num_rings * _compute_ring_length(state, num_rings)
        state = replay.resize(state, capacity, **options)

    if (stored_count := int(access.read_ring_status(state).size.sum())) < step_count:
        limit = options["min_mean_episode_length"]
        fix = "Lower it" if limit > 1 else "Each also keeps its earlier frames. Raise the capacity"
        raise ValueError(
            f"Only {stored_count:,} of {step_count:,} steps fit, because the episodes, or their "
            f"segments if split, are shorter than min_mean_episode_length={limit} assumes. {fix}."
        )
    return state


def _add_steps(state: State, read_steps: StepReader, step_count: int) -> State:
    """Adds the steps to a buffer of one ring, in chunks of one shape."""
    row_bytes = sum(x.nbytes for x in jax.tree.leaves(read_steps(np.zeros((), int))))
    chunk_length = min(max(_CHUNK_BYTES // row_bytes, 1), step_count)
    for start in range(0, step_count, chunk_length):
        position = np.arange(start, start + chunk_length)
        chunk = read_steps(np.minimum(position, step_count - 1))
        jax.block_until_ready(state)  # Otherwise the chunks accumulate in the device's queue.
        state = replay.add(state, chunk, mask=position < step_count, donate=True)
    return state


def _compute_ring_length(state: State, num_rings: int) -> int:
    """Returns a ring length at which `resize` to `num_rings` splits no episode of `state`."""
    lengths = access.read_episode_table(state).length
    step_count, max_length = int(lengths.sum()), int(lengths.max())
    if len(lengths) <= num_rings:
        return max_length
    # Each ring takes an equal number of steps, plus the rest of the episode in which those end.
    return min(-(-step_count // num_rings) + max_length - 1, step_count)
