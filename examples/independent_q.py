"""Independent Q-learning (Tan 1993) for three agents, on dicts as JaxMARL gives them.

Observations, actions, rewards and flags are dicts by agent, and the environment resets itself, so
no step has a `next_obs`. Each is stored unchanged as a plain item, and a window of two items gives
a transition. Each agent has a separate network, and treats the others as part of the environment.
"""

import argparse
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxreplay as replay

NUM_ENVS, UPDATE_COUNT, BATCH_SIZE, GAMMA, TAU = 16, 4_000, 64, 0.9, 0.02
OPTIMIZER = optax.adam(2e-3)


class GoalGrid:
    """Each agent has 12 steps to reach its own goal on a 5 x 5 grid, and then leaves the grid.

    The reward is 1 on arrival, and -0.2 for sharing a cell. `reset` and `step` have the
    signatures of JaxMARL's `MultiAgentEnv`.
    """

    agents = ("agent_0", "agent_1", "agent_2")
    size, max_steps = 5, 12
    moves = jnp.array([[0, 0], [0, 1], [0, -1], [1, 0], [-1, 0]])

    def reset(self, key):
        cell, goal = jax.random.randint(key, (2, len(self.agents), 2), 0, self.size)
        state = {
            "cell": cell,
            "goal": goal,
            "has_exited": jnp.zeros(len(self.agents), bool),
            "time": 0,
        }
        return self.get_obs(state), state

    def step(self, key, state, actions):
        move = self.moves[jnp.stack([actions[agent] for agent in self.agents])]
        present = ~state["has_exited"]
        cell = (state["cell"] + move * present[:, None]).clip(0, self.size - 1)
        arrived = (cell == state["goal"]).all(axis=-1)
        is_colliding = ((cell[:, None] == cell[None]).all(axis=-1) & present[None]).sum(axis=-1) > 1
        reward = present * (arrived - 0.2 * is_colliding)
        state = state | {"cell": cell, "has_exited": arrived, "time": state["time"] + 1}
        dones = arrived | (state["time"] == self.max_steps)
        state = jax.tree.map(lambda x, y: jnp.where(dones.all(), x, y), self.reset(key)[1], state)
        dones = self.key_by_agent(dones) | {"__all__": dones.all()}
        return self.get_obs(state), state, self.key_by_agent(reward), dones, {}

    def get_obs(self, state):
        """Returns the time, and the offsets from each agent to its goal and to the others."""
        cell, time = state["cell"], jnp.full((len(self.agents), 1), state["time"] / self.max_steps)
        others = ((cell[None] - cell[:, None]) * ~state["has_exited"][None, :, None]).reshape(
            len(cell), -1
        )
        return self.key_by_agent(jnp.hstack([state["goal"] - cell, others / self.size, time]))

    def key_by_agent(self, values):
        return dict(zip(self.agents, values, strict=True))


ENV = GoalGrid()


