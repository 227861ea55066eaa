"""Counts stored steps, and looks up their indices by position, by age or by offset."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreplay import backend
from jaxreplay.buffer import steps
from jaxreplay.buffer.state import State, validate_single_buffer, validate_state
from jaxreplay.inputs import casting
from jaxreplay.inputs.dispatch import make_jit_decorator
from jaxreplay.types import Index


def size(state: State, *, per_env: bool = False) -> Array:
    """Returns the number of stored steps, as an int32 scalar, or as `[E]` with `per_env`.

    Examples:
      >>> int(replay.size(state)), replay.size(state, per_env=True).tolist()
      (5, [5])
    """
    validate_state(state)
    return _count_steps(state, bool(per_env))


@make_jit_decorator(1)
def _count_steps(state: State, per_env: bool) -> Array:
    sizes: Array = steps.get_pointers(state).size
    return sizes if per_env else sizes.sum(axis=-1, dtype=jnp.int32)


def index_at(state: State, position: ArrayLike) -> Index:
    """Returns the index of steps by their position in `contents`; invalid outside `[0, size)`.

    Examples:
      >>> batch = replay.get(state, replay.index_at(state, np.array([0, 4, 5])))
      >>> batch.reward.tolist(), batch.valid.tolist()
      ([1.0, 5.0, 0.0], [True, True, False])
    """
    return _get_index_at(state, casting.cast_offsets("position", position))


@make_jit_decorator()
def _get_index_at(state: State, position: Array) -> Index:
    validate_single_buffer(state)
    return steps.locate_by_position(state, position).index


def index_by_age(state: State, env: ArrayLike, age: ArrayLike) -> Index:
    """Returns the index of steps by their age. An environment's newest step has age 0.

    `env` and `age` broadcast together, and may be traced. Where there is no such step, the index
    is invalid.

    Examples:
      >>> replay.get(state, replay.index_by_age(state, 0, np.array([0, 4, 5]))).reward.tolist()
      [5.0, 1.0, 0.0]
    """
    return _get_index_by_age(
        state, casting.cast_offsets("env", env), casting.cast_offsets("age", age)
    )


@make_jit_decorator()
def _get_index_by_age(state: State, env: Array, age: Array) -> Index:
    validate_single_buffer(state)
    with jax.numpy_rank_promotion("allow"):
        env, age = jnp.broadcast_arrays(env, age)
    is_valid_env = (env >= 0) & (env < state.config.num_rings)
    return (
        steps.locate_by_age(state, jnp.where(is_valid_env, env, 0), age)
        .mask_address(is_valid_env)
        .index
    )


def next_index(state: State, index: Index, n: ArrayLike = 1) -> Index:
    """Returns the index of the step `n` later in the same episode; invalid if it is not stored.

    `n` is a scalar or has the shape of `index`. It may be negative or traced.

    Examples:
      >>> index = replay.next_index(state, replay.index_at(state, np.array([1, 2])))
      >>> replay.get(state, index).valid.tolist()
      [True, False]
    """
    return _get_next_index(state, index, casting.cast_offsets("n", n))


@make_jit_decorator()
@backend.with_read_barrier
def _get_next_index(state: State, index: Index, n: Array) -> Index:
    validate_single_buffer(state, "steps")
    address = steps.locate_by_index(state, index)
    target = address.offset_address(casting.broadcast_to_rows("n", n, index.shape))
    return target.mask_address(
        target.read(state, "episode") == address.read(state, "episode")
    ).index
