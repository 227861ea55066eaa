"""Generates random bits from a key, and converts them to floats, integers and permutations.

The draws on the critical path hash a counter, which is over 10% faster there than `jax.random`.
All other draws use `jax.random` with a key from `derive_key`.
"""

import functools
import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._utils.formatting import format_leaf
from jaxreplay.types import AxisName

# 2**32 / golden ratio, whose multiples are uniformly distributed.
GOLDEN_RATIO_BITS = np.uint32(0x9E3779B9)

# One key serves several purposes, each with separate streams. Element i of stream s is a keyed
# bijective hash of `i * _STREAM_COUNT + s`, so no two streams overlap, whatever their shapes.
_STREAM_COUNT = 8
MAX_STREAM_LENGTH = 2**32 // _STREAM_COUNT
_STREAMS = {
    "step": range(2),
    "n_step": range(2, 4),
    "shuffle": range(4, 7),
    "strata": range(7, 8),
}

# With four rounds, the mean of half a batch has 25% more variance than that of a random subset.
_FEISTEL_ROUNDS = 5


def fold_in_axis_index(key: Array, axis_name: AxisName) -> Array:
    """Validates `key`, and folds in the shard's index along `axis_name`, if given."""
    if not _is_single_key(key):
        raise TypeError(
            f"key must be one PRNG key, but got {format_leaf(key)}. Create one with "
            "jax.random.key(seed); for a batch of keys, use jax.vmap."
        )
    return key if axis_name is None else jax.random.fold_in(key, lax.axis_index(axis_name))


def derive_key(key: Array, name: str) -> Array:
    """Returns a key that is independent of `key`, of its splits, and of those of other names."""
    return jax.random.fold_in(key, np.uint32(zlib.crc32(name.encode())))


def _is_single_key(key: object) -> bool:
    if not isinstance(key, Array):
        return False
    if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        return not key.shape
    return key.dtype == jnp.uint32 and key.ndim == 1


def generate_bits(key: Array, purpose: str, shape: tuple[int, ...]) -> Array:
    """Returns `[streams, *shape]` random uint32s, independent of those for any other purpose."""
    streams = _STREAMS[purpose]
    seed = jax.random.key_data(key)
    seed = seed if len(seed) == 2 else jax.random.bits(key, (2,), jnp.uint32)
    # The key salts a hash of a counter, which fuses with its use on every platform.
    size = (len(streams), math.prod(shape))
    stream, element = (lax.broadcasted_iota(jnp.uint32, size, axis) for axis in (0, 1))
    counter = (element * np.uint32(_STREAM_COUNT) + stream).reshape(len(streams), *shape)
    # The constant avoids the hash's fixed point at 0, since `key(0)` is all zeros.
    salt = seed[0] + GOLDEN_RATIO_BITS
    return hash_uint32(
        hash_uint32(hash_uint32(counter + (salt + np.uint32(streams[0]))) ^ seed[1]) + salt
    )


@functools.partial(jax.jit, inline=True, static_argnums=1)
def permute_last_axis(key: Array, shape: tuple[int, ...]) -> Array:
    """Returns int32s of `shape` with an independent random permutation along each last axis.

    The computation is elementwise, so it fuses with its consumer and needs no sort. A random
    rotation makes each element uniform. A Feistel network then decorrelates the elements: it
    arranges `[0, n)` in a near-square grid, and alternately rotates each column and each row by
    a hash of its index. The last row may be incomplete, so every round is a bijection for any n.
    """
    if shape[-1] == 1:
        return jnp.zeros(shape, jnp.int32)
    count, column_bits = np.uint32(shape[-1]), np.uint32(shape[-1].bit_length() // 2)
    width = np.uint32(1) << column_bits
    seed = generate_bits(key, "strata", (*shape[:-1], 1))[0]

    def rotate_index(index: Array, offset: Array, length: Array | np.uint32) -> Array:
        index += offset
        return lax.min(index, index - length)  # The difference wraps around if `index < length`.

    index = rotate_index(
        lax.broadcasted_iota(jnp.uint32, shape, len(shape) - 1), seed % count, count
    )
    row, column = index >> column_bits, index & (width - 1)
    for round_index in range(_FEISTEL_ROUNDS):
        seed += GOLDEN_RATIO_BITS
        if round_index % 2:
            length = jnp.minimum(count - (row << column_bits), width)
            column = rotate_index(column, (hash_uint32(seed + row) >> 16) * length >> 16, length)
        else:
            length = (count + width - 1 - column) >> column_bits
            row = rotate_index(row, (hash_uint32(seed + column) >> 16) * length >> 16, length)
    return (row << column_bits | column).astype(jnp.int32)


@functools.partial(jax.jit, inline=True)
def hash_uint32(bits: Array) -> Array:
    """Hashes uint32s bijectively, with MurmurHash3's finalizer."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def to_unit_interval(bits: Array) -> Array:
    """Maps random uint32s to float32s in [0, 1)."""
    return (bits >> 8).astype(jnp.int32).astype(jnp.float32) * np.float32(2.0**-24)


def to_bounded_integer(bits: Array, bound: Array | int) -> Array:
    """Maps `bits[0]` and `bits[1]` to integers in `[0, bound)`, or to 0 where `bound` is 0."""
    # A single uint32 would have a relative bias of up to `bound / 2**32`.
    bound = jnp.asarray(bound).astype(jnp.uint32)
    low = bits[0] * bound
    carry = low + _multiply_high(bits[1], bound) < low
    return (_multiply_high(bits[0], bound) + carry.astype(jnp.uint32)).astype(jnp.int32)


@functools.partial(jax.jit, inline=True)
def _multiply_high(x: Array, y: Array) -> Array:
    """Returns the high 32 bits of a product of uint32s; `lax.mulhi` fails in `shard_map`."""
    (x1, x0), (y1, y0) = ((z >> 16, z & 0xFFFF) for z in (x, y))
    middle = x1 * y0 + (x0 * y0 >> 16)
    return x1 * y1 + (middle >> 16) + (x0 * y1 + (middle & 0xFFFF) >> 16)
