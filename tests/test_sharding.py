import functools
import re

import jax
import numpy as np
import pytest

import jaxreplay as replay
from tests.small import EXAMPLE, KEY, make_episode, stack_environments

SIZES = np.array([20, 20, 3, 0])
MASK = np.arange(20)[:, None] < SIZES[None]
VALUES = np.float32(np.arange(20)[:, None] + 100 * np.arange(4)[None])
PRIORITY = np.random.default_rng(0).uniform(1, 3, (20, 4)) * np.array([[100, 1, 1, 1]])


def map_over_devices(fn, *in_specs):
    mesh = jax.make_mesh(
        (4,), ("x",), axis_types=(jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")
    )
    return jax.jit(jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=jax.P("x")))


def make_skewed_buffer(**options):
    """One shard has 100 times the mass of the next, the third is nearly empty, the last empty."""

    def fill_shard(steps, priority, mask):
        state = replay.init(EXAMPLE, 32, num_envs=1, alpha=1.0, **options)
        return replay.add(state, steps, priority=priority, mask=mask, axis_name="x")

    steps = stack_environments(*(make_episode(column) for column in VALUES.T))
    return map_over_devices(fill_shard, *[jax.P(None, "x")] * 3)(steps, PRIORITY, MASK)


def draw_from_shard(state, sampler=replay.sample, batch_size=20_000):
    sample = functools.partial(sampler, key=KEY, batch_size=batch_size, beta=1.0, axis_name="x")
    return jax.device_get(map_over_devices(sample, jax.P("x"))(state))


def mix_with_itself(state, **options):
    return replay.sample_mixture((state,), shares=(1,), **options)


@pytest.mark.slow_except("options0-sample")
@pytest.mark.parametrize(
    ("options", "sampler"),
    [
        ({}, replay.sample),
        ({"weight_norm": "buffer"}, replay.sample),
        ({"prioritized": False}, replay.sample),
        ({}, mix_with_itself),
    ],
)
def test_estimate_is_unbiased_under_skew(options, sampler):
    batch = draw_from_shard(make_skewed_buffer(**options), sampler)
    assert batch.valid.reshape(4, -1).mean(axis=1).tolist() == [1, 1, 1, 0]
    value, probability = batch.reward[batch.valid], batch.probability[batch.valid]
    np.testing.assert_allclose((value / (43 * probability)).mean(), VALUES[MASK].mean(), rtol=2e-3)
    mass = (PRIORITY if options.get("prioritized", True) else 1) * MASK
    expected = (mass[:, :3] / mass[:, :3].sum(axis=0) / 3)[
        value.astype(int) % 100, value.astype(int) // 100
    ]
    np.testing.assert_allclose(probability, expected, rtol=1e-5)
    np.testing.assert_allclose(batch.weight[batch.valid], expected.min() / expected, rtol=1e-5)


@pytest.mark.slow
def test_shards_draw_with_per_shard_keys():
    steps = draw_from_shard(make_skewed_buffer(prioritized=False), batch_size=50).action.reshape(
        4, -1
    )
    assert steps[0].tolist() != steps[1].tolist()


def test_default_priority_is_shared_and_collectives_carry_only_scalars():
    def run_cycle(state, steps):
        batch = replay.sample(state, KEY, 64, n_step=3, axis_name="x")
        state = replay.update_priorities(
            state, batch.index, 1000 * (batch.reward < 60), axis_name="x"
        )
        return replay.add(state, steps, axis_name="x")

    args = make_skewed_buffer(), stack_environments(*[make_episode([1])] * 4)
    compiled = map_over_devices(run_cycle, jax.P("x"), jax.P(None, "x")).lower(*args).compile()
    assert replay.priorities(compiled(*args))[np.cumsum(SIZES + 1) - 1].tolist() == [1000] * 4
    carried = re.findall(r"= (.*) (?:all-|reduce-scatter|collective-)[\w-]*\(", compiled.as_text())
    assert set(re.findall(r"\[(.*?)\]", "".join(carried))) == {""}


@pytest.mark.slow
def test_sharded_state_can_be_read_and_printed():
    state = make_skewed_buffer()
    assert replay.contents(state).reward.tolist() == VALUES.T[MASK.T].tolist()
    assert [x.env for x in replay.episodes(state)] == [0, 1, 2]
    assert (replay.stats(state).steps_added, replay.size(state), replay.capacity(state)) == (
        43,
        43,
        128,
    )
    assert "43 of 128 steps in 3 episodes" in repr(state)
    with pytest.raises(ValueError, match="shard_map"):
        replay.sample(state, KEY, 4)


def test_buffer_is_created_already_sharded():
    sharding = jax.tree.leaves(make_skewed_buffer())[0].sharding
    state = replay.init(EXAMPLE, 800, num_envs=8, sharding=sharding)
    assert all(x.addressable_shards[0].data.size * 4 == x.size for x in jax.tree.leaves(state))
    with pytest.raises(ValueError, match="num_envs=6 does not divide among 4 devices"):
        replay.init(EXAMPLE, 800, num_envs=6, sharding=sharding)
