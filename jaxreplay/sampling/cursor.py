"""Reads a buffer as a queue: each stored step once, oldest first."""

import jax.numpy as jnp
from jax import Array

from jaxreplay import backend
from jaxreplay._utils.records import Record
from jaxreplay.buffer import steps
from jaxreplay.buffer.state import State, validate_single_buffer, validate_state
from jaxreplay.inputs.dispatch import make_jit_decorator
from jaxreplay.sampling import rules, sequences
from jaxreplay.sampling.sequences import SequenceOptions
from jaxreplay.types import Sequences


class Cursor(Record):
    """A read position in each environment. A buffer may have any number of cursors.

    Attributes:
      position: `[E]`, opaque.
      missed: `[E]` the number of unread steps that the last read skipped, since they were evicted.
    """

    position: Array
    missed: Array

    @classmethod
    def at_oldest(cls, state: State) -> Cursor:
        """Returns a cursor that has read none of the stored steps."""
        validate_state(state)
        return _make_oldest_cursor(state)

    def unread(self, state: State) -> Array:
        """Returns the `[E]` numbers of stored steps that have not been read."""
        validate_state(state)
        return _count_unread_steps(state, self)[0]


@make_jit_decorator()
def _make_oldest_cursor(state: State) -> Cursor:
    ring = steps.get_pointers(state)
    return Cursor(ring.number - ring.size, jnp.zeros_like(ring.size))


@make_jit_decorator()
def _count_unread_steps(state: State, cursor: Cursor) -> tuple[Array, Array]:
    """Returns the `[E]` numbers of unread steps that are stored, and that were evicted."""
    ring = steps.get_pointers(state)
    if cursor.position.shape != ring.size.shape:
        raise ValueError(
            f"cursor has shape {cursor.position.shape}, but this buffer has "
            f"{ring.size.shape[-1]} environments. Create one with Cursor.at_oldest(state)."
        )
    lag = (ring.number - cursor.position).astype(jnp.uint32)
    unread = jnp.minimum(lag, ring.size.astype(jnp.uint32))
    missed = jnp.minimum(lag - unread, jnp.uint32(2**31 - 1))
    return unread.astype(jnp.int32), missed.astype(jnp.int32)


def read_next(
    state: State,
    cursor: Cursor,
    length: int,
    *,
    burn_in: int = 0,
    cross_episodes: bool = False,
    full: bool = False,
) -> tuple[Sequences, Cursor]:
    """Returns each environment's oldest unread steps, `[E, L]`, and the cursor after them.

    The buffer is not changed, so the steps can still be sampled. A row is invalid if its
    environment has no unread steps. Probabilities and weights are as in `get`.

    Args:
      state: A buffer, of transitions or of plain items.
      cursor: From `Cursor.at_oldest`, or from the last call.
      length: The maximum number of steps to read from each environment.
      burn_in: The number of earlier steps to prepend, masked if they are not stored.
      cross_episodes: Whether a row continues past the end of an episode.
      full: Whether a row is invalid until its environment has `length` unread steps.

    Examples:
      >>> first, cursor = replay.read_next(state, replay.Cursor.at_oldest(state), 4)
      >>> second, cursor = replay.read_next(state, cursor, 4)
      >>> first.steps.reward.tolist(), second.steps.reward.tolist()
      ([[1.0, 2.0, 3.0, 0.0]], [[4.0, 5.0, 0.0, 0.0]])
    """
    if not isinstance(cursor, Cursor):
        raise TypeError(
            f"cursor must be a jaxreplay.Cursor, but got {type(cursor).__name__}. Start from "
            "Cursor.at_oldest(state)."
        )
    options = sequences.validate_sequence_options(length, burn_in, cross_episodes, full)
    return _read_next(state, cursor, options)


@make_jit_decorator(2)
def _read_next(state: State, cursor: Cursor, options: SequenceOptions) -> tuple[Sequences, Cursor]:
    validate_single_buffer(state)
    if options.full and not (options.cross_episodes or state.config.holds_items):
        raise ValueError(
            "With full=True, the cursor would never advance past an episode shorter than length. "
            "Pass cross_episodes=True as well."
        )
    sequences.validate_ring_length(state, options)

    @backend.with_read_barrier
    def read_and_advance(state: State, cursor: Cursor) -> tuple[Sequences, Cursor]:
        newest = steps.get_newest_address(state)
        unread, missed = _count_unread_steps(state, cursor)
        first = newest.offset_address(1 - unread).mask_address(
            unread >= (options.length if options.full else 1)
        )
        rows = sequences.read_sequences(state, *rules.resolve_index(state, first.index), options)
        position = newest.pointers.number - unread + rows.loss_mask.sum(axis=-1, dtype=jnp.int32)
        return rows, Cursor(position, missed)

    return read_and_advance(state, cursor)
