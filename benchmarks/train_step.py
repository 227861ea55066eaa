"""Times a full training step, beside the same agent written with rlax on each peer's buffer.

    python -m benchmarks.train_step

All have the same network, batch size, update ratio and capacity, with a dueling, double-Q, C51
head. jaxreplay runs the loop of `jaxreplay train`. A step is one vector step with its updates.
The learner and the replay buffer are also timed separately.
"""

import dataclasses
import statistics
import time

import flashbax
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import rlax
from jax import lax

import jaxreplay as replay
from benchmarks.contenders import list_hand_written_settings
from benchmarks.report import print_table
from benchmarks.workloads import Workload
from jaxreplay.dqn.layers import PatchConv
from jaxreplay.train.agents import make_agent
from jaxreplay.train.drivers import make_driver
from jaxreplay.train.environments import make_env
from jaxreplay.train.layout import Layout
from jaxreplay.train.presets import get_default_settings
from jaxreplay.train.runs import list_runs

WORKLOADS = {"CartPole": ("CartPole-v1", 500), "Breakout": ("Breakout-MinAtar", 10)}  # With steps.
ROUNDS = 15
TREE_UPDATES = ("cpu", "gpu")  # flashbax's `device` settings. The faster one counts.
KEY = jax.random.key(0)


def make_settings(env):
    """Returns the command's defaults, but on MinAtar with the agent that the peer has."""
    rainbow = {"num_atoms": 51, "double_q": True, "n_step": 3, "batch_size": 128}
    unmodified = {"pooled": 0, "layer_norm": False, "munchausen": 0.0}
    return dataclasses.replace(
        get_default_settings(env), **(rainbow | unmodified if "MinAtar" in env else {})
    )


class PeerNetwork(nn.Module):
    settings: object
    num_actions: int
    patch_conv: bool

    @nn.compact
    def __call__(self, obs):
        s, x = self.settings, obs.astype(jnp.float32)
        if s.encoder == "minatar":
            conv = PatchConv(16, 3) if self.patch_conv else nn.Conv(16, (3, 3), padding="VALID")
            x = nn.relu(conv(x)).reshape(len(x), -1)
        else:
            x = x / jnp.array([s.obs_scale])
        for width in s.hidden or (64, 64):
            x = nn.relu(nn.Dense(width)(x))
        advantage = nn.Dense(self.num_actions * s.num_atoms)(x).reshape(len(x), -1, s.num_atoms)
        return nn.Dense(s.num_atoms)(x)[:, None] + advantage - advantage.mean(1, keepdims=True)


class FlashbaxBuffer:
    """Keeps no final observation, which saves it work."""

    name = "flashbax"

    def __init__(self, s, device):
        self.s = s
        self.buffer = flashbax.make_prioritised_trajectory_buffer(
            add_batch_size=s.num_envs,
            sample_batch_size=s.batch_size,
            sample_sequence_length=s.n_step + 1,
            period=1,
            min_length_time_axis=s.n_step + 1,
            max_length_time_axis=s.capacity // s.num_envs,
            priority_exponent=s.alpha,
        )
        # The factory replaces "gpu" on a CPU, although that tree update also works there.
        self.buffer.add.keywords["device"] = self.buffer.set_priorities.keywords["device"] = device
        self.update = self.buffer.set_priorities

    def init(self, example):
        item = {"obs": example.obs, "action": 0, "reward": 0.0, "ended": False}
        return self.buffer.init(jax.tree.map(jnp.asarray, item))

    def add(self, buffer, step):
        item = {"obs": step.obs, "action": step.action, "reward": step.reward}
        item["ended"] = step.terminated | step.truncated
        return self.buffer.add(buffer, jax.tree.map(lambda x: x[:, None], item))

    def sample(self, buffer, key, beta):
        sample, n = self.buffer.sample(buffer, key), self.s.n_step
        steps = sample.experience
        reward, discount = 0.0, 1.0
        for j in range(n):
            reward += discount * steps["reward"][:, j]
            discount *= self.s.gamma * ~steps["ended"][:, j]
        weight = jnp.maximum(sample.probabilities, 1e-12) ** -beta
        first = (steps["obs"][:, 0], steps["action"][:, 0])
        return (*first, reward, discount, steps["obs"][:, n], weight / weight.max()), sample.indices


class HandWrittenBuffer:
    """Adapts a `HandWritten`, whose exponents and discount are constants."""

    def __init__(self, contender):
        self.contender, self.name = contender, contender.name
        self.init, self.update = contender.init, contender.update

    def add(self, buffer, step):
        return self.contender.add(buffer, jax.tree.map(lambda x: x[None], step))

    def sample(self, buffer, key, beta):
        batch, (index, *_) = self.contender.sample(buffer, key)
        obs, action, reward, next_obs, discount, weight = batch
        return (obs, action, reward, discount, next_obs, weight), index


