"""Owns each environment's pointers, the table of stored steps, and the step counters.

Each environment has a ring of slots in the table. Other modules identify stored steps by an
`Address`, which only this module converts to slots. A `Chunk` describes incoming steps.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay import backend
from jaxreplay._utils import counters
from jaxreplay._utils.arrays import mask_tree, wrap_slot
from jaxreplay._utils.records import Record
from jaxreplay.backend import compute_prefix_scan, take_in_bounds
from jaxreplay.buffer.layout import LeafName
from jaxreplay.buffer.search import split_position
from jaxreplay.buffer.state import Config, State, to_host
from jaxreplay.types import Index, PyTree

# A step's mark packs its two flags in the lowest bits, and 30 bits of its episode number above.
_TERMINATED, _TRUNCATED, _FLAG_BITS = 1, 2, 2
_MARK_FIELDS = ("episode", "terminated", "truncated")

COUNTERS = (
    "steps_added",
    "steps_evicted_early",
    "steps_trimmed",
    "episodes_added",
    "episodes_broken",  # Interrupted by an `obs` that differs from the previous `next_obs`.
    "episodes_ended",  # Interrupted by `end_episodes`.
    "resets_after_truncation",
    "suspect_resets",  # Episodes that start from the `next_obs` of a truncated step.
    "suspect_filler",  # Episodes that start from the `next_obs` of a terminated step.
)


class Pointers(NamedTuple):
    """The position and size of each ring. Step and episode numbers wrap around."""

    slot: Any  # The write pointer: the next step's slot.
    number: Any  # The low 32 bits of the number of steps added to the ring.
    number_high: Any  # The high 32 bits.
    size: Any
    newest_episode: Any  # Episodes are numbered from 1.
    oldest_episode: Any
    cut_episodes: Any  # The number of oldest episodes whose first step is not stored.
    running_length: Any  # Steps in the newest episode, or its negated end bits once it has ended.

    @classmethod
    def unpack(cls, packed: Any) -> Pointers:
        return cls(*(packed[..., column] for column in range(len(cls._fields))))

    def pack(self, counts: Array) -> Array:
        """Concatenates the pointers and `counts`, so that a GPU writes them in one kernel."""
        return jnp.concatenate([*(x.astype(jnp.int32)[..., None] for x in self), counts], axis=-1)

    @property
    def num_episodes(self) -> Any:
        """The number of episodes with a stored step."""
        return (self.newest_episode - self.oldest_episode + 1) * (self.size > 0)


_NUM_POINTERS = len(Pointers._fields)


def create_fields(config: Config) -> dict[str, Any]:
    """Returns this module's fields of a new `State`."""
    return {
        "pointers_and_counts": jnp.zeros(
            (config.num_rings, _NUM_POINTERS + 2 * len(COUNTERS)), jnp.int32
        ),
        "step_table": config.table.allocate_arrays(config.capacity),
    }


def get_storage(state: State) -> dict[str, Array]:
    """Returns the arrays that grow with the capacity, by user-facing name."""
    return dict(zip(state.config.table.list_array_names(), state.step_table, strict=True))


def get_pointers(state: State, env: Array | None = None) -> Pointers:
    """Returns the pointers of `env`, by default of all environments."""
    packed = state.pointers_and_counts
    if env is None:
        return Pointers.unpack(packed)
    if state.config.num_rings == 1:
        return Pointers.unpack(lax.expand_dims(packed[0], range(env.ndim)))
    return Pointers.unpack(backend.take_in_bounds(packed, (env, slice(_NUM_POINTERS))))


def fetch_pointers(state: State) -> Pointers:
    """Returns the pointers of all environments, over all shards, in NumPy."""
    return Pointers.unpack(to_host(state.pointers_and_counts))


def with_pointers(state: State, pointers: Pointers, increments: counters.Increments) -> State:
    """Returns the state with new `pointers`, and `[E]` `increments` added to its counters."""
    return state.replace(
        pointers_and_counts=_pack_with_increments(state.pointers_and_counts, pointers, increments)
    )


def _pack_with_increments(
    packed: Array, pointers: Pointers, increments: counters.Increments
) -> Array:
    return pointers.pack(
        counters.increment_counters(packed[..., _NUM_POINTERS:], COUNTERS, increments)
    )


def get_counters(state: State) -> dict[str, Array]:
    """Returns each of `COUNTERS`, for each environment."""
    return counters.unpack_counters(state.pointers_and_counts[..., _NUM_POINTERS:], COUNTERS)


