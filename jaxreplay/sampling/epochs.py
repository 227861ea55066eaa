"""Iterates over every stored step once, in shuffled minibatches."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreplay import backend
from jaxreplay._utils import arguments, randomness
from jaxreplay._utils.arrays import broadcast_like, make_column_indices, wrap_slot
from jaxreplay.buffer import steps
from jaxreplay.buffer.state import State, validate_single_buffer
from jaxreplay.inputs import casting
from jaxreplay.inputs.dispatch import make_jit_decorator
from jaxreplay.sampling import rules
from jaxreplay.sampling.indices import size
from jaxreplay.types import AxisName, Index

_SHUFFLE_ROUNDS = 64


def num_minibatches(state: State, batch_size: int) -> Array:
    """Returns the number of minibatches in an epoch, as an int32 scalar.

    Examples:
      >>> int(replay.num_minibatches(state, 2))
      3
    """
    batch_size = arguments.validate_integer("batch_size", batch_size)
    rules.validate_batch_size((batch_size,))
    return -(-size(state) // batch_size)


def epoch_index(
    state: State, key: Array, batch_size: int, minibatch: ArrayLike, *, axis_name: AxisName = None
) -> Index:
    """Returns the index of one minibatch of an epoch, to pass to `get` or `get_items`.

    With the same `key` and no `add` in between, minibatches 0 to `num_minibatches - 1` contain
    every stored step exactly once. Rows past the end are invalid. The cost is independent of the
    buffer's size.

    Args:
      state: A buffer.
      key: A PRNG key, which determines the epoch's order.
      batch_size: The number of rows in a minibatch.
      minibatch: Its number, which may be traced. An array of numbers gives `[..., batch_size]`.
      axis_name: The mesh axis of a sharded buffer. Each shard shuffles its local steps.

    Examples:
      >>> batch = replay.get(state, replay.epoch_index(state, key, 2, np.arange(3)))
      >>> sorted(batch.reward[batch.valid].tolist()), batch.valid[2].tolist()
      ([1.0, 2.0, 3.0, 4.0, 5.0], [True, False])
    """
    batch_size = arguments.validate_integer("batch_size", batch_size)
    return _compute_epoch_index(
        state, key, casting.cast_offsets("minibatch", minibatch), batch_size, axis_name
    )


@make_jit_decorator(3, 4)
def _compute_epoch_index(
    state: State, key: Array, minibatch: Array, batch_size: int, axis_name: AxisName
) -> Index:
    validate_single_buffer(state)
    count, shape = size(state), (*minibatch.shape, batch_size)
    rules.validate_batch_size(shape)
    minibatch = jnp.clip(minibatch, -1, num_minibatches(state, batch_size))[..., None]
    rank = minibatch * batch_size + make_column_indices(shape)
    position = _permute_ranks(randomness.fold_in_axis_index(key, axis_name), rank, count)
    return steps.locate_by_position(
        state, jnp.where((rank >= 0) & (rank < count), position, -1)
    ).index


def _permute_ranks(key: Array, rank: Array, count: Array) -> Array:
    """Applies a random permutation of `[0, count)` to `rank`, without materialising it.

    This is the swap-or-not shuffle, which accepts a traced `count`. Each round pairs the integers
    around a random pivot, and a hash of each pair determines whether the two are swapped.
    """

    def swap_pairs(rank: Array, round_inputs: tuple[Array, Array]) -> tuple[Array, None]:
        pivot, salt = round_inputs
        partner = wrap_slot(pivot - rank, count)
        pair_hash = randomness.hash_uint32(jnp.maximum(rank, partner).astype(jnp.uint32) ^ salt)
        return jnp.where(pair_hash >> 31, partner, rank), None

    bits = randomness.generate_bits(key, "shuffle", (_SHUFFLE_ROUNDS,))
    pivots = randomness.to_bounded_integer(bits, count)
    start = rank + broadcast_like(jnp.int32(0), pivots[0])
    permuted: Array = backend.run_short_loop(swap_pairs, start, (pivots, bits[2]))[0]
    return permuted
