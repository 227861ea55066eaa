"""Owns the observation rings: slot allocation, slot sharing, comparison and encoding.

A step's `obs` and `next_obs` occupy adjacent slots of its environment's ring. The `obs` shares the
slot of the previous `next_obs` if the episode continues and the two are identical, so a step
allocates one or two slots.

Each step stores a *location*, a short int32 vector that only this module interprets. It holds the
slot of the `obs`, and one bit for this step and each earlier step of its frame stack, which is set
if that step allocated two slots. The newest step's location is also the ring's write pointer.

A *position* is an unwrapped slot, which increases from a ring's oldest observation to its newest.
Consecutive steps of one episode occupy one *run* of positions, from the oldest frame of the first
step's stack to the last step's `next_obs`. `resize` and `merge` copy a run unchanged, and shift its
steps' locations by the same offset.

With `config.external_obs` the host stores the rings, and copies the slots that this module
computes. The state then holds only each environment's newest `next_obs`, for comparison.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay import backend
from jaxreplay._utils.arrays import make_column_indices, wrap_slot
from jaxreplay._utils.records import Record
from jaxreplay.buffer.layout import Leaf, from_stored_dtype, to_stored_dtype
from jaxreplay.buffer.state import Config, State
from jaxreplay.buffer.steps import Chunk
from jaxreplay.types import PyTree, Transition

# XLA may compute one expression twice with different rounding, so an episode continues if floats
# are within these tolerances. The absolute tolerance scales with the leaf's largest magnitude, to
# distinguish tiny observations. The scale is at most 1, so one large feature cannot mask others.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 2.0**-22, 4e-6


class Slots(Record):
    """The result of `read_observations` for external observations: rows, or -1 for zeros."""

    slot: Any


def get_ring_length(config: Config) -> int:
    """Returns the number of slots in each environment's ring."""
    extra_slots = math.ceil(config.ring_length / config.min_mean_episode_length)
    return config.ring_length + extra_slots + max(_get_max_stack_span(config), config.num_frames)


def _get_max_stack_span(config: Config) -> int:
    """Returns the maximum distance in slots between a stack's oldest and newest frames."""
    return 2 * (config.num_frames - 1)


def can_overflow(config: Config) -> bool:
    """Returns whether a full ring of steps can exceed the observation ring's capacity."""
    # After `resize` or `merge`, a ring may hold the earlier frames of several partial episodes.
    return config.num_frames > 1 or get_ring_length(config) < 2 * config.ring_length


def compute_max_evictions(config: Config, num_added: int) -> int:
    """Returns the maximum number of steps that adding `num_added` steps can evict."""
    # A step allocates at most two slots. Each eviction frees at least one, unless the frame is
    # still in a later step's stack.
    return min(config.ring_length, 2 * num_added + config.num_frames - 1)


def create_fields(config: Config) -> dict[str, Any]:
    """Returns this module's fields of a new `State`."""
    rows = (config.num_rings,) if config.external_obs else ()
    return restore_fields(
        [jnp.zeros(rows + x.shape[len(rows) :], x.dtype) for x in get_ring_shapes(config)]
    )


def get_ring_shapes(config: Config) -> list[jax.ShapeDtypeStruct]:
    """Returns the `[slots, width]` shape and dtype of each bundle's rings, even if external."""
    count = config.num_rings * get_ring_length(config)
    return [
        jax.eval_shape(encode_rows, jax.ShapeDtypeStruct((count, x.leaf.size), x.leaf.dtype))
        for x in config.obs_bundles
    ]


def without_rings(state: State, newest: Sequence[Array] | None = None) -> State:
    """Returns the state with external observations, given each ring's `[E, width]` newest row."""
    config = dataclasses.replace(state.config, external_obs=True)
    return state.replace(
        config=config, **(create_fields(config) if newest is None else restore_fields(newest))
    )


def with_rings(state: State, rings: Sequence[Any]) -> State:
    """The inverse of `without_rings`, given the external `rings`."""
    config = dataclasses.replace(state.config, external_obs=False)
    return state.replace(config=config, **restore_fields(rings))


def restore_fields(rings: Sequence[Array]) -> dict[str, Any]:
    """Returns this module's `State` fields from the arrays of `get_storage`."""
    return {"obs_rings": tuple(rings)}


def get_storage(state: State) -> dict[str, Array]:
    """Returns the arrays that grow with the capacity, by user-facing name."""
    names = (f"obs{x.leaf.path}" for x in state.config.obs_bundles)
    return dict(zip(names, state.obs_rings, strict=True))


