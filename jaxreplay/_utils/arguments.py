"""Validates scalar arguments, and converts them to the types that the jitted code expects."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np


def validate_integer(name: str, value: Any, minimum: int = 1) -> int:
    """Returns a size as a Python int. Accepts `1e6` and NumPy integers."""
    if type(value) is int and value >= minimum:
        return value
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} sets a shape, so it cannot be traced. Pass a Python int; under jax.jit, "
            "close over it or name it in static_argnames."
        )
    number = _to_number(name, value)
    if not (math.isfinite(number) and number == int(number) and number >= minimum):
        raise ValueError(f"{name} must be an integer of at least {minimum}, but got {value!r}.")
    return int(number)


def validate_count(name: str, value: Any) -> Any:
    """Returns an integer of at least 1 as a Python int, or a traced scalar unchanged."""
    return (
        value
        if isinstance(value, jax.core.Tracer) and not value.shape
        else validate_integer(name, value)
    )


def validate_index(name: str, value: Any, bound: int) -> Any:
    """Returns an integer in `[0, bound)` as a Python int, or a traced scalar unchanged."""
    if isinstance(value, jax.core.Tracer):
        if value.shape or not np.issubdtype(value.dtype, np.integer):
            raise TypeError(f"{name} must be one integer, but is {value.dtype}{list(value.shape)}.")
        return value
    if (number := validate_integer(name, value, 0)) >= bound:
        raise ValueError(f"{name} must be below {bound}, since it is zero-based, but got {number}.")
    return number


def normalize_batch_shape(batch_size: Any) -> tuple[int, ...]:
    """Returns `batch_size`, a number or a shape, as a shape."""
    if not isinstance(batch_size, tuple | list):
        return (validate_integer("batch_size", batch_size),)
    if not batch_size:
        raise ValueError("batch_size must be a number or a shape such as (8, 256), but got ().")
    return tuple(validate_integer("batch_size", length) for length in batch_size)


def validate_range(name: str, value: Any, low: float, high: float = math.inf) -> Any:
    """Returns a finite number in `[low, high]` as a Python float, or a traced scalar unchanged."""
    if type(value) is not float:
        if isinstance(value, jax.core.Tracer) and not value.shape:
            return value
        value = float(_to_number(name, value))
    if not low <= value <= high or value == math.inf:
        bounds = f"finite and at least {low}" if high == math.inf else f"in [{low}, {high}]"
        raise ValueError(f"{name} must be {bounds}, but got {value!r}.")
    return value


def validate_fractions(name: str, value: Any) -> None:
    """Raises unless a number, or every number in an array, is traced or in [0, 1]."""
    if not isinstance(value, jax.core.Tracer) and np.size(value):
        for extreme in (np.min(value), np.max(value)):
            validate_range(name, extreme, 0, 1)


def validate_flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_):
        raise ValueError(
            f"{name} selects a code path, so it must be True or False, but got {value!r}."
        )
    return bool(value)


def validate_choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, but got {value!r}.")
    return str(value)


def _to_number(name: str, value: Any) -> Any:
    if isinstance(value, np.ndarray | jax.Array):
        if value.shape:
            raise ValueError(
                f"{name} must be a scalar, but has shape {value.shape}. To try several values, "
                "use jax.vmap."
            )
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, but got {value!r}.")
    return value


def normalize_index(name: str, value: Any, count: int) -> int:
    """Returns `value` as an index in `[0, count)`. A negative value counts from the end."""
    if np.ndim(value) or np.asarray(value).dtype.kind not in "iu":
        raise TypeError(f"{name} must be an integer, but got {value!r}.")
    if not -count <= value < count:
        raise IndexError(f"{name} is {value}, but there are only {count:,}, numbered from 0.")
    return int(value) % count
