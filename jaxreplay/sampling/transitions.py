"""Samples and reads n-step transitions. Each row of a `Batch` reduces a window of up to n steps."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreplay import backend
from jaxreplay._utils import arguments, randomness
from jaxreplay._utils.arrays import make_column_indices, mask_tree
from jaxreplay._utils.records import Record
from jaxreplay._utils.returns import compute_n_step_return
from jaxreplay.buffer import priorities
from jaxreplay.buffer.state import MAX_CAPACITY, State, validate_single_buffer
from jaxreplay.buffer.steps import Address
from jaxreplay.inputs import casting
from jaxreplay.inputs.dispatch import make_jit_decorator
from jaxreplay.sampling import rules
from jaxreplay.sampling.fields import locate_sequence, read_obs
from jaxreplay.sampling.rules import DrawOptions, Rule, RuleFunction
from jaxreplay.types import AxisName, Batch, BatchSize, Draw, Index, PyTree

NStep = Any  # An int, an inclusive `(low, high)`, or a traced value.


class WindowOptions(Record):
    """The validated length and discount of n-step windows.

    Attributes:
      gamma: The discount per step.
      dynamic_n_step: The `n_step` that was passed with `max_n_step`, or `None`.
      min_n_step: The lower end of the range from which `n_step` is otherwise drawn.
      max_n_step: The upper end of that range, and the static length of a window.
    """

    gamma: Any
    dynamic_n_step: Any
    min_n_step: int = dataclasses.field(metadata={"static": True})
    max_n_step: int = dataclasses.field(metadata={"static": True})


def sample(
    state: State,
    key: Array,
    batch_size: BatchSize,
    *,
    rule: Rule | RuleFunction | None = None,
    n_step: NStep = 1,
    gamma: ArrayLike = 0.99,
    beta: ArrayLike = 0.4,
    max_n_step: int | None = None,
    axis_name: AxisName = None,
) -> Batch:
    """Draws steps with replacement, in proportion to `priority**alpha`, as n-step transitions.

    Any step can start a window, which stops early at its episode's end or at the newest step.
    Prioritised draws are stratified. Rows are in random order, so any slice of the batch is an
    unbiased sample. An empty buffer gives invalid rows, which are all zeros.

    Args:
      state: A buffer.
      key: A PRNG key.
      batch_size: A number or a shape. `(8, 256)` is eight batches, each stratified and normalised
        separately.
      rule: Which steps are drawn, as in `draw`.
      n_step: An int, an inclusive range `(low, high)` sampled per row, or a traced value.
      gamma: The discount per step. It may be traced.
      beta: The exponent of the importance weights. It may be traced.
      max_n_step: A static upper bound to which `n_step` is clipped. A traced `n_step` requires it.
      axis_name: The mesh axis of a sharded buffer. Each shard draws `batch_size` rows.

    Examples:
      >>> batch = replay.sample(state, key, 5, n_step=3, gamma=0.5)
      >>> sorted(zip(batch.reward.tolist(), batch.discount.tolist()))
      [(2.75, 0.0), (3.0, 0.0), (3.5, 0.0), (5.0, 0.5), (6.5, 0.25)]
    """
    window_options = validate_window_options(n_step, max_n_step, gamma)
    draw_options = rules.validate_draw_options(batch_size, rule, beta, axis_name)
    return _sample_batch(state, key, draw_options, window_options)


@make_jit_decorator()
@backend.with_read_barrier
def _sample_batch(
    state: State, key: Array, draw_options: DrawOptions, window_options: WindowOptions
) -> Batch:
    validate_single_buffer(state, "steps")
    key = randomness.fold_in_axis_index(key, draw_options.axis_name)
    return read_batch(state, *rules.draw_steps(state, key, draw_options), window_options, key)


def get(
    state: State,
    index: Index | Draw,
    *,
    n_step: NStep = 1,
    gamma: ArrayLike = 0.99,
    max_n_step: int | None = None,
) -> Batch:
    """Returns the steps at `index`, with weight 1 and their current probability.

    If `index` is a `Draw`, its weights and probabilities are kept. The row of an evicted step is
    invalid. The other arguments are those of `sample`.

    Examples:
      >>> batch = replay.get(state, replay.index_at(state, 3), n_step=2, gamma=0.5)
      >>> float(batch.reward), float(batch.discount), float(batch.next_obs)
      (6.5, 0.25, 12.0)
    """
    return _get_batch(state, index, validate_window_options(n_step, max_n_step, gamma))


@make_jit_decorator()
@backend.with_read_barrier
def _get_batch(state: State, index: Index | Draw, options: WindowOptions) -> Batch:
    validate_single_buffer(state, "steps")
    return read_batch(state, *rules.resolve_index(state, index), options, None)


def validate_window_options(n_step: NStep, max_n_step: int | None, gamma: Any) -> WindowOptions:
    gamma = arguments.validate_range("gamma", gamma, 0, 1)
    limit = None if max_n_step is None else _validate_step_count("max_n_step", max_n_step)
    if isinstance(n_step, tuple | list):
        bounds = [_validate_step_count("n_step", bound) for bound in n_step]
        if len(bounds) != 2 or bounds[0] > bounds[1]:
            raise ValueError(f"n_step must be (low, high) with low <= high, but got {n_step}.")
        return WindowOptions(gamma, None, *(min(bound, limit or bound) for bound in bounds))
    if limit is not None:
        return WindowOptions(gamma, validate_dynamic_n_step(n_step), limit, limit)
    if isinstance(n_step, jax.core.Tracer):
        raise ValueError(
            "n_step is traced, so the window needs a static bound. Pass max_n_step, the largest "
            "value of n_step."
        )
    n_step = _validate_step_count("n_step", n_step)
    return WindowOptions(gamma, None, n_step, n_step)


def validate_dynamic_n_step(n_step: Any) -> Any:
    """Validates a scalar or per-row `n_step` that is passed with `max_n_step`, unless traced."""
    if isinstance(n_step, jax.core.Tracer):
        return n_step
    if not isinstance(n_step, np.ndarray | Array):
        return _validate_step_count("n_step", n_step)
    for value in np.unique(np.asarray(n_step)).tolist():
        arguments.validate_integer("n_step", value)
    return n_step


def _validate_step_count(name: str, value: Any) -> int:
    """Clips the count to `MAX_CAPACITY`, which no ring exceeds and which fits an int32."""
    return min(arguments.validate_integer(name, value), MAX_CAPACITY)


@backend.with_cpu_kernel
def read_batch(
    state: State, first: Address, draw: Draw, options: WindowOptions, key: Array | None
) -> Batch:
    """Returns the n-step transitions that start at the drawn steps."""
    window = locate_window(state, first, options, key)
    return reduce_window(state, first, draw, window, options.gamma)


def locate_window(
    state: State, first: Address, options: WindowOptions, key: Array | None
) -> Address:
    """Returns the `[..., n]` steps that start at `first`, invalid beyond each window's end."""
    shape, length = first.valid.shape, min(options.max_n_step, state.config.ring_length)
    rules.validate_batch_size(shape, length)
    window = locate_sequence(state, first, range(length))
    if options.dynamic_n_step is not None:
        n_step = casting.broadcast_to_rows("n_step", options.dynamic_n_step, shape)
        n_step = jnp.clip(n_step.astype(jnp.float32), 1, options.max_n_step).astype(jnp.int32)
    elif options.min_n_step == options.max_n_step:
        return window
    elif key is None:
        raise ValueError("n_step=(low, high) is random, so it needs a key. Use sample, not get.")
    else:
        bits = randomness.generate_bits(key, "n_step", shape)
        value_count = options.max_n_step - options.min_n_step + 1
        n_step = options.min_n_step + randomness.to_bounded_integer(bits, value_count)
    return window.mask_address(make_column_indices(window.valid.shape) < n_step[..., None])