def count_episodes_between(earlier: Array, later: Array) -> Array:
    """Returns the difference of two episode numbers, modulo the 30 bits that a mark stores."""
    return (later - earlier) & (2 ** (32 - _FLAG_BITS) - 1)


class Address(Record):
    """Steps, by environment and age. All arrays broadcast to the shape of `valid`."""

    env: Array
    age: Array  # The number of newer steps in its environment.
    valid: Array
    pointers: Pointers  # The pointers of `env`.
    config: Config = dataclasses.field(metadata={"static": True})
    rows: Array | None = None  # Its packed fields, after `load_rows`.

    @property
    def slot(self) -> Array:
        """The slots, numbered across the rings; -1 where invalid."""
        length = self.config.ring_length
        ring_slot = wrap_slot(self.pointers.slot - 1 - self.age, length)
        return jnp.where(self.valid, self.env * length + ring_slot, -1)

    @property
    def index(self) -> Index:
        has_wrapped = self.age.astype(jnp.uint32) >= self.pointers.number.astype(jnp.uint32)
        number_high = self.pointers.number_high - has_wrapped.astype(jnp.int32)
        ring_id = (number_high << _count_env_bits(self.config) | self.env) & (2**30 - 1)
        return mask_tree(self.valid, Index(ring_id + 1, self.pointers.number - 1 - self.age))

    def mask_address(self, keep: Array) -> Address:
        return self.replace(valid=self.valid & keep)

    def offset_address(self, offset: Any) -> Address:
        """Returns the steps `offset` later, in any episode; invalid if not stored."""
        age = self.age - offset
        is_stored = (age >= 0) & (age < self.pointers.size)
        return self.replace(age=age, valid=self.valid & is_stored, rows=None)

    def expand_window(self, offsets: Array) -> Address:
        """Returns `offset_address` for each of `[L]` offsets, along a new last axis."""
        expanded: Address = jax.tree.map(
            lambda x: lax.expand_dims(x, [-1]), self.replace(rows=None)
        )
        return expanded.offset_address(lax.expand_dims(offsets, range(self.valid.ndim)))

    def load_rows(self, state: State) -> Address:
        """Gathers the packed rows, so that all later reads of packed fields share one gather."""
        if self.rows is not None:
            return self
        return self.replace(rows=backend.gather_rows(state.step_table[0], self.slot))

    def read(self, state: State, name: str) -> PyTree:
        """Returns a field of the table, or "episode", "terminated" or "truncated"; 0 if invalid."""
        table = self.config.table
        if name in table.specs:
            return table.read(state.step_table, self.slot, name, self.rows)
        return _decode_mark(self.read(state, "mark"))[name]


def _encode_mark(episode: Array, terminated: Array, truncated: Array) -> Array:
    flags = terminated.astype(jnp.int32) * _TERMINATED + truncated.astype(jnp.int32) * _TRUNCATED
    return episode << _FLAG_BITS | flags


def _decode_mark(mark: Array) -> dict[str, Array]:
    return {
        "episode": lax.shift_right_logical(mark, np.int32(_FLAG_BITS)),
        "terminated": mark & _TERMINATED != 0,
        "truncated": mark & _TRUNCATED != 0,
    }


def _count_env_bits(config: Config) -> int:
    return (config.num_rings - 1).bit_length()


def locate_by_age(state: State, env: Array, age: Array) -> Address:
    """Returns the steps of `age` in `env`; invalid where no such step is stored."""
    return locate_in_ring(state, env, get_pointers(state, env), age)


def locate_in_ring(state: State, env: Array, pointers: Pointers, age: Array) -> Address:
    """Like `locate_by_age`, but with `pointers` that may differ from the state's."""
    return Address(env, age, (age >= 0) & (age < pointers.size), pointers, state.config)


def get_newest_address(state: State, env: Array | None = None) -> Address:
    """Returns the newest step of `env`, by default of all environments."""
    env_indices = lax.iota(jnp.int32, state.config.num_rings) if env is None else env
    return locate_in_ring(state, env_indices, get_pointers(state, env), jnp.zeros_like(env_indices))


def locate_by_slot(state: State, slot: Array) -> Address:
    """Returns the steps in `slot`; invalid where a slot is empty."""
    length = state.config.ring_length
    env = lax.div(slot, np.int32(length))
    pointers = get_pointers(state, env)
    return locate_in_ring(
        state, env, pointers, wrap_slot(pointers.slot - 1 - (slot - env * length), length)
    )


