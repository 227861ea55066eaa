"""What `load` returns after `save`: values, containers, devices and shardings."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as replay
from jaxreplay.checkpoint import store
from tests.checkpoint.common import DATA, save_and_load
from tests.histories import History, assert_identical
from tests.small import (
    DEVICES,
    EXAMPLE,
    make_buffer,
    make_episode,
    set_x64_mode,
    stack_environments,
)


def make_sharding(device_count):
    mesh = jax.make_mesh((device_count,), ("x",), devices=jax.devices("cpu")[:device_count])
    return jax.NamedSharding(mesh, jax.P("x"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"evict": "episode", "weight_norm": "buffer", "min_mean_episode_length": 9}],
)
def test_loaded_buffer_behaves_bitwise_identically(tmp_path, options):
    histories = [History(0, 24, num_envs=2, frame_stack=2, **options) for _ in range(2)]
    for history in histories:
        history.add(12)  # Fills each ring exactly once.
        before = history.sample()
        history.update(before)
    histories[1].state = save_and_load(histories[1].state, tmp_path)
    assert_identical(histories[0].state, histories[1].state)
    for history in histories:
        history.add(12, masked=True)
        history.update(before)
    assert_identical(*(history.sample() for history in histories))
    histories[1].check_listing()


def test_unusual_dtypes_and_containers_load_without_like(tmp_path):
    item = {
        "b": [jnp.bfloat16(1.5), (np.True_, None)],
        "a": {3: np.zeros((2, 0))},
        "/": np.uint32(9),
        "few bits": [np.array(x, dtype) for x, dtype in ((13, jnp.uint4), (-3, jnp.int4))],
    }
    state = replay.add(replay.init_items(item, 3, prioritized=False), item)
    assert_identical(save_and_load(state, tmp_path), state)


class Pair(NamedTuple):
    left: float
    right: int


def test_custom_containers_require_like(tmp_path):
    state = replay.add(replay.init_items(Pair(0.0, 0), 3), Pair(1.5, 2))
    with pytest.raises(ValueError, match=r"holds a Pair.*Pass like"):
        save_and_load(state, tmp_path)
    assert_identical(save_and_load(state, tmp_path, jax.eval_shape(lambda: state)), state)


def test_mismatched_like_raises_and_names_each_difference(tmp_path):
    like = replay.init(EXAMPLE.replace(action=np.uint8(0)), 9)
    with pytest.raises(ValueError, match=r"capacity is 8 in .* 9 in like.*action is int32.*uint8"):
        save_and_load(make_buffer(), tmp_path, like)


@pytest.mark.slow
def test_float64_is_not_narrowed_silently(tmp_path):
    with set_x64_mode():
        state = replay.add(make_buffer(), make_episode([1]).replace(obs=np.array([0.1])))
        assert replay.contents(save_and_load(state, tmp_path)).obs.tolist() == [0.1]
    with pytest.raises(ValueError, match="jax_enable_x64"):
        replay.load(tmp_path / "buffer")


def test_vmapped_buffers_round_trip(tmp_path):
    def create_state(alpha):
        return replay.add(make_buffer(alpha=alpha), make_episode([1, 2]), priority=[2, 3])

    states = jax.vmap(create_state)(np.float32([0.2, 0.9]))
    assert_identical(save_and_load(states, tmp_path), states)


@pytest.mark.slow
def test_sharded_buffer_loads_on_another_number_of_devices(tmp_path):
    steps = stack_environments(*(make_episode(np.arange(5) + 10 * env) for env in range(4)))
    unsharded = replay.add(make_buffer(capacity=16, num_envs=4), steps, priority=steps.reward)
    state = unsharded
    for count in (4, 2):
        state = save_and_load(
            state, tmp_path, make_buffer(capacity=16, num_envs=4, sharding=make_sharding(count))
        )
        assert {len(x.sharding.device_set) for x in jax.tree.leaves(state)} == {count}
        assert_identical(replay.contents(state), replay.contents(unsharded))
    assert_identical(save_and_load(state, tmp_path), unsharded)


def test_caller_may_mutate_its_arrays_after_save_or_load(tmp_path):
    state = make_buffer(make_episode([1, 2]))
    host_state = jax.tree.map(np.array, state)
    replay.save(tmp_path / "buffer", host_state)
    jax.tree.map(lambda x: x.fill(7), host_state)
    loaded = replay.load(tmp_path / "buffer", host_state)
    jax.tree.map(lambda x: x.fill(9), host_state)
    assert_identical(loaded, state)


def test_like_determines_the_device(tmp_path):
    state = jax.device_put(make_buffer(make_episode([1, 2])), DEVICES[1])
    loaded = save_and_load(state, tmp_path, state)
    assert {device for x in jax.tree.leaves(loaded) for device in x.devices()} == {DEVICES[1]}
    assert_identical(loaded, state)


def test_state_restored_as_numpy_arrays_is_checked_for_copies():
    restored = jax.device_get(replay.init(EXAMPLE, 5000, prioritized=False))  # As Flax restores it.
    with pytest.raises(AssertionError, match=r"copies the obs of args\[0\]"):
        replay.assert_in_place(jax.jit(lambda x: jax.tree.map(jnp.copy, x)), restored)


@pytest.mark.parametrize("is_stored_sample", [False, True], ids=["new", "stored-sample"])
def test_buffer_created_inside_shard_map_without_num_envs_loads(tmp_path, is_stored_sample):
    sharding, rewards = make_sharding(2), np.float32([1, 2, 3, 11, 12, 13])

    @jax.jit
    @jax.shard_map(mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec)
    def create_shard(reward):
        obs, flags = 10 * reward, reward < 0
        steps = replay.Transition(obs, reward.astype(int), reward, obs + 10, flags, flags)
        return replay.add(replay.init(EXAMPLE, 4, alpha=1.0), steps, priority=reward)

    state, path = create_shard(jax.device_put(rewards, sharding)), DATA / "format_2_shard_map"
    if not is_stored_sample:
        replay.save(path := tmp_path / "buffer", state)
        assert store.read_checkpoint(path, lambda x, _: x["options"]["num_envs"]) == 2
    assert_identical(replay.load(path, state), state)
    for like in (None, replay.init(EXAMPLE, 8, num_envs=2, sharding=sharding)):
        loaded = replay.load(path, like)
        assert replay.contents(loaded).next_obs.tolist() == (10 * rewards + 10).tolist()
        assert replay.priorities(loaded).tolist() == rewards.tolist()
    with pytest.raises(ValueError, match="num_envs is 2 in the checkpoint but None in like"):
        replay.load(path, make_buffer())


def test_single_device_buffer_saves_and_loads_under_set_mesh(tmp_path):
    state = jax.device_put(make_buffer(make_episode([1, 2])), DEVICES[1])
    with jax.set_mesh(make_sharding(2).mesh):
        loaded = save_and_load(state, tmp_path)
    assert_identical(loaded, state)
