"""Implements `add`, the only write path for steps. It writes a `[T, E]` chunk in parallel.

A write has two stages. `_plan_write` performs all reads and computes the target slots. Each owning
module then writes its arrays. This order lets XLA update them in place.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreplay import backend
from jaxreplay._utils import arguments
from jaxreplay._utils.arrays import broadcast_like, reduce_any_over_vmap
from jaxreplay.buffer import episodes, observations, priorities, steps
from jaxreplay.buffer.layout import Leaf
from jaxreplay.buffer.search import split_position
from jaxreplay.buffer.state import Config, State, is_traced, validate_single_buffer, validate_state
from jaxreplay.buffer.steps import Chunk, compact_unmasked
from jaxreplay.inputs import casting
from jaxreplay.inputs.dispatch import PackedInputs, make_state_writer
from jaxreplay.types import AxisName, PyTree, Transition

_MIN_EVICTION_BLOCK = 32


class _Inputs(NamedTuple):
    """`add`'s arguments, checked and cast, for a chunk of `[T, E]` steps."""

    # Flat, because XLA may copy an operand with an axis of length 1 to change its layout.
    leaves: list[Array]
    priority: Array | None  # [T, E]
    mask: Array | None  # [T, E]
    env: Array | None


class _WriteResult(NamedTuple):
    state: State
    external_slots: Array | None  # With external observations, as `add_external` returns them.


class _WritePlan(NamedTuple):
    """The planned write of each owning module, or `None` if the buffer needs none."""

    steps: steps.StepWrite
    observations: observations.ObservationWrite | None
    priorities: priorities.PriorityWrite | None
    evicted_count: Array | None  # [E] steps that are evicted with their episode, not overwritten.


def add(
    state: State,
    transition: Transition | PyTree,
    *,
    priority: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    env: ArrayLike | None = None,
    donate: bool = False,
    axis_name: AxisName = None,
) -> State:
    """Returns the state with one step, or a chunk of steps, added to each environment.

    A chunk equals the same steps added one by one, and they can be sampled at once. A step whose
    `obs` is not the `next_obs` of the unended step before it interrupts that episode.

    Args:
      state: A buffer.
      transition: Like the example, with leading axes `[]` or `[T]`; if the buffer has `num_envs`,
        `[E]` or `[T, E]`. A buffer of plain items accepts items with the same axes.
      priority: With the leading shape, or a scalar. The default, which also replaces a value that
        is not finite, is the largest of 1 and every priority accepted before this call.
      mask: With the leading shape, or a scalar. Rows where it is false are skipped unchecked.
      env: The one environment to add to, which may be traced. The leading axes are then `[]` or
        `[T]`. A traced `env` that does not exist adds nothing.
      donate: Whether to update in place and invalidate `state`. Under an outer `jit`, no effect.
      axis_name: The mesh axis over whose shards the default priority is shared.

    Examples:
      >>> state = replay.init(example, 100)
      >>> state = replay.add(state, replay.Transition(0.0, 1, 0.5, 1.0, False, False))
      >>> state = replay.add(state, steps, mask=np.array([True, True, False, False, False]))
      >>> int(replay.size(state))
      3
    """
    validate_state(state)
    leaves, priority, mask, env = cast_host_arguments(state.config, transition, priority, mask, env)
    env = np.array(env, np.int32) if type(env) is int else env
    packed = PackedInputs.pack([*leaves, priority, mask, env], is_traced(state))
    return _add(donate, state, packed, axis_name)


def cast_host_arguments(
    config: Config, transition: PyTree, priority: Any, mask: Any, env: Any
) -> tuple[list[Any], Any, Any, Any]:
    """Validates and casts the NumPy and Python values among `add`'s arguments."""
    name = _get_argument_name(config)
    raw_leaves = casting.flatten_like(name, config.example, transition)
    leaves = [
        casting.cast_host_leaf(name, leaf, x, _is_flag(config, leaf), mask)
        for leaf, x in zip(config.example.leaves, raw_leaves, strict=True)
    ]
    priority = None if priority is None else casting.cast_host_priority(priority)
    if env is not None:
        env = arguments.validate_index("env", env, config.num_rings)
    return leaves, priority, casting.cast_host_mask(mask), env


def _get_argument_name(config: Config) -> str:
    return "item" if config.holds_items else "transition"


def _is_flag(config: Config, leaf: Leaf) -> bool:
    return not config.holds_items and leaf.path in casting.FLAG_PATHS


