"""Read-only access to a buffer, for plots, printing, listings, resizing and export.

Except for `metrics`, these functions take a concrete buffer, which may be sharded, and return NumPy
arrays. If the buffer spans several processes, all of them must make the call.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._utils import counters
from jaxreplay._utils.devices import without_mesh
from jaxreplay.buffer import priorities, snapshot, steps
from jaxreplay.buffer.state import State, get_shard_count, to_host
from jaxreplay.buffer.steps import Address
from jaxreplay.inputs.dispatch import make_jit_decorator
from jaxreplay.sampling.fields import read_steps
from jaxreplay.types import Index, PyTree

# Steps are read in blocks of a fixed size. One compiled program then serves every fill level, and
# the device needs no memory for a second copy of the buffer.
_BLOCK_BYTES = 2**20
_SCALAR_FIELD_BYTES = 16

# Readers of the fields that are not columns of the step table.
_DERIVED_FIELDS: dict[str, Callable[[State, Address], PyTree]] = {
    "step": functools.partial(read_steps, stacked=False),
    "priority": lambda state, address: priorities.get_priorities(state, address.slot),
    "age": lambda state, address: address.age,
    "slot": lambda state, address: address.slot % state.config.ring_length,
}


class RingStatus(NamedTuple):
    """The occupancy of each environment's ring, as `[..., E]` arrays with any vmap axes first."""

    size: np.ndarray
    write_pointer: np.ndarray
    num_episodes: np.ndarray


@without_mesh()
def read_ring_status(state: State) -> RingStatus:
    return _make_ring_status(state, steps.fetch_pointers(state))


def _make_ring_status(state: State, pointers: steps.Pointers) -> RingStatus:
    """Converts NumPy or JAX `pointers`. A ring of plain items has 0 episodes."""
    num_episodes = pointers.num_episodes * (not state.config.holds_items)
    return RingStatus(pointers.size, pointers.slot, num_episodes)


def read_counters(state: State) -> dict[str, Any]:
    """Returns each counter as a Python int, summed over environments and vmapped buffers."""
    totals = {
        name: counters.sum_exactly(words) for name, words in read_counter_words(state).items()
    }
    return dict.fromkeys(priorities.COUNTERS, 0) | totals


@without_mesh()
def read_counter_words(state: State) -> dict[str, np.ndarray]:
    """Returns the counters of each environment or shard, as `[..., 2]` uint32s, low word first."""
    return {name: to_host(words) for name, words in _unpack_counters(state).items()}


_unpack_counters = make_jit_decorator()(snapshot.get_counters)


@make_jit_decorator()
def compute_metrics(state: State) -> tuple[dict[str, Array], Array, Array]:
    """Returns the counters, the step count and the episode count, in float32. It may be traced."""
    status = _make_ring_status(state, steps.get_pointers(state))
    step_count, episode_count = (
        x.sum(axis=-1).astype(jnp.float32) for x in (status.size, status.num_episodes)
    )
    totals = jax.tree.map(counters.sum_as_float32, snapshot.get_counters(state))
    defaults = dict.fromkeys(priorities.COUNTERS, jnp.zeros_like(step_count))
    return defaults | totals, step_count, episode_count


class PrioritySettings(NamedTuple):
    """The scalars of a prioritised buffer, as `[..., shards]` arrays."""

    alpha: np.ndarray
    default_priority: np.ndarray


@without_mesh()
def read_priority_settings(state: State) -> PrioritySettings:
    return PrioritySettings(*map(to_host, _unpack_priority_settings(state)))


_unpack_priority_settings = make_jit_decorator()(priorities.get_settings)


