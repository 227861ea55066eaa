"""Features that no peer has, and how the cost grows with capacity, leaves and devices."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as replay
from benchmarks.contenders import Jaxreplay
from benchmarks.cycles import Run, compare_runs, make_full_state, make_loop_run, make_scan_run
from benchmarks.workloads import CLASSIC, CONTROL, generate_rollout

GOALS = replay.Goals(
    achieved=lambda obs: obs[:3],
    relabel=lambda obs, goal: obs.at[-3:].set(goal),
    reward=lambda step: -jnp.abs(step.next_obs[:3] - step.next_obs[-3:]).sum(),
)


class Variant(Jaxreplay):
    """The cycle with other options, or with another sampler instead of `sample`."""

    def __init__(self, workload, name, draw=None, **options):
        super().__init__(workload, **options)
        self.name, self.draw = name, draw or functools.partial(replay.sample, n_step=3)

    def sample(self, state, key):
        batch = self.draw(state, key, self.workload.batch_size)
        return batch, (batch.index, batch.probability, batch.weight)


class Items(Variant):
    def init(self, example):
        return replay.init_items(
            example.obs, self.workload.capacity, num_envs=self.workload.num_envs
        )

    def add(self, state, steps):
        return super().add(state, steps.obs)


class Episodes(Variant):
    def sample(self, state, key):
        batch = replay.sample_episodes(state, key, 8, 32)
        return batch, (batch.step_index, batch.steps.reward, 1.0)


class Mixture(Variant):
    def init(self, example):
        return super().init(example), super().init(example)

    def add(self, states, steps):
        return super().add(states[0], steps), super().add(states[1], steps)

    def update(self, states, index, priority):
        return replay.update_mixture(states, index, priority, donate=True)


class Rewriting(Variant):
    def init(self, example):
        return super().init(example.replace(extras=example.reward))

    def add(self, state, steps):
        return super().add(state, steps.replace(extras=steps.reward))

    def update(self, state, index, priority):
        state = replay.update_extras(state, index, priority, donate=True)
        return super().update(state, index, priority)


class Queue(Variant):
    def init(self, example):
        state = super().init(example)
        return state, replay.Cursor.at_oldest(state)

    def add(self, state, steps):
        return super().add(state[0], steps), state[1]

    def sample(self, state, key):
        runs, cursor = replay.read_next(*state, 16, cross_episodes=True, full=True)
        return runs, ((runs.index, cursor), runs.probability, runs.weight)

    def update(self, state, index, priority):
        return super().update(state[0], index[0], priority), index[1]


class Rewarding(Variant):
    def update(self, state, index, priority):
        return super().update(
            replay.update_rewards(state, index, priority, donate=True), index, priority
        )


def _draw_then_get(state, key, batch_size):
    return replay.get(state, replay.draw(state, key, batch_size), n_step=3)


def _make_variant(sampler, **options):
    return functools.partial(Variant, draw=functools.partial(sampler, **options))


def _get_minibatch(state, key, batch_size):
    return replay.get(state, replay.epoch_index(state, key, batch_size, 3), n_step=3)


VARIANTS = {
    "sample, every field": Variant,
    'evict="episode"': functools.partial(Variant, evict="episode"),
    "min_mean_episode_length=20": functools.partial(Variant, min_mean_episode_length=20),
    'weight_norm="buffer"': functools.partial(Variant, weight_norm="buffer"),
    "sample_episodes": Episodes,
    "sample_items": functools.partial(Items, draw=replay.sample_items),
    "sample_hindsight": functools.partial(
        Variant, draw=functools.partial(replay.sample_hindsight, goals=GOALS, n_step=3)
    ),
    "sample_mixture of two": functools.partial(
        Mixture, draw=functools.partial(replay.sample_mixture, shares=(1, 3), n_step=3)
    ),
    "epoch_index and get": functools.partial(Variant, draw=_get_minibatch),
    "update_extras": Rewriting,
    "update_rewards": Rewarding,
    "draw and get": functools.partial(Variant, draw=_draw_then_get),
    "rule=Recent(1000)": _make_variant(replay.sample, n_step=3, rule=replay.Recent(1000)),
    "read_next, 16 steps": Queue,
    "full sequences of 4, uniform, across episodes": _make_variant(
        replay.sample_sequences, length=4, full=True, cross_episodes=True, rule=replay.Uniform()
    ),
    "the same by priority": _make_variant(
        replay.sample_sequences, length=4, full=True, cross_episodes=True
    ),
    "episodes by priority": _make_variant(
        replay.sample_episodes, max_length=4, rule=replay.Prioritized()
    ),
}


# This reads every slot, so it gets fewer cycles.
SCANNING = {
    "full sequences of 4, by priority, within episodes": _make_variant(
        replay.sample_sequences, length=4, full=True
    ),
}


def time_features():
    """The control cycle with each feature: by capacity in `scan`, in a loop, and 8 under `vmap`"""
    for name, make_variant in (VARIANTS | SCANNING).items():
        w = CONTROL.replace(capacity=20_000, cycles=8 if name in SCANNING else 200)
        runs = [
            make_scan_run(make_variant(x, f"{x.capacity:,}"))
            for x in (w, w.replace(capacity=1_000_000))
        ]
        runs.append(make_loop_run(make_variant(w, "loop, 20,000")))
        runs.append(
            make_scan_run(make_variant(w.replace(buffers=8, cycles=w.cycles // 8), "8 x 20,000"))
        )
        yield compare_runs(name, runs) | {"bytes": {}}


def time_buffer_counts():
    """The classic cycle under `vmap`, for each buffer of 2**12 steps"""
    for count in (1, 4, 16, 64, 256):
        run = make_scan_run(Jaxreplay(CLASSIC.replace(capacity=2**12, buffers=count, cycles=100)))
        run.cycles *= count
        yield compare_runs(f"{count} buffers", [run])


def time_sharded_cycle():
    """The control cycle on each of two devices, with and without `axis_name`"""
    mesh, w = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2]), CONTROL
    steps, keys = generate_rollout(w, w.cycles), jax.random.split(jax.random.key(0), w.cycles)

    def make_run(axis_name):
        def step(carry, inputs):
            state = replay.add(carry[0], inputs[0], axis_name=axis_name)
            batch = replay.sample(state, inputs[1], w.batch_size, n_step=3, axis_name=axis_name)
            priority = batch.reward + batch.weight
            return (
                replay.update_priorities(state, batch.index, priority, axis_name=axis_name),
                batch,
            ), None

        @functools.partial(jax.jit, donate_argnums=0)
        @functools.partial(
            jax.shard_map, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x")
        )
        def scan(state, inputs):
            first = replay.sample(state, inputs[1][0], w.batch_size)
            return jax.lax.scan(step, (state, first), inputs)[0]

        both = jax.tree.map(lambda x: jnp.concatenate([x, x]), make_full_state(Jaxreplay(w)))
        carry_cell = [jax.device_put(both, jax.NamedSharding(mesh, jax.P("x")))]
        inputs = jax.device_put((steps, keys), jax.NamedSharding(mesh, jax.P()))

        def execute():
            carry_cell[0] = jax.block_until_ready(scan(carry_cell[0], inputs))[0]

        return Run("with" if axis_name else "without", execute, w.cycles)

    yield compare_runs(w.name, [make_run("x"), make_run(None)])


def _time_add_and_sample(obs):
    step, key = replay.Transition(obs, 0, 0.0, obs, False, False), jax.random.key(0)
    state = jax.block_until_ready(replay.init(step, 10_000))
    start = time.perf_counter()
    jax.block_until_ready(replay.sample(replay.add(state, step, donate=True), key, 32, n_step=3))
    return {"jaxreplay": time.perf_counter() - start}


def time_first_calls():
    """The first `add` and `sample`, including compilation"""
    rng, dtypes = np.random.default_rng(0), ("float32", "float32", "int32", "bool", "uint8")
    observations = {
        "one leaf": np.zeros(3),
        "200 leaves of 3 floats": [np.zeros(3) for _ in range(200)],
        "200 leaves of 1 to 39 numbers, in four dtypes": [
            np.zeros(rng.integers(1, 40), rng.choice(dtypes)) for _ in range(200)
        ],
    }
    for name, obs in observations.items():
        yield {"workload": name, "seconds": _time_add_and_sample(obs)}
