"""Compares each recorded row's next observation with the observation of the following row."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.types import PyTree

_BLOCK_BYTES = 2**22
# Twice the tolerances of `add`, so that steps which `add` joined never show a gap here.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 2.0**-21, 8e-6


class Continuity(NamedTuple):
    """How `next_obs[i]` compares with `obs[i + 1]`, as `[N - 1]` bool arrays.

    Attributes:
      is_equal: Whether they are numerically equal, where NaN equals NaN.
      is_identical: Whether they are bitwise equal.
    """

    is_equal: np.ndarray
    is_identical: np.ndarray


def compare_observations(obs: PyTree, next_obs: PyTree) -> Continuity:
    shapes, next_shapes = (jax.tree.map(np.shape, x) for x in (obs, next_obs))
    if shapes != next_shapes:
        raise ValueError(
            f"next_observations has shapes {next_shapes}, but observations has {shapes}. Give "
            "them the same structure and shapes."
        )
    by_leaf = []
    for x, y in zip(jax.tree.leaves(obs), jax.tree.leaves(next_obs), strict=True):
        block_count = x.nbytes // _BLOCK_BYTES + 1
        blocks = (np.array_split(rows, block_count) for rows in (x[1:], y[:-1]))
        by_leaf.append(np.concatenate(list(map(_compare_rows, *blocks, strict=True)), axis=1))
    return Continuity(*np.all(by_leaf, axis=0))


def _compare_rows(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Returns the fields of `Continuity` for one block of one leaf, as `[2, rows]`."""
    # Floats of two widths are compared in the narrower, since that one was rounded when recorded.
    both_float = x.dtype.kind == y.dtype.kind == "f"
    dtype = min(x.dtype, y.dtype) if both_float else np.promote_types(x.dtype, y.dtype)
    shape = (len(x), math.prod(x.shape[1:]))
    x, y = (np.ascontiguousarray(z, dtype).reshape(shape) for z in (x, y))
    bits_dtype = f"u{min(dtype.itemsize, 8)}"
    is_identical = (x.view(bits_dtype) == y.view(bits_dtype)).all(axis=1)
    is_equal, x, y = is_identical.copy(), x[~is_identical], y[~is_identical]
    is_equal[~is_identical] = ((x == y) | ((x != x) & (y != y))).all(axis=1)
    return np.stack([is_equal, is_identical])


def find_gaps(obs: PyTree, next_obs: PyTree, is_equal: np.ndarray) -> np.ndarray:
    """Returns `[N - 1]` where `next_obs[i]` differs from `obs[i + 1]` by more than rounding.

    Rows where `is_equal` is true are skipped.
    """
    rows = np.flatnonzero(~is_equal)
    is_gap = np.zeros_like(is_equal)
    for x, y in zip(jax.tree.leaves(obs), jax.tree.leaves(next_obs), strict=True):
        is_close = _is_close(x[rows + 1], y[rows])
        is_gap[rows] |= ~is_close.all(axis=tuple(range(1, x.ndim)))
    return is_gap


def _is_close(obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    """Compares the rows of one leaf elementwise. The absolute tolerance scales with each row."""
    if not jnp.issubdtype(obs.dtype, jnp.inexact):
        return np.asarray(obs == next_obs)
    obs, next_obs = (x.astype(np.float32) if x.itemsize < 4 else x for x in (obs, next_obs))
    axes = tuple(range(1, obs.ndim))
    scale = np.abs(next_obs).max(axes, keepdims=True, initial=0, where=np.isfinite(next_obs))
    tolerance = _ABSOLUTE_TOLERANCE * np.minimum(scale, 1)
    return np.isclose(obs, next_obs, _RELATIVE_TOLERANCE, tolerance, equal_nan=True)
