"""Samples and reads episodes."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreplay import backend
from jaxreplay._utils import arguments, randomness
from jaxreplay._utils.arrays import mask_tree
from jaxreplay.buffer import episodes, steps
from jaxreplay.buffer.search import split_position
from jaxreplay.buffer.state import State, validate_single_buffer
from jaxreplay.buffer.steps import Address
from jaxreplay.inputs.dispatch import make_jit_decorator
from jaxreplay.sampling import rules
from jaxreplay.sampling.fields import read_steps
from jaxreplay.sampling.rules import DrawOptions, Eligibility, Rule, RuleFunction, Uniform
from jaxreplay.types import AxisName, BatchSize, Draw, Episodes, Index


def sample_episodes(
    state: State,
    key: Array,
    batch_size: BatchSize,
    max_length: int,
    *,
    rule: Rule | RuleFunction | None = None,
    beta: ArrayLike = 0.4,
    axis_name: AxisName = None,
) -> Episodes:
    """Draws complete episodes with replacement: those that have ended and are fully stored.

    Args:
      state: A buffer.
      key: A PRNG key.
      batch_size: A number or a shape.
      max_length: The number of steps to return from the start of each episode.
      rule: By default, and with `Uniform()`, complete episodes are drawn uniformly. Any other rule
        draws a step of a complete episode, so with `Prioritized()` an episode's probability is
        proportional to the total mass of its steps.
      beta: The exponent of the importance weights. It may be traced.
      axis_name: The mesh axis of a sharded buffer. Each shard draws from its local episodes.

    Examples:
      >>> drawn = replay.sample_episodes(state, key, 1, 4)
      >>> drawn.steps.reward.tolist(), drawn.length.tolist()
      ([[1.0, 2.0, 3.0, 0.0]], [3])
    """
    rule = Uniform() if rule is None else rule
    options = rules.validate_draw_options(batch_size, rule, beta, axis_name)
    return _sample_episodes(
        state, key, options, arguments.validate_integer("max_length", max_length)
    )


@make_jit_decorator(3)
def _sample_episodes(state: State, key: Array, options: DrawOptions, max_length: int) -> Episodes:
    validate_single_buffer(state, "steps")

    @backend.with_read_barrier
    def draw_and_read(state: State, key: Array, options: DrawOptions) -> Episodes:
        key = randomness.fold_in_axis_index(key, options.axis_name)
        if not isinstance(options.rule, Uniform):
            address, draw = rules.draw_steps(state, key, options, _compute_eligibility(state))
            return _read_enclosing_episodes(state, address, draw, max_length)
        low, high = episodes.get_complete_range(steps.get_pointers(state))
        episode_count = (high - low).sum(dtype=jnp.int32)
        bits = randomness.generate_bits(key, "step", options.shape)
        env, rank = split_position(high - low, randomness.to_bounded_integer(bits, episode_count))
        return read_by_age(
            state, options, env, rank + backend.take_in_bounds(low, env), episode_count
        )

    @backend.with_cpu_kernel
    def read_by_age(
        state: State, options: DrawOptions, env: Array, episode_age: Array, episode_count: Array
    ) -> Episodes:
        newest = steps.get_newest_address(state, env).mask_address(episode_count > 0)
        first, last = episodes.find_episode_bounds(state, newest, episode_age)
        selected = rules.make_uniform_selection(first, episode_count)
        (draw,) = rules.compute_draws([selected], options.beta, options.axis_name)
        return _read_episodes(state, first, last, draw, max_length)

    return draw_and_read(state, key, options)


@backend.with_cpu_kernel
def _compute_eligibility(state: State) -> Eligibility:
    """Returns the steps of the complete episodes, which are contiguous in each ring."""
    newest = steps.get_newest_address(state)
    low, high = episodes.get_complete_range(newest.pointers)
    oldest_and_newest = jnp.stack([high - 1, low], axis=-1)
    first, last = episodes.find_episode_bounds(
        state, newest.expand_window(jnp.zeros(2, jnp.int32)), oldest_and_newest
    )
    return Eligibility(last.age[:, 1], newest.pointers.size - 1 - first.age[:, 0])


def get_episodes(state: State, index: Index | Draw, max_length: int) -> Episodes:
    """Returns the stored steps of the episode that contains each step at `index`, complete or not.

    Weights and probabilities are as in `get`.

    Examples:
      >>> replay.get_episodes(state, replay.index_at(state, 4), 3).steps.reward.tolist()
      [4.0, 5.0, 0.0]
    """
    return _get_episodes(state, index, arguments.validate_integer("max_length", max_length))


@make_jit_decorator(2)
def _get_episodes(state: State, index: Index | Draw, max_length: int) -> Episodes:
    validate_single_buffer(state, "steps")

    @backend.with_read_barrier
    def resolve_and_read(state: State, index: Index | Draw) -> Episodes:
        return _read_enclosing_episodes(state, *rules.resolve_index(state, index), max_length)

    return resolve_and_read(state, index)


def _read_enclosing_episodes(
    state: State, address: Address, draw: Draw, max_length: int
) -> Episodes:
    first, last = episodes.find_episode_bounds(
        state, address, episodes.count_newer_episodes(state, address)
    )
    return _read_episodes(state, first, last, draw, max_length)


def _read_episodes(
    state: State, first: Address, last: Address, draw: Draw, max_length: int
) -> Episodes:
    rules.validate_batch_size(first.valid.shape, max_length)
    sequence = first.expand_window(jnp.arange(max_length, dtype=jnp.int32))
    sequence = sequence.mask_address(sequence.age >= last.age[..., None])
    return Episodes(
        steps=read_steps(state, sequence),
        mask=sequence.valid,
        length=mask_tree(first.valid, first.age - last.age + 1),
        step_index=sequence.index,
        **vars(draw),
    )