def get_occupancy(state: State) -> Array:
    """Returns which of all `[capacity]` slots hold a step."""
    length = state.config.ring_length
    pointers = Pointers(*(x[:, None] for x in get_pointers(state)))
    return (
        wrap_slot(pointers.slot - 1 - lax.iota(jnp.int32, length)[None], length) < pointers.size
    ).ravel()


def compute_slot_ranges(state: State, age: Array | int, count: Array) -> tuple[Array, Array]:
    """Returns the `[2E]` starts and stops of the slots that a run of steps occupies in each ring.

    Each run has `count` steps, the newest of which has `age`. A run may wrap around its ring, so it
    has two ranges.
    """
    length, last = state.config.ring_length, get_newest_address(state)
    base = last.env * length
    start = jnp.where(count > 0, last.offset_address(1 - age - count).slot, base)
    stop = jnp.minimum(start + count, base + length)
    return jnp.concatenate([start, base]), jnp.concatenate([stop, base + start + count - stop])


def locate_by_position(state: State, position: Array) -> Address:
    """Returns steps by their position: by environment, oldest first."""
    env, rank = split_position(get_pointers(state).size, jnp.maximum(position, 0))
    pointers = get_pointers(state, env)
    return locate_in_ring(state, env, pointers, pointers.size - 1 - rank).mask_address(
        position >= 0
    )


def locate_by_index(state: State, index: Index) -> Address:
    """Returns the steps at `index`; invalid where a step was evicted."""
    config = state.config
    ring_id, number = (x.astype(jnp.int32) for x in (validate_index_type(index).ring, index.number))
    env = jnp.minimum((ring_id - 1) & (2 ** _count_env_bits(config) - 1), config.num_rings - 1)
    pointers = get_pointers(state, env)
    address = locate_in_ring(state, env, pointers, pointers.number - 1 - number)
    return address.mask_address(address.index.ring == ring_id)


def validate_index_type(index: Index) -> Index:
    if not isinstance(index, Index):
        raise TypeError(
            f"index must be a jaxreplay.Index, but got {type(index).__name__}. Pass batch.index, "
            "or convert positions to an index with index_at."
        )
    return index


def advance_pointers(pointers: Pointers, count: Array, length: int) -> Pointers:
    """Returns the pointers after `count` more steps, if each overwrites at most one."""
    number = pointers.number + count
    return pointers._replace(
        slot=lax.rem(pointers.slot + count, np.int32(length)),
        number=number,
        number_high=pointers.number_high + ((pointers.number < 0) & (number >= 0)),
        size=jnp.minimum(pointers.size + count, length),
    )


def compact_unmasked(tree: PyTree, mask: Array) -> PyTree:
    """Moves each environment's unmasked steps to the front, in order."""
    time, column = (lax.broadcasted_iota(jnp.int32, mask.shape, axis) for axis in (0, 1))
    kept_count = jnp.cumsum(mask, axis=0, dtype=jnp.int32)
    target = jnp.where(mask, kept_count - 1, kept_count[-1:] + time - kept_count)
    source = jnp.zeros_like(target).at[target, column].set(time, unique_indices=True)
    return jax.tree.map(lambda x: take_in_bounds(x, (source, column)), tree)


