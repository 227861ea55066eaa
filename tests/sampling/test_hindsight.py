import dataclasses

import jax
import numpy as np
import pytest

import jaxreplay as replay
from tests.histories import History, assert_identical, assert_same, index_tree
from tests.small import KEY, assert_frequencies


def is_goal_reached(step):
    return step.next_obs["at"][0] == step.next_obs["at"][1]


# A history's observation is `[name, -name]`: a position, and a goal that is never reached.
GOALS = replay.Goals(
    achieved=lambda obs: obs["at"][0],
    relabel=lambda obs, goal: obs | {"at": obs["at"].at[1].set(goal)},
    reward=lambda step: step.reward + 100 * is_goal_reached(step),
    terminated=is_goal_reached,
)


def get_position(step):
    return step.next_obs["at"][0]


def compute_relabelled_row(reference, step, goal, ends_at_goal):
    window = step.episode.steps[step.number : step.number + 3]
    hits = [get_position(other) == goal for other in window]
    length = hits.index(True) + 1 if any(hits) and ends_at_goal else len(window)
    row = reference.get_row(step, length, 0.5)
    row["reward"] = row["reward"] + sum(100 * 0.5**j for j in range(length) if hits[j])
    for name in ("obs", "next_obs"):
        row[name] = row[name] | {"at": np.float32([row[name]["at"][0], goal])}
    if ends_at_goal:
        row["truncated"] |= row["terminated"] and not any(hits)
        row |= {"terminated": any(hits), "discount": 0.0 if any(hits) else 0.5**length}
    return row


@pytest.mark.slow_except("future-True")
@pytest.mark.parametrize(
    ("strategy", "ends_at_goal"), [("future", True), ("final", False), ("episode", True)]
)
def test_relabelled_windows_agree_with_the_reference(strategy, ends_at_goal):
    history = History(0, 40, num_envs=2)
    goals = GOALS if ends_at_goal else dataclasses.replace(GOALS, terminated=None)
    for _ in range(6):
        history.add(15, masked=True, end_probability=0.2)
        batch = replay.sample_hindsight(
            history.state,
            history.make_key(),
            30,
            goals,
            strategy=strategy,
            ratio=0.7,
            n_step=3,
            gamma=0.5,
        )
        for i, step in enumerate(history.get_steps(batch.action)):
            row, stored = vars(index_tree(batch, i)), step.episode.stored
            goal = row["obs"]["at"][1]
            expected = history.reference.get_row(step, 3, 0.5)
            if goal > 0:
                allowed = {
                    "future": stored[stored.index(step) :],
                    "final": stored[-1:],
                    "episode": stored,
                }
                assert goal in map(get_position, allowed[strategy])
                expected = compute_relabelled_row(history.reference, step, goal, ends_at_goal)
            assert_same({name: row[name] for name in expected}, expected)


@pytest.mark.slow
def test_goals_are_drawn_uniformly_for_the_given_fraction_of_rows():
    history = History(0, 8, prioritized=False)
    history.add(4, end_probability=0)
    batch = replay.sample_hindsight(history.state, KEY, 20_000, GOALS, ratio=0.6)
    goal = np.asarray(batch.obs["at"][:, 1])[np.asarray(batch.episode_step) == 1]
    assert_frequencies(np.where(goal > 0, goal - 2, 0).astype(int), [0.4, 0.2, 0.2, 0.2])


@pytest.mark.slow
def test_empty_buffer_gives_zeros_and_a_wrong_shape_is_rejected():
    state = History(0, 8).state
    assert_identical(replay.sample_hindsight(state, KEY, 2, GOALS), replay.sample(state, KEY, 2))
    with pytest.raises(ValueError, match=r"Goals.reward returned shapes \(\)"):
        replay.sample_hindsight(state, KEY, 2, dataclasses.replace(GOALS, reward=is_goal_reached))


@pytest.mark.slow
def test_a_goal_that_the_observations_dtype_would_change_is_rejected():
    step = replay.Transition(np.array([0, 9]), 0, 0.0, np.array([1, 9]), False, True)
    goals = replay.Goals(lambda x: 0.75 * x[0], lambda x, goal: x * 0 + goal, lambda _: 0.0)
    with pytest.raises(TypeError, match=r"result of Goals.relabel .*float32.*int32"):
        replay.sample_hindsight(replay.add(replay.init(step, 4), step), jax.random.key(0), 1, goals)
