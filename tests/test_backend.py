"""Calls that become one CPU kernel give what plain JAX gives, and the others are left alone."""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as replay
from jaxreplay.backend import (
    gather_rows,
    internals,
    materialize_on_cpu,
    reference,
    with_cpu_kernel,
    with_read_barrier,
)
from tests.histories import assert_same
from tests.small import KEY, make_buffer, make_episode

TABLE = np.arange(2**18, dtype=np.float32).reshape(-1, 64) % 251
ROWS = np.arange(40, dtype=np.int32) * 97


@pytest.fixture(autouse=True, scope="module")
def _merge_on_any_jaxlib():
    """These tests are how a new jaxlib is checked before it joins `TESTED_JAXLIBS`."""
    with pytest.MonkeyPatch.context() as patch:
        if not internals.merged_calls:
            patch.setattr(internals, "cpu_tuning", True)
            patch.setattr(internals, "merged_calls", True)
            jax.clear_caches()
        yield
    if not internals.merged_calls:
        jax.clear_caches()


def is_merged(fn, *args):
    lowered = jax.jit(fn).trace(*args).lower(lowering_platforms=("cpu",))
    return "xla_cpu_small_call" in lowered.as_text()


@pytest.mark.parametrize(
    ("fn", "merged"),
    [
        pytest.param(lambda x, rows: x[rows] + 1, True, id="one result from a large array"),
        pytest.param(lambda x, rows: x[:1, :1][rows], True, id="an argument that XLA drops"),
        pytest.param(lambda x, rows: x[:65, :63].sum(), True, id="the longest sum"),
        pytest.param(lambda x, rows: x[:64].sum(), False, id="a sum for a library"),
        pytest.param(lambda x, rows: x[:64].astype("u1").max(), False, id="bytes for a library"),
        pytest.param(lambda x, rows: x[:999].astype("i4").sum(), True, id="a long sum of int32s"),
        pytest.param(lambda x, rows: x * 2, False, id="a large result"),
        pytest.param(lambda x, rows: x[0].at[rows % 64].add(1), False, id="a scatter"),
        pytest.param(lambda x, rows: x[rows] @ x[:64], False, id="a product"),
        pytest.param(lambda x, rows: jnp.sort(-rows), False, id="a sort"),
    ],
)
def test_only_what_a_kernel_can_do_is_merged(fn, merged):
    assert is_merged(with_cpu_kernel(fn), TABLE, ROWS) == merged
    np.testing.assert_array_equal(
        jax.jit(with_cpu_kernel(fn))(TABLE, ROWS), fn(jnp.asarray(TABLE), ROWS)
    )


@pytest.mark.parametrize(
    ("setting", "jaxlib", "is_tuned"),
    [("on", "0.99.0", True), ("unmerged", "0.12.2", True), ("off", "0.12.2", False)],
)
def test_an_untested_jaxlib_and_the_users_switch_leave_mlir_alone(
    monkeypatch, setting, jaxlib, is_tuned
):
    monkeypatch.setenv("JAXREPLAY_CPU_TUNING", setting)
    monkeypatch.setattr("jaxlib.__version__", jaxlib)
    assert internals.read_tuning_flags() == (is_tuned, False)
    monkeypatch.setattr(internals, "cpu_tuning", is_tuned)
    monkeypatch.setattr(internals, "merged_calls", False)
    for name in ("ir", "func", "stablehlo"):
        monkeypatch.setattr(internals, name, None)
    take_rows = jax.jit(with_read_barrier(lambda x, rows: x[rows] + 1))
    text = take_rows.trace(TABLE, ROWS).lower(lowering_platforms=("cpu",)).as_text()
    assert "xla_cpu_small_call" not in text
    assert ("inlineable" if is_tuned else "optimization_barrier") in text
    np.testing.assert_array_equal(take_rows(TABLE, ROWS), TABLE[ROWS] + 1)


