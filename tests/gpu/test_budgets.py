"""Compiles for an H100, which need not be there: no copy, no wait for the host, few launches.

The budgets are a little above today's counts on jax 0.12.2. To see the counts, pass `-s`.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as replay
from benchmarks.gpu import h100, hlo
from benchmarks.networks import AGENTS
from jaxreplay.resizing import copying
from jaxreplay.train.drivers import make_driver
from jaxreplay.train.layout import Layout
from jaxreplay.train.presets import get_default_settings
from jaxreplay.train.runs import list_runs
from tests.programs import GOALS

h100.get_mesh()
KEY, ENVS, BATCH = jax.eval_shape(jax.random.key, 0), 16, 256
VECTOR = jax.ShapeDtypeStruct((17,), np.float32)
MINATAR = jax.ShapeDtypeStruct((10, 10, 4), bool)
ATARI = jax.ShapeDtypeStruct((84, 84), np.uint8)


def make_example(obs=VECTOR):
    return replay.Transition(obs, 0, 0.0, obs, False, False, extras=0.0)


def with_axes(tree, *axes):
    shapes = jax.eval_shape(lambda x: x, tree)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*axes, *x.shape), x.dtype), shapes)


def make_buffer(obs=VECTOR, **options):
    return jax.eval_shape(lambda: replay.init(make_example(obs), 1e6, num_envs=ENVS, **options))


def make_cycle(sampler=None, **on):
    """Returns a step that adds, samples and updates. The priorities do not depend on the batch."""
    sampler = sampler or functools.partial(replay.sample, batch_size=BATCH, n_step=3, **on)

    def step(state, steps, key):
        state = replay.add(state, steps, **on)
        batch = sampler(state, key)
        return replay.update_priorities(state, batch.index, 2.0, **on), batch

    return step


def check_program(step, args, budget, waits=0):
    """`assert_in_place` and the count share one compilation."""
    step = step if hasattr(step, "lower") else jax.jit(step, donate_argnums=0)
    replay.assert_in_place(step, *args)
    check_counts(step, args, budget, waits)


def check_counts(step, args, budget, waits=0):
    counts = hlo.count_operations(step.lower(*args).compile().as_text())
    print(counts)
    assert counts.waits == waits
    assert 0 < counts.launches <= budget


def make_sampling_cycle(fn, *args, **options):
    return make_cycle(lambda state, key: fn(state, key, BATCH, *args, **options))


def get_minibatch(state, key, batch_size):
    return replay.get(state, replay.epoch_index(state, key, batch_size, 3))


def draw_then_get(state, key, batch_size):
    return replay.get(state, replay.draw(state, key, batch_size), n_step=3)


def update_fields(state, steps, key):
    state, batch = make_cycle()(state, steps, key)
    state = replay.update_extras(state, batch.index, batch.weight)
    return replay.end_episodes(
        replay.update_rewards(state, batch.index, batch.weight), batch.valid[:ENVS]
    )


def sample_first(state, steps, key):
    return replay.add(state, steps), replay.sample(state, key, BATCH)


def add_to_one_environment(state, steps, key):
    return replay.add(state, steps, env=steps.action[0])


def reset_default(state, steps, key):
    return replay.reset_default_priority(replay.add(state, steps))


UNIFORM = {"prioritized": False}
STACKS = {"obs": ATARI, "frame_stack": 4, "min_mean_episode_length": 20}
COMPLETE = functools.partial(make_sampling_cycle, replay.sample_sequences, 32, full=True)
CASES = {
    "prioritised": (make_cycle(), {}, 23),
    "uniform": (make_cycle(), UNIFORM, 9),
    "weights by buffer": (make_cycle(), {"weight_norm": "buffer"}, 29),
    "MinAtar": (make_cycle(), {"obs": MINATAR, "min_mean_episode_length": 10}, 24),
    "Atari": (make_cycle(), STACKS, 26),
    "recent": (make_sampling_cycle(replay.sample, rule=replay.Recent(1000)), {}, 21),
    "draw, then get": (make_sampling_cycle(draw_then_get), {}, 24),
    "sequences": (make_sampling_cycle(replay.sample_sequences, 32, burn_in=8), {}, 25),
    "complete sequences": (COMPLETE(), {}, 34),
    "complete sequences across episodes": (COMPLETE(cross_episodes=True), {}, 33),
    "complete uniform sequences": (COMPLETE(cross_episodes=True), UNIFORM, 13),
    "episodes": (make_sampling_cycle(replay.sample_episodes, 32), {}, 21),
    "episodes by priority": (
        make_sampling_cycle(replay.sample_episodes, 32, rule=replay.Prioritized()),
        {},
        32,
    ),
    "hindsight": (make_sampling_cycle(replay.sample_hindsight, GOALS, n_step=3), {}, 25),
    "epochs": (make_sampling_cycle(get_minibatch), {}, 24),
    "rewriting": (update_fields, {}, 27),
    "sampling first": (sample_first, {}, 16),
    "one environment": (add_to_one_environment, {}, 13),
    "resetting the default": (reset_default, {}, 13),
}


@pytest.mark.parametrize("name", CASES)
def test_cycle(name):
    step, options, budget = CASES[name]
    steps = with_axes(make_example(options.get("obs", VECTOR)), ENVS)
    check_program(step, h100.assign_sharding((make_buffer(**options), steps, KEY)), budget)


@pytest.mark.parametrize(
    ("capacity", "num_envs", "batch_size", "budget"),
    [(50_000, 8, 32, 26), (700_000, 1, 64, 26), (1e6, 24, 192, 26), (5e6, 2048, 16_384, 34)],
)
def test_prioritised_cycle_at_other_sizes(capacity, num_envs, batch_size, budget):
    def run_cycle(state, steps, key):
        state = replay.add(state, steps)
        batch = replay.sample(state, key, batch_size, n_step=3)
        state = replay.update_priorities(state, batch.index, abs(batch.reward) + batch.weight)
        return state, (
            batch.obs,
            batch.action,
            batch.reward,
            batch.next_obs,
            batch.discount,
            batch.weight,
        )

    state = jax.eval_shape(lambda: replay.init(make_example(), capacity, num_envs=num_envs))
    args = state, with_axes(make_example(), num_envs), KEY
    check_program(run_cycle, h100.assign_sharding(args), budget)


def test_only_eviction_by_episode_waits_for_the_host():
    args = make_buffer(evict="episode"), with_axes(make_example(), ENVS), KEY
    check_program(make_cycle(), h100.assign_sharding(args), 29, waits=1)


def test_plain_items_with_a_queue():
    def step(state, items, key, cursor):
        state = replay.add(state, items)
        queued = replay.read_next(state, cursor, 32, full=True)
        batch = replay.sample_items(state, key, BATCH)
        return replay.update_priorities(state, batch.index, batch.weight), batch, queued

    state = jax.eval_shape(lambda: replay.init_items(VECTOR, 1e6, num_envs=ENVS))
    cursor = jax.eval_shape(replay.Cursor.at_oldest, state)
    check_program(step, h100.assign_sharding((state, with_axes(VECTOR, ENVS), KEY, cursor)), 30)


def test_mixture():
    def step(states, steps, key):
        states = states[0], replay.add(states[1], steps)
        batch = replay.sample_mixture(states, key, BATCH, (1, 3), n_step=3)
        return replay.update_mixture(states, batch.index, batch.weight), batch

    check_program(
        step,
        h100.assign_sharding(
            ((make_buffer(**UNIFORM), make_buffer()), with_axes(make_example(), ENVS), KEY)
        ),
        31,
    )


def test_twelve_buffers_under_vmap():
    args = make_buffer(), with_axes(make_example(), ENVS), KEY
    check_program(jax.vmap(make_cycle()), h100.assign_sharding(with_axes(args, 12)), 39)


def test_a_scan_counts_once_for_each_trip():
    def scan_steps(state, steps, key):
        return jax.lax.scan(lambda x, step: make_cycle()(x, step, key), state, steps)

    args = h100.assign_sharding((make_buffer(), with_axes(make_example(), 10, ENVS), KEY))
    check_program(scan_steps, args, 420)
    with pytest.raises(AssertionError):
        check_program(scan_steps, args, 200)


def test_two_devices_under_shard_map():
    split, mesh = jax.P("x"), h100.get_mesh(2)
    step = jax.shard_map(
        make_cycle(axis_name="x"), mesh=mesh, in_specs=(split, split, jax.P()), out_specs=split
    )
    both = jax.tree.map(
        lambda x: x.update(shape=(2 * len(x), *x.shape[1:])),
        (make_buffer(), with_axes(make_example(), ENVS)),
    )
    check_program(step, (*h100.assign_sharding(both, 2, split), h100.assign_sharding(KEY, 2)), 30)


C51 = {"num_atoms": 51, "double_q": True, "n_step": 3, "batch_size": 128}
C51 |= {"pooled": 0, "layer_norm": False, "munchausen": 0.0}


@pytest.mark.parametrize(
    ("env", "changes", "budget"),
    [("CartPole-v1", {}, 86), ("Breakout-MinAtar", C51, 200), ("Breakout-MinAtar", {}, 240)],
)
def test_training_step(env, changes, budget):
    settings, layout = dataclasses.replace(get_default_settings(env), **changes), Layout(1, 1)
    driver = make_driver(settings, list_runs(settings), layout)
    state = driver.describe_state()
    layout.mesh = jax.sharding.Mesh(h100.get_mesh().devices, "envs")
    vector_step = driver.get_scan(settings.num_envs // settings.steps_per_update)
    sharding = layout.make_shardings(jax.P())
    args = jax.tree.map(lambda x: x.update(sharding=sharding), (state, with_axes(0)))
    check_program(vector_step, args, budget)


UPDATES = {
    "Rescaled": 42,
    "three branches": 51,
    "HLGauss, 51": 64,
    "Quantile, 51": 55,
    "ImpalaCNN": 280,
}


@pytest.mark.parametrize(("name", "budget"), UPDATES.items())
def test_update_of_the_dqn(name, budget):
    agent, obs, (_, batch_size), _ = AGENTS[name]
    step = make_example(obs).replace(action=np.zeros(np.shape(agent.net.num_actions), np.int32))
    batch = jax.eval_shape(lambda key: replay.sample(replay.init(step, 8), key, batch_size), KEY)
    args = h100.assign_sharding((jax.eval_shape(agent.init, KEY, batch.obs), batch))
    check_counts(jax.jit(agent.update), args, budget)


def test_a_copy_on_the_gpu_is_caught():
    def keep_old_state(state, steps):
        return replay.add(state, steps), state

    with pytest.raises(AssertionError, match=r"the obs of.*sum-tree"):
        replay.assert_in_place(
            keep_old_state, *h100.assign_sharding((make_buffer(), with_axes(make_example(), ENVS)))
        )


def test_a_branch_and_a_loop_of_unknown_length_are_waits():
    def branch_and_loop(x, n):
        x = jax.lax.fori_loop(0, n, lambda _, x: jnp.sin(x), x)
        return jax.lax.cond(n > 1, jnp.sort, jnp.cumsum, x)

    compiled = (
        jax.jit(branch_and_loop).lower(*h100.assign_sharding((VECTOR, with_axes(0)))).compile()
    )
    assert hlo.count_operations(compiled.as_text()).waits == 2


@pytest.mark.parametrize("length", [1, 16])
def test_copying_a_block_of_a_resize(length):
    def step(target, source, spans):
        target = copying._copy_obs(target, source, spans[:2], length)
        return copying._copy_steps(target, source, None, spans, length)

    spans = jax.ShapeDtypeStruct((6, 6000), np.int32)
    check_program(
        step,
        h100.assign_sharding((make_buffer(frame_stack=2), make_buffer(frame_stack=2), spans)),
        8,
    )
