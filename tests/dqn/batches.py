"""Batches and sequences built without a buffer, and networks with known values."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay import dqn
from jaxreplay.types import Batch, Sequences, Transition


def make_record(cls, **fields):
    return cls(**{field.name: None for field in dataclasses.fields(cls)} | fields)


def make_random_batch(seed, row_count=12, feature_count=5, action_count=3):
    rng = np.random.default_rng(seed)
    return make_record(
        Batch,
        obs=rng.normal(size=(row_count, feature_count)).astype(np.float32),
        action=rng.integers(action_count, size=row_count).astype(np.int32),
        reward=rng.normal(scale=2, size=row_count).astype(np.float32),
        next_obs=rng.normal(size=(row_count, feature_count)).astype(np.float32),
        discount=rng.choice([0, 0.7, 0.9, 1], size=row_count).astype(np.float32),
        weight=rng.uniform(0.1, 1, size=row_count).astype(np.float32),
        valid=np.ones(row_count, bool),
    )


def make_random_sequences(seed, row_count=6, length=7, burn_in=2, feature_count=5, action_count=3):
    """Returns sequences padded at both ends, with terminations and truncations inside."""
    rng = np.random.default_rng(seed)
    shape, position = (row_count, length), np.arange(length)[None]
    start, stop = (
        rng.integers(burn_in + 1, size=row_count),
        rng.integers(burn_in, length, size=row_count),
    )
    stop[0] = length - 1
    mask = (position >= start[:, None]) & (position <= stop[:, None])
    end_type = rng.choice(3, size=shape, p=[0.7, 0.15, 0.15]) * mask
    obs, next_obs = rng.normal(size=(2, *shape, feature_count)).astype(np.float32)
    steps = Transition(
        obs,
        rng.integers(action_count, size=shape).astype(np.int32),
        rng.normal(size=shape).astype(np.float32),
        next_obs,
        end_type == 1,
        end_type == 2,
    )
    return make_record(
        Sequences,
        steps=steps,
        mask=mask,
        loss_mask=mask & (position >= burn_in),
        is_first=mask & np.pad(end_type[:, :-1] > 0, ((0, 0), (1, 0))),
        start=start.astype(np.int32),
        weight=rng.uniform(0.1, 1, size=row_count).astype(np.float32),
        valid=np.ones(row_count, bool),
    )


def init_online_and_target(net, obs):
    return tuple(jax.jit(net.init)(jax.random.key(seed), obs) for seed in (0, 1))


def assert_close(a, b, tolerance=1e-5):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, tolerance, tolerance), a, b)


def assert_equal(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


class Identity(nn.Module):
    def __call__(self, obs):
        return jnp.asarray(obs, jnp.float32)


def make_linear_network(outputs, **options):
    """Returns a network whose outputs, `[B, A, Z]`, are `obs @ outputs`, and its parameters."""
    kernel = np.float32(outputs).reshape(len(outputs), -1)
    params = {"params": {"actions": {"kernel": kernel, "bias": np.zeros_like(kernel[0])}}}
    options = {"num_actions": np.shape(outputs)[1], "dueling": False} | options
    return dqn.DQN(encoder=Identity(), **options), params


def make_one_step_batch(action, reward, discount):
    """Returns one transition from observation `[1, 0]` to `[0, 1]`."""
    return make_random_batch(0, row_count=1).replace(
        obs=np.float32([[1, 0]]),
        next_obs=np.float32([[0, 1]]),
        action=np.int32([action]),
        reward=np.float32([reward]),
        discount=np.float32([discount]),
        weight=np.ones(1, np.float32),
    )