@pytest.mark.slow
def test_cycle_without_merged_calls_is_in_place_and_gives_the_same_batches(monkeypatch):
    def run_cycle(state, key):
        state = replay.add(state, make_episode([5, 6]))
        batch = replay.sample(state, key, 16, n_step=2)
        return replay.update_priorities(state, batch.index, batch.reward), batch

    state = make_buffer(make_episode([1, 2, 3]), capacity=3000)
    expected = jax.jit(run_cycle)(state, KEY)
    monkeypatch.setattr(internals, "merged_calls", False)
    jax.clear_caches()
    try:
        unmerged_cycle = jax.jit(run_cycle, donate_argnums=0)
        replay.assert_in_place(unmerged_cycle, state, KEY)
        assert_same(unmerged_cycle(state, KEY), expected)
    finally:
        jax.clear_caches()


def test_jax_without_the_extension_api_gives_a_clear_error(monkeypatch):
    monkeypatch.delattr("jax.interpreters.mlir.register_lowering")
    with pytest.raises(ImportError, match=r"Upgrade jaxreplay, or install jax 0\.11\.2 or"):
        runpy.run_path(internals.__file__)


def test_results_behind_a_read_barrier_that_nothing_uses_are_not_lowered():
    compute_both = with_read_barrier(lambda x: (jnp.sin(x), jnp.tanh(x)))
    traced = jax.jit(lambda x: compute_both(x)[0]).trace(TABLE)
    assert "tanh" not in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_merging_goes_by_the_size_of_the_entire_vmapped_batch():
    take = jax.vmap(with_cpu_kernel(lambda x, rows: x[rows]), (None, 0))
    assert is_merged(take, TABLE, np.tile(ROWS, (2, 1)))
    assert not is_merged(take, TABLE, np.tile(ROWS, (200, 1)))


@pytest.mark.slow_except("bool")
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "bfloat16", "float16", "complex64"])
def test_observations_of_any_type_come_back_unchanged(dtype):
    frames = jnp.asarray(TABLE[:41, :37] % 5).astype(dtype)
    zeros = np.zeros(40, bool)
    steps = replay.Transition(frames[:-1], np.arange(40), zeros, frames[1:], zeros, zeros)
    state = replay.add(replay.init(jax.tree.map(lambda x: x[0], steps), 64), steps)
    batch = replay.sample(state, KEY, 32, n_step=2)
    np.testing.assert_array_equal(batch.obs, frames[batch.action])
    np.testing.assert_array_equal(batch.next_obs, frames[np.minimum(batch.action + 2, 40)])


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
def test_gathered_rows_keep_every_bit_at_any_width_and_negative_ones_are_zeros(dtype):
    # Each pair is on both sides of a change in how rows are copied.
    widths = (15, 16, 19, 20, 26, 27, 39, 40, 79, 80)
    rng, rows = np.random.default_rng(0), np.array([[3, -1, 0, 9], [9, 4, -2, 1]], np.int32)
    size = np.dtype(dtype).itemsize
    arrays = [rng.integers(256, size=(10, size * x), dtype=np.uint8).view(dtype) for x in widths]
    results = jax.jit(lambda arrays, rows: [gather_rows(x, rows) for x in arrays])(arrays, rows)
    for array, result in zip(arrays, results, strict=True):
        expected = array[rows]
        expected[rows < 0] = 0
        assert np.asarray(result).tobytes() == expected.tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"continuity": "flags"}])
def test_frames_too_long_for_a_kernels_reduction_can_be_compared(options):
    frame = {"bytes": np.ones((84, 84), np.uint8), "floats": np.ones(5000, np.float32)}
    step = replay.Transition(frame, 0, 0.0, frame, False, False)
    state = replay.add(replay.add(replay.init(step, 4, **options), step), step)
    assert replay.stats(state).episodes_added == 1


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 2, 8])
def test_long_windows_are_summed_completely(batch_size):
    state = make_buffer(make_episode([1] * 2000), capacity=2000)
    batch = replay.sample(state, KEY, batch_size, n_step=2000, gamma=1.0)
    np.testing.assert_array_equal(batch.reward, 2000 - batch.episode_step)


