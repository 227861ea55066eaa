import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as replay
from jaxreplay._utils import counters
from jaxreplay.buffer import snapshot
from tests.histories import assert_identical
from tests.small import (
    KEY,
    get_all_indices,
    get_all_rows,
    make_buffer,
    make_episode,
    stack_environments,
)


@pytest.mark.slow
def test_chunk_that_exactly_fills_the_ring_is_stored():
    state = make_buffer(
        make_episode([1, 2, 3, 4], "terminated"), make_episode([5, 6, 7, 8]), capacity=4
    )
    assert replay.size(state) == 4
    assert replay.contents(state).reward.tolist() == [5, 6, 7, 8]


@pytest.mark.slow
def test_environments_do_not_mix():
    first = make_episode([1, 2, 4]).replace(terminated=np.array([True, False, False]))
    chunk = stack_environments(first, make_episode([10, 20, 40], "truncated", first_obs=100))
    rows = get_all_rows(make_buffer(chunk, num_envs=2), n_step=3)
    assert rows.reward.tolist() == [1, 4, 4, 30, 40, 40]
    assert rows.next_obs.tolist() == [1, 3, 3, 103, 103, 103]


@pytest.mark.slow
def test_episode_that_wraps_around_the_ring_is_read_completely():
    state = make_buffer(
        *(make_episode(r, "terminated") for r in ([1, 2, 3], [4, 5, 6, 7])), capacity=5
    )
    partial, complete = replay.episodes(state)
    assert (partial.complete, complete.complete, complete.steps.reward.tolist()) == (
        False,
        True,
        [4, 5, 6, 7],
    )
    assert replay.sample_episodes(state, KEY, 8, 4).steps.reward.tolist() == [[4, 5, 6, 7]] * 8


def test_eviction_by_episode_leaves_no_partial_episode():
    ended = [make_episode(np.ones(length), "terminated") for length in (3, 2, 3, 1, 1)]
    for added, expected in ((ended[:3], (5, 2)), (ended, (7, 4))):
        stats = replay.stats(make_buffer(*added, capacity=7, evict="episode"))
        assert (stats.steps_stored, stats.episodes_stored) == expected


@pytest.mark.slow
def test_evicted_episode_longer_than_a_block_is_never_drawn():
    state = make_buffer(make_episode(np.zeros(200), "terminated"), capacity=201, evict="episode")
    state = replay.add(replay.add(state, make_episode([1])), make_episode([1], first_obs=1))
    assert replay.sample(state, KEY, 64).reward.tolist() == [1] * 64


def test_reset_without_a_flag_interrupts_the_episode():
    rows = get_all_rows(
        make_buffer(make_episode([1, 2]), make_episode([4, 8], first_obs=50)), n_step=3
    )
    assert rows.truncated.tolist() == [True, True, False, False]
    assert (rows.reward[0], rows.next_obs[0], rows.discount[0]) == (2, 2, 0.25)


@pytest.mark.parametrize(
    ("earlier", "later", "expected_same"),
    [
        ([1.0, 0.0], [1.0000001, 1e-6], True),
        ([np.nan, np.inf], [np.nan, np.inf], True),
        ([np.nan, 1.0], [0.0, 1.0], False),
        ([np.inf, 1.0], [3e38, 1.0], False),
        ([1e-9, 2e-9], [1e-9, 3e-9], False),
        ([1e9, 0.0], [1e9, 0.001], False),
        ([np.inf, 1e-9], [np.inf, 2e-9], False),
    ],
)
def test_observations_are_compared_up_to_rounding_and_both_are_kept(earlier, later, expected_same):
    step = replay.Transition(np.zeros(2), 0, 0.0, np.array(earlier), False, False)
    state = replay.add(replay.add(replay.init(step, 4), step), step.replace(obs=np.array(later)))
    stored = replay.contents(state)
    assert stored.truncated[0] != expected_same
    np.testing.assert_array_equal(stored.next_obs[0], np.float32(earlier))
    np.testing.assert_array_equal(stored.obs[1], np.float32(later))


@pytest.mark.slow
def test_stats_warn_of_shuffled_steps():
    with pytest.warns(UserWarning, match="in order"):
        replay.stats(make_buffer(make_episode(np.ones(6)).replace(obs=np.zeros(6))))


def test_metrics_equal_stats():
    state = make_buffer(
        make_episode([1, 2, 3], "terminated"), make_episode([4]), make_episode([5]), capacity=3
    )
    assert replay.metrics(state) == vars(replay.stats(state))


def advance_counters(state, steps):
    """Returns the state as if `steps` one-step episodes had preceded the stored steps."""
    count = counters.split_into_halves(steps)[None]
    number, number_high = count.view(np.int32).T
    changes = {("pointer", "number"): number, ("pointer", "number_high"): number_high}
    changes |= {("pointer", "newest_episode"): number}
    return replace_arrays(
        state, changes | {("count", name): count for name in ("steps_added", "episodes_added")}
    )


def replace_arrays(state, arrays):
    small = snapshot.from_small_arrays(
        state.config, snapshot.compute_small_arrays(state) | jax.device_put(arrays)
    )
    return snapshot.with_large_arrays(small, snapshot.get_large_arrays(state))


@pytest.mark.slow
@pytest.mark.parametrize("start", [2**30 - 2, 2**31 - 2, 2**32 - 2, 2**33 - 2])
def test_counters_exceed_32_bits(start):
    initial = make_buffer(capacity=5, evict="episode")
    old = advance_counters(initial, start)
    for rewards in ([1], [2, 3], [4], [5, 6]):
        initial, old = (replay.add(x, make_episode(rewards, "truncated")) for x in (initial, old))
        old = replay.update_priorities(old, get_all_indices(old), 2.0)
        initial = replay.update_priorities(initial, get_all_indices(initial), 2.0)
        rows = (replay.sample(x, KEY, 8, n_step=2).replace(index=None) for x in (initial, old))
        assert_identical(*rows)
    stats = replay.stats(old)
    assert (stats.steps_added, stats.steps_evicted) == (start + 6, start + 1)
    assert (stats.episodes_added, stats.episodes_stored, stats.priorities_stale) == (
        start + 4,
        3,
        0,
    )


@pytest.mark.slow
def test_index_is_stale_after_exactly_two_to_the_32_steps():
    first, later = (
        replay.add(advance_counters(make_buffer(), n), make_episode([1])) for n in (0, 2**32)
    )
    assert replay.get(first, get_all_indices(first)).valid.all()
    assert not replay.get(later, get_all_indices(first)).valid.any()


@pytest.mark.slow
def test_episode_length_may_exceed_int32():
    state = make_buffer(make_episode([1, 2]), frame_stack=2)
    state = replace_arrays(state, {("pointer", "running_length"): jnp.array([2**31 - 2])})
    state = replay.add(state, make_episode([3, 4, 5], first_obs=2))
    rows = get_all_rows(replay.add(state, make_episode([6], first_obs=5)))
    assert rows.episode_step[2:].tolist() == [2**31 - 2] + [2**31 - 1] * 3
    assert rows.obs[2:].tolist() == [[1, 2], [2, 3], [3, 4], [4, 5]]
