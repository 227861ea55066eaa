"""One update of the DQN with each head and encoder, in the three ways that users call it."""

import functools

import jax
import numpy as np

import jaxreplay as replay
from benchmarks.cycles import Run, compare_runs
from benchmarks.workloads import CONTROL, generate_rollout, make_float_spec
from jaxreplay import dqn

SEEDS = 4
C51 = dqn.Categorical(51, -10.0, 10.0)


def _make_mlp_agent(head=None, num_actions=5, **options):
    return dqn.Agent(dqn.DQN(num_actions, dqn.MLP((96, 96)), head=head), **options)


def _make_image_agent(encoder):
    return dqn.Agent(dqn.DQN(5, encoder))


MUNCHAUSEN = functools.partial(dqn.loss, munchausen=dqn.Munchausen())
# Each agent with its observation, a small and a large batch size, and the updates in a timed run.
VECTORS = make_float_spec(23), (48, 700), 20
IMAGES = jax.ShapeDtypeStruct((64, 64, 3), np.uint8), (8, 48), 2
AGENTS = {
    "Scalar": (_make_mlp_agent(), *VECTORS),
    "Rescaled": (_make_mlp_agent(dqn.Rescaled()), *VECTORS),
    "Munchausen": (_make_mlp_agent(loss=MUNCHAUSEN), *VECTORS),
    "three branches": (_make_mlp_agent(num_actions=(5, 5, 5)), *VECTORS),
    "Categorical, 51": (_make_mlp_agent(C51), *VECTORS),
    "HLGauss, 51": (_make_mlp_agent(dqn.HLGauss(51, -10.0, 10.0)), *VECTORS),
    "Quantile, 51": (_make_mlp_agent(dqn.Quantile(51)), *VECTORS),
    "NatureCNN": (_make_image_agent(dqn.NatureCNN()), *IMAGES),
    "ImpalaCNN": (_make_image_agent(dqn.ImpalaCNN()), *IMAGES),
}


def sample_batches(agent, obs, shape):
    """Returns a new state of the agent, and sampled batches with leading axes `shape`."""
    w, key = CONTROL.replace(obs=obs, num_envs=1), jax.random.key(0)
    steps = jax.tree.map(lambda x: x[:, 0], generate_rollout(w, 500))
    sizes = np.array(agent.net.num_actions, np.int32)
    steps = steps.replace(action=np.add.outer(steps.action, 0 * sizes) % sizes)
    state = replay.add(replay.init(jax.tree.map(lambda x: x[0], steps), 500), steps)
    return jax.jit(agent.init)(key, steps.obs[:1]), replay.sample(state, key, shape)


def make_update_run(name, update, start, batches):
    scan = jax.jit(functools.partial(jax.lax.scan, update)).lower(start, batches).compile()
    return Run(name, lambda: jax.block_until_ready(scan(start, batches)), len(batches.weight))


def _make_loop_run(name, update, start, batches):
    batch_list = [jax.tree.map(lambda x, t=t: x[t], batches) for t in range(len(batches.weight))]
    update = jax.jit(update)

    def execute():
        jax.block_until_ready(functools.reduce(lambda x, y: update(x, y)[0], batch_list, start))

    return Run(name, execute, len(batch_list))


def time_updates():
    """One update of the DQN, by head and encoder"""
    for name, (agent, obs, sizes, count) in AGENTS.items():
        small, large = (sample_batches(agent, obs, (count, size)) for size in sizes)
        starts = jax.tree.map(lambda x: jax.numpy.stack([x] * SEEDS), small[0])
        _, batches = sample_batches(agent, obs, (count, SEEDS, sizes[0]))
        runs = [
            make_update_run("small", agent.update, *small),
            make_update_run("large", agent.update, *large),
            _make_loop_run("small, loop", agent.update, *small),
            make_update_run(f"small, {SEEDS} under vmap", jax.vmap(agent.update), starts, batches),
        ]
        yield compare_runs(name, runs, rounds=5)
