"""An add-sample-update cycle works in each of JAX's modes."""

import pathlib

import jax
import jax.export
import numpy as np
import pytest
from flax import serialization
from jax.experimental import checkify

import jaxreplay as replay
from jaxreplay import backend
from tests import programs
from tests.histories import EXAMPLE, History, assert_identical, assert_same
from tests.reference import stack_trees
from tests.small import KEY, make_buffer, make_episode


def run_cycle(state, steps, key):
    state = replay.add(state, steps, mask=steps.action % 5 > 0)
    batch = replay.sample(state, key, 8, n_step=3)
    return replay.update_priorities(state, batch.index, batch.reward[:, 0]), batch


@pytest.fixture(scope="module")
def args():
    history = History(0, 6, num_envs=2, frame_stack=2, min_mean_episode_length=4)
    rows = stack_trees([history.make_next_step(env, 0.3) for _ in range(4) for env in range(2)])
    return history.state, jax.tree.map(lambda x: x.reshape(4, 2, *x.shape[1:]), rows), KEY


@pytest.mark.slow
def test_strict_dtype_promotion(args):
    expected = run_cycle(*args)
    with jax.numpy_dtype_promotion("strict"):
        assert_identical(run_cycle(*args), expected)
        state, steps, key = args
        jax.eval_shape(programs.run_episodic_step, state, steps, key)
        jax.eval_shape(lambda: replay.init(EXAMPLE, 6, alpha=1))


@pytest.mark.slow
def test_checkify_finds_no_index_out_of_bounds(args):
    def run_cycle_and_lookups(state, steps, key):
        state, batch = run_cycle(state, steps, key)
        stale = replay.index_at(state, np.array([-1, 99]))
        return replay.get(state, stale), replay.sample_episodes(state, key, 2, 3), batch

    error, (*_, batch) = jax.jit(checkify.checkify(run_cycle_and_lookups, checkify.index_checks))(
        *args
    )
    error.throw()
    assert_same(batch, run_cycle(*args)[1])


@pytest.mark.slow
def test_export_for_a_cpu_and_a_gpu_at_once(args):
    exported = jax.export.export(jax.jit(run_cycle), platforms=("cpu", "cuda"))(*args)
    assert "xla_cpu" not in exported.mlir_module()
    assert_same(exported.call(*args), run_cycle(*args))


def test_gamma_has_a_gradient_at_0():
    state = make_buffer(make_episode([3, 8, 5]))

    def compute_target(gamma):
        batch = replay.get(state, replay.index_at(state, 0), n_step=3, gamma=gamma)
        return batch.reward + batch.discount

    assert jax.grad(compute_target)(0.0) == 8


def test_flax_serialises_a_state_and_rejects_a_target_of_another_size():
    state = make_buffer(make_episode([1, 2]))
    data = serialization.to_bytes({"buffer": state})
    restored = serialization.from_bytes({"buffer": make_buffer()}, data)["buffer"]
    assert_identical(*(replay.add(x, make_episode([3, 4])) for x in (restored, state)))
    with pytest.raises(ValueError, match=r"has shape \(8, 5\) in what was saved"):
        serialization.from_bytes({"buffer": make_buffer(capacity=9)}, data)


def make_wrapped_buffer():
    """Returns the buffer in flax_state_2.msgpack, which jaxreplay 0.2.0 wrote."""
    state = make_buffer(capacity=40, weight_norm="buffer")
    return replay.add(state, make_episode(np.arange(50)), priority=np.arange(1, 51))


@pytest.mark.slow_except("wide")
@pytest.mark.parametrize("layout", ["deep", "wide"])
def test_flax_restores_released_records_into_any_tree_layout(monkeypatch, layout):
    monkeypatch.setitem(backend.TREE_LAYOUTS, jax.default_backend(), layout)
    empty = make_buffer(capacity=40, weight_norm="buffer")
    target = {"buffer": empty, "index": replay.index_at(empty, np.array([0, 1]))}
    target["cursor"] = replay.Cursor.at_oldest(empty)
    data = (pathlib.Path(__file__).parent / "data" / "flax_state_2.msgpack").read_bytes()
    restored, expected = serialization.from_bytes(target, data), make_wrapped_buffer()
    assert_identical(restored["buffer"], expected)
    assert_identical(restored["cursor"], replay.Cursor.at_oldest(expected))
    assert replay.get(restored["buffer"], restored["index"]).priority.tolist() == [11, 50]


def test_flax_rebuilds_the_trees_of_each_vmapped_buffer_and_shard():
    buffers = make_wrapped_buffer(), make_buffer(capacity=40, weight_norm="buffer")
    state = jax.tree.map(lambda x, y: np.stack([np.r_[x, y], np.r_[y, x]]), *buffers)
    target = jax.tree.map(np.zeros_like, state)
    assert_identical(serialization.from_bytes(target, serialization.to_bytes(state)), state)


def test_checkpoint_of_a_wide_tree_loads_with_the_target_devices_layout(monkeypatch, tmp_path):
    monkeypatch.setitem(backend.TREE_LAYOUTS, jax.default_backend(), "wide")
    replay.save(tmp_path / "buffer", wide := make_wrapped_buffer())
    monkeypatch.setitem(backend.TREE_LAYOUTS, jax.default_backend(), "deep")
    assert_identical(replay.load(tmp_path / "buffer"), make_wrapped_buffer())
    assert_identical(replay.load(tmp_path / "buffer", like=wide), wide)


def test_eval_shape_is_not_bound_by_this_machines_memory():
    state = jax.eval_shape(
        lambda: replay.init_items(np.zeros(10**6, np.uint8), 1e8, prioritized=False)
    )
    assert replay.nbytes(state) // 10**12 == 100