class Chunk(Record):
    """Marks the entries of `[T, E]` arrays that hold steps: the first `count` of each column."""

    only_env: Array | None  # [1] the target environment, or `None` for all.
    unmasked_count: Array | None  # [E] steps in each column, or `None` if none is masked.
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_mask(
        cls, shape: tuple[int, int], mask: Array | None, env: Array | None, ring_count: int
    ) -> Chunk:
        """Counts the steps that `add`'s `mask` and `env` select. An unknown `env` selects none."""
        count = None if mask is None else mask.sum(axis=0, dtype=jnp.int32)
        if env is not None:
            exists = ((env >= 0) & (env < ring_count))[None]
            count = jnp.where(exists, jnp.int32(shape[0]) if count is None else count, 0)
            env = jnp.where(exists, env, 0).astype(jnp.int32)
        return cls(env, count, shape)

    @property
    def env(self) -> Array:
        """`[E]` each column's environment."""
        return lax.iota(jnp.int32, self.shape[1]) if self.only_env is None else self.only_env

    @property
    def count(self) -> Array:
        if self.unmasked_count is None:
            return jnp.full(self.shape[1], self.shape[0], jnp.int32)
        return self.unmasked_count

    @property
    def time(self) -> Array:
        """`[T, E]` each entry's position along T."""
        return lax.broadcasted_iota(jnp.int32, self.shape, 0)

    @property
    def is_step(self) -> Array:
        if self.unmasked_count is None:
            return jnp.ones(self.shape, bool)
        return self.time < self.unmasked_count[None]

    def sum_over_steps(self, values: Array) -> Array:
        """Sums over each environment's steps."""
        values = values if self.unmasked_count is None else values * self.is_step
        return values.sum(axis=0, dtype=jnp.int32)

    def compute_running_sum(self, flags: Array) -> Array:
        counts = flags.astype(jnp.int32)
        return counts if self.shape[0] == 1 else compute_prefix_scan(counts, how="sum")

    def compute_running_max(self, values: Array) -> Array:
        return values if self.shape[0] == 1 else compute_prefix_scan(values, how="max")

    def shift_to_previous(self, values: Array, first: Array) -> Array:
        """Returns each step's previous value, which is `[E]` `first` for the first step."""
        return first[None] if self.shape[0] == 1 else jnp.concatenate([first[None], values[:-1]])

    def take_at_time(self, values: Array, time: Array) -> Array:
        """Returns the values at `[..., E]` times, which are clipped to the chunk."""
        if self.shape[0] == 1:
            return jnp.broadcast_to(values[0], time.shape + values.shape[2:])
        column = lax.broadcasted_iota(jnp.int32, time.shape, time.ndim - 1)
        return take_in_bounds(values, (jnp.clip(time, 0, self.shape[0] - 1), column))

    def select_last(self, values: Array, default: Array) -> Array:
        """Returns each environment's value for its last step, or `default` if it has none."""
        if self.unmasked_count is None:
            return values[-1]
        return jnp.where(
            self.unmasked_count > 0, self.take_at_time(values, self.unmasked_count - 1), default
        )

    def to_slots(self, position: Array, keep: Array, length: int) -> Array:
        """Wraps positions into rings of `length` slots, numbered across the rings.

        The result is -1 where an entry is masked or `keep` is false.
        """
        slot = self.env[None] * length + lax.rem(position, np.int32(length))
        return jnp.where(keep if self.unmasked_count is None else keep & self.is_step, slot, -1)


class StepWrite(NamedTuple):
    """A planned write to the step table and the pointers."""

    table: list[list[tuple[Array, Array]]]  # For each array, pairs of slots and values.
    pointers: Array  # The packed pointers and counters of the environments that receive steps.
    env: Array | None  # [1] the target environment, or `None` for all.


def plan_write(
    state: State,
    chunk: Chunk,
    last: Address,
    after: Pointers,
    fields: Mapping[str, PyTree],
    increments: counters.Increments,
    interrupts_last: Array | None = None,
) -> tuple[Array, StepWrite]:
    """Returns the `[T, E]` slots of incoming steps (-1 if not retained), and the planned write.

    Args:
      state: The buffer before the steps.
      chunk: The incoming steps' shape and mask.
      last: `[E]` the newest stored steps, after `load_rows`.
      after: `[E]` the pointers after the steps.
      fields: `[T, E]` the steps, by the names that `Address.read` takes.
      increments: `[E]` the counter increments.
      interrupts_last: `[E]` where the newest stored step is to be flagged as truncated.
    """
    config = state.config
    is_retained = chunk.count[None] - chunk.time <= after.size[None]
    slot = chunk.to_slots(last.pointers.slot[None] + chunk.time, is_retained, config.ring_length)
    table = [[(slot.ravel(), x)] for x in _pack_fields(config, fields, slot.size)]
    if interrupts_last is not None:
        assert last.rows is not None
        interrupted_slot = last.mask_address(interrupts_last & (chunk.count < after.size)).slot
        is_mark = np.arange(last.rows.shape[1])[None] == 0
        table[0].append((interrupted_slot, last.rows | np.int32(is_mark * _TRUNCATED)))
    before = state.pointers_and_counts
    before = before if chunk.only_env is None else backend.take_in_bounds(before, chunk.only_env)
    return slot, StepWrite(table, _pack_with_increments(before, after, increments), chunk.only_env)


def _pack_fields(config: Config, fields: Mapping[str, PyTree], count: int) -> tuple[Array, ...]:
    if not config.holds_items:
        fields = {**fields, "mark": _encode_mark(*(fields[name] for name in _MARK_FIELDS))}
    return config.table.pack(fields, count)


