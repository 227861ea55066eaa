"""Detects episode boundaries in incoming steps, and computes which stored steps are evicted.

This module owns no arrays. Within a chunk, steps are identified by their *time*: 0 for the
first incoming step of an environment, and -1 for its newest stored one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._utils.arrays import select_tree
from jaxreplay._utils.counters import Increments
from jaxreplay.buffer import observations, steps
from jaxreplay.buffer.search import find_first_true
from jaxreplay.buffer.state import State
from jaxreplay.buffer.steps import Address, Chunk, Pointers
from jaxreplay.types import Transition

_MAX_EPISODE_LENGTH = 2**31 - 1
# A step's *end bits* record that it was added as truncated, and that it is exempt from the misuse
# counters. After an episode ends, `running_length` holds its last step's end bits, negated.
_TRUNCATED, _EXEMPT = 1, 2


class EpisodeSplit(NamedTuple):
    """The assignment of `[T, E]` incoming steps to episodes."""

    episode: Array
    episode_step: Array
    terminated: Array
    truncated: Array  # Also true where the chunk's next step interrupts the episode.
    end_bits: Array
    interrupts: Array  # Where a step interrupts the episode before it.
    increments: Increments


class _StepPosition(NamedTuple):
    """The steps' positions in their episodes, and their unwrapped observation locations."""

    episode: Array
    episode_step: Array
    obs_location: Array


def split_episodes(
    state: State,
    chunk: Chunk,
    last: Address,
    transition: Transition,
    comparison: observations.Comparison,
) -> EpisodeSplit:
    """Splits `[T, E]` incoming steps into episodes.

    Args:
      state: The buffer before the steps.
      chunk: The incoming steps' shape and mask.
      last: `[E]` the newest stored steps.
      transition: The incoming steps.
      comparison: The comparison of each `obs` with the adjacent observations.
    """
    pointers, ended, is_continuous = (
        last.pointers,
        transition.terminated | transition.truncated,
        comparison.is_close,
    )
    compares_obs = state.config.continuity == "observations"
    after_end = chunk.shift_to_previous(ended, pointers.running_length <= 0)
    interrupts = ~after_end & ~is_continuous & chunk.is_step & compares_obs
    starts = after_end | interrupts
    start_time = jnp.where(starts, chunk.time, -jnp.maximum(pointers.running_length, 0)[None])
    interrupted = jnp.pad(interrupts[1:], ((0, 1), (0, 0)))

    # A reset observation stored as `next_obs`, or a stored autoreset step, makes the next episode
    # start from that `next_obs`. So does correct data whose observation is constant, or whose game
    # continues after a terminal step, which both flags together signal. Those steps are exempt.
    is_exempt = comparison.is_stationary | (transition.terminated & transition.truncated)
    end_bits = transition.truncated * np.int32(_TRUNCATED) + is_exempt * np.int32(_EXEMPT)
    previous_bits = chunk.shift_to_previous(end_bits, jnp.maximum(-pointers.running_length, 0))
    after_truncation = previous_bits & _TRUNCATED != 0
    after_termination = chunk.shift_to_previous(
        transition.terminated, last.read(state, "terminated")
    )
    is_suspect = is_continuous & (previous_bits & _EXEMPT == 0)
    events = {
        "episodes_added": starts,
        "episodes_broken": interrupts,
        "resets_after_truncation": after_truncation,
        "suspect_resets": after_truncation & is_suspect & compares_obs,
        "suspect_filler": after_termination & is_suspect,
    }
    return EpisodeSplit(
        episode=pointers.newest_episode[None] + chunk.compute_running_sum(starts),
        episode_step=_saturate_length(chunk.time - chunk.compute_running_max(start_time)),
        terminated=transition.terminated,
        truncated=transition.truncated | interrupted,
        end_bits=end_bits,
        interrupts=interrupts,
        increments={name: chunk.sum_over_steps(flags) for name, flags in events.items()},
    )


def _saturate_length(length: Array) -> Array:
    """Saturates a length that overflowed int32, so that episode length is unbounded."""
    return jnp.where(length < 0, _MAX_EPISODE_LENGTH, length)


def can_evict_early(state: State) -> bool:
    """Returns whether a step can be evicted before its slot is overwritten."""
    config = state.config
    return not config.holds_items and (
        config.evict == "episode" or observations.can_overflow(config)
    )


def advance_episodes(
    state: State, chunk: Chunk, last: Address, after: Pointers, split: EpisodeSplit, location: Array
) -> tuple[Pointers, Increments]:
    """Updates the result of `steps.advance_pointers` for new episodes and evictions.

    Args:
      state: The buffer before the steps.
      chunk: The incoming steps' shape and mask.
      last: `[E]` the newest stored steps, after `load_rows`.
      after: `[E]` the pointers without early evictions.
      split: The incoming steps' episodes.
      location: `[T, E]` from `observations.allocate_slots`.
    """
    pointers, incoming = last.pointers, _StepPosition(split.episode, split.episode_step, location)
    increments: Increments = {}
    if can_evict_early(state):
        size, increments = _evict_steps(state, chunk, last, incoming)
        after = after._replace(size=size)
    newest = chunk.select_last(split.episode, pointers.newest_episode)
    first = _get_step_positions(state, chunk, last, incoming, (chunk.count - after.size)[None])
    oldest = newest - steps.count_episodes_between(first.episode[0], newest)
    oldest = jnp.where(after.size > 0, oldest, pointers.oldest_episode)
    remaining_cut = pointers.cut_episodes - (oldest - pointers.oldest_episode)
    length = _saturate_length(split.episode_step + 1)
    ended = split.terminated | split.truncated
    running_length = jnp.where(ended, -split.end_bits, length)
    return after._replace(
        newest_episode=newest,
        oldest_episode=oldest,
        cut_episodes=jnp.maximum(remaining_cut, (first.episode_step[0] > 0) & (after.size > 0)),
        running_length=chunk.select_last(running_length, pointers.running_length),
    ), increments


