import jax
import numpy as np
import pytest

import jaxreplay as replay
from tests.small import (
    KEY,
    get_all_indices,
    get_all_rows,
    make_buffer,
    make_episode,
    with_priorities,
)


def update_at_positions(state, position, priority):
    return replay.update_priorities(state, replay.index_at(state, np.array(position)), priority)


def get_default_priority(state):
    return replay.priorities(replay.add(state, make_episode([0])))[-1]


def test_total_does_not_drift():
    state = update_at_positions(update_at_positions(with_priorities([1, 1]), 0, 1e8), 0, 1)
    assert get_all_rows(state).probability.tolist() == [0.5, 0.5]


def test_largest_of_duplicates_wins():
    state = update_at_positions(with_priorities([9, 1]), [0, 0, 0], [2, 7, 3])
    assert replay.priorities(state).tolist() == [7, 1]
    assert get_all_rows(state).probability.tolist() == [7 / 8, 1 / 8]


def test_default_is_the_largest_priority_and_is_raised_to_alpha_once():
    state = replay.add(
        update_at_positions(with_priorities([1, 1], alpha=0.5), 0, 2.5), make_episode([0])
    )
    assert replay.priorities(state).tolist() == [2.5, 1, 2.5]
    mass = np.sqrt([2.5, 1, 2.5])
    np.testing.assert_allclose(get_all_rows(state).probability, mass / mass.sum(), rtol=1e-6)


def test_default_is_fixed_for_an_entire_call():
    state = with_priorities([5, np.nan])
    assert replay.priorities(state).tolist() == [5, 1]
    assert (get_default_priority(state), replay.stats(state).priorities_rejected) == (5, 1)


def test_stale_update_changes_nothing_and_is_counted():
    state = make_buffer(make_episode([1, 2, 3, 4], "terminated"), capacity=4)
    index = replay.sample(state, KEY, 4).index
    state = replay.update_priorities(replay.add(state, make_episode([5, 6, 7, 8])), index, 100)
    assert replay.priorities(state).tolist() == [1] * 4
    assert (get_default_priority(state), replay.stats(state).priorities_stale) == (1, 4)


def test_nan_is_skipped_and_counted():
    state = update_at_positions(with_priorities([2, 2]), [0, 1], [np.nan, 3])
    assert replay.priorities(state).tolist() == [2, 3]
    assert replay.stats(state).priorities_rejected == 1


def test_priority_is_the_clipped_magnitude():
    state = update_at_positions(with_priorities([1, 1, 1]), [0, 1, 2], np.array([-4, 0, 1e300]))
    assert replay.priorities(state).tolist() == np.float32([4, 1e-6, 1e20]).tolist()


def test_extreme_masses_leave_every_weight_positive():
    state = with_priorities([1e-6, 1e20], alpha=30.0, weight_norm="buffer")
    np.testing.assert_allclose(get_all_rows(state).probability, [1e-32, 1], rtol=1e-5)
    np.testing.assert_allclose(replay.sample(state, KEY, 2, beta=1).weight, 1e-32, rtol=1e-5)


def test_column_of_priorities_is_not_broadcast():
    state = with_priorities([1, 2])
    with pytest.raises(ValueError, match=r"priority has shape \(2, 1\).*\(2,\)"):
        replay.update_priorities(state, get_all_indices(state), np.ones((2, 1)), donate=True)
    assert replay.priorities(state).tolist() == [1, 2]


def test_invalid_rows_are_ignored_without_being_counted():
    invalid_batch = replay.sample(make_buffer(), KEY, 3)
    state = replay.update_priorities(with_priorities([1, 2]), invalid_batch.index, np.nan)
    assert replay.stats(state) == replay.stats(with_priorities([1, 2]))


def test_indices_can_be_sliced_and_concatenated():
    state = with_priorities([1, 1, 1])
    index = get_all_indices(state)
    index = jax.tree.map(lambda *parts: np.concatenate(parts), index[2:], index[:1])
    state = replay.update_priorities(state, index, [5, 6])
    assert replay.priorities(state).tolist() == [6, 1, 5]


def test_set_alpha_changes_the_mass_of_stored_and_later_steps():
    state = replay.add(
        replay.set_alpha(with_priorities([1, 9]), 0.5), make_episode([0]), priority=16
    )
    assert get_all_rows(state).probability.tolist() == [1 / 8, 3 / 8, 4 / 8]


@pytest.mark.slow
def test_largest_duplicate_wins_in_a_buffer_large_enough_for_threads():
    rng, state = np.random.default_rng(0), replay.init_items(0, 2**18, alpha=1.0)
    state = replay.add(state, np.arange(2**18))
    position, priority = rng.integers(50, size=40_000) * 5000, rng.random(40_000, np.float32)
    state = update_at_positions(state, position, priority)
    expected = np.ones(2**18, np.float32)
    expected[position] = 0
    np.maximum.at(expected, position, priority)
    np.testing.assert_array_equal(replay.priorities(state), expected)
    drawn = replay.sample_items(state, KEY, 64)
    np.testing.assert_allclose(drawn.probability, expected[drawn.item] / expected.sum(), rtol=1e-5)


@pytest.mark.slow
def test_default_priority_can_be_reset_to_the_largest_stored():
    state = replay.add(with_priorities([1e4, 3, 2], capacity=3), make_episode([0]), priority=0.5)
    assert replay.priorities(replay.add(state, make_episode([0])))[-1] == 1e4
    assert (
        replay.priorities(replay.add(replay.reset_default_priority(state), make_episode([0])))[-1]
        == 3
    )
