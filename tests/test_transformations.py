"""The same results eagerly and under `jit`, `scan`, `cond`, `vmap` and `shard_map`, x64 or not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as replay
from tests import programs
from tests.histories import EXAMPLE, History, assert_same, index_tree
from tests.reference import stack_trees
from tests.small import KEY, make_episode, set_cpu_tuning, set_x64_mode, with_priorities

pytestmark = pytest.mark.slow

OPTIONS = {
    "frame_stack": 2,
    "evict": "episode",
    "min_mean_episode_length": 4,
    "weight_norm": "buffer",
}


def make_buffer(program, num_envs=2, **extra_args):
    state = replay.init(EXAMPLE, 6 * num_envs, num_envs=num_envs, **OPTIONS, **extra_args)
    if program is programs.run_episodic_step:
        return state
    uniform = replay.init(
        EXAMPLE, 4 * num_envs, num_envs=num_envs, prioritized=False, frame_stack=2, **extra_args
    )
    return (
        state,
        uniform,
        replay.init_items(np.int32(0), 5 * num_envs, num_envs=num_envs, **extra_args),
    )


def make_chunks(seed):
    """Returns steps `[4, 3, 2]`: four chunks for two environments."""
    history = History(seed, 2, num_envs=2)
    rows = stack_trees([history.make_next_step(env, 0.3) for _ in range(12) for env in range(2)])
    return jax.tree.map(lambda x: x.reshape(4, 3, 2, *x.shape[1:]), rows)


def run_scanned(program, state, steps, **options):
    return jax.lax.scan(lambda state, chunk: program(state, chunk, KEY, **options), state, steps)


@functools.cache
def run_eagerly(program, seed):
    state, reads = make_buffer(program), []
    for t in range(4):
        state, read = program(state, jax.device_put(index_tree(make_chunks(seed), t)), KEY)
        reads.append(read)
    return state, stack_trees(reads)


both_programs = pytest.mark.parametrize(
    "program", [programs.run_episodic_step, programs.run_mixture_step]
)


@both_programs
def test_scan_and_cond_with_x64_give_the_eager_results(program):
    def run_in_cond(state, steps):
        ran = functools.partial(run_scanned, program, state)
        return jax.lax.cond(steps.action.sum() > 0, ran, lambda steps: ran(steps), steps)

    expected = run_eagerly(program, 0)
    with set_x64_mode():
        assert_same(jax.jit(run_in_cond)(make_buffer(program), make_chunks(0)), expected)


@both_programs
def test_each_of_nested_vmapped_buffers_equals_its_unbatched_result(program):
    steps = jax.tree.map(lambda x: x[None], stack_trees([make_chunks(0), make_chunks(1)]))
    run = jax.jit(
        jax.vmap(jax.vmap(lambda steps: run_scanned(program, make_buffer(program), steps)))
    )
    results = run(steps)
    for seed in (0, 1):
        assert_same(index_tree(results, (0, seed)), run_eagerly(program, seed))


@both_programs
def test_every_function_runs_in_shard_map_with_its_checks_on(program):
    mesh, env_axis = (
        jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2]),
        jax.P(None, None, "x"),
    )
    state = make_buffer(program, 4, sharding=jax.NamedSharding(mesh, jax.P("x")))
    steps = jax.tree.map(lambda *parts: np.concatenate(parts, 2), make_chunks(0), make_chunks(1))

    @functools.partial(
        jax.shard_map, mesh=mesh, in_specs=(jax.P("x"), env_axis), out_specs=jax.P("x")
    )
    def run_on_shard(state, steps):
        state, read = run_scanned(program, state, steps, axis_name="x")
        return state, jax.tree.map(lambda x: x[None], read)

    state, _ = jax.jit(run_on_shard)(
        state, jax.device_put(steps, jax.NamedSharding(mesh, env_axis))
    )

    def read_rewards(state):
        return replay.contents(state if program is programs.run_episodic_step else state[0]).reward

    unbatched = [read_rewards(run_eagerly(program, seed)[0]) for seed in (0, 1)]
    assert_same(read_rewards(state), np.concatenate(unbatched))


def test_hyperparameters_may_differ_between_vmapped_buffers():
    def add_and_sample(alpha, beta, gamma, n_step):
        state = replay.add(
            replay.init(index_tree(make_episode([0]), 0), 8, alpha=alpha),
            make_episode([1, 2, 4, 8]),
            priority=np.arange(1, 5),
        )
        state = replay.set_alpha(state, 2 * alpha)
        return replay.sample(state, KEY, 6, beta=beta, gamma=gamma, n_step=n_step, max_n_step=3)

    settings = [(0.0, 1.0, 0.9, 1), (0.5, 0.3, 0.5, 3)]
    swept = jax.vmap(add_and_sample)(*map(np.array, zip(*settings, strict=True)))
    assert_same(swept, stack_trees([add_and_sample(*setting) for setting in settings]))


def test_changing_alpha_beta_or_gamma_does_not_recompile(caplog):
    def count_compilations(alpha, beta, gamma):
        state = replay.set_alpha(with_priorities([1, 2], capacity=13, alpha=alpha), alpha)
        replay.sample(state, KEY, 3, beta=beta, gamma=gamma)
        return sum("Compiling" in record.message for record in caplog.records)

    with jax.log_compiles():
        compiled = count_compilations(0.6, 0.4, 0.99)
        assert count_compilations(1, np.float32(0.7), np.float64(0.5)) == compiled > 0


def test_stored_values_have_no_gradient():
    def compute_loss(scale):
        steps = make_episode([1, 2])
        steps = steps.replace(reward=scale * steps.reward, next_obs=scale * steps.next_obs)
        batch = replay.sample(replay.add(with_priorities([]), steps), KEY, 2)
        return (scale * (batch.reward + batch.next_obs)).sum()

    assert jax.grad(compute_loss)(jnp.float32(1)) == 6


def test_reference_backend_gives_the_same_results_and_lowers_for_a_gpu():
    run = functools.partial(run_scanned, programs.run_episodic_step)
    args, expected = (
        (make_buffer(programs.run_episodic_step), make_chunks(0)),
        run_eagerly(programs.run_episodic_step, 0),
    )
    assert "xla_cpu" not in jax.jit(run).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    with set_cpu_tuning(False):
        assert_same(jax.jit(run)(*args), expected)
