"""Ape-X on CartPole: actor threads feed one prioritised buffer, and a learner samples it.

Each actor has a separate environment and epsilon, and computes its steps' initial priorities.
A rate limit fixes the ratio of sampled rows to added steps, whatever the speed of each thread.
"""

import argparse
import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import jax
import numpy as np
import optax

import jaxreplay as replay
from jaxreplay import dqn

ACTORS, CHUNK, BATCH_SIZE, GAMMA = 4, 16, 128, 0.99
MAX_UPDATES, EVALUATE_EVERY, SOLVED = 8000, 250, 475

net = dqn.DQN(2, dqn.MLP((64, 64), (2.4, 2.0, 0.21, 2.0)), num_atoms=51, v_min=0.0, v_max=100.0)
agent = dqn.Agent(net, optax.adam(optax.linear_schedule(2e-3, 2e-4, MAX_UPDATES)), target_period=25)
update = jax.jit(agent.update)
compute_q_values = jax.jit(lambda params, obs: net.apply(params, obs).q_values)


def run_actor(buffer, actor_index, seed, latest):
    """Adds chunks of steps to environment `actor_index`, until the buffer is closed."""
    env, rng = gymnasium.make("CartPole-v1"), np.random.default_rng([seed, actor_index])
    epsilon = 0.4 ** (1 + 3 * actor_index / (ACTORS - 1))
    obs, _ = env.reset(seed=int(rng.integers(2**31)))
    with contextlib.suppress(replay.ClosedError):
        while True:
            params, steps, errors = latest["params"], [], []
            q = np.asarray(compute_q_values(params, obs[None]))[0]
            for _ in range(CHUNK):
                action = rng.integers(2) if rng.random() < epsilon else q.argmax()
                next_obs, reward, terminated, truncated, _ = env.step(action)
                next_q = np.asarray(compute_q_values(params, next_obs[None]))[0]
                steps.append((obs, action, reward, next_obs, terminated, truncated))
                errors.append(reward + GAMMA * (not terminated) * next_q.max() - q[action])
                obs, q = next_obs, next_q
                if terminated or truncated:
                    obs, _ = env.reset()
                    q = np.asarray(compute_q_values(params, obs[None]))[0]
            chunk = replay.Transition(*map(np.array, zip(*steps, strict=True)))
            buffer.add(chunk, priority=np.array(errors), env=actor_index)


def evaluate_policy(params, seed, episodes=16):
    """Returns the greedy policy's mean return."""
    envs = gymnasium.make_vec("CartPole-v1", episodes)
    obs, _ = envs.reset(seed=seed)
    running, returns = np.ones(episodes, bool), np.zeros(episodes)
    while running.any():
        obs, reward, terminated, truncated, _ = envs.step(
            np.argmax(np.asarray(compute_q_values(params, obs)), axis=-1)
        )
        returns += reward * running
        running &= ~(terminated | truncated)
    return float(returns.mean())


def train(seed):
    obs = np.zeros(4, np.float32)
    state = agent.init(jax.random.key(seed), obs[None])
    latest = {"params": state.params}
    buffer = replay.HostBuffer(
        replay.Transition(obs, 0, 0.0, obs, False, False),
        50_000,
        num_envs=ACTORS,
        seed=seed,
        prefetch=4,
        rate_limit=replay.RateLimit(ratio=16, min_size=1000, tolerance=2000, timeout=60),
    )
    # The buffer closes first, which ends the actors.
    with ThreadPoolExecutor(ACTORS) as pool, buffer:
        actors = [
            pool.submit(run_actor, buffer, actor_index, seed, latest)
            for actor_index in range(ACTORS)
        ]
        for updates in range(1, MAX_UPDATES + 1):
            batch = buffer.sample(BATCH_SIZE, n_step=3, gamma=GAMMA)
            state, info = update(state, batch)
            buffer.update_priorities(batch.index, info.priority)
            latest["params"] = state.params
            if updates % EVALUATE_EVERY == 0:
                print(f"{updates} updates: {(score := evaluate_policy(state.params, updates)):.0f}")
                if score >= SOLVED:
                    break
        steps = buffer.stats().steps_added
    for actor in actors:
        actor.result()  # Re-raises any exception from the actor's thread.
    # Use new episodes: the evaluation that stopped training is biased upwards.
    return {"return": evaluate_policy(state.params, seed, 64), "updates": updates, "steps": steps}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    print(json.dumps(train(parser.parse_args().seed)))