def shard_over_devices(tree):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], ("x",))
    return jax.device_put(tree, jax.NamedSharding(mesh, jax.P("x")))


def test_call_that_xla_splits_among_devices_may_need_a_collective():
    assert jax.jit(with_cpu_kernel(lambda x: x.sum()))(shard_over_devices(ROWS)) == ROWS.sum()


@pytest.mark.slow
def test_buffers_that_xla_shards_over_devices_give_the_same_results():
    def run_cycle(state, key):
        state = replay.add(state, make_episode([5, 6]), mask=jax.random.bernoulli(key, shape=(2,)))
        batch = replay.sample(state, key, 16, n_step=2)
        return replay.update_priorities(state, batch.index, batch.reward), batch

    state = make_buffer(make_episode([1, 2, 3]), capacity=4, evict="episode")
    args = jax.tree.map(lambda x: jnp.stack([x] * 4), state), jax.random.split(KEY, 4)
    run = jax.jit(jax.vmap(run_cycle))
    assert_same(run(*shard_over_devices(args)), run(*args))


@pytest.mark.slow
def test_gamma_and_beta_have_gradients_through_a_scan():
    state = replay.add(make_buffer(), make_episode([3, 8]), priority=np.array([1, 4]))

    def compute_mean(gamma, beta):
        def draw(_, key):
            batch = replay.sample(state, key, 5, n_step=2, gamma=gamma, beta=beta)
            return None, batch.reward.min() + batch.weight.min()

        return jax.lax.scan(draw, None, jax.random.split(KEY, 3))[1].mean()

    # Of five strata the first step has one, so this is `3 + 8 * gamma + (1 / 4) ** beta`.
    value, slopes = jax.value_and_grad(compute_mean, (0, 1))(0.5, 0.5)
    np.testing.assert_allclose(value, 7.5, rtol=1e-6)
    np.testing.assert_allclose(slopes, (8, np.log(0.25) / 2), rtol=1e-6)


def test_materialize_on_cpu_changes_neither_values_nor_derivatives():
    def compute_cube(x):
        return materialize_on_cpu(x * x) * x

    x = jnp.arange(3.0)
    assert jax.jit(compute_cube)(x).tolist() == [0, 1, 8]
    assert jax.jit(jax.vmap(jax.grad(compute_cube)))(x).tolist() == [0, 3, 12]
    assert jax.jit(jax.vmap(jax.jacfwd(jax.grad(compute_cube))))(x).tolist() == [0, 6, 12]


def test_a_call_with_joined_results_keeps_every_result_and_its_type():
    @jax.jit
    def compute_plan(rows, shared):
        large = jnp.tile(rows, 5000)
        return {"ints": (rows + 1, rows.sum(), rows[:0], large), "others": (rows / 2, shared + 1)}

    def join_results(*args):
        results = reference.call_with_joined_results(compute_plan, *args)
        assert jax.tree.map(jax.typeof, results) == jax.tree.map(jax.typeof, compute_plan(*args))
        return results["ints"][0], results["ints"][3], results["others"][0]

    rows, shared = ROWS.reshape(4, 5, 2), np.arange(3, dtype=np.int32)
    assert_same(
        reference.call_with_joined_results(compute_plan, rows, shared), compute_plan(rows, shared)
    )
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], ("x",))
    split = jax.shard_map(
        join_results, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x")
    )
    assert_same(jax.jit(split)(rows, shared), join_results(rows, shared))


@pytest.mark.slow
def test_large_steps_and_buffers_may_be_constants_of_a_jitted_function():
    steps = make_episode(np.arange(5000))
    state = jax.jit(lambda: make_buffer(steps, capacity=5000))()
    batch = jax.jit(lambda key: replay.sample(state, key, 4))(KEY)
    assert replay.size(state) == 5000
    np.testing.assert_array_equal(batch.reward, batch.action)
