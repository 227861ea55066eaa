"""Samples and reads sequences of consecutive steps, for recurrent agents and world models."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreplay import backend
from jaxreplay._utils import arguments, randomness
from jaxreplay._utils.arrays import make_column_indices
from jaxreplay.buffer.state import State, validate_single_buffer
from jaxreplay.buffer.steps import Address
from jaxreplay.inputs import casting
from jaxreplay.inputs.dispatch import make_jit_decorator
from jaxreplay.sampling import rules
from jaxreplay.sampling.fields import has_boundaries, locate_sequence, read_steps
from jaxreplay.sampling.rules import DrawOptions, Eligibility, Rule, RuleFunction
from jaxreplay.types import AxisName, BatchSize, Draw, Index, Sequences


@dataclasses.dataclass(frozen=True)
class SequenceOptions:
    """The validated arguments of `sample_sequences` that define a sequence. All are static."""

    length: int
    burn_in: int
    cross_episodes: bool
    full: bool


def sample_sequences(
    state: State,
    key: Array,
    batch_size: BatchSize,
    length: int,
    *,
    rule: Rule | RuleFunction | None = None,
    burn_in: int = 0,
    cross_episodes: bool = False,
    full: bool = False,
    beta: ArrayLike = 0.4,
    axis_name: AxisName = None,
) -> Sequences:
    """Draws steps as `sample` does, and returns the sequence of steps around each.

    Args:
      state: A buffer. With plain items, a sequence is consecutive items of one environment.
      key: A PRNG key.
      batch_size: A number or a shape.
      length: The number of steps starting at the drawn step.
      rule: Which steps are drawn, as in `draw`.
      burn_in: The number of steps before it, for warming up a recurrent state.
      cross_episodes: Whether a sequence continues into adjacent episodes of its environment. If
        not, steps outside the drawn step's episode are zero and masked, like steps not stored.
      full: Whether to draw only sequences in which nothing is masked. Unless `cross_episodes` is
        set, this scans every slot.
      beta: The exponent of the importance weights. It may be traced.
      axis_name: The mesh axis of a sharded buffer.

    Examples:
      >>> sequences = replay.sample_sequences(state, key, 5, 2, burn_in=1)
      >>> sorted(sequences.steps.reward.tolist())[:3]
      [[0.0, 1.0, 2.0], [0.0, 4.0, 5.0], [1.0, 2.0, 3.0]]
    """
    options = validate_sequence_options(length, burn_in, cross_episodes, full)
    draw_options = rules.validate_draw_options(batch_size, rule, beta, axis_name)
    return _sample_sequences(state, key, draw_options, options)


@make_jit_decorator(3)
def _sample_sequences(
    state: State, key: Array, draw_options: DrawOptions, options: SequenceOptions
) -> Sequences:
    validate_single_buffer(state)

    @backend.with_read_barrier
    def draw_and_read(state: State, key: Array, draw_options: DrawOptions) -> Sequences:
        key = randomness.fold_in_axis_index(key, draw_options.axis_name)
        address, draw = rules.draw_steps(state, key, draw_options, get_eligibility(state, options))
        return read_sequences(state, address, draw, options)

    return draw_and_read(state, key, draw_options)


def get_sequences(
    state: State,
    index: Index | Draw,
    length: int,
    *,
    burn_in: int = 0,
    cross_episodes: bool = False,
) -> Sequences:
    """Returns the sequence around each step at `index`, as `sample_sequences` does.

    Weights and probabilities are as in `get`.

    Examples:
      >>> replay.get_sequences(state, replay.index_at(state, 1), 3).steps.reward.tolist()
      [2.0, 3.0, 0.0]
    """
    return _get_sequences(state, index, validate_sequence_options(length, burn_in, cross_episodes))


@make_jit_decorator(2)
def _get_sequences(state: State, index: Index | Draw, options: SequenceOptions) -> Sequences:
    validate_single_buffer(state)

    @backend.with_read_barrier
    def resolve_and_read(state: State, index: Index | Draw) -> Sequences:
        return read_sequences(state, *rules.resolve_index(state, index), options)

    return resolve_and_read(state, index)


def validate_sequence_options(
    length: int, burn_in: int, cross_episodes: bool, full: bool = False
) -> SequenceOptions:
    return SequenceOptions(
        length=arguments.validate_integer("length", length),
        burn_in=arguments.validate_integer("burn_in", burn_in, 0),
        cross_episodes=arguments.validate_flag("cross_episodes", cross_episodes),
        full=arguments.validate_flag("full", full),
    )


def validate_ring_length(state: State, options: SequenceOptions) -> None:
    """Raises if `full` is set and a sequence is longer than a ring."""
    if options.full and (step_count := options.burn_in + options.length) > state.config.ring_length:
        raise ValueError(
            f"full=True needs {step_count} consecutive steps, but the capacity per environment is "
            f"{state.config.ring_length}. Shorten the sequences, or increase the capacity."
        )


def get_eligibility(state: State, options: SequenceOptions) -> Eligibility | None:
    """Returns the condition on drawn steps, or `None` if any step can be drawn."""
    if not options.full:
        return None
    validate_ring_length(state, options)

    def is_within_one_episode(state: State, address: Address) -> Array:
        offsets = (-options.burn_in, options.length - 1)
        first, last = (address.offset_address(offset).read(state, "episode") for offset in offsets)
        is_same_episode: Array = first == last
        return is_same_episode

    predicate = is_within_one_episode if has_boundaries(state, options.cross_episodes) else None
    return Eligibility(options.length - 1, options.burn_in, predicate)


def read_sequences(
    state: State, address: Address, draw: Draw, options: SequenceOptions
) -> Sequences:
    """Returns the sequences around the drawn steps."""
    rules.validate_batch_size(address.valid.shape, options.burn_in + options.length)
    offsets = range(-options.burn_in, options.length)
    sequence = locate_sequence(state, address, offsets, options.cross_episodes)
    mask = sequence.valid
    is_first = jnp.zeros_like(mask)
    if not state.config.holds_items:
        is_first = mask & (sequence.read(state, "episode_step") == 0)
    if options.cross_episodes and not state.config.holds_items:
        # After `resize` or `merge`, the episode that follows an episode end can lack its step 0.
        is_last = sequence.read(state, "terminated") | sequence.read(state, "truncated")
        is_first |= mask & jnp.concatenate([is_first[..., :1], is_last[..., :-1]], axis=-1)
    return Sequences(
        steps=read_steps(state, sequence),
        mask=mask,
        loss_mask=mask & (make_column_indices(mask.shape) >= options.burn_in),
        is_first=is_first,
        start=lax.argmax(mask, mask.ndim - 1, jnp.int32),
        step_index=sequence.index,
        **vars(draw),
    )


def sequence_priority(td_error: ArrayLike, mask: ArrayLike, eta: ArrayLike = 0.9) -> Array:
    """Returns R2D2's priority: `eta * max + (1 - eta) * mean` of `abs(td_error)`.

    Args:
      td_error: `[..., L]` the error at each position.
      mask: `[..., L]` which errors to include. A fully masked sequence gets priority 0.
      eta: In [0, 1]. It may be traced.

    Examples:
      >>> replay.sequence_priority(np.array([[-4.0, 2.0, 9.0]]), np.array([[1, 1, 0]]), 0.5)
      Array([3.5], dtype=float32)
    """
    eta = arguments.validate_range("eta", eta, 0, 1)
    error = (
        td_error if isinstance(td_error, Array) else casting.to_numeric_array("td_error", td_error)
    )
    return _compute_sequence_priority(error, casting.cast_host_mask(mask), eta)


@make_jit_decorator()
def _compute_sequence_priority(td_error: Any, mask: Array, eta: Any) -> Array:
    if td_error.shape != mask.shape or not mask.ndim:
        raise ValueError(
            f"td_error has shape {td_error.shape} and mask {mask.shape}, but both must be "
            "[..., L]. Pass one error for each position, and the sequences' loss_mask."
        )
    error = jnp.where(mask, jnp.abs(td_error), 0).astype(jnp.promote_types(td_error.dtype, "f4"))
    mean = error.sum(axis=-1) / jnp.maximum(jnp.count_nonzero(mask, axis=-1), 1)
    priority: Array = eta * error.max(axis=-1) + (1 - eta) * mean
    return priority
