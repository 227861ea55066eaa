"""Copies the placed segments into one shard of the new buffer: plans in NumPy, then executes.

The unit of copying is a *span*: a fixed number of consecutive rows, addressed by one index. Spans
are sent to the device in blocks of a fixed size, so the compiled programs depend only on the shapes
of the two buffers, and need little temporary memory.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.buffer import observations, priorities, steps
from jaxreplay.buffer.layout import LeafName
from jaxreplay.buffer.state import Config, State, get_layout_leaf
from jaxreplay.inputs.dispatch import make_jit_decorator
from jaxreplay.resizing.metadata import Metadata
from jaxreplay.resizing.placement import Placement
from jaxreplay.resizing.source_index import Segments, SourceIndex, compute_offsets

_BLOCK_BYTES = 2**21
_SPAN_BYTES, _MAX_SPAN_LENGTH = 2**11, 16


class SpanBlock(NamedTuple):
    """The spans that one call of a copy program processes.

    Attributes:
      spans: `[fields, spans]` int32. The first two fields are a span's old and new first slot. For
        items, the third is the new episode number. For transitions there are four more: the offset
        to add to the episode number, the old position and the new slot at which the observations
        of the span's range start, and the slot to flag as truncated, or -1.
      length: The number of rows in each span.
    """

    spans: np.ndarray
    length: int


class CopyPlan(NamedTuple):
    """The blocks to copy from one source into one new shard."""

    source: int
    obs_blocks: list[SpanBlock]
    step_blocks: list[SpanBlock]


def plan_copies(
    config: Config, index: SourceIndex, placement: Placement, shard_index: int
) -> list[CopyPlan]:
    """Returns a plan for each source that has steps for new shard `shard_index`, of `config`."""
    first_ring = shard_index * config.num_rings
    rows = slice(*placement.ring.searchsorted([first_ring, first_ring + config.num_rings]))
    segments, interrupted = placement.segments.take_rows(rows), placement.interrupted[rows]
    env = placement.ring[rows] - first_ring
    episode = np.arange(1, len(env) + 1) - compute_offsets(np.bincount(env))[env]
    if not config.holds_items:
        # Episodes that stay adjacent are copied as one range, so short ones still get long spans.
        if (is_adjacent := _find_adjacent_segments(index, segments, env, interrupted)).any():
            starts = np.flatnonzero(~is_adjacent)
            length = np.add.reduceat(segments.length, starts)
            segments = segments.take_rows(starts)._replace(length=length)
            env, episode = env[starts], episode[starts]
            interrupted = interrupted[np.roll(starts, -1) - 1]
        episode -= index.get_episode_number(segments)
    first_in_ring = compute_offsets(np.bincount(env))[env]

    def compute_ring_offsets(lengths: np.ndarray) -> np.ndarray:
        offsets = compute_offsets(lengths)
        return offsets - offsets[first_in_ring]

    old_env, old_slot = index.ring_env[segments.ring], index.get_slot(segments.ring, segments.first)
    new_slot = env * config.ring_length + compute_ring_offsets(segments.length)
    step_fields, obs_fields = [segments.length, old_env, old_slot, new_slot, episode], []
    obs_ring_length = observations.get_ring_length(config)
    if not config.holds_items:
        obs_count = index.count_obs_slots(segments)
        old_start = index.get_obs_start(segments.ring, segments.first)
        new_start = compute_ring_offsets(obs_count)
        truncated_slot = np.where(interrupted, new_slot + segments.length - 1, -1)
        step_fields += [old_start, new_start, truncated_slot]
        obs_fields = [obs_count, old_env, old_start, env * obs_ring_length + new_start]
    ranges = np.array(step_fields + obs_fields, np.int32)
    step_bytes = sum(x.nbytes for _, spec in config.table.fields for x in spec.leaves)
    obs_bytes = sum(x.nbytes for x in config.obs.leaves)

    def plan_source(source: int, source_ranges: np.ndarray) -> CopyPlan:
        old_config = index.sources[source].config
        step_ranges, obs_ranges = np.split(source_ranges, [len(step_fields)])
        obs_blocks = []
        if obs_bytes:
            obs_ranges = _split_wrapped_ranges(obs_ranges, observations.get_ring_length(old_config))
            obs_blocks = list(
                _make_blocks(obs_ranges, obs_bytes, config.num_rings * obs_ring_length)
            )
        step_ranges = _split_wrapped_ranges(step_ranges, old_config.ring_length)
        step_blocks = list(_make_blocks(step_ranges, step_bytes, config.capacity))
        return CopyPlan(source, obs_blocks, step_blocks)

    range_source = index.ring_source[segments.ring]
    range_counts = np.bincount(range_source)
    if len(range_counts) > 1:
        ranges = ranges.take(np.argsort(range_source, kind="stable"), axis=1)
    ranges_by_source = np.split(ranges, np.cumsum(range_counts)[:-1], axis=1)
    return [plan_source(source, x) for source, x in enumerate(ranges_by_source) if x.size]


def _find_adjacent_segments(
    index: SourceIndex, segments: Segments, env: np.ndarray, interrupted: np.ndarray
) -> np.ndarray:
    """Returns which segments directly follow the previous one, in both the old and the new ring."""
    is_consecutive = (segments.first[1:] == segments.last[:-1] + 1) & ~interrupted[:-1]
    rows = np.flatnonzero(is_consecutive & (np.diff(segments.ring) == 0) & (np.diff(env) == 0)) + 1
    ring, first, is_adjacent = segments.ring[rows], segments.first[rows], np.zeros(len(env), bool)
    is_adjacent[rows] = index.get_obs_start(ring, first) == index.get_obs_stop(ring, first - 1)
    return is_adjacent


def _split_wrapped_ranges(ranges: np.ndarray, ring_length: int) -> np.ndarray:
    """Splits ranges of rows in two where they wrap around their old ring.

    Args:
      ranges: `[fields, ranges]` the length, the old environment, the position in its ring, the new
        slot, and any further fields.
      ring_length: The length of the old rings.

    Returns:
      The same fields, with the old environment and position replaced by the old slot.
    """
    length, env, position, *other_fields = ranges
    ring_start, offset = env * ring_length, position % ring_length
    head_length = np.minimum(length, ring_length - offset)
    heads = np.array([head_length, ring_start + offset, *other_fields])
    wrapped = np.flatnonzero(head_length < length)
    tails = heads[:, wrapped]
    tails[:3] = (length - head_length)[wrapped], ring_start[wrapped], tails[2] + tails[0]
    return np.concatenate([heads, tails], axis=1)


def _make_blocks(ranges: np.ndarray, row_bytes: int, row_count: int) -> Iterator[SpanBlock]:
    """Yields blocks of spans that cover `ranges`.

    The last span of a range may overlap the previous one, and a range shorter than a span is copied
    row by row. The last block is padded by repeating its last span.

    Args:
      ranges: `[fields, ranges]` as returned by `_split_wrapped_ranges`.
      row_bytes: The size of one row.
      row_count: The number of such rows in the new shard.
    """
    max_length = min(max(_SPAN_BYTES // max(row_bytes, 1), 1), _MAX_SPAN_LENGTH)
    block_rows = min(_BLOCK_BYTES // max(row_bytes, 1), row_count)
    is_long = ranges[0] >= max_length
    for length, is_selected in ((max_length, is_long), (1, ~is_long)):
        if not is_selected.any():
            continue
        # Single-row spans are usually few, so their blocks are smaller. A block has at least two
        # spans, because XLA copies the whole storage array for a scatter with one index.
        block_size = max(block_rows // max(length, max_length // 4), 2)
        selected = ranges.compress(is_selected, axis=1)
        span_counts = -(-selected[0] // length)
        first_span = compute_offsets(span_counts).astype(np.int32)
        span_counts[-1] += -span_counts.sum() % block_size
        span_range = np.repeat(np.arange(len(span_counts)), span_counts)
        spans = selected.take(span_range, axis=1)
        offset = (np.arange(len(span_range), dtype=np.int32) - first_span[span_range]) * length
        spans[1:3] += np.minimum(offset, spans[0] - length)
        for block in np.split(spans[1:], len(span_range) // block_size, axis=1):
            yield SpanBlock(block, length)


def fill_shard(
    target: State, index: SourceIndex, plans: Sequence[CopyPlan], metadata: Metadata
) -> State:
    """Returns a complete shard, given an empty one, which is donated."""
    config, device = target.config, get_layout_leaf(target).device
    row_layout = config.num_frames, config.has_segment_boundaries
    with jax.default_device(device):
        for plan in plans:
            source, rows = index.sources[plan.source], None
            if row_layout != (source.config.num_frames, source.config.has_segment_boundaries):
                rows = _convert_rows(config, source, index.locations[plan.source])
            if is_remote := get_layout_leaf(source).device != device:
                source, rows = jax.device_put((source, rows), device)
            for block in plan.obs_blocks:
                target = _copy_obs(target, source, *block)
            for block in plan.step_blocks:
                target = _copy_steps(target, source, rows, *block)
            if is_remote or rows is not None:
                jax.block_until_ready(target)  # Free this temporary before allocating the next.
        return _write_metadata(target, metadata)


@make_jit_decorator(0)
def _convert_rows(config: Config, source: State, location: Array | None) -> Array:
    """Returns packed rows with the stack depth of `config`, or with episode numbers for items."""
    if location is not None:
        return steps.repack_rows(config, source, {("obs_location", 0): location})
    episode = jnp.zeros(source.config.capacity, jnp.int32)
    return steps.repack_rows(config, source, {("episode", 0): episode})


@make_jit_decorator(4, donate=True)
def _copy_steps(target: State, source: State, rows: Array | None, spans: Any, length: int) -> State:
    def update_leaves(leaves: dict[LeafName, Array], span: Array) -> dict[LeafName, Array]:
        _, new_slot, episode, *transition_fields = span
        updates = {("episode", 0): jnp.broadcast_to(episode, length)}
        if not target.config.holds_items:
            old_start, new_start, truncated_slot = transition_fields
            updates["episode", 0] += leaves["episode", 0]
            updates["obs_location", 0] = observations.relocate_run(
                source.config, leaves["obs_location", 0], old_start, new_start
            )
            is_interrupted = new_slot + jnp.arange(length, dtype=jnp.int32) == truncated_slot
            updates["truncated", 0] = leaves["truncated", 0] | is_interrupted
        return updates

    target = priorities.copy_spans(target, source, spans, length)
    return steps.copy_spans(target, source, rows, spans, length, update_leaves)


_copy_obs = make_jit_decorator(3, donate=True)(observations.copy_spans)


@make_jit_decorator(donate=True)
def _write_metadata(state: State, metadata: Metadata) -> State:
    """Sets the pointers, counters and default priority, and builds the trees."""
    state = steps.with_counters(state, metadata.pointers, metadata.counts)
    if not state.config.prioritized:
        return state
    occupied = steps.get_occupancy(state)
    return priorities.finalize_copy(state, occupied, metadata.default_priority, metadata.counts)
