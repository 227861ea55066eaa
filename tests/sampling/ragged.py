"""A buffer whose three environments hold 12, 7 and 2 steps, and its contents as NumPy arrays.

A step's action is its position in `contents`. The first ring has wrapped, so its first episode is
incomplete.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as replay
from tests.small import make_buffer

SIZES, TERMINAL_POSITIONS = np.array([12, 7, 2]), (2, 8, 15)
POSITION = np.arange(21)
ENV = np.repeat(np.arange(3), SIZES)
AGE = np.concatenate([np.arange(size)[::-1] for size in SIZES])
PRIORITY = 1.0 + POSITION % 4
EPISODE = np.searchsorted([2, 8, 11, 15, 18], POSITION)
IS_COMPLETE = np.isin(EPISODE, (1, 3))

_CHUNK_POSITION = np.arange(14)[:, None] + np.array([[-2, 12, 19]])
_CHUNK_MASK = np.arange(14)[:, None] < np.array([[14, 7, 2]])


@functools.cache
def make_state():
    """Returns the buffer. A step's `obs` is its position, and its `next_obs` is one more."""
    position = _CHUNK_POSITION
    terminated = np.isin(position, TERMINAL_POSITIONS)
    obs, reward = position.astype(np.float32), np.ones(position.shape, np.float32)
    steps = replay.Transition(obs, position, reward, obs + 1, terminated, np.zeros_like(terminated))
    state = make_buffer(capacity=36, num_envs=3)
    return replay.add(state, steps, mask=_CHUNK_MASK, priority=1 + position % 4)


@functools.cache
def make_item_state():
    """Returns a buffer of items with the same layout, in which each item is its position."""
    state, position = replay.init_items(0, 36, num_envs=3, alpha=1.0), _CHUNK_POSITION
    return replay.add(state, position, mask=_CHUNK_MASK, priority=1 + position % 4)


def draw_from_table(state, key, shape):
    """A user-defined rule whose distribution is `TABLE_MASS`."""
    probability = jnp.asarray(TABLE_MASS / TABLE_MASS.sum(), jnp.float32)
    position = jax.random.choice(key, len(POSITION), shape, p=probability)
    index = replay.index_by_age(state, jnp.asarray(ENV)[position], jnp.asarray(AGE)[position])
    return index, probability[position]


# Only steps that every sampler accepts, since any other step gives an invalid row.
TABLE_MASS = np.bincount([4, 4, 5, 6, 13], minlength=len(POSITION)).astype(float)
