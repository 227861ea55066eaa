"""Bit flipping (Andrychowicz et al. 2017): DQN with and without hindsight replay.

The agent flips one of 15 bits per step, and has 15 steps to match a random goal. Every step
that misses the goal earns -1, so a random policy almost never observes a higher reward.
"""

import argparse
import json

import jax
import jax.numpy as jnp
import optax

import jaxreplay as replay
from jaxreplay import dqn

BITS, NUM_ENVS, UPDATES, BATCH_SIZE, GAMMA = 15, 16, 5_000, 128, 0.9


def is_goal_reached(obs):
    return (obs["bits"] == obs["goal"]).all(axis=-1)


GOALS = replay.Goals(
    achieved=lambda obs: obs["bits"],
    relabel=lambda obs, goal: obs | {"goal": goal},
    reward=lambda step: is_goal_reached(step.next_obs) - 1.0,
    terminated=lambda step: is_goal_reached(step.next_obs),
)
AGENT = dqn.Agent(
    dqn.DQN(BITS, dqn.MLP((256,))),
    optax.adam(2e-3),
    epsilon=[(0, 1.0), (10_000, 0.1)],
    target_period=50,
)


def reset_envs(key, count):
    bits, goal = jax.random.rademacher(key, (2, count, BITS), jnp.int8)
    return {"bits": bits, "goal": goal}


def flip_bit(obs, action):
    is_flipped = jax.nn.one_hot(action, BITS, dtype=bool)
    return obs | {"bits": jnp.where(is_flipped, -obs["bits"], obs["bits"])}


def train(key, ratio):
    """Returns the network's parameters. A fraction `ratio` of each batch is relabelled."""

    def step(carry, key):
        learner, buffer, obs, time = carry
        act_key, sample_key, reset_key = jax.random.split(key, 3)
        learner, action = AGENT.act(learner, act_key, obs)
        next_obs, time = flip_bit(obs, action), time + 1
        terminated, truncated = is_goal_reached(next_obs), time == BITS
        buffer = replay.add(
            buffer,
            replay.Transition(obs, action, terminated - 1.0, next_obs, terminated, truncated),
        )

        batch = replay.sample_hindsight(
            buffer, sample_key, BATCH_SIZE, GOALS, ratio=ratio, gamma=GAMMA
        )
        learner, _ = AGENT.update(learner, batch)

        ended = terminated | truncated
        reset_obs = reset_envs(reset_key, NUM_ENVS)
        obs = jax.tree.map(lambda x, y: jnp.where(ended[:, None], x, y), reset_obs, next_obs)
        return (learner, buffer, obs, jnp.where(ended, 0, time)), None

    init_key, reset_key, key = jax.random.split(key, 3)
    obs = reset_envs(reset_key, NUM_ENVS)
    first_obs = jax.tree.map(lambda x: x[0], obs)
    example = replay.Transition(first_obs, 0, 0.0, first_obs, False, False)
    buffer = replay.init(example, NUM_ENVS * UPDATES, num_envs=NUM_ENVS, prioritized=False)
    carry = AGENT.init(init_key, obs), buffer, obs, jnp.zeros(NUM_ENVS, int)
    (learner, *_), _ = jax.lax.scan(step, carry, jax.random.split(key, UPDATES))
    return learner.params


@jax.jit
def compute_success_rate(key, ratio):
    """Trains, and returns the fraction of 1,000 new goals that the greedy policy reaches."""
    train_key, test_key = jax.random.split(key)
    params = train(train_key, ratio)

    def step(obs, _):
        obs = flip_bit(obs, AGENT.net.apply(params, obs).q_values.argmax(axis=-1))
        return obs, is_goal_reached(obs)

    _, hits = jax.lax.scan(step, reset_envs(test_key, 1_000), length=BITS)
    return hits.any(axis=0).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    key = jax.random.key(parser.parse_args().seed)
    ratios = {"with": 0.8, "without": 0.0}
    rates = {name: round(float(compute_success_rate(key, x)), 3) for name, x in ratios.items()}
    print(json.dumps(rates))
