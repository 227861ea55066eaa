"""Reads observations, steps and sequences of steps at given addresses, for every sampler."""

import jax.numpy as jnp

from jaxreplay.buffer import observations
from jaxreplay.buffer.state import State
from jaxreplay.buffer.steps import Address
from jaxreplay.types import PyTree, Transition


def read_obs(
    state: State, address: Address, is_next_obs: bool = False, stacked: bool = True
) -> PyTree:
    """Returns each step's `obs`, or its `next_obs` if `is_next_obs`; zeros where invalid."""
    address = address.load_rows(state)
    location = address.read(state, "obs_location")
    episode_step = address.read(state, "episode_step") if stacked else None
    return observations.read_observations(
        state, address.env, location, address.valid, episode_step, is_next_obs
    )


def read_steps(state: State, address: Address, stacked: bool = True) -> Transition | PyTree:
    """Returns the stored transitions or items; zeros where invalid."""
    address = address.load_rows(state)
    if state.config.holds_items:
        return address.read(state, "item")
    names = ("action", "reward", "terminated", "truncated", "extras")
    return Transition(
        obs=read_obs(state, address, False, stacked),
        next_obs=read_obs(state, address, True, stacked),
        **{name: address.read(state, name) for name in names},
    )


def has_boundaries(state: State, cross_episodes: bool) -> bool:
    """Returns whether a sequence must stop where the episode number changes."""
    return state.config.has_segment_boundaries if state.config.holds_items else not cross_episodes


def locate_sequence(
    state: State, address: Address, offsets: range, cross_episodes: bool = False
) -> Address:
    """Returns the steps at `offsets` from each step, along a new last axis. `offsets` includes 0.

    A step is invalid if it is not stored, or if `has_boundaries` and it is in another episode.
    """
    sequence = address.expand_window(
        jnp.arange(offsets.start, offsets.stop, dtype=jnp.int32)
    ).load_rows(state)
    if len(offsets) == 1 or not has_boundaries(state, cross_episodes):
        return sequence
    episode = sequence.read(state, "episode")
    return sequence.mask_address(episode == episode[..., -offsets.start, None])
