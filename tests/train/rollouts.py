"""Helpers shared by the tests of adapters and commands."""

import csv
import warnings
from pathlib import Path

import jax
import numpy as np

import jaxreplay as replay

SMALL_RUN_FLAGS = (
    "--hidden 8 --capacity 256 --num-envs 4 --batch-size 8 --warmup-steps 64 --eval-every 256"
)


def stack_steps(steps):
    """Returns a list of pytrees as one pytree with a leading time axis."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *steps)


def get_stats_without_warning(buffer):
    """Returns `replay.stats`, and fails if it warns or if an episode was interrupted."""
    with warnings.catch_warnings(action="error"):
        stats = replay.stats(buffer)
    assert stats.episodes_interrupted == 0
    return stats


def assert_contents_equal(buffer, expected_steps):
    """Compares a buffer with a list of single steps, ordered by environment and then by time."""
    jax.tree.map(
        lambda actual, expected: np.testing.assert_allclose(
            np.asarray(actual, float), np.asarray(expected, float), atol=1e-5
        ),
        replay.contents(buffer),
        stack_steps(expected_steps),
    )
    get_stats_without_warning(buffer)


def read_metrics(directory):
    """Returns the rows of a run's metrics.csv, without the `seconds` column."""
    with Path(directory, "metrics.csv").open(newline="") as file:
        return [{k: v for k, v in row.items() if k != "seconds"} for row in csv.DictReader(file)]
