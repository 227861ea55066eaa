"""`stats` and `repr` report misuse that `add` cannot reject, and do not warn on correct data."""

import warnings

import jax
import numpy as np
import pytest

import jaxreplay as replay
from tests.small import EXAMPLE

TIME = np.arange(200)
IS_LAST = TIME % 10 == 9
EPISODE = TIME // 10
NEVER = np.zeros(200, bool)
OBS = np.float32(TIME + EPISODE)
FINAL_OBS, RESET_OBS = OBS + 1, OBS + 1 + IS_LAST
# Five episodes terminate for each two that are truncated, and vice versa.
MOSTLY, RARELY = IS_LAST & (EPISODE % 7 >= 2), IS_LAST & (EPISODE % 7 < 2)
EVEN, ODD = IS_LAST & (EPISODE % 2 == 0), IS_LAST & (EPISODE % 2 == 1)


def make_steps(obs=OBS, next_obs=FINAL_OBS, terminated=NEVER, truncated=NEVER, reward=1.0):
    """Returns 200 steps, by default with the observations of 20 correct episodes."""
    obs, next_obs, reward = (np.float32(x + 0 * TIME) for x in (obs, next_obs, reward))
    return replay.Transition(obs, TIME, reward, next_obs, terminated, truncated)


def collect_warnings(state):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        replay.stats(state)
    return [str(warning.message) for warning in caught]


def fill_buffer(steps, chunk_length=200):
    state = replay.init(EXAMPLE, 8)
    for start in range(0, 200, chunk_length):
        state = replay.add(state, jax.tree.map(lambda x: x[start:][:chunk_length], steps))  # noqa: B023
    return state


AUTORESET = {"obs": OBS - (TIME % 10 == 0), "reward": TIME % 10 > 0}
RESET_MESSAGE = (
    "{} steps, next_obs equals the next episode's first obs. Either next_obs is the reset"
)
MISTAKES = {
    "reset obs, terminated": (
        make_steps(next_obs=RESET_OBS, terminated=IS_LAST),
        RESET_MESSAGE.format("19 terminated"),
    ),
    "reset obs, terminated, no reward": (
        make_steps(next_obs=RESET_OBS, terminated=IS_LAST, reward=0),
        RESET_MESSAGE.format("19 terminated"),
    ),
    "reset obs, truncated": (
        make_steps(next_obs=RESET_OBS, truncated=IS_LAST),
        RESET_MESSAGE.format("19 truncated"),
    ),
    "only truncation is handled": (
        make_steps(next_obs=FINAL_OBS + EVEN, terminated=EVEN, truncated=ODD),
        RESET_MESSAGE.format("10 terminated"),
    ),
    "only termination is handled": (
        make_steps(next_obs=FINAL_OBS + ODD, terminated=EVEN, truncated=ODD),
        RESET_MESSAGE.format("9 truncated"),
    ),
    "autoreset step, terminated": (make_steps(terminated=IS_LAST, **AUTORESET), "add's mask"),
    "autoreset step, truncated": (make_steps(truncated=IS_LAST, **AUTORESET), "add's mask"),
    "renormalised": (
        make_steps(OBS * (1 + 1e-3 * (TIME % 20 == 5)), terminated=IS_LAST),
        "10 of 200 steps were interrupted",
    ),
}
CORRECT = {
    "distinct final obs": make_steps(terminated=IS_LAST),
    "one dropped step": make_steps(OBS + (TIME == 55), terminated=IS_LAST),
    "coincidences, terminated": make_steps(next_obs=FINAL_OBS + MOSTLY, terminated=IS_LAST),
    "coincidences, truncated": make_steps(next_obs=FINAL_OBS + MOSTLY, truncated=IS_LAST),
    "few truncations, all coincidences": make_steps(
        next_obs=FINAL_OBS + RARELY, terminated=MOSTLY, truncated=RARELY
    ),
    "constant obs, terminated": make_steps(0, 0, terminated=IS_LAST, reward=0),
    "constant obs, truncated": make_steps(0, 0, truncated=IS_LAST),
    "lost lives": make_steps(next_obs=RESET_OBS, terminated=IS_LAST, truncated=IS_LAST, reward=0),
}


@pytest.mark.parametrize("chunk_length", [1, 200])
@pytest.mark.parametrize("name", MISTAKES)
def test_mistake_is_reported(name, chunk_length):
    steps, expected = MISTAKES[name]
    state = fill_buffer(steps, chunk_length)
    (message,) = collect_warnings(state)
    assert expected in message
    assert message in repr(state)


@pytest.mark.parametrize("chunk_length", [1, 200])
@pytest.mark.parametrize("name", CORRECT)
def test_correct_data_is_not_reported(name, chunk_length):
    state = fill_buffer(CORRECT[name], chunk_length)
    assert collect_warnings(state) == []
    assert "warning" not in repr(state)
    assert replay.stats(state).episodes_interrupted == (name == "one dropped step")


@pytest.mark.slow_except("uint8")
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_reset_obs_is_reported_after_one_episode_per_environment(dtype):
    obs = np.broadcast_to(np.array([0, 1, 0, 1], dtype)[:, None], (4, 16))
    terminated = np.broadcast_to((np.arange(4) == 1)[:, None], (4, 16))
    zeros = np.zeros((4, 16), int)
    steps = replay.Transition(obs, zeros, zeros + 1.0, 1 - obs, terminated, zeros > 0)
    state = replay.init(jax.tree.map(lambda x: x[0, 0], steps), 64, num_envs=16)
    (message,) = collect_warnings(replay.add(state, steps))
    assert RESET_MESSAGE.format("16 terminated") in message
    assert collect_warnings(replay.add(state, steps.replace(obs=0 * obs, next_obs=0 * obs))) == []