@without_mesh()
def read_fields(state: State, *names: str) -> list[PyTree]:
    """Returns `[size]` fields of all stored steps, by environment and oldest first.

    Args:
      state: A buffer.
      *names: "step", for the step with single frames or the item; "priority"; "age"; "slot",
        within its ring; or, for transitions, "episode_step", "terminated" or "truncated".
    """
    row_bytes = _SCALAR_FIELD_BYTES
    if "step" in names:
        row_bytes += sum(x.nbytes for x in state.config.example.leaves)
    block_size = min(max(_BLOCK_BYTES // row_bytes, 1), state.config.capacity)
    shard_sizes = read_ring_status(state).size.reshape(get_shard_count(state), -1).sum(axis=1)
    fields: Any = None
    offset = 0
    for shard_index, size in enumerate(shard_sizes.tolist()):
        shard_state = get_shard(state, shard_index)
        next_block = _read_block(shard_state, 0, block_size, names)
        for start in range(0, max(size, 1), block_size):
            block, row_count = next_block, min(block_size, size - start)
            if start + block_size < size:  # Overlap the next gather with this block's copy.
                next_block = _read_block(shard_state, start + block_size, block_size, names)
            if fields is None:
                fields = jax.tree.map(
                    lambda x: np.empty((shard_sizes.sum(), *x.shape[1:]), x.dtype), block
                )
            for target, source in zip(jax.tree.leaves(fields), jax.tree.leaves(block), strict=True):
                target[offset : offset + row_count] = np.asarray(source)[:row_count]
            offset += row_count
    return list(fields)


@make_jit_decorator(2, 3)
def _read_block(state: State, start: Any, block_size: int, names: tuple[str, ...]) -> list[PyTree]:
    position = start + jnp.arange(block_size, dtype=jnp.int32)
    address = steps.locate_by_position(state, position).load_rows(state)
    return [
        _DERIVED_FIELDS[x](state, address) if x in _DERIVED_FIELDS else address.read(state, x)
        for x in names
    ]


def read_fields_by_slot(state: State, *names: str) -> list[np.ndarray]:
    """Returns "age" and the scalar fields `names`, as `[E, slots]`. Empty slots have age -1."""
    sizes = read_ring_status(state).size
    slot, age, *fields = read_fields(state, "slot", "age", *names)
    env = np.repeat(np.arange(len(sizes)), sizes)
    grids = []
    for values, fill_value in ((age, -1), *((x, 0) for x in fields)):
        grids.append(np.full((len(sizes), state.config.ring_length), fill_value, values.dtype))
        grids[-1][env, slot] = values
    return grids


class EpisodeTable(NamedTuple):
    """One row for each stored episode, in the order of `read_fields`.

    Attributes:
      env: The episode's environment.
      start: The position of its first stored step.
      length: The number of its stored steps.
      first_episode_step: The `episode_step` at `start`, which is 0 unless the episode is cut.
      terminated: The flag of its last stored step.
      truncated: The flag of its last stored step.
    """

    env: np.ndarray
    start: np.ndarray
    length: np.ndarray
    first_episode_step: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


def read_episode_table(state: State) -> EpisodeTable:
    episode_step, terminated, truncated = read_fields(
        state, "episode_step", "terminated", "truncated"
    )
    sizes = read_ring_status(state).size
    ring_stops, is_last = np.cumsum(sizes), terminated | truncated
    is_last[ring_stops[sizes > 0] - 1] = True
    last = np.flatnonzero(is_last)
    length = np.diff(last, prepend=-1)
    start, env = last + 1 - length, np.searchsorted(ring_stops, last, "right")
    return EpisodeTable(env, start, length, episode_step[start], terminated[last], truncated[last])


@without_mesh()
def get_shard(state: State, shard_index: int) -> State:
    """Returns one shard as an unsharded buffer. Arrays on local devices are not copied."""
    shard_count = get_shard_count(state)

    def get_leaf_shard(leaf: Any) -> Array:
        row_count = len(leaf) // shard_count
        rows = slice(shard_index * row_count, (shard_index + 1) * row_count)
        if isinstance(leaf, Array) and leaf.is_fully_addressable:
            if shard_count == 1:
                return leaf
            for leaf_shard in leaf.addressable_shards:
                if leaf_shard.index[0] == rows:
                    data: Array = leaf_shard.data
                    return data
        return jnp.array(to_host(leaf)[rows])

    shard_state: State = jax.tree.map(get_leaf_shard, state)
    return shard_state


@without_mesh()
def read_masses(state: State) -> np.ndarray:
    """Returns the mass in each slot of an unsharded, prioritised buffer."""
    return np.asarray(priorities.get_all_masses(state), float)


@without_mesh()
def find_slot(state: State, index: Index) -> np.ndarray:
    """Returns each step's position in `read_masses`, or -1 if `index` is stale."""
    return np.asarray(_resolve_slot(state, index))


@make_jit_decorator()
def _resolve_slot(state: State, index: Index) -> Array:
    return steps.locate_by_index(state, index).slot
