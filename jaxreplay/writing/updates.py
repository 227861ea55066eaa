"""The public functions that modify stored steps: their priorities, fields and episode ends."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreplay import backend
from jaxreplay._utils import arguments
from jaxreplay.buffer import priorities, steps
from jaxreplay.buffer.state import State, validate_single_buffer, validate_state
from jaxreplay.inputs import casting
from jaxreplay.inputs.dispatch import make_state_writer
from jaxreplay.types import AxisName, Index, PyTree


def update_priorities(
    state: State,
    index: Index,
    priority: ArrayLike,
    *,
    donate: bool = False,
    axis_name: AxisName = None,
) -> State:
    """Returns the state with new priorities for the steps at `index`.

    A priority is stored as `clip(abs(priority), 1e-6, 1e20)`, so TD errors can be passed as they
    are. Duplicate indices keep the maximum. A row whose step was evicted is skipped and counted as
    stale. Any other row that is not finite is skipped and counted as rejected. A uniform buffer is
    unchanged.

    Args:
      state: A buffer.
      index: From a batch, however long ago it was sampled.
      priority: With the shape of `index`, or a scalar.
      donate: Whether to update in place and invalidate `state`. Under an outer `jit`, no effect.
      axis_name: The mesh axis over whose shards the default priority is shared.

    Examples:
      >>> index = replay.index_at(state, np.array([0, 1]))
      >>> state = replay.update_priorities(state, index, np.array([-4.0, 0.5]))
      >>> replay.priorities(state).tolist()
      [4.0, 0.5, 1.0, 1.0, 1.0]
    """
    return _update_priorities(donate, state, index, casting.cast_host_priority(priority), axis_name)


def update_priorities_traced(
    state: State, index: Index, priority: Array, axis_name: AxisName
) -> State:
    """The traced part of `update_priorities`."""
    validate_single_buffer(state)
    priority = casting.broadcast_to_rows(
        "priority", priority, steps.validate_index_type(index).shape
    )
    if not state.config.prioritized or not priority.size:
        return state
    rows = jax.tree.map(jnp.ravel, (index, lax.stop_gradient(priority)))
    state = backend.update_in_place(_write_priorities, priorities.get_storage, state, *rows)
    return priorities.synchronize_default(state, axis_name)


_update_priorities = make_state_writer(update_priorities_traced, 3)


@backend.with_cpu_kernel
def _write_priorities(state: State, index: Index, priority: Array) -> State:
    return priorities.update_slots(state, *_plan_priority_update(state, index, priority))


@backend.with_cpu_kernel
def _plan_priority_update(
    state: State, index: Index, priority: Array
) -> tuple[Array, Array, Array]:
    address = steps.locate_by_index(state, index)
    is_stale = (index.ring != 0) & ~address.valid
    priority, is_finite, scalars = priorities.validate_priorities(
        state, priority, address.valid, is_stale
    )
    return address.mask_address(is_finite).slot, priority, scalars


def set_alpha(state: State, alpha: ArrayLike, *, donate: bool = False) -> State:
    """Returns the state with a new `alpha` for all steps. This rebuilds the entire tree.

    Examples:
      >>> state = replay.update_priorities(state, replay.index_at(state, 0), 4.0)
      >>> batch = replay.get(replay.set_alpha(state, 1.0), replay.index_at(state, 0))
      >>> float(batch.probability)
      0.5
    """
    return _set_alpha(donate, state, arguments.validate_range("alpha", alpha, 0))


@make_state_writer
@backend.with_read_barrier
def _set_alpha(state: State, alpha: Array) -> State:
    validate_single_buffer(state)
    return priorities.set_alpha(state, steps.get_occupancy(state), alpha)


def reset_default_priority(
    state: State, *, donate: bool = False, axis_name: AxisName = None
) -> State:
    """Returns the state with the default priority set to the largest one stored, or 1 if none is.

    The default otherwise never decreases, so after one outlier new steps dominate the draws. This
    reads every priority, so call it periodically, not at every step.

    Examples:
      >>> for priority in (1e4, 2.0):
      ...     state = replay.update_priorities(state, replay.index_at(state, 0), priority)
      >>> state = replay.add(replay.reset_default_priority(state), example)
      >>> float(replay.priorities(state)[-1])
      2.0
    """
    return _reset_default(donate, state, axis_name)


def _reset_default_traced(state: State, axis_name: AxisName) -> State:
    validate_single_buffer(state)
    return priorities.reset_default(state, steps.get_occupancy(state), axis_name)


_reset_default = make_state_writer(_reset_default_traced, 1)


def update_extras(state: State, index: Index, extras: PyTree, *, donate: bool = False) -> State:
    """Returns the state with new `extras` for the steps at `index`.

    Invalid rows and evicted steps are skipped. Of duplicate indices, the last row is written.

    Args:
      state: A buffer. In one of plain items, this replaces leaves of the items themselves.
      index: Of any shape: a batch's `index`, or a sequence's `step_index`.
      extras: Like the example's, with the leading axes of `index`. A leaf that is `None`, or
        omitted from a dict, keeps its stored value.
      donate: Whether to update in place and invalidate `state`. Under an outer `jit`, no effect.

    Examples:
      >>> state = replay.init(example.replace(extras={"value": 0.0}), 100)
      >>> state = replay.add(state, steps.replace(extras={"value": np.zeros(5)}))
      >>> state = replay.update_extras(state, replay.index_at(state, 1), {"value": 7.0})
      >>> replay.contents(state).extras["value"].tolist()
      [0.0, 7.0, 0.0, 0.0, 0.0]
    """
    validate_single_buffer(state)
    field = "item" if state.config.holds_items else "extras"
    return _update_field(donate, state, index, _cast_host_field(state, field, extras), field)


def update_rewards(state: State, index: Index, reward: PyTree, *, donate: bool = False) -> State:
    """Returns the state with new rewards for the single steps at `index`, as `update_extras` does.

    Examples:
      >>> state = replay.update_rewards(state, replay.index_at(state, 1), -2.0)
      >>> replay.contents(state).reward.tolist()
      [1.0, -2.0, 3.0, 4.0, 5.0]
    """
    validate_single_buffer(state, "steps")
    return _update_field(donate, state, index, _cast_host_field(state, "reward", reward), "reward")


def _cast_host_field(state: State, field: str, values: PyTree) -> list[Array | None]:
    spec = state.config.table.specs[field]
    if jax.tree.structure(values) != spec.structure:
        values = _fill_missing_leaves(spec.make_example(), values)
    return casting.cast_host_leaves(field, spec, values, optional=True)


def _fill_missing_leaves(example: PyTree, values: PyTree) -> PyTree:
    """Inserts `None` for every leaf under a key that is missing from a dict in `values`."""
    if values is None:
        return jax.tree.map(lambda _: None, example)
    if type(example) is dict and type(values) is dict:
        return values | {
            key: _fill_missing_leaves(part, values.get(key)) for key, part in example.items()
        }
    return values


def _update_field_traced(
    state: State, index: Index, leaves: list[Array | None], field: str
) -> State:
    spec, shape = state.config.table.specs[field], steps.validate_index_type(index).shape
    leaves = casting.cast_device_leaves(field, spec, leaves, shape, f"index has shape {shape}")
    slot, leaves = _plan_field_update(state, index, lax.stop_gradient(leaves))
    return steps.overwrite_field(state, slot, field, leaves) if slot.size else state


_update_field = make_state_writer(_update_field_traced, 3)


@backend.with_read_barrier
def _plan_field_update(state: State, index: Index, leaves: PyTree) -> tuple[Array, PyTree]:
    """Returns the slots to write. Passing `leaves` through makes each write wait for them all."""
    return _drop_earlier_duplicates(steps.locate_by_index(state, index).slot.ravel()), leaves


def _drop_earlier_duplicates(slot: Array) -> Array:
    """Replaces all but the last of equal slots with -1: a device may interleave their writes."""
    sorted_slot, row = lax.sort((slot, jnp.arange(slot.size, dtype=jnp.int32)), num_keys=2)
    return slot.at[row[:-1]].set(
        jnp.where(sorted_slot[:-1] == sorted_slot[1:], -1, sorted_slot[:-1])
    )


def end_episodes(state: State, mask: ArrayLike | None = None, *, donate: bool = False) -> State:
    """Returns the state with the running episode of each environment interrupted.

    Its last step reads `truncated=True` from then on, and bootstraps.

    Args:
      state: A buffer.
      mask: `[E]` or a scalar: which environments to interrupt. The default is all.
      donate: Whether to update in place and invalidate `state`. Under an outer `jit`, no effect.

    Examples:
      >>> replay.contents(replay.end_episodes(state)).truncated.tolist()
      [False, False, False, False, True]
    """
    return _end_episodes(donate, state, casting.cast_host_mask(True if mask is None else mask))


@make_state_writer
def _end_episodes(state: State, mask: Array) -> State:
    validate_single_buffer(state, "steps")
    last = steps.get_newest_address(state)
    ends = casting.broadcast_to_rows("mask", mask != 0, state.config.env_axes).ravel()
    ends &= last.pointers.running_length > 0
    running_length = jnp.where(ends, 0, last.pointers.running_length)
    state = steps.mark_truncated(state, last.mask_address(ends).slot)
    pointers = last.pointers._replace(running_length=running_length)
    return steps.with_pointers(state, pointers, {"episodes_ended": ends})


def clear(state: State, *, donate: bool = False) -> State:
    """Returns the state with no steps. They count as evicted, and every old index is stale.

    The default priority is 1 again. This works in traced code too.

    Examples:
      >>> cleared = replay.clear(state)
      >>> int(replay.size(cleared)), bool(replay.get(cleared, replay.index_at(state, 0)).valid)
      (0, False)
    """
    validate_state(state)
    return _clear_state(donate, state)


@make_state_writer
def _clear_state(state: State) -> State:
    pointers = steps.get_pointers(state)
    zeros = jnp.zeros_like(pointers.size)
    pointers = pointers._replace(size=zeros, cut_episodes=zeros, running_length=zeros)
    return priorities.clear_trees(steps.with_pointers(state, pointers, {}))
