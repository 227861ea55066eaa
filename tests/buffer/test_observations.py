"""Observations round-trip bit for bit, and use no more memory than necessary."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as replay
from tests.small import EXAMPLE, KEY, get_all_rows, make_buffer, make_episode


def add_and_read(obs, next_obs, capacity=None, **options):
    flags = np.zeros(len(obs), bool)
    steps = replay.Transition(obs, np.arange(len(obs)), flags, next_obs, flags, flags)
    example = jax.tree.map(lambda x: x[0], steps)
    return replay.add(replay.init(example, capacity or len(obs), **options), steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("centre", "spread", "most_joined"),
    [([1, 0, 0, 0], [0, 1e-5, 1e-5, 1e-5], 999), ([5e6, 5e6, 0, 0], [10, 10, 0, 0], 100)],
    ids=["tiny features", "map coordinates"],
)
def test_shuffled_rows_that_are_nearly_equal_keep_their_own_observations(
    centre, spread, most_joined
):
    obs, next_obs = np.float32(centre + np.random.default_rng(0).random((2, 1000, 4)) * spread)
    steps = replay.contents(add_and_read(obs, next_obs))
    np.testing.assert_array_equal(steps.obs, obs)
    np.testing.assert_array_equal(steps.next_obs, next_obs)
    assert (~steps.truncated[:-1]).sum() <= most_joined


@pytest.mark.slow
def test_stacks_hold_the_steps_own_obs_when_next_obs_is_a_placeholder():
    rows = get_all_rows(
        add_and_read(np.arange(1, 6), np.zeros(5, int), 3, continuity="flags", frame_stack=3)
    )
    assert rows.obs.tolist() == [[1, 2, 3], [2, 3, 4], [3, 4, 5]]
    assert rows.next_obs.tolist() == [[2, 3, 0], [3, 4, 0], [4, 5, 0]]


@pytest.mark.slow
def test_a_stack_may_be_deeper_than_32_frames():
    obs = np.arange(1, 91)
    next_obs = np.where(np.random.default_rng(0).random(90) < 0.5, obs + 1, -1)
    state = add_and_read(obs[:45], next_obs[:45], 5, continuity="flags", frame_stack=40)
    state = replay.add(
        state, replay.Transition(obs[45:], obs[45:], obs[45:], next_obs[45:], *[obs[45:] < 0] * 2)
    )
    assert get_all_rows(state).obs.tolist() == [list(range(n - 39, n + 1)) for n in range(86, 91)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_signed_zeros_subnormals_and_the_payload_of_a_nan_are_preserved(dtype):
    unsigned = np.dtype(f"u{jnp.dtype(dtype).itemsize}")
    top = np.iinfo(unsigned).max
    # Each `obs` is numerically equal to the previous `next_obs`, or both are NaN.
    obs, next_obs = np.array([[5, top // 2 + 1, top], [0, top - 1, 1]], unsigned)
    steps = replay.contents(add_and_read(obs.view(dtype), next_obs.view(dtype)))
    assert steps.obs.view(unsigned).tolist() == obs.tolist()
    assert steps.next_obs.view(unsigned).tolist() == next_obs.tolist()
    assert not steps.truncated.any()


def test_a_minatar_buffer_takes_a_bit_for_each_bool():
    def get_byte_count(dtype):
        grid = jax.ShapeDtypeStruct((10, 10, 4), dtype)
        example = EXAMPLE.replace(obs=grid, next_obs=grid)
        return replay.nbytes(
            jax.eval_shape(lambda: replay.init(example, 5e5, min_mean_episode_length=10))
        )

    assert get_byte_count(np.uint8) - get_byte_count(bool) == 550_001 * (400 - 50)


@pytest.mark.slow
def test_recent_obs_is_the_given_frame_even_if_it_was_rounded_differently():
    state, perturbed = (
        make_buffer(make_episode([1, 2]), frame_stack=2),
        np.nextafter(np.float32(2), 3),
    )
    assert replay.recent_obs(state, perturbed).tolist() == [1, perturbed]
    assert sorted(replay.sample(state, KEY, 2).next_obs.tolist()) == [[0, 1], [1, 2]]