class QNetwork(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(len(ENV.moves))(nn.relu(nn.Dense(64)(obs)))


def reset_envs(key, count):
    return jax.vmap(ENV.reset)(jax.random.split(key, count))


def act_and_step(params, key, obs, env_state, epsilon):
    """Returns the new observations and state, and the step to store."""
    count = len(env_state["time"])
    env_key, explore_key, action_key = jax.random.split(key, 3)
    greedy = jnp.stack([QNetwork().apply(params[x], obs[x]).argmax(axis=-1) for x in ENV.agents])
    random = jax.random.randint(action_key, greedy.shape, 0, len(ENV.moves))
    explores = jax.random.bernoulli(explore_key, epsilon, greedy.shape)
    actions = ENV.key_by_agent(jnp.where(explores, random, greedy))
    keys = jax.random.split(env_key, count)
    new_obs, env_state, rewards, dones, _ = jax.vmap(ENV.step)(keys, env_state, actions)
    return new_obs, env_state, {"obs": obs, "actions": actions, "rewards": rewards, "dones": dones}


def compute_loss(params, targets, pairs):
    """Sums the per-agent losses. `pairs.steps` is `[B, 2]`: a step, and its successor."""
    first, second = (jax.tree.map(lambda x, t=t: x[:, t], pairs.steps) for t in range(2))
    total = 0.0
    for agent in ENV.agents:
        values = QNetwork().apply(params[agent], first["obs"][agent])
        value = jnp.take_along_axis(values, first["actions"][agent][:, None], axis=1)[:, 0]
        next_value = QNetwork().apply(targets[agent], second["obs"][agent]).max(axis=-1)
        # Where the agent is done, `second` can belong to the next episode, so mask it.
        target = first["rewards"][agent] + GAMMA * ~first["dones"][agent] * next_value
        # The weight is 0 until the buffer holds a complete window.
        total += jnp.mean(pairs.weight * first["present"][agent] * (value - target) ** 2)
    return total


def train(key, params):
    def train_step(carry, inputs):
        params, targets, opt_state, buffer, obs, env_state = carry
        key, epsilon = inputs
        step_key, sample_key = jax.random.split(key)
        obs, env_state, step = collect_step(params, step_key, obs, env_state, epsilon)
        buffer = replay.add(buffer, step)
        pairs = replay.sample_sequences(buffer, sample_key, BATCH_SIZE, 2, full=True)
        updates, opt_state = OPTIMIZER.update(
            jax.grad(compute_loss)(params, targets, pairs), opt_state
        )
        params = optax.apply_updates(params, updates)
        targets = optax.incremental_update(params, targets, TAU)
        return (params, targets, opt_state, buffer, obs, env_state), None

    def collect_step(params, key, obs, env_state, epsilon):
        present = ENV.key_by_agent(~env_state["has_exited"].T)
        obs, env_state, step = act_and_step(params, key, obs, env_state, epsilon)
        return obs, env_state, step | {"present": present}

    key, env_key = jax.random.split(key)
    obs, env_state = reset_envs(env_key, NUM_ENVS)
    example = jax.tree.map(lambda x: x[0], collect_step(params, key, obs, env_state, 1.0)[2])
    buffer = replay.init_items(example, 20_000, num_envs=NUM_ENVS, prioritized=False)
    carry = params, params, OPTIMIZER.init(params), buffer, obs, env_state
    epsilons = jnp.linspace(1, -1, UPDATE_COUNT).clip(0.1)
    (params, *_), _ = jax.lax.scan(
        train_step, carry, (jax.random.split(key, UPDATE_COUNT), epsilons)
    )
    return params


@jax.jit
def compute_mean_return(params, key, epsilon):
    """Returns an agent's mean return over 1,000 episodes."""

    def evaluate_step(carry, key):
        obs, env_state, running = carry
        obs, env_state, step = act_and_step(params, key, obs, env_state, epsilon)
        reward = running * sum(step["rewards"].values()) / len(ENV.agents)
        return (obs, env_state, running & ~step["dones"]["__all__"]), reward

    keys = jax.random.split(key, ENV.max_steps + 1)
    _, rewards = jax.lax.scan(
        evaluate_step, (*reset_envs(keys[0], 1_000), jnp.ones(1_000, bool)), keys[1:]
    )
    return rewards.sum(axis=0).mean()


@jax.jit
def init_and_train(key):
    key, *agent_keys = jax.random.split(key, 1 + len(ENV.agents))
    obs, _ = ENV.reset(key)
    keys = ENV.key_by_agent(agent_keys)
    return train(key, {agent: QNetwork().init(keys[agent], obs[agent]) for agent in ENV.agents})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    train_key, test_key = jax.random.split(jax.random.key(parser.parse_args().seed))
    params = init_and_train(train_key)
    policies = {"return": 0.0, "random": 1.0}
    returns = {
        name: compute_mean_return(params, test_key, epsilon) for name, epsilon in policies.items()
    }
    print(json.dumps({name: round(float(value), 3) for name, value in returns.items()}))
