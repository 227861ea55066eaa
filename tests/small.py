"""Small buffers of scalar steps, for tests with hand-computable expected values."""

import contextlib

import jax
import numpy as np
import scipy.stats

import jaxreplay as replay
from jaxreplay.backend import internals

EXAMPLE = replay.Transition(0.0, 0, 0.0, 0.0, False, False)
KEY = jax.random.key(0)
DEVICES = [jax.devices()[0], *jax.devices("cpu")[1:]]  # The default one, and three others.


@contextlib.contextmanager
def set_cpu_tuning(enabled):
    """Enables or disables the CPU backend, and clears the programs compiled before the change."""
    previous, internals.cpu_tuning = internals.cpu_tuning, enabled
    try:
        if enabled != previous:
            jax.clear_caches()
        yield
    finally:
        internals.cpu_tuning = previous
        if enabled != previous:
            jax.clear_caches()


def make_episode(rewards, end=None, first_obs=0):
    """Returns steps whose observations count up; `end` names the flag of the last one."""
    rewards = np.asarray(rewards, np.float32)
    obs = first_obs + np.arange(len(rewards) + 1, dtype=np.float32)
    last = np.arange(len(rewards)) == len(rewards) - 1
    flags = (last & (end == flag) for flag in ("terminated", "truncated"))
    return replay.Transition(obs[:-1], np.arange(len(rewards)), rewards, obs[1:], *flags)


def make_buffer(*episodes, capacity=8, alpha=1.0, **options):
    state = replay.init(EXAMPLE, capacity, alpha=alpha, **options)
    for steps in episodes:
        state = replay.add(state, steps)
    return state


def with_priorities(priorities, capacity=8, **options):
    """Returns one episode whose step i has action i and the i-th priority."""
    steps = make_episode(np.zeros(len(priorities)))
    return replay.add(make_buffer(capacity=capacity, **options), steps, priority=priorities)


def stack_environments(*episodes):
    """Returns equally long `[T]` steps as one `[T, E]` chunk."""
    return jax.tree.map(lambda *leaves: np.stack(leaves, axis=1), *episodes)


def get_all_indices(state):
    return replay.index_at(state, np.arange(int(replay.size(state))))


def get_all_rows(state, **options):
    return replay.get(state, get_all_indices(state), gamma=0.5, **options)


def assert_frequencies(drawn, weights):
    """Asserts that the integers `drawn` pass a chi-squared test against `weights`."""
    weights = np.asarray(weights, float)
    counts = np.bincount(np.ravel(drawn), minlength=len(weights))
    assert not counts[weights == 0].any()
    counts, weights = counts[weights > 0], weights[weights > 0]
    assert (
        len(counts) == 1
        or scipy.stats.chisquare(counts, weights / weights.sum() * counts.sum())[1] > 1e-3
    )


@contextlib.contextmanager
def set_x64_mode(enabled=True):
    jax.config.update("jax_enable_x64", enabled)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", False)
