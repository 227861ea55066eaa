"""Times loading and exporting a million recorded steps: `python -m benchmarks.offline`.

Each time is one complete call. Loading includes compilation, and exporting does not. The baseline
is a NumPy copy of the same bytes or, for Minari, its reader or writer over all episodes.
"""

import contextlib
import itertools
import os
import statistics
import tempfile
import time
import warnings
from unittest import mock

import gymnasium
import jax
import minari
import numpy as np
from minari.data_collector import EpisodeBuffer

from jaxreplay import offline

EPISODES, LENGTH, OBS, ACTION = 1_000, 1_000, 17, 6  # The sizes of D4RL's HalfCheetah.


def measure_seconds(fn, rounds=3, compiles=True):
    times = []
    for _ in range(rounds):
        if compiles:
            jax.clear_caches()
        start = time.perf_counter()
        jax.block_until_ready(fn())
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def time_import(workload, data, **options):
    seconds = {
        "jaxreplay": measure_seconds(lambda: offline.from_arrays(data, **options)),
        "copy": measure_seconds(lambda: [x.copy() for x in data.values()]),
    }
    return {"workload": workload, "seconds": seconds}


def time_export(workload, state):
    data = offline.to_arrays(state)
    seconds = {
        "jaxreplay": measure_seconds(lambda: offline.to_arrays(state), 7, compiles=False),
        "copy": measure_seconds(lambda: [x.copy() for x in data.values()], 7, compiles=False),
    }
    return {"workload": workload, "seconds": seconds}


@contextlib.contextmanager
def use_temporary_minari_directory():
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.dict(os.environ, MINARI_DATASETS_PATH=directory),
        warnings.catch_warnings(action="ignore"),  # Minari warns of missing metadata.
    ):
        yield (f"benchmark-v{number}" for number in itertools.count())


def time_minari(obs, actions, rewards, timeouts):
    episodes = [
        EpisodeBuffer(
            observations=o, actions=a, rewards=r, terminations=np.zeros_like(t), truncations=t
        )
        for o, a, r, t in zip(obs, actions, rewards, timeouts, strict=True)
    ]
    with use_temporary_minari_directory() as names:

        def write_dataset():
            return minari.create_dataset_from_buffers(
                next(names),
                episodes,
                observation_space=gymnasium.spaces.Box(0, 1, (OBS,)),
                action_space=gymnasium.spaces.Box(0, 1, (ACTION,)),
            )

        dataset = write_dataset()
        loading = {
            "jaxreplay": measure_seconds(lambda: offline.from_minari(dataset)),
            "copy": measure_seconds(lambda: list(dataset)),
        }
        state = offline.from_minari(dataset)
        writing = {
            "jaxreplay": measure_seconds(lambda: offline.to_minari(state, next(names)), 3, False),
            "copy": measure_seconds(write_dataset, compiles=False),
        }
    return [
        {"workload": "Minari, 1,000 episodes", "seconds": loading},
        {"workload": "to_minari, 1,000 episodes", "seconds": writing},
    ]


def generate_dataset():
    """Returns the same steps by episode, as flat arrays, and with next observations too."""
    rng = np.random.default_rng(0)
    obs = rng.random((EPISODES, LENGTH + 1, OBS), np.float32)
    actions = rng.random((EPISODES, LENGTH, ACTION), np.float32)
    rewards = rng.random((EPISODES, LENGTH), np.float32)
    timeouts = np.tile(np.arange(LENGTH) == LENGTH - 1, (EPISODES, 1))
    data = {
        "observations": obs[:, :-1].reshape(-1, OBS),
        "actions": actions.reshape(-1, ACTION),
        "rewards": rewards.ravel(),
        "terminals": np.zeros(timeouts.size, bool),
        "timeouts": timeouts.ravel(),
    }
    with_next = data | {"next_observations": obs[:, 1:].reshape(-1, OBS)}
    return (obs, actions, rewards, timeouts), data, with_next


def time_offline_data():
    """Filling a buffer from offline data"""
    episodes, data, with_next = generate_dataset()
    return [
        time_import("arrays", data),
        time_import("arrays with next_observations", with_next),
        time_import("arrays into 1,024 environments", with_next, num_envs=1_024),
        time_export("to_arrays", offline.from_arrays(with_next)),
        time_export(
            "to_arrays, 1,024 environments", offline.from_arrays(with_next, num_envs=1_024)
        ),
        *time_minari(*episodes),
    ]


if __name__ == "__main__":
    for row in time_offline_data():
        print(f"{row['workload']:30}", *(f"{k} {s:.3f} s " for k, s in row["seconds"].items()))