def reduce_window(
    state: State,
    first: Address,
    draw: Draw,
    window: Address,
    gamma: Any,
    rewards: PyTree = None,
    terminated: Array | None = None,
) -> Batch:
    """Reduces each window to one row of a batch.

    Args:
      state: A buffer.
      first: `[...]` each window's first step.
      draw: `[...]` its index, probability and weight.
      window: `[..., n]` the window's steps.
      gamma: The discount per step.
      rewards: `[..., n]` overrides the stored rewards.
      terminated: `[...]` overrides the last step's flag.
    """
    rewards = window.read(state, "reward") if rewards is None else rewards
    reward, length, discount = compute_n_step_return(rewards, window.valid, gamma)
    first = last = first.load_rows(state)
    if window.valid.shape[-1] > 1:
        last = first.offset_address(jnp.maximum(length - 1, 0)).load_rows(state)
    stored_terminated, truncated = last.read(state, "terminated"), last.read(state, "truncated")
    if terminated is None:
        terminated = stored_terminated
    else:
        truncated |= stored_terminated & ~terminated
    return Batch(
        obs=read_obs(state, first),
        action=first.read(state, "action"),
        reward=reward,
        next_obs=read_obs(state, last, is_next_obs=True),
        terminated=terminated,
        truncated=truncated,
        extras=first.read(state, "extras"),
        last_extras=last.read(state, "extras"),
        episode_step=first.read(state, "episode_step"),
        # Truncation is not a terminal state, so only `terminated` zeroes the bootstrap.
        discount=mask_tree(first.valid & ~terminated, discount),
        n_step=length,
        priority=priorities.get_priorities(state, first.slot),
        **vars(draw),
    )
