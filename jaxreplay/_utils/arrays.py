"""Array utilities for masks, and for loops under `vmap` and `shard_map`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def expand_mask(mask: Array, like: Any) -> Array:
    """Appends axes to `mask`, so that it aligns with the leading axes of `like`."""
    return lax.expand_dims(mask, range(mask.ndim, jnp.ndim(like)))


def select_tree[T](mask: Array, if_true: T, if_false: T) -> T:
    """Like `jnp.where` for two pytrees, with `mask` over their leading axes."""
    selected: T = jax.tree.map(
        lambda x, y: jnp.where(expand_mask(mask, x), x, y), if_true, if_false
    )
    return selected


def mask_tree[T](mask: Array, tree: T) -> T:
    """Zeroes a pytree where `mask`, over its leading axes, is false."""
    return select_tree(mask, tree, jax.tree.map(lambda x: jnp.zeros((), x.dtype), tree))


def wrap_slot(slot: Array, length: Array | int) -> Array:
    """Maps slots in `[-length, length)` to `[0, length)`."""
    return lax.select(slot < 0, slot + length, slot)


def make_column_indices(shape: tuple[int, ...]) -> Array:
    """Returns int32s of `shape` that hold their index along the last axis."""
    return lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)


@jax.custom_batching.custom_vmap
def reduce_any_over_vmap(flag: Array) -> Array:
    """Returns the scalar `flag`; under `vmap`, whether it is true for any batch element.

    A loop or branch on a batched flag would select over its entire carry, and therefore copy it.
    """
    return flag


@reduce_any_over_vmap.def_vmap
def _reduce_any_batched(size: int, batched: Any, flag: Array) -> tuple[Array, bool]:
    return reduce_any_over_vmap(flag.any()), False


def broadcast_like(value: Array, like: Any) -> Array:
    """Gives `value` the shape of `like`, and its mesh axes, as a loop in `shard_map` requires."""
    return jnp.zeros_like(like, value.dtype) + value
