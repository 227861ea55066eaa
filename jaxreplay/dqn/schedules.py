"""Schedules: hyperparameters as functions of the step count."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxreplay.dqn.inputs import copy_inputs

type Schedule = ArrayLike | optax.Schedule | Sequence[tuple[ArrayLike, ArrayLike]]
"""A constant, a function of the step, or `[(step, value), ...]`."""


@copy_inputs
def as_schedule(schedule: Schedule) -> Callable[[ArrayLike], Array]:
    """Returns a function from the step to a float32 value. Steps and values may be traced.

    Points are interpolated linearly. The value is constant before the first and after the last.

    Examples:
      >>> epsilon = as_schedule([(0, 1.0), (100, 0.5)])
      >>> [epsilon(step).item() for step in (0, 50, 1000)]
      [1.0, 0.75, 0.5]
    """
    if callable(schedule):

        @copy_inputs
        def evaluate_schedule(step: ArrayLike) -> Array:
            with jax.numpy_dtype_promotion("standard"):  # Optax's schedules mix dtypes.
                return jnp.asarray(schedule(step), jnp.float32)

        return evaluate_schedule
    if not isinstance(schedule, Sequence) and np.ndim(schedule) == 0:
        return lambda step: jnp.asarray(schedule, jnp.float32)
    points = _parse_points(schedule)

    @copy_inputs
    def interpolate_points(step: ArrayLike) -> Array:
        # Unlike `jnp.interp`, which searches, this fuses into one kernel.
        position, result = jnp.asarray(step, jnp.float32), points[0][1]
        for (start, start_value), (end, end_value) in itertools.pairwise(points):
            interpolated = start_value + (end_value - start_value) * (
                position - start
            ) / jnp.maximum(end - start, 1e-9)
            result = jnp.where(
                position >= end, end_value, jnp.where(position > start, interpolated, result)
            )
        return jnp.asarray(result, jnp.float32)

    return interpolate_points


def _cast_to_float(number: Any) -> Any:
    return number.astype(jnp.float32) if hasattr(number, "astype") else 1.0 * number


def _parse_points(schedule: Any) -> list[tuple[Any, Any]]:
    try:
        points = [(_cast_to_float(step), _cast_to_float(value)) for step, value in schedule]
    except TypeError, ValueError:
        points = []
    if not points:
        raise ValueError(
            f"A schedule is a number, a function or [(step, value), ...], but got {schedule!r}."
        )
    steps = [step for step, _ in points if not isinstance(step, jax.core.Tracer)]
    if steps != sorted(steps):
        raise ValueError(
            f"A schedule's steps must be sorted in ascending order, but got {schedule!r}."
        )
    return points