def list_peer_buffers(s):
    workload = Workload(s.env, s.capacity, s.num_envs, s.batch_size, None, s.n_step, 1)
    hand_written = map(HandWrittenBuffer, list_hand_written_settings(workload))
    return [*hand_written, *(FlashbaxBuffer(s, device) for device in TREE_UPDATES)]


class Peer:
    """The agent on rlax and one of `list_peer_buffers`."""

    def __init__(self, s, env, buffer, patch_conv):
        self.s, self.env, self.buffer = s, env, buffer
        self.net = PeerNetwork(s, int(env.action_space.n), patch_conv)
        self.atoms = jnp.linspace(s.v_min, s.v_max, s.num_atoms)
        last_rate = s.learning_rate * s.final_learning_share
        rate = optax.linear_schedule(
            s.learning_rate, last_rate, s.decay_steps // s.steps_per_update
        )
        self.optimizer = optax.adam(rate, eps=s.adam_epsilon)

    def init(self):
        envs = self.env.reset(KEY, self.s.num_envs)
        params = self.net.init(KEY, envs.obs)
        step = self.env.step(envs, KEY, jnp.zeros(self.s.num_envs, jnp.int32))[1]
        agent = (params, jax.tree.map(jnp.copy, params), self.optimizer.init(params), jnp.int32(0))
        return agent, self.buffer.init(jax.tree.map(lambda x: x[0], step)), envs

    def q_values(self, params, obs):
        return jax.nn.softmax(self.net.apply(params, obs)) @ self.atoms

    def learn(self, agent, batch):
        params, target_params, opt_state, updates = agent
        obs, action, reward, discount, next_obs, weight = batch
        target, selector = self.net.apply(target_params, next_obs), self.q_values(params, next_obs)

        def loss(params):
            logits = self.net.apply(params, obs)
            losses = jax.vmap(rlax.categorical_double_q_learning, (None, 0, 0, 0, 0, None, 0, 0))(
                self.atoms, logits, action, reward, discount, self.atoms, target, selector
            )
            return jnp.mean(weight * losses), losses

        grads, losses = jax.grad(loss, has_aux=True)(params)
        param_updates, opt_state = self.optimizer.update(grads, opt_state)
        params, updates = optax.apply_updates(params, param_updates), updates + 1
        target_params = optax.periodic_update(params, target_params, updates, self.s.target_period)
        return (params, target_params, opt_state, updates), losses

    def step(self, step_index, state):
        s, (agent, buffer, envs) = self.s, state
        act_key, env_key, learn_key = jax.random.split(jax.random.fold_in(KEY, step_index), 3)
        steps = step_index * s.num_envs
        epsilon = optax.linear_schedule(s.epsilon_start, s.epsilon, s.epsilon_steps)(steps)
        beta = optax.linear_schedule(s.beta, 1.0, s.decay_steps)(steps)
        explore, choice = jax.random.uniform(act_key, (2, s.num_envs))
        greedy = self.q_values(agent[0], envs.obs).argmax(-1)
        action = jnp.where(explore < epsilon, (choice * self.net.num_actions).astype(int), greedy)
        envs, step = self.env.step(envs, env_key, action)

        def update(carry, key):
            agent, buffer = carry
            batch, index = self.buffer.sample(buffer, key, beta)
            agent, losses = self.learn(agent, batch)
            return (agent, self.buffer.update(buffer, index, losses)), None

        keys = jax.random.split(learn_key, s.num_envs // s.steps_per_update)
        return *lax.scan(update, (agent, self.buffer.add(buffer, step)), keys)[0], envs


class Contender:
    """A compiled, donated loop of `length` steps, and its state."""

    def __init__(self, loop, state, length, step_index):
        self.loop = loop.lower(state, jnp.int32(0), jnp.int32(0)).compile()
        self.state, self.length, self.step_index = jax.tree.map(jnp.copy, state), length, step_index

    def run(self):
        start, self.step_index = self.step_index, self.step_index + self.length
        bounds = jnp.int32(start), jnp.int32(self.step_index)
        start_time = time.perf_counter()
        self.state = jax.block_until_ready(self.loop(self.state, *bounds))
        return (time.perf_counter() - start_time) / self.length


def jit_loop(step):
    return jax.jit(
        lambda state, start, stop: lax.fori_loop(start, stop, step, state), donate_argnums=0
    )


def make_learner_loop(learn, agent, batches, repeats):
    """Updates on stored batches in turn, so that nothing can be hoisted out of the loop."""

    def update(i, carry):
        agent, _, batches = carry
        batch = jax.tree.map(lambda x: x[i % len(x)], batches)
        return *learn(agent, batch), batches

    def step(step_index, state):
        return lax.fori_loop(step_index * repeats, (step_index + 1) * repeats, update, state)

    return jit_loop(step), (agent, jnp.zeros(jax.tree.leaves(batches)[0].shape[1]), batches)


def make_replay_loop(add, sample, update, buffer, steps, repeats):
    """Adds recorded steps, samples and updates. The batch stays in the carry, so it is gathered."""

    def sample_and_update(i, carry):
        batch, index, priority = sample(carry[0], jax.random.fold_in(KEY, i))
        return update(carry[0], index, priority), batch

    def step(step_index, state):
        buffer, batch, steps = state
        buffer = add(buffer, jax.tree.map(lambda x: x[step_index % len(x)], steps))
        return *lax.fori_loop(
            step_index * repeats, (step_index + 1) * repeats, sample_and_update, (buffer, batch)
        ), steps

    steps = jax.tree.map(lambda x: x[:256], steps)
    return jit_loop(step), (buffer, jax.jit(sample)(buffer, KEY)[0], steps)


def collect_random_steps(s, env, length):
    def step(envs, key):
        return env.step(envs, key, jax.random.randint(key, (s.num_envs,), 0, env.action_space.n))

    return jax.jit(
        lambda: lax.scan(step, env.reset(KEY, s.num_envs), jax.random.split(KEY, length))[1]
    )()


def make_jaxreplay_loops(s, steps):
    """Returns each part's loop and state, with a full buffer."""
    driver = make_driver(s, list_runs(s), Layout(1, 1))
    state, agent = driver.init(), make_agent(s, driver.learner.net)
    state = state.replace(buffer=replay.add(state.buffer, steps, donate=True))
    repeats = s.num_envs // s.steps_per_update

    def sample(buffer, key):
        b = replay.sample(buffer, key, s.batch_size, n_step=s.n_step, gamma=s.gamma)
        return (b.obs, b.action, b.reward, b.discount, b.next_obs, b.weight), b.index, 1 + b.weight

    def learn(state, batch):
        state, info = agent.update(state, batch)
        return state, info.priority

    batches = replay.sample(state.buffer, KEY, (16, s.batch_size), n_step=s.n_step, gamma=s.gamma)
    operations = (replay.add, sample, replay.update_priorities)
    return {
        "full step": (driver.run_loop, state),
        "learner alone": make_learner_loop(learn, state.shared.agent, batches, repeats),
        "replay alone": make_replay_loop(*operations, state.buffer, steps, repeats),
    }


def make_peer_loops(s, env, steps, peer_buffer, patch_conv=False):
    peer = Peer(s, env, peer_buffer, patch_conv)
    agent, buffer, envs = jax.jit(peer.init)()
    buffer = jax.jit(lambda b, xs: lax.scan(lambda b, x: (peer_buffer.add(b, x), None), b, xs)[0])(
        buffer, steps
    )
    repeats = s.num_envs // s.steps_per_update

    def sample(buffer, key):
        batch, index = peer_buffer.sample(buffer, key, s.beta)
        return batch, index, 1 + batch[-1]

    batches = jax.jit(jax.vmap(sample, (None, 0)))(buffer, jax.random.split(KEY, 16))[0]
    operations = (peer_buffer.add, sample, peer_buffer.update)
    return {
        "full step": (jit_loop(peer.step), (agent, buffer, envs)),
        "learner alone": make_learner_loop(peer.learn, agent, batches, repeats),
        "replay alone": make_replay_loop(*operations, buffer, steps, repeats),
    }


def compare_loops(workload, named_loops, length, step_index):
    """Alternates the `(name, loop)` pairs. Of those with the same name, the fastest counts."""
    contenders = [Contender(*loop, length, step_index) for _, loop in named_loops]
    rounds = [[contender.run() for contender in contenders] for _ in range(ROUNDS + 1)]
    seconds = {}
    for (name, _), times in zip(named_loops, zip(*rounds[1:], strict=True), strict=True):
        seconds[name] = min(statistics.median(times), seconds.get(name, float("inf")))
    # "is_part" omits the mean over the rows.
    return {"workload": workload, "is_part": workload.endswith("alone"), "seconds": seconds}


def time_training_step():
    """Full training step"""
    for name, (env_name, length) in WORKLOADS.items():
        s = make_settings(env_name)
        env, step_count = make_env(s, s.num_envs), s.capacity // s.num_envs
        steps, buffers = collect_random_steps(s, env, step_count), list_peer_buffers(s)
        own_loops = make_jaxreplay_loops(s, steps)
        peers = [(x.name, make_peer_loops(s, env, steps, x)) for x in buffers]
        for part, loop in own_loops.items():
            loops = [("jaxreplay", loop), *((peer, parts[part]) for peer, parts in peers)]
            yield compare_loops(f"{name}, {part}", loops, length, step_count)
        if s.encoder == "minatar":  # Shows how much of the gain is the convolution's.
            part = "full step"
            loops = [("jaxreplay", own_loops[part])]
            loops += [(x.name, make_peer_loops(s, env, steps, x, True)[part]) for x in buffers]
            yield compare_loops(f"{name}, {part}, all on PatchConv", loops, length, step_count)


if __name__ == "__main__":
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    print_table(time_training_step.__doc__, time_training_step())
