import jax
import numpy as np
import pytest

import jaxreplay as replay
from tests.small import (
    KEY,
    assert_frequencies,
    make_buffer,
    make_episode,
    stack_environments,
    with_priorities,
)


@pytest.mark.slow
def test_empty_slots_are_never_drawn():
    batch = replay.sample(with_priorities([1, 2, 3], capacity=1000), KEY, 5000)
    assert set(batch.action.tolist()) == {0, 1, 2}
    assert np.isfinite(batch.weight).all()


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [1, 2, 3, 7, 8, 9, 1000])
def test_equal_priorities_are_drawn_uniformly_at_any_capacity(capacity):
    batch = replay.sample(with_priorities(np.ones(capacity), capacity), KEY, 20 * capacity)
    counts = np.bincount(batch.action, minlength=capacity)
    assert np.abs(counts - 20).max() <= 1  # Stratified, up to rounding at a stratum boundary.


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [(200_000, 1), (50, 4096)])
def test_draws_follow_priority_to_the_alpha(batch_size):
    priority = np.random.default_rng(0).uniform(0.2, 5, 20_000)
    drawn = replay.sample(with_priorities(priority, 30_000, alpha=0.7), KEY, batch_size).action
    assert_frequencies(drawn, priority**0.7)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(5, 5, 5), (1, 0, 5)])
def test_uniform_draws_are_uniform_over_steps_not_environments(sizes):
    chunk = stack_environments(*[make_episode(np.ones(5))] * 3).replace(
        action=np.arange(15).reshape(5, 3)
    )
    mask = np.arange(5)[:, None] < np.array([sizes])
    state = replay.add(make_buffer(capacity=30, num_envs=3, prioritized=False), chunk, mask=mask)
    assert_frequencies(replay.sample(state, KEY, 20_000).action, mask.ravel())


@pytest.mark.slow
def test_neighbouring_keys_and_every_key_type_give_independent_draws():
    state = with_priorities(np.ones(8), prioritized=False)
    for make_key in (
        jax.random.key,
        jax.random.PRNGKey,
        lambda seed: jax.random.key(seed, impl="rbg"),
    ):
        drawn = jax.vmap(
            lambda n, make_key=make_key: replay.sample(state, make_key(n), 1).action[0]
        )(np.arange(8000))
        assert_frequencies(8 * drawn[::2] + drawn[1::2], np.ones(64))


@pytest.mark.parametrize(("norm", "expected"), [("batch", [1, 0.5]), ("buffer", [0.5, 0.25])])
def test_weights_are_divided_by_the_maximum_that_weight_norm_selects(norm, expected):
    """Each of the 200 batches is normalised separately."""
    batch = replay.sample(with_priorities([1, 2, 4], weight_norm=norm), KEY, (200, 2), beta=1)
    has_last_two_steps = (np.sort(batch.action) == [1, 2]).all(axis=1)
    assert has_last_two_steps.any() and not has_last_two_steps.all()
    assert (np.sort(batch.weight)[has_last_two_steps] == sorted(expected)).all()


@pytest.mark.slow
def test_complete_episodes_are_drawn_uniformly_regardless_of_length_or_ring():
    ends = np.array([[1, 0], [1, 0], [0, 0], [1, 1], [0, 0]])
    chunk = stack_environments(*[make_episode(np.ones(5))] * 2).replace(
        action=np.arange(10).reshape(5, 2)
    )
    state = make_buffer(chunk.replace(terminated=ends), capacity=10, num_envs=2)
    first_steps = replay.sample_episodes(state, KEY, 4000, 1).steps.action
    assert_frequencies(first_steps, [1, 1, 1, 0, 1, 0, 0, 0, 0, 0])
