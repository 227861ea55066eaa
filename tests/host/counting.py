"""Steps that encode their origin, with one configuration, so that the tests share programs."""

import numpy as np

import jaxreplay as replay
from jaxreplay.host import programs

ENV_COUNT, CAPACITY, EPISODE_LENGTH = 4, 2000, 7
_program_caches = set()  # Closing the last handle would otherwise free the compiled programs.


def make_step(env, number):
    """Returns step `number` of an environment. Every seventh step terminates its episode."""
    position = number + number // EPISODE_LENGTH
    obs, next_obs = (np.float32([env, position + offset]) for offset in (0, 1))
    terminated = np.bool_(number % EPISODE_LENGTH == EPISODE_LENGTH - 1)
    fields = obs, np.int32(number), np.float32(env), next_obs, terminated, np.False_
    return replay.Transition(*fields, extras=np.float32(0))


def make_buffer(step_count=0, **options):
    """Returns a handle with `step_count` steps in environment 0."""
    buffer = replay.HostBuffer(make_step(0, 0), CAPACITY, num_envs=ENV_COUNT, **options)
    _program_caches.add(programs.get_program_cache(buffer._config))
    for number in range(step_count):
        buffer.add(make_step(0, number), env=0)
    return buffer


def assert_rows_consistent(steps, env=None):
    """Asserts that all fields of each row belong to one step. `env` defaults to the reward."""
    number = np.asarray(steps.action)
    env = np.asarray(steps.reward) if env is None else np.full(number.shape, env)
    position = number + number // EPISODE_LENGTH
    np.testing.assert_array_equal(steps.obs, np.stack([env, position], -1))
    np.testing.assert_array_equal(steps.next_obs, np.stack([env, position + 1], -1))
    np.testing.assert_array_equal(steps.terminated, number % EPISODE_LENGTH == EPISODE_LENGTH - 1)