def apply_write(state: State, plan: StepWrite) -> State:
    """Applies the result of `plan_write`."""
    packed = plan.pointers
    if plan.env is not None:
        packed = backend.scatter_rows(state.pointers_and_counts, (plan.env, packed))
    pairs = zip(state.step_table, plan.table, strict=True)
    table = tuple(backend.scatter_rows(x, *writes) if x.size else x for x, writes in pairs)
    return state.replace(step_table=table, pointers_and_counts=packed)


def copy_spans(
    target: State,
    source: State,
    source_rows: Array | None,
    spans: Array,
    length: int,
    transform_leaves: Callable[[dict[LeafName, Array], Array], dict[LeafName, Array]],
) -> State:
    """Applies `backend.copy_spans` to the step table.

    If the table layouts differ, `source_rows` comes from `repack_rows`. `transform_leaves` receives
    the packed leaves and the row of `spans` for one span, and returns the leaves to replace.
    """
    config = target.config

    def transform_rows(rows: Array, span: Array) -> Array:
        leaves = _unpack_rows(config, rows)
        new_leaves = transform_leaves(leaves, span)
        if not config.holds_items:
            new_leaves["mark", 0] = _encode_mark(
                *((leaves | new_leaves)[name, 0] for name in _MARK_FIELDS)
            )
        return config.table.overwrite_rows(rows, new_leaves)

    (rows, old_rows), *wide = zip(target.step_table, source.step_table, strict=True)
    old_rows = old_rows if source_rows is None else source_rows
    rows = backend.copy_spans(rows, old_rows, spans, length=length, change=transform_rows)
    wide_arrays = (backend.copy_spans(*pair, spans, length=length) for pair in wide)
    return target.replace(step_table=(rows, *wide_arrays))


def repack_rows(config: Config, state: State, extra_leaves: Mapping[LeafName, Array]) -> Array:
    """Returns the state's packed rows in the layout of `config`, including `extra_leaves`."""
    return _pack_rows(config, get_packed_leaves(state) | dict(extra_leaves), state.config.capacity)


def with_counters(state: State, pointers: Pointers, counts: Mapping[str, Array]) -> State:
    """Returns the state with its pointers and counters replaced."""
    return state.replace(
        pointers_and_counts=pointers.pack(counters.pack_counters(counts, COUNTERS))
    )


def overwrite_field(state: State, slot: Array, name: str, leaves: list[Array | None]) -> State:
    """Replaces the leaves of a field at `[B]` distinct slots. Negative slots are skipped."""
    return state.replace(
        step_table=state.config.table.update_field(state.step_table, slot, name, leaves)
    )


def mark_truncated(state: State, slot: Array) -> State:
    """Flags the unended steps in `[B]` slots as truncated. Negative slots are skipped."""
    flag: list[Array | None] = [jnp.full_like(slot, _TRUNCATED)]
    table = state.config.table.update_field(state.step_table, slot, "mark", flag, "add")
    return state.replace(step_table=table)


def get_packed_leaves(state: State) -> dict[LeafName, Array]:
    """Returns the packed leaves of all slots, by field name and leaf index."""
    return _unpack_rows(state.config, state.step_table[0])


def _unpack_rows(config: Config, rows: Array) -> dict[LeafName, Array]:
    leaves = config.table.unpack_rows(rows)
    if ("mark", 0) in leaves:
        leaves |= {(name, 0): x for name, x in _decode_mark(leaves.pop(("mark", 0))).items()}
    return leaves


def get_wide_leaves(state: State) -> dict[Any, Array]:
    """Returns the leaves that are not packed, as stored: `[slots, size]`."""
    return dict(zip(state.config.table.list_wide_names(), state.step_table[1:], strict=True))


def restore_fields(
    config: Config, leaves: Mapping[Any, Array], pointers: Pointers, counts: Mapping[str, Array]
) -> dict[str, Any]:
    """Returns this module's `State` fields from `get_packed_leaves`, without the wide leaves."""
    table = (_pack_rows(config, leaves, config.capacity),)
    return {
        "pointers_and_counts": pointers.pack(counters.pack_counters(counts, COUNTERS)),
        "step_table": table,
    }


def _pack_rows(config: Config, leaves: Mapping[LeafName, Array], count: int) -> Array:
    if not config.holds_items:
        leaves = {**leaves, ("mark", 0): _encode_mark(*(leaves[name, 0] for name in _MARK_FIELDS))}
    return config.table.pack_rows(leaves, count)


def with_wide_leaves(state: State, leaves: Mapping[Any, Array]) -> State:
    wide = (leaves[name] for name in state.config.table.list_wide_names())
    return state.replace(step_table=(state.step_table[0], *wide))
