import jax
import numpy as np
import pytest

import jaxreplay as replay
from tests.histories import History
from tests.small import KEY, assert_frequencies, get_all_rows, make_buffer, make_episode


def test_window_stops_at_the_newest_step():
    rows = get_all_rows(make_buffer(make_episode([1, 2, 3, 4, 5, 6]), capacity=4), n_step=3)
    assert (rows.reward[2], rows.n_step[2], rows.discount[2]) == (8, 2, 0.25)


def test_truncated_window_bootstraps_with_its_step_count():
    rows = get_all_rows(make_buffer(make_episode([1, 2], "truncated")), n_step=3)
    assert (rows.reward[0], rows.discount[0]) == (2, 0.25)


def test_tail_of_a_terminated_episode_is_kept():
    rows = get_all_rows(make_buffer(make_episode([1, 2, 4], "terminated")), n_step=3)
    assert (rows.reward.tolist(), rows.discount.tolist()) == ([3, 4, 4], [0, 0, 0])


def test_reset_observation_is_not_bootstrapped_from():
    state = make_buffer(make_episode([1], "truncated", first_obs=8), make_episode([1]))
    assert get_all_rows(state, n_step=2).next_obs.tolist() == [9, 1]


def test_nan_reward_beyond_the_window_does_not_leak():
    state = make_buffer(make_episode([1], "terminated"), make_episode([np.nan]))
    assert get_all_rows(state, n_step=2).reward[0] == 1


def test_n_step_beyond_int32_reaches_the_episodes_end():
    assert get_all_rows(make_buffer(make_episode([1, 2, 4])), n_step=1e12).n_step.tolist() == [
        3,
        2,
        1,
    ]


def test_gamma_may_be_zero():
    batch = replay.sample(make_buffer(make_episode([1, 2, 4])), KEY, 3, n_step=2, gamma=0)
    assert (sorted(batch.reward.tolist()), batch.discount.tolist()) == ([1, 2, 4], [0, 0, 0])


@pytest.mark.parametrize("n_step", [0, -1, 1.5, np.int32(0), np.array([2, 0]), [0, 2]])
def test_invalid_concrete_n_step_is_rejected_with_max_n_step(n_step):
    with pytest.raises(ValueError, match=r"n_step must be .* at least 1"):
        replay.sample(make_buffer(), KEY, 2, n_step=n_step, max_n_step=3)


@pytest.mark.slow
def test_drawn_n_step_is_uniform_over_its_inclusive_range():
    state = replay.add(make_buffer(), make_episode(np.ones(8)), priority=[1e9] + [0] * 7)
    assert_frequencies(replay.sample(state, KEY, 3000, n_step=(2, 4)).n_step, [0, 0, 1, 1, 1])


@pytest.mark.slow
def test_drawn_and_traced_n_step_agree_with_the_reference():
    history = History(0, 40, num_envs=2, prioritized=False)
    history.add(30, end_probability=0.1)
    state = history.state
    batch = replay.sample(state, KEY, 20, n_step=(1, 20), gamma=0.5)
    history.check_rows(
        batch, history.get_steps(batch.action), batch.n_step.tolist(), 0.5, [1.0] * 20
    )
    traced = jax.jit(lambda n: replay.sample(state, KEY, 20, n_step=n, max_n_step=4, gamma=0.5))
    for n_step, clipped in ((-3, 1), (2, 2), (9, 4)):
        batch = traced(n_step)
        history.check_rows(batch, history.get_steps(batch.action), [clipped] * 20, 0.5, [1.0] * 20)


@pytest.mark.slow_except("zeros-expected0")
@pytest.mark.parametrize(
    ("padding", "expected"), [("zeros", [[0, 0, 7], [0, 7, 8]]), ("repeat", [[7, 7, 7], [7, 7, 8]])]
)
def test_stack_excludes_frames_of_the_previous_episode(padding, expected):
    episodes = make_episode([0, 0], "truncated", first_obs=1), make_episode([0, 0], first_obs=7)
    state = make_buffer(*episodes, frame_stack=3, stack_padding=padding)
    assert get_all_rows(state).obs[2:].tolist() == expected
    first = replay.push_frame(np.float32([1, 2, 3]), 7, True, padding)
    assert [first.tolist(), replay.push_frame(first, 8, False, padding).tolist()] == expected


def test_push_frame_puts_the_frame_axis_after_the_axes_of_is_first():
    stack, obs = {"x": np.ones((2, 2, 3), np.uint8)}, {"x": np.full((2, 3), 5)}
    pushed = replay.push_frame(stack, obs, np.array([True, False]))["x"]
    assert (pushed.dtype, pushed[..., 0].tolist()) == (np.uint8, [[0, 5], [1, 5]])
    with pytest.raises(ValueError, match="one flag for each stack"):
        replay.push_frame(stack, obs, np.ones(3))


def test_sequence_priority_mixes_the_maximum_and_mean_of_unmasked_errors():
    error, mask = np.array([[-4, 2, np.nan], [1, 1, 1]]), np.array([[1, 1, 0], [0, 0, 0]])
    np.testing.assert_allclose(replay.sequence_priority(error, mask), [3.9, 0], rtol=1e-6)
