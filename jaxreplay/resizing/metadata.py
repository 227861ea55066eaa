"""Computes the new buffer's pointers, counters and default priority, in NumPy."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay._utils import counters
from jaxreplay.buffer import priorities, steps
from jaxreplay.buffer.state import State
from jaxreplay.inspection import access
from jaxreplay.resizing.placement import Placement, Planner
from jaxreplay.resizing.source_index import sum_by_group


class Metadata(NamedTuple):
    """The fields of the new buffer that do not grow with its capacity, as NumPy or JAX arrays.

    Attributes:
      pointers: `[rings]` the pointers of each ring.
      default_priority: `[shards]` the default priority of each shard.
      counts: By name, each counter as `[rings, 2]` or `[shards, 2]` uint32 words, low word first.
    """

    pointers: steps.Pointers
    default_priority: Any
    counts: dict[str, Any]

    def get_shard(self, shard_index: int) -> Metadata:
        shard_count = len(self.default_priority)
        shard: Metadata = jax.tree.map(
            lambda x: x.reshape(shard_count, -1, *x.shape[1:])[shard_index], self
        )
        return shard


def compute_metadata(states: Sequence[State], planner: Planner, placement: Placement) -> Metadata:
    """Returns the metadata of the buffer that `placement` makes of `states`."""
    shard_count = planner.num_rings // planner.config.num_rings
    same_shards = planner.same_envs and len(planner.index.sources) == shard_count
    pointers = _compute_pointers(planner, placement, same_shards)
    default_priority, shard_counts = _merge_priority_metadata(states, shard_count, same_shards)
    ring_counts = _merge_ring_counts(states, planner, placement, pointers)
    return Metadata(pointers, default_priority, shard_counts | ring_counts)


def _compute_pointers(planner: Planner, placement: Placement, same_shards: bool) -> steps.Pointers:
    """Returns the pointers of all new rings, each of which is filled from slot 0."""
    index, segments, old_pointers = planner.index, placement.segments, planner.index.pointers

    def sum_by_new_ring(values: np.ndarray) -> np.ndarray:
        return sum_by_group(placement.ring, values, planner.num_rings)

    size = sum_by_new_ring(segments.length)
    episode_count = sum_by_new_ring(np.ones_like(segments.ring))
    is_running = np.zeros_like(size)  # Whether the next added step continues the newest segment.
    old_number = old_pointers.number_high.astype(np.int64) << 32 | old_pointers.number.astype(
        np.uint32
    )
    # Step numbers that start above the largest old number make every old index stale.
    number, running_length = old_number.max() + size, np.zeros_like(size)
    if planner.same_envs:
        age = index.newest_id[segments.ring] - segments.first
        has_newest = age < segments.length
        running_length = old_pointers.running_length * sum_by_new_ring(has_newest)
        is_running = sum_by_new_ring(has_newest & ~index.has_end_flag(segments))
        # An index identifies a step by its environment within its shard, and by its age. It stays
        # valid only if both are unchanged.
        has_gap = sum_by_new_ring(age >= size[segments.ring]) > 0
        number = np.where(same_shards & ~has_gap, old_number, number)
    pointers = steps.Pointers(
        slot=size % planner.config.ring_length,
        number=number,
        number_high=number >> 32,
        size=size,
        # `add` increments this for a transition that starts an episode, but never for a plain item.
        newest_episode=episode_count + index.holds_items * (1 - is_running),
        oldest_episode=episode_count > 0,
        cut_episodes=sum_by_new_ring(index.is_cut(segments)),
        running_length=running_length,
    )
    return steps.Pointers(*(x.astype(np.int32) for x in pointers))


def _merge_ring_counts(
    states: Sequence[State], planner: Planner, placement: Placement, pointers: steps.Pointers
) -> dict[str, np.ndarray]:
    """Returns the per-ring counters of all new rings."""
    old_counts = [access.read_counter_words(x) for x in states]
    # A ring whose counter is below what it stores would report a negative number of evictions.
    minima = {
        "steps_added": pointers.size,
        "episodes_added": pointers.num_episodes * (not planner.index.holds_items),
    }
    counts = {}
    for name in steps.COUNTERS:
        count = np.concatenate([_join_words(x[name]) for x in old_counts])
        count += placement.counter_increments.get(name, 0)
        if not planner.same_envs:
            count = _divide_total(count.sum(), minima.get(name, np.zeros_like(pointers.size)))
        counts[name] = _split_words(count)
    return counts


def _merge_priority_metadata(
    states: Sequence[State], shard_count: int, same_shards: bool
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Returns the default priority and the per-shard counters of all new shards."""
    prioritized = [x for x in states if x.config.prioritized]
    defaults = [access.read_priority_settings(x).default_priority for x in prioritized]
    old_counts = [access.read_counter_words(x) for x in prioritized]
    if same_shards and prioritized:
        return defaults[0], {name: old_counts[0][name] for name in priorities.COUNTERS}
    default_priority = np.full(shard_count, max((x.max() for x in defaults), default=1), np.float32)
    totals = {
        name: sum(counters.sum_exactly(x[name]) for x in old_counts) for name in priorities.COUNTERS
    }
    minimum = np.zeros(shard_count, np.int64)
    counts = {name: _split_words(_divide_total(total, minimum)) for name, total in totals.items()}
    return default_priority, counts


def _divide_total(total: int, minimum: np.ndarray) -> np.ndarray:
    """Returns integers that sum to `total`, and exceed `minimum` by equal amounts, to within 1."""
    quotient, remainder = divmod(total - minimum.sum(), len(minimum))
    return minimum.astype(np.int64) + quotient + (np.arange(len(minimum)) < remainder)


def _join_words(words: np.ndarray) -> np.ndarray:
    return words[:, 1].astype(np.int64) << 32 | words[:, 0]


def _split_words(count: np.ndarray) -> np.ndarray:
    return np.stack([count, count >> 32], axis=-1).astype(np.uint32)
