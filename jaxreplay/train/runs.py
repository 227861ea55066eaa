"""The runs of one command, and their random keys.

A key is a function of the seed and a counter, so a resumed run reproduces it.
"""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxreplay.train.settings import Settings, parse_sweep


class Run(NamedTuple):
    """A seed, and the value of each swept setting."""

    seed: int
    swept: dict[str, float]

    @property
    def columns(self) -> dict[str, float]:
        """The columns and values that identify this run's rows in `metrics.csv`."""
        return {"seed": self.seed} | self.swept

    @property
    def name(self) -> str:
        """For example `seed=0,alpha=0.5`."""
        return ",".join(f"{column}={value}" for column, value in self.columns.items())

    def matches_row(self, row: Mapping[str, Any]) -> bool:
        """Returns whether a row of metrics belongs to this run."""
        return all(float(row[column]) == value for column, value in self.columns.items())

    def pack_swept_values(self) -> np.ndarray:
        """Returns `Shared.swept`: `[K]` for a grid of K > 1 settings, and otherwise a scalar."""
        return np.array([*self.swept.values()] or [0], np.float32).squeeze()


def list_runs(settings: Settings) -> list[Run]:
    """Returns the runs in the order of the run axis, on which the seed varies fastest."""
    axes = parse_sweep(settings)
    return [
        Run(settings.seed + offset, dict(zip(axes, point, strict=True)))
        for point in itertools.product(*axes.values())
        for offset in range(settings.seeds)
    ]


_STREAMS = ("init", "reset", "act", "env", "learn", "eval")


def derive_key(seed: Array | int, stream: str, index: Array | int) -> Array:
    """Returns the key at `index` of a stream."""
    key = jax.random.fold_in(jax.random.key(seed), _STREAMS.index(stream))
    return jax.random.fold_in(key, index)


def derive_env_seed(seed: int, stream: str, *indices: int) -> int:
    """Returns a seed for a vector environment, which seeds its members consecutively."""
    return int(np.random.default_rng([seed, _STREAMS.index(stream), *indices]).integers(2**30))