def infer_leading_shape(
    config: Config, leaves: list[Any], env_axes: tuple[int, ...]
) -> tuple[int, ...]:
    """Returns the axes that all leaves have before the example's, or raises."""
    name, first = _get_argument_name(config), config.example.leaves[0]
    leading = leaves[0].shape[: max(leaves[0].ndim - len(first.shape), 0)]
    for leaf, x in zip(config.example.leaves, leaves, strict=True):
        step = env_axes + leaf.shape
        if step not in (x.shape, x.shape[1:]):
            chunk = f"({', '.join(map(str, ('T', *step)))}{'' if step else ','})"
            reason = (
                f"num_envs={config.num_envs}" if env_axes == config.env_axes else "env is given"
            )
            raise ValueError(
                f"{name}{leaf.path} has shape {x.shape}, but this buffer expects {step} or "
                f"{chunk}: {reason}, and the example given to init had shape {leaf.shape}."
            )
        reason = f"{name}{first.path} has leading axes {leading}, nothing is broadcast"
        casting.validate_shape(name, leaf, x, leading, reason)
    return tuple(leading)


def _add_packed(state: State, packed: PackedInputs, axis_name: AxisName) -> State:
    *leaves, priority, mask, env = packed.unpack()
    return add_traced(state, leaves, priority, mask, env, axis_name)


_add = make_state_writer(_add_packed, 2)


def add_traced(
    state: State, leaves: list[Array], priority: Any, mask: Any, env: Any, axis_name: AxisName
) -> State:
    """The traced part of `add`."""
    state = _write_in_place(state, leaves, priority, mask, env).state
    # Without priorities the default priority is unchanged, so the shards need no all-reduce.
    return state if priority is None else priorities.synchronize_default(state, axis_name)


def add_external(
    state: State, leaves: list[Array], priority: Any, mask: Any, env: Any
) -> tuple[State, Array]:
    """Like `add_traced`, for external observations. Also returns the slots for the host to write.

    The `[2, N]` slots are for the `obs` and the `next_obs` of the N rows, in the order in which
    they were given, and are -1 where nothing is to be written.
    """
    state, slots = _write_in_place(state, leaves, priority, mask, env)
    assert slots is not None
    return state, slots


def _write_in_place(
    state: State, leaves: list[Array], priority: Any, mask: Any, env: Any
) -> _WriteResult:
    """Checks the shapes and the dtypes of traced arguments, and writes them."""
    validate_single_buffer(state)
    config, name = state.config, _get_argument_name(state.config)
    env_axes = config.env_axes if env is None else ()
    leading = infer_leading_shape(config, leaves, env_axes)
    shape = (leading[0] if len(leading) > len(env_axes) else 1, env_axes[0] if env_axes else 1)
    leaves = [
        casting.cast_device_leaf(name, leaf, x, _is_flag(config, leaf)).ravel()
        for leaf, x in zip(config.example.leaves, leaves, strict=True)
    ]
    if priority is not None:
        priority = casting.broadcast_to_rows("priority", priority, leading).reshape(shape)
    if mask is not None:
        mask = casting.broadcast_to_rows("mask", mask != 0, leading).reshape(shape)
    no_slots = jnp.full((2, shape[0] * shape[1]), -1, jnp.int32) if config.external_obs else None
    unchanged = _WriteResult(state, no_slots)
    if not shape[0]:
        return unchanged
    inputs = lax.stop_gradient(_Inputs(leaves, priority, mask, env))
    return backend.update_in_place(_make_writer(shape), _get_result_storage, unchanged, inputs)


def get_storage(state: State) -> dict[str, Array]:
    """Returns the arrays that grow with the capacity, by user-facing name."""
    return (
        observations.get_storage(state) | steps.get_storage(state) | priorities.get_storage(state)
    )


def _get_result_storage(result: _WriteResult) -> dict[str, Array]:
    return get_storage(result.state)


@functools.cache
def _make_writer(shape: tuple[int, int]) -> Callable[[_WriteResult, _Inputs], _WriteResult]:
    return backend.with_cpu_kernel(lambda before, inputs: _write_chunk(before.state, inputs, shape))


