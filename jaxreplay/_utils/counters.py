"""Arithmetic on 64-bit counters, stored as two int32s so that they are exact without x64.

N counters are stored along a last axis of 2N: all their low halves, and then all their high halves.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._utils.arrays import make_column_indices

Increments = dict[str, Array]  # The amount to add, by counter name.


def increment_counters(
    packed: Array, names: Sequence[str], increments: Mapping[str, Array]
) -> Array:
    """Adds `[...]` `increments` to the `[..., 2N]` counters, by name."""
    low, high = jnp.split(packed, 2, axis=-1)
    amount, column = jnp.zeros_like(low), make_column_indices(low.shape)
    for name, x in increments.items():
        amount = jnp.where(column == names.index(name), x.astype(jnp.int32)[..., None], amount)
    carry = (low + amount).astype(jnp.uint32) < amount.astype(jnp.uint32)
    return jnp.concatenate([low + amount, high + carry], axis=-1)


def unpack_counters(packed: Any, names: Sequence[str]) -> dict[str, Any]:
    """Returns each counter as uint32s, `[..., 2]`, low half first."""
    return {
        name: packed[..., index :: len(names)].astype(np.uint32) for index, name in enumerate(names)
    }


def pack_counters(counts: Mapping[str, Array], names: Sequence[str]) -> Array:
    """The inverse of `unpack_counters`."""
    halves = jnp.stack([counts[name].astype(jnp.int32) for name in names], axis=-1)
    return halves.reshape(*halves.shape[:-2], -1)


def sum_exactly(count: np.ndarray) -> int:
    """Returns the total of one unpacked counter over all its leading axes."""
    low, high = count.reshape(-1, 2).sum(axis=0, dtype=np.uint64).tolist()
    return int(low + (high << 32))


def split_into_halves(total: int) -> np.ndarray:
    """Returns a number as one unpacked counter."""
    return np.array([total % 2**32, total >> 32], np.uint32)


def sum_as_float32(count: Array) -> Array:
    """Returns the total of one unpacked counter over its last leading axis, in float32."""
    low, high = jnp.unstack(count.astype(jnp.float32).sum(axis=-2), axis=-1)
    return low + high * 2.0**32