def encode_rows(x: Any) -> Any:
    """Returns `[..., size]` values as they are stored, from a JAX or a NumPy array.

    Bools are bit-packed: of n bytes, byte i holds elements i, n + i, 2n + i and so on, so that
    packing and unpacking are vectorized.
    """
    if x.dtype != bool:
        return to_stored_dtype(x)
    width = -(-x.shape[-1] // 8)
    pad = np.pad if isinstance(x, np.ndarray) else jnp.pad
    x = pad(x.astype(np.uint8), [(0, 0)] * (x.ndim - 1) + [(0, 8 * width - x.shape[-1])])
    return sum(x[..., bit * width : (bit + 1) * width] << bit for bit in range(8))


def _decode_rows(stored: Any, leaf: Leaf) -> Any:
    if leaf.dtype != bool:
        return from_stored_dtype(stored, leaf)
    planes = (_unpack_bits if isinstance(stored, np.ndarray) else _unpack_bits_in_kernel)(stored)
    return planes.reshape(*stored.shape[:-1], 8 * stored.shape[-1])[..., : leaf.size]


def _unpack_bits(stored: Any) -> Any:
    bit = np.uint8(1 << np.arange(8)).reshape((1,) * (stored.ndim - 1) + (8, 1))
    return stored[..., None, :] & bit != 0


_unpack_bits_in_kernel = backend.with_cpu_kernel(_unpack_bits)


def encode_observations(config: Config, obs: PyTree, leading: tuple[int, ...]) -> list[Array]:
    """Returns the bundles of observations as they are stored: `[*leading, width]`."""
    pairs = zip(config.obs.leaves, jax.tree.leaves(obs), strict=True)
    flat = [x.reshape(*leading, leaf.size) for leaf, x in pairs]
    return [
        encode_rows(x.join([flat[leaf_index] for leaf_index in x.leaf_indices]))
        for x in config.obs_bundles
    ]


def decode_observations(config: Config, rows: Sequence[Any]) -> PyTree:
    """Returns observations from each bundle's `[..., width]` stored rows, in JAX or in NumPy."""
    flat: dict[int, Any] = {}
    for x, bundle in zip(rows, config.obs_bundles, strict=True):
        flat.update(
            zip(bundle.leaf_indices, bundle.split(_decode_rows(x, bundle.leaf)), strict=True)
        )
    return config.obs.structure.unflatten(
        flat[leaf_index].reshape(flat[leaf_index].shape[:-1] + leaf.shape)
        for leaf_index, leaf in enumerate(config.obs.leaves)
    )


def read_observations(
    state: State,
    env: Array,
    location: Array,
    valid: Array,
    episode_step: Array | None = None,
    is_next_obs: bool = False,
) -> PyTree:
    """Returns the steps' `obs`, or their `next_obs` if `is_next_obs`; zeros where invalid.

    If `episode_step` is given and the buffer has `frame_stack`, returns frame stacks.
    """
    config, position = state.config, location[..., 0] + is_next_obs
    if episode_step is not None and config.frame_stack:
        # Each frame is the `obs` of the step `lag` earlier. A lag of -1 is the `next_obs`.
        lag = (
            config.frame_stack
            - 1
            - is_next_obs
            - make_column_indices((*valid.shape, config.frame_stack))
        )
        env, valid, episode_step = (x[..., None] for x in (env, valid, episode_step))
        valid &= (lag <= episode_step) | (config.stack_padding == "repeat")
        position = locate_frame(location[..., None, :], jnp.minimum(lag, episode_step))
    slot = _locate_slot(config, env, position, valid)
    if config.external_obs:
        return Slots(slot)
    slot = backend.materialize_on_accelerator(slot)
    return decode_observations(
        config, [backend.gather_rows(ring, slot) for ring in state.obs_rings]
    )


def _locate_slot(config: Config, env: Array, position: Array, valid: Array) -> Array:
    """Returns the slots of positions in `[-length, 2 * length)`; -1 where invalid."""
    length = get_ring_length(config)
    ring_slot = wrap_slot(jnp.where(position < length, position, position - length), length)
    return jnp.where(valid, env * length + ring_slot, -1)


def locate_frame(location: Array, lag: Array) -> Array:
    """Returns the position of the `obs` of the step `lag` earlier, which may be negative."""
    position = location[..., 0] - lag
    for column in range(1, location.shape[-1]):
        count = jnp.clip(lag - 32 * (column - 1), 0, 32)
        # In XLA, a shift by the full bit width gives 0.
        position -= lax.population_count(location[..., column] & ~(jnp.int32(-1) << count))
    return position


class Comparison(NamedTuple):
    """`[T, E]` results of comparing each incoming `obs` with the two adjacent observations."""

    is_identical: Array  # It equals the previous step's `next_obs` bit for bit.
    is_close: Array  # It equals the previous step's `next_obs` up to rounding.
    is_stationary: Array  # It equals the same step's `next_obs` bit for bit.


class EncodedChunk(NamedTuple):
    """The observations of `[T, E]` incoming steps, one array for each bundle, as stored."""

    obs: list[Array]
    next_obs: list[Array]
    later_steps: Comparison | None  # Of the `[T - 1, E]` steps after the first, if there are any.


def encode_chunk(config: Config, transition: Transition, shape: tuple[int, int]) -> EncodedChunk:
    """Encodes incoming observations, and compares those that are adjacent within the chunk.

    These comparisons read the entire chunk. Excluding them keeps the write plan's kernel small.
    """
    obs, next_obs = (
        encode_observations(config, x, shape) for x in (transition.obs, transition.next_obs)
    )
    if shape[0] == 1:
        return EncodedChunk(obs, next_obs, None)
    previous, later = [x[:-1] for x in next_obs], ([x[1:] for x in obs], [x[1:] for x in next_obs])
    return EncodedChunk(
        obs, next_obs, _compare_observations(config, previous, *later, (shape[0] - 1, shape[1]))
    )


def compare_with_stored(
    state: State, env: Array, last_location: Array, obs: Sequence[Array], next_obs: Sequence[Array]
) -> Comparison:
    """Compares the `[1, E]` first steps of a chunk, whose previous steps are stored.

    Args:
      state: A buffer.
      env: `[E]` the target environments.
      last_location: `[E]` the locations of their newest steps.
      obs: `[T, E]` from `encode_chunk`.
      next_obs: `[T, E]` from `encode_chunk`.
    """
    row = env
    if not state.config.external_obs:
        row = _locate_slot(state.config, env, last_location[..., 0] + 1, jnp.ones(env.shape, bool))
    stored = [backend.gather_rows(ring, row, skips=False)[None] for ring in state.obs_rings]
    first = [x[:1] for x in obs], [x[:1] for x in next_obs]
    return _compare_observations(state.config, stored, *first, (1, len(env)))


def compare_chunk(
    state: State, env: Array, last_location: Array, chunk: EncodedChunk
) -> Comparison:
    """Returns `compare_with_stored`, followed by the comparisons of the chunk's later steps."""
    first = compare_with_stored(state, env, last_location, chunk.obs, chunk.next_obs)
    if chunk.later_steps is None:
        return first
    return Comparison(*map(jnp.concatenate, zip(first, chunk.later_steps, strict=True)))


def _compare_observations(
    config: Config,
    previous_next_obs: Sequence[Array],
    obs: Sequence[Array],
    next_obs: Sequence[Array],
    shape: tuple[int, int],
) -> Comparison:
    result = Comparison(*[jnp.ones(shape, bool)] * 3)
    for bundle, x, y, z in zip(config.obs_bundles, previous_next_obs, obs, next_obs, strict=True):
        if not (leaf := bundle.leaf).size:
            continue
        if jnp.issubdtype(leaf.dtype, jnp.inexact):
            parts = (_decode_rows(part, leaf) for part in (x, y, z))
            if is_joined := len(bundle.leaf_indices) > 1:  # Each member has a separate tolerance.
                parts = (bundle.split_by_member(part) for part in parts)
            results = _compare_floats(
                *map(_to_real_parts, parts), config.continuity == "observations"
            )
            results = [flags.all(axis=-1) if is_joined else flags for flags in results]
        else:
            before, after = _reduce_maxima([(x != y).astype(np.uint8), (y != z).astype(np.uint8)])
            results = [before == 0, before == 0, after == 0]
        result = Comparison(*map(jnp.logical_and, result, results, strict=True))
    return result


def _to_real_parts(x: Array) -> Array:
    return jnp.concatenate([x.real, x.imag], axis=-1) if jnp.iscomplexobj(x) else x


@functools.partial(jax.jit, static_argnums=3, inline=True)
def _compare_floats(x: Array, y: Array, z: Array, use_tolerance: bool) -> Comparison:
    unsigned = f"uint{jnp.finfo(x.dtype).bits}"
    x_bits, y_bits, z_bits = (lax.bitcast_convert_type(part, unsigned) for part in (x, y, z))
    changed_bits = [x_bits ^ y_bits, y_bits ^ z_bits]
    if not use_tolerance:
        before, after = _reduce_maxima(changed_bits)
        return Comparison(before == 0, before == 0, after == 0)
    x, y = (part.astype(jnp.float32) if part.itemsize < 4 else part for part in (x, y))
    magnitude = jnp.where(jnp.isfinite(x), jnp.abs(x), 0)
    equal = (x == y) | (jnp.isnan(x) & jnp.isnan(y))
    excess = jnp.where(equal, 0, jnp.abs(x - y) - _RELATIVE_TOLERANCE * magnitude)
    excess = jnp.where(excess <= 0, 0, jnp.where(excess > 0, excess, np.inf))
    before, after, max_excess, scale = _reduce_maxima([*changed_bits, excess, magnitude])
    return Comparison(
        before == 0, max_excess <= _ABSOLUTE_TOLERANCE * jnp.minimum(scale, 1), after == 0
    )


def _reduce_maxima(arrays: Sequence[Array]) -> list[Array]:
    return backend.reduce_together(largest=arrays)


def allocate_slots(config: Config, chunk: Chunk, last_location: Array, shares_slot: Array) -> Array:
    """Returns the unwrapped locations of `[T, E]` incoming steps.

    Args:
      config: The buffer's configuration.
      chunk: The incoming steps' shape and mask.
      last_location: `[E]` the locations of the newest stored steps.
      shares_slot: Where a step's `obs` reuses the slot of the previous `next_obs`.
    """
    columns = [last_location[None, :, 0] + 1 + chunk.time + chunk.compute_running_sum(~shares_slot)]
    if depth := config.num_frames - 1:
        # The flags of the last stored steps and then of the incoming ones, oldest first.
        stored = [last_location[:, 1 + lag // 32] >> lag % 32 & 1 for lag in reversed(range(depth))]
        flags = jnp.concatenate([jnp.stack(stored), (~shares_slot).astype(jnp.int32)])
        bits = [flags[depth - lag :][: len(shares_slot)] << lag % 32 for lag in range(depth)]
        columns += [functools.reduce(lax.bitwise_or, bits[i : i + 32]) for i in range(0, depth, 32)]
    return jnp.stack(columns, axis=-1)


def make_shared_locations(config: Config, slot: Array) -> Array:
    """Returns the locations of steps whose `obs` is in `slot`, with maximal slot sharing."""
    (leaf,) = config.table.specs["obs_location"].leaves
    return shift_locations(jnp.zeros(slot.shape + leaf.shape, jnp.int32), slot)


def unwrap_locations(config: Config, stored: Array, last_location: Array) -> Array:
    """Converts stored slots to positions, which are at most that of `last_location`."""
    return shift_locations(
        stored, jnp.where(stored[..., 0] > last_location[..., 0], -get_ring_length(config), 0)
    )


def wrap_locations(config: Config, location: Array) -> Array:
    """Converts the positions from `allocate_slots` to stored slots."""
    slot = location[..., 0]
    return shift_locations(location, lax.rem(slot, np.int32(get_ring_length(config))) - slot)


def shift_locations(location: Array, offset: Array) -> Array:
    """Returns the locations of steps whose observations have moved by `offset` slots."""
    return location + jnp.where(make_column_indices(location.shape) == 0, offset[..., None], 0)


def has_capacity(config: Config, oldest: Array, oldest_episode_step: Array, newest: Array) -> Array:
    """Returns whether a ring fits all frames from `oldest`'s stack to `newest`'s `next_obs`."""
    first = locate_frame(oldest, jnp.minimum(oldest_episode_step, config.num_frames - 1))
    return newest[..., 0] + 2 - first <= get_ring_length(config)


class ObservationWrite(NamedTuple):
    """The target slots of `[T * E]` incoming steps' observations; -1 where not written."""

    obs_slot: Array
    next_obs_slot: Array
    newest_row: Array | None  # With external observations, the state's row for `next_obs`.


def plan_write(
    config: Config, chunk: Chunk, location: Array, shares_slot: Array
) -> ObservationWrite:
    """Converts the locations from `allocate_slots` to target slots."""
    position, length = location[..., 0], get_ring_length(config)
    # Skip the observations that the same chunk would overwrite.
    first_kept = chunk.select_last(position, position[0])[None] + 2 - length
    obs_slot = chunk.to_slots(position, ~shares_slot & (position >= first_kept), length)
    next_obs_slot = chunk.to_slots(position + 1, position + 1 >= first_kept, length)
    newest_row = None
    if config.external_obs:
        newest_row = jnp.where(chunk.time == chunk.count[None] - 1, chunk.env[None], -1).ravel()
    return ObservationWrite(obs_slot.ravel(), next_obs_slot.ravel(), newest_row)


def apply_write(state: State, plan: ObservationWrite, chunk: EncodedChunk) -> State:
    """Applies the result of `plan_write`."""

    def write_ring(ring: Array, obs: Array, next_obs: Array) -> Array:
        if not ring.size:
            return ring
        obs, next_obs = (x.reshape(plan.obs_slot.size, ring.shape[1]) for x in (obs, next_obs))
        if plan.newest_row is not None:
            return backend.scatter_rows(ring, (plan.newest_row, next_obs))
        return backend.scatter_rows(ring, (plan.obs_slot, obs), (plan.next_obs_slot, next_obs))

    rings = map(write_ring, state.obs_rings, chunk.obs, chunk.next_obs, strict=True)
    return state.replace(obs_rings=tuple(rings))


def count_incomplete_stacks(
    old_num_frames: np.ndarray, num_frames: int, episode_step: np.ndarray
) -> np.ndarray:
    """Returns each episode's number of oldest steps with fewer than `num_frames` stored frames.

    Args:
      old_num_frames: The stack depth of the source buffers.
      num_frames: The requested stack depth.
      episode_step: The `episode_step` of each episode's oldest stored step.
    """
    missing_count: np.ndarray = (episode_step >= old_num_frames) * np.maximum(
        num_frames - old_num_frames, 0
    )
    return missing_count


def restack_locations(config: Config, num_frames: int, stored: Array, newest: Array) -> Array:
    """Returns locations for stacks of `num_frames`, with positions in place of slots.

    Args:
      config: The source buffer's configuration.
      num_frames: The requested stack depth. Steps with incomplete stacks get arbitrary bits.
      stored: `[E, T]` the locations in each ring's slots.
      newest: `[E, 1]` the locations of the newest steps.
    """
    location = unwrap_locations(config, stored, newest)
    if num_frames == config.num_frames:
        return location
    position, stored_bit_count = location[..., 0], config.num_frames - 1

    def get_two_slot_flags(lag: int) -> Array:
        if lag < stored_bit_count:
            return location[..., 1 + lag // 32] >> lag % 32 & 1
        if stored_bit_count:
            return jnp.roll(
                get_two_slot_flags(stored_bit_count - 1), lag - stored_bit_count + 1, axis=1
            )
        return jnp.roll(position - jnp.roll(position, 1, axis=1) == 2, lag, 1).astype(jnp.int32)

    bits = [get_two_slot_flags(lag) << lag % 32 for lag in range(num_frames - 1)]
    words = (functools.reduce(jnp.bitwise_or, bits[i : i + 32]) for i in range(0, len(bits), 32))
    return jnp.stack([position, *words], axis=-1)


def get_run_start(num_frames: int, location: Array, episode_step: Array) -> Array:
    """Returns the position of the oldest frame of each step's stack."""
    return locate_frame(location, jnp.minimum(episode_step, num_frames - 1))


def get_run_stop(location: np.ndarray, step: Any) -> Any:
    """Returns the position after the `next_obs` of the steps at `location[step]`."""
    return location[step, 0] + 2


def relocate_run(config: Config, location: Array, old_start: Array, new_start: Array) -> Array:
    """Returns locations after their run has moved from a position in `config`'s rings to a slot."""
    length = get_ring_length(config)
    has_wrapped = location[..., 0] - old_start >= length
    return shift_locations(location, new_start - old_start - jnp.where(has_wrapped, length, 0))


def copy_spans(target: State, source: State, spans: Any, length: int) -> State:
    """Applies `backend.copy_spans` to the rings. Slots are numbered across the rings."""
    pairs = zip(*(get_storage(x).values() for x in (target, source)), strict=True)
    rings = [backend.copy_spans(x, y, spans, length=length) for x, y in pairs]
    return target.replace(**restore_fields(rings))