def _get_step_positions(
    state: State, chunk: Chunk, last: Address, incoming: _StepPosition, time: Array
) -> _StepPosition:
    """Returns the positions of the steps at `[n, E]` times, whether they are stored or incoming."""
    address = jax.tree.map(lambda x: x[None], last).offset_address(time + 1).load_rows(state)
    episode, episode_step, location = (address.read(state, x) for x in _StepPosition._fields)
    newest = last.read(state, "obs_location")[None]
    location = observations.unwrap_locations(state.config, location, newest)
    in_chunk = _StepPosition(*(chunk.take_at_time(x, time) for x in incoming))
    return select_tree(time < 0, _StepPosition(episode, episode_step, location), in_chunk)


def _evict_steps(
    state: State, chunk: Chunk, last: Address, incoming: _StepPosition
) -> tuple[Array, Increments]:
    """Returns the rings' sizes as if the steps were added one by one, and counter increments.

    The oldest retained step depends only on the incoming step, so all are computed in parallel.
    """
    config, time, first = state.config, chunk.time, -last.pointers.size[None]

    def count_episodes_since(other_time: Array) -> Array:
        episode = _get_step_positions(state, chunk, last, incoming, other_time).episode
        return steps.count_episodes_between(episode, incoming.episode)

    def has_obs_capacity(other_time: Array) -> Array:
        position = _get_step_positions(state, chunk, last, incoming, other_time)
        oldest = position.obs_location, position.episode_step
        return observations.has_capacity(config, *oldest, incoming.obs_location)

    def advance_to_episode_start(oldest: Array) -> Array:
        if config.evict == "step":
            return oldest
        newer_count, previous_newer_count = (count_episodes_since(x) for x in (oldest, oldest - 1))
        is_boundary = (oldest == first) | (newer_count != previous_newer_count)
        after = find_first_true(
            lambda x: count_episodes_since(x) < newer_count, oldest, time, config.ring_length
        )
        return jnp.where(is_boundary | (newer_count == 0), oldest, after)

    oldest_by_capacity = jnp.maximum(time + 1 - config.ring_length, first)
    oldest = oldest_without_overflow = advance_to_episode_start(oldest_by_capacity)
    if observations.can_overflow(config):
        width = observations.compute_max_evictions(config, len(time))
        high = jnp.minimum(oldest_by_capacity + width, time)
        oldest = advance_to_episode_start(
            find_first_true(has_obs_capacity, oldest_by_capacity, high, width)
        )
    before = chunk.shift_to_previous(oldest, first[0])
    early_count = oldest - jnp.where(oldest_by_capacity > before, oldest_without_overflow, before)
    increments = {"steps_evicted_early": chunk.sum_over_steps(early_count)}
    if config.evict == "episode":
        start_time = time - incoming.episode_step
        increments["steps_trimmed"] = chunk.sum_over_steps(
            jnp.maximum(oldest, start_time) - jnp.maximum(before, start_time)
        )
    return chunk.select_last(time + 1 - oldest, -first[0]), increments


def count_newer_episodes(state: State, address: Address) -> Array:
    """Returns the number of newer episodes in each step's environment."""
    return steps.count_episodes_between(
        address.read(state, "episode"), address.pointers.newest_episode
    )


def get_complete_range(pointers: Pointers) -> tuple[Array, Array]:
    """Returns the range of `count_newer_episodes` for ended, completely stored episodes."""
    low = (pointers.running_length > 0).astype(jnp.int32)
    return low, jnp.maximum(pointers.num_episodes - pointers.cut_episodes, low)


def find_episode_bounds(
    state: State, address: Address, newer_count: Array
) -> tuple[Address, Address]:
    """Returns the first and last stored steps of an episode in the environment of each address.

    Args:
      state: A buffer.
      address: Any steps of those environments.
      newer_count: The number of newer episodes in the same environment.
    """
    limits = jnp.stack([newer_count + 1, newer_count], axis=-1)
    bounds = address.expand_window(jnp.zeros(2, jnp.int32))

    def has_reached_limit(age: Array) -> Array:
        return count_newer_episodes(state, bounds.replace(age=age)) >= limits

    size = jnp.broadcast_to(bounds.pointers.size, limits.shape)
    age = find_first_true(has_reached_limit, jnp.zeros_like(limits), size, state.config.ring_length)
    address = address.replace(rows=None)
    return address.replace(age=age[..., 0] - 1), address.replace(age=age[..., 1])
