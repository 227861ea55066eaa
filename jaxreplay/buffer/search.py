"""Binary searches over arrays of integers."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay import backend
from jaxreplay._utils.arrays import broadcast_like


def find_first_true(
    predicate: Callable[[Array], Array], low: Array, high: Array, width: int
) -> Array:
    """Returns the first integer in `[low, high)` that satisfies `predicate`, or else `high`.

    Args:
      predicate: Monotonic: false up to some integer, and true from then on. It is evaluated only
        within the range, or at `low` if the range is empty.
      low: The inclusive start of each range.
      high: The exclusive end of each range.
      width: A static upper bound on `high - low`.
    """

    @functools.partial(jax.jit, inline=True)
    def bisect_range(start: Array, stride: Array) -> tuple[Array, None]:
        probe = start + stride - 1
        is_in_range = probe < high
        is_too_low = is_in_range & ~predicate(jnp.where(is_in_range, probe, low))
        return jnp.where(is_too_low, probe + 1, start), None

    strides = jnp.array([1 << bit for bit in reversed(range(width.bit_length()))], jnp.int32)
    start = broadcast_like(low, bisect_range.eval_shape(low, jnp.int32(1))[0])
    result: Array = backend.run_short_loop(bisect_range, start, strides)[0]
    return result


def split_position(counts: Array, position: Array) -> tuple[Array, Array]:
    """Returns each position's group and its rank in that group, given `[E]` group sizes.

    A position past the end gets a rank past the end of the last group.
    """
    if len(counts) == 1:
        return jnp.zeros_like(position), position
    return backend.call_with_fast_path(
        _search_groups, _divide_by_group_size, (counts == counts[0]).all(), counts, position
    )


@functools.partial(jax.jit, inline=True)
def _search_groups(counts: Array, position: Array) -> tuple[Array, Array]:
    ends, first = backend.compute_prefix_scan(counts, how="sum"), jnp.zeros_like(position)
    last = len(counts) - 1
    group = find_first_true(
        lambda x: backend.take_in_bounds(ends, x) > position, first, first + last, last
    )
    return group, position - backend.take_in_bounds(ends - counts, group)


def _divide_by_group_size(counts: Array, position: Array) -> tuple[Array, Array]:
    group = jnp.minimum(lax.div(position, jnp.maximum(counts[0], 1)), len(counts) - 1)
    return group, position - group * counts[0]
