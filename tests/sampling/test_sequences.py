"""Sequences of plain items, the cursor, and rewards that are pytrees."""

import jax
import numpy as np
import pytest

import jaxreplay as replay
from tests.small import EXAMPLE, KEY, assert_frequencies, get_all_rows, make_buffer, make_episode


def make_item_buffer(count=13):
    """Returns two rings of 8 items, each of which is 100 times its environment plus its time."""
    state = replay.init_items({"t": 0}, 16, num_envs=2, prioritized=False)
    return replay.add(state, {"t": np.arange(count)[:, None] + np.array([[0, 100]])})


def test_sequences_of_items_stop_at_the_newest_and_the_oldest():
    sequences = replay.get_sequences(
        make_item_buffer(), replay.index_at(make_item_buffer(), np.array([0, 15])), 2, burn_in=1
    )
    assert sequences.steps["t"].tolist() == [[0, 5, 6], [111, 112, 0]]
    assert sequences.mask.tolist() == [[False, True, True], [True, True, False]]


def test_every_full_sequence_of_items_is_equally_likely():
    sequences = replay.sample_sequences(make_item_buffer(), KEY, 3000, 3, full=True)
    assert sequences.mask.all() and (np.diff(sequences.steps["t"]) == 1).all()
    assert_frequencies(sequences.steps["t"][:, 0], np.isin(np.arange(111) % 100, range(5, 11)))
    np.testing.assert_allclose(sequences.probability, 1 / 12)


@pytest.mark.parametrize("full", [False, True])
def test_a_cursor_reads_each_step_once_or_counts_it_as_missed(full):
    rng, state = np.random.default_rng(0), make_item_buffer(0)
    cursor, added, consumed = replay.Cursor.at_oldest(state), [0, 0], [0, 0]
    total_missed = 0
    for _ in range(60):
        env, count = rng.integers(2), rng.integers(8)
        state = replay.add(
            state, {"t": added[env] + np.arange(7)}, env=env, mask=np.arange(7) < count
        )
        added[env] += count
        if rng.random() < 0.6:
            sequences, cursor = replay.read_next(state, cursor, 3, full=full)
            for env in range(2):
                first = max(consumed[env], added[env] - 8)
                count = min(added[env] - first, 3)
                count *= count == 3 or not full
                assert sequences.steps["t"][env][sequences.mask[env]].tolist() == list(
                    range(first, first + count)
                )
                assert (cursor.missed[env], sequences.valid[env]) == (
                    first - consumed[env],
                    count > 0,
                )
                total_missed, consumed[env] = total_missed + first - consumed[env], first + count
            assert cursor.unread(state).tolist() == np.subtract(added, consumed).tolist()
    assert total_missed > 0


def test_a_cursor_that_could_never_advance_is_rejected():
    state = make_buffer(make_episode([1]))
    with pytest.raises(ValueError, match="cross_episodes=True"):
        replay.read_next(state, replay.Cursor.at_oldest(state), 2, full=True)
    with pytest.raises(ValueError, match="has 2 environments"):
        replay.read_next(make_item_buffer(), replay.Cursor.at_oldest(state), 2)


def test_each_leaf_of_a_reward_is_discounted_and_can_be_rewritten():
    state = replay.init(EXAMPLE.replace(reward={"a": 0, "b": np.zeros(2, np.float16)}), 8)
    state = replay.add(
        state, make_episode([0, 0]).replace(reward={"a": np.array([1, 2]), "b": np.eye(2)})
    )
    state = replay.update_rewards(state, replay.index_at(state, 1), {"a": 8, "b": None})
    reward = jax.tree.map(lambda x: x.tolist(), get_all_rows(state, n_step=2).reward)
    assert reward == {"a": [5, 8], "b": [[1, 0.5], [0, 1]]}
