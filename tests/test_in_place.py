"""No compiled step may need a temporary that grows with the capacity. Nothing is timed."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jaxreplay as replay
from tests import programs
from tests.small import EXAMPLE, KEY

CAPACITY = 2**20


def make_example(obs_shape):
    obs = jnp.zeros(obs_shape)
    return EXAMPLE.replace(
        obs=obs, next_obs=obs, extras=(0.0, jnp.zeros(3, jnp.uint8), jnp.bfloat16(0))
    )


def add_first(state, steps, key, dependent=True):
    state = replay.add(state, steps)
    batch = replay.sample(state, key, 32, n_step=3)
    counters = replay.metrics(state)
    priority = batch.reward + batch.weight if dependent else 2.0
    return replay.update_priorities(state, batch.index, priority), (batch, counters)


def add_after_dependent_sample(state, steps, key):
    batch = replay.sample(state, key, 32, n_step=3)
    steps = steps.replace(action=steps.action + batch.action.max())
    return replay.update_priorities(replay.add(state, steps), batch.index, 2.0), batch


def sample_first(state, steps, key):
    batch = replay.sample(state, key, 32)
    return replay.add(state, steps), batch


def wrap_in_scan(step):
    def run_scan(state, steps, key):
        return jax.lax.scan(
            lambda state, key: step(state, steps, key), state, jax.random.split(key, 3)
        )

    return run_scan


WRAPPERS = {
    "jit": (lambda step: step, ()),
    "scan": (wrap_in_scan, ()),
    "vmap": (jax.vmap, (2,)),
    "vmap-scan": (lambda step: jax.vmap(wrap_in_scan(step)), (2,)),
}


def make_abstract(tree, leading_axes):
    shapes = jax.eval_shape(lambda: tree() if callable(tree) else tree)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(leading_axes + x.shape, x.dtype), shapes)


def assert_no_large_temporary(step, wrapper, make_state, steps):
    wrap, axes = WRAPPERS[wrapper]
    args = make_abstract(make_state, axes), make_abstract(steps, axes), make_abstract(KEY, axes)
    memory = jax.jit(wrap(step), donate_argnums=0).lower(*args).compile().memory_analysis()
    # A copy of the smallest storage array would take 3 bytes per step.
    assert memory.temp_size_in_bytes < CAPACITY / 4
    assert memory.alias_size_in_bytes > 0.99 * sum(
        x.size * x.dtype.itemsize for x in jax.tree.leaves(args[0])
    )


@pytest.mark.slow_except(
    "dependent-4-obs_shape1-scan",
    "dependent-None-obs_shape0-jit",
    "sample-first-None-obs_shape0-vmap-scan",
)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(("num_envs", "obs_shape"), [(None, ()), (4, (17,))])
@pytest.mark.parametrize(
    "step",
    [add_first, functools.partial(add_first, dependent=False), add_after_dependent_sample],
    ids=["dependent", "independent", "sample-first"],
)
def test_cycle_copies_nothing(step, num_envs, obs_shape, wrapper):
    example = make_example(obs_shape)
    state = functools.partial(replay.init, example, CAPACITY, num_envs=num_envs)
    assert_no_large_temporary(
        step, wrapper, state, make_abstract(example, (num_envs,) if num_envs else ())
    )


@pytest.mark.slow
@pytest.mark.parametrize(("num_envs", "wrapper"), [(1, "scan"), (3, "vmap")])
@pytest.mark.parametrize("program", [programs.run_episodic_step, programs.run_mixture_step])
def test_no_other_function_copies(program, num_envs, wrapper):
    example, sizes = make_example((5,)), {"capacity": CAPACITY, "num_envs": num_envs}

    def make_states():
        options = {"evict": "episode", "min_mean_episode_length": 20, "weight_norm": "buffer"}
        state = replay.init(example, frame_stack=4, **sizes, **options)
        uniform = replay.init(example, frame_stack=4, prioritized=False, **sizes)
        return (
            state
            if program is programs.run_episodic_step
            else (state, uniform, replay.init_items(0, **sizes))
        )

    assert_no_large_temporary(
        program, wrapper, make_states, make_abstract(example, (num_envs, num_envs))
    )


@pytest.mark.slow
def test_a_scan_of_every_slot_needs_no_copy_and_is_not_reported_as_one():
    def train_step(state, steps, key):
        state = replay.add(state, steps, env=steps.action)
        sequences = replay.sample_sequences(state, key, 8, 16, full=True)
        return replay.update_priorities(state, sequences.index, 2.0), sequences

    state = functools.partial(replay.init, make_example((5,)), CAPACITY, num_envs=4)
    replay.assert_in_place(train_step, make_abstract(state, ()), make_example((5,)), KEY)


def test_assert_in_place_reports_sampling_first_exactly_where_xla_copies():
    """XLA orders the reads by itself, but on a CPU before jax 0.12 it needs a compiler option."""
    example = make_example((17,))
    args = replay.init(example, 5000), example, KEY
    replay.assert_in_place(add_first, *args)
    if jax.__version_info__ < (0, 12) and jax.default_backend() == "cpu":
        with pytest.raises(AssertionError, match=r"the obs of args\[0\].*Add first"):
            replay.assert_in_place(sample_first, *args)
    else:
        replay.assert_in_place(sample_first, *args)
    options = {"xla_cpu_copy_insertion_use_region_analysis": True}
    replay.assert_in_place(jax.jit(sample_first, donate_argnums=0, compiler_options=options), *args)
    assert replay.size(args[0]) == 0


def test_assert_in_place_catches_a_branch_under_vmap_and_a_missing_donation():
    def train_step(state, steps):
        return jax.lax.cond(steps.reward > 0, replay.add, lambda state, _: state, state, steps)

    state = functools.partial(replay.init, EXAMPLE, 5000)
    with pytest.raises(AssertionError, match="sum-tree"):
        replay.assert_in_place(
            jax.vmap(train_step), make_abstract(state, (2,)), make_abstract(EXAMPLE, (2,))
        )
    with pytest.raises(AssertionError, match="donate"):
        replay.assert_in_place(jax.jit(replay.add), state(), EXAMPLE)