def _write_chunk(state: State, inputs: _Inputs, shape: tuple[int, int]) -> _WriteResult:
    config, (flat_leaves, priority, mask, env) = state.config, inputs
    pairs = zip(config.example.leaves, flat_leaves, strict=True)
    new_steps = config.example.structure.unflatten(
        x.reshape(shape + leaf.shape) for leaf, x in pairs
    )
    source_row = lax.iota(jnp.int32, shape[0] * shape[1]).reshape(shape)
    if is_compacted := mask is not None and len(mask) > 1:
        new_steps, priority, source_row = compact_unmasked((new_steps, priority, source_row), mask)
    chunk = Chunk.from_mask(shape, mask, env, config.num_rings)
    encoded = None if config.holds_items else observations.encode_chunk(config, new_steps, shape)

    plan = backend.call_with_joined_results(_plan_write, state, chunk, new_steps, encoded, priority)

    state, slots = steps.apply_write(state, plan.steps), None
    if plan.observations is not None and encoded is not None:
        state = observations.apply_write(state, plan.observations, encoded)
        if config.external_obs:
            slots = jnp.stack([plan.observations.obs_slot, plan.observations.next_obs_slot])
            slots = slots.at[:, source_row.ravel()].set(slots) if is_compacted else slots
    if plan.priorities is not None:
        state = priorities.apply_write(state, plan.priorities)
    if plan.evicted_count is not None:
        state = _clear_evicted_masses(state, chunk, plan.evicted_count)
    return _WriteResult(state, slots)


@jax.jit
def _plan_write(
    state: State,
    chunk: Chunk,
    new_steps: PyTree,
    encoded: observations.EncodedChunk | None,
    priority: Array | None,
) -> _WritePlan:
    config, increments = state.config, {"steps_added": chunk.count}
    last = steps.get_newest_address(state, chunk.only_env)
    after = without_eviction = steps.advance_pointers(
        last.pointers, chunk.count, config.ring_length
    )
    obs_write = interrupts_last = None
    if encoded is None:
        episode = jnp.broadcast_to(last.pointers.newest_episode[None], chunk.shape)
        fields = {"item": new_steps, "episode": episode}
    else:
        last = last.load_rows(state)
        last_location = last.read(state, "obs_location")
        comparison = observations.compare_chunk(state, chunk.env, last_location, encoded)
        split = episodes.split_episodes(state, chunk, last, new_steps, comparison)
        shares_slot = comparison.is_identical & (split.episode_step > 0)
        location = observations.allocate_slots(config, chunk, last_location, shares_slot)
        after, evictions = episodes.advance_episodes(state, chunk, last, after, split, location)
        obs_write = observations.plan_write(config, chunk, location, shares_slot)
        interrupts_last = split.interrupts[0]
        increments |= split.increments | evictions
        fields = {
            "episode": split.episode,
            "episode_step": split.episode_step,
            "terminated": split.terminated,
            "truncated": split.truncated,
            "obs_location": observations.wrap_locations(config, location),
            "action": new_steps.action,
            "reward": new_steps.reward,
            "extras": new_steps.extras,
        }
    slot, step_write = steps.plan_write(
        state, chunk, last, after, fields, increments, interrupts_last
    )
    if not config.prioritized:
        return _WritePlan(step_write, obs_write, None, None)

    evicted_slot = evicted_count = None
    if config.evict == "episode":
        evicted_count = without_eviction.size - after.size
    elif episodes.can_evict_early(state):
        offsets = lax.iota(jnp.int32, observations.compute_max_evictions(config, chunk.shape[0]))
        evicted = steps.locate_in_ring(
            state, chunk.env, without_eviction, after.size
        ).expand_window(-offsets)
        evicted_slot = evicted.slot.ravel()
    priority_write = priorities.plan_write(state, slot, priority, chunk.is_step, evicted_slot)
    return _WritePlan(step_write, obs_write, priority_write, evicted_count)


def _clear_evicted_masses(state: State, chunk: Chunk, count: Array) -> State:
    """Removes from the trees the `[E]` `count` steps just before each ring's oldest.

    An episode may be as long as its ring, so this loops over as many blocks as are needed.
    """
    size = min(max(_MIN_EVICTION_BLOCK, chunk.shape[0] * chunk.shape[1]), state.config.capacity)
    total = count.sum(dtype=jnp.int32)

    def clear_block(carry: tuple[State, Array]) -> tuple[State, Array]:
        state, start = carry
        position = start + lax.iota(jnp.int32, size)
        column, rank = split_position(count, position)
        pointers = steps.get_pointers(state, env := backend.take_in_bounds(chunk.env, column))
        evicted = steps.locate_in_ring(state, env, pointers, pointers.size + rank)
        slot = evicted.replace(valid=position < total).slot
        return priorities.clear_slots(state, slot), start + size

    start = state, broadcast_like(jnp.int32(0), total)
    state, _ = lax.while_loop(lambda x: reduce_any_over_vmap(x[1] < total), clear_block, start)
    return state
