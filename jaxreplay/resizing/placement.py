"""Selects the steps to keep, and assigns each to a ring of the new buffer. It runs in NumPy."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxreplay.buffer import observations
from jaxreplay.buffer.state import Config
from jaxreplay.resizing.source_index import Segments, SourceIndex, compute_offsets, sum_by_group


class Placement(NamedTuple):
    """The steps of the new buffer, and their rings.

    Attributes:
      segments: Sorted by new ring, and within a ring in eviction order.
      ring: `[S]` the new ring of each segment, numbered across the shards.
      interrupted: `[S]` whether to flag a segment's last step as truncated, because the step that
        followed it can no longer do so.
      counter_increments: By counter name, `[R]` the increment for each source ring.
    """

    segments: Segments
    ring: np.ndarray
    interrupted: np.ndarray
    counter_increments: dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Planner:
    """Assigns the steps of the sources to the rings of the new buffer.

    Attributes:
      index: The steps of the sources.
      config: The configuration of one new shard.
      num_rings: The number of new rings, over all shards.
      same_envs: Whether each step stays in its ring. Otherwise any ring with free slots takes it.
    """

    index: SourceIndex
    config: Config
    num_rings: int
    same_envs: bool

    def find_min_ring_length(self) -> int:
        """Returns the smallest ring length at which every step fits."""

        def is_sufficient(ring_length: Any) -> bool:
            config = dataclasses.replace(self.config, ring_length=int(ring_length))
            planner = dataclasses.replace(self, config=config)
            return bool(np.all(planner._can_fit(self.index.segments)))

        sizes = self.index.count_steps(self.index.segments)
        lower_bound = sizes.max() if self.same_envs else -(-sizes.sum() // self.num_rings)
        low = high = max(int(lower_bound), 1)
        while not is_sufficient(high):
            low, high = high + 1, 2 * high
        return high - int(_bisect_largest(lambda excess: is_sufficient(high - excess), high - low))

    def compute_placement(self) -> Placement:
        """Returns the placement of the newest steps that fit."""
        index = self.index
        sizes = index.count_steps(index.segments)
        max_count: Any = np.minimum(sizes, self.config.ring_length)
        if not self.same_envs:
            max_count = min(sizes.sum(), self.config.ring_length * self.num_rings)

        def select_steps(count: Any) -> Segments:
            if not self.same_envs:
                count = _count_newest_by_ring(count, sizes, index.ring_buffer)
            return self._select_newest(count)

        kept = within_capacity = select_steps(max_count)
        if (assignment := self._assign_rings(kept)) is None:  # The observation rings overflow.
            kept = select_steps(
                _bisect_largest(lambda count: self._can_fit(select_steps(count)), max_count)
            )
            assignment = self._assign_rings(kept)
        assert assignment is not None
        segments, ring = assignment

        # A ring records only how many of its oldest episodes are cut, so cut episodes come first.
        order = np.lexsort((*self._get_age_keys(segments), ~index.is_cut(segments), ring))
        segments, ring = segments.take_rows(order), ring[order]
        interrupted = np.zeros(len(ring), bool)
        if not (self.same_envs or index.holds_items):
            interrupted = ~index.has_end_flag(segments)

        old_count, new_count = (
            index.sum_by_ring(x, np.ones_like(x.ring)) for x in (kept, segments)
        )
        increments = {
            "steps_evicted_early": index.count_steps(within_capacity) - index.count_steps(kept),
            "episodes_added": (new_count - old_count) * (not index.holds_items),
            "episodes_ended": index.sum_by_ring(segments, interrupted),
        }
        if self.config.evict == "episode":
            old_length, new_length = (
                index.sum_by_ring(x, x.length * (x.last == index.newest_id[x.ring]))
                for x in (index.segments, kept)
            )
            increments["steps_trimmed"] = old_length - new_length
        return Placement(segments, ring, interrupted, increments)

    def _get_age_keys(self, segments: Segments) -> tuple[np.ndarray, np.ndarray]:
        """Returns the keys with which `np.lexsort` sorts segments oldest first."""
        negative_age = segments.first - self.index.newest_id[segments.ring]
        return negative_age, self.index.ring_buffer[segments.ring]

    def _select_newest(self, count: np.ndarray) -> Segments:
        """Returns the `count` newest steps of each source ring, or fewer with `evict="episode"`."""
        segments = self.index.segments
        ring_stops = np.cumsum(self.index.count_steps(segments))
        newer_count = ring_stops[segments.ring] - np.cumsum(segments.length)
        length = np.clip(count[segments.ring] - newer_count, 0, segments.length)
        if self.config.evict == "episode":
            length[(length < segments.length) & (newer_count > 0)] = 0
        return segments.take_suffixes(length)

    def _can_fit(self, segments: Segments) -> Any:
        """Returns whether `segments` fit the new rings: with `same_envs`, one flag per ring."""
        if not self.same_envs:
            return self._make_partitioner(segments).find_stops(_stop_at_limit) is not None
        obs_count = self.index.sum_by_ring(segments, self.index.count_obs_slots(segments))
        has_step_slots = self.index.count_steps(segments) <= self.config.ring_length
        return has_step_slots & (obs_count <= observations.get_ring_length(self.config))

    def _assign_rings(self, segments: Segments) -> tuple[Segments, np.ndarray] | None:
        """Returns the segments, split where necessary, and their rings; `None` on overflow."""
        if self.same_envs:
            return (segments, segments.ring) if self._can_fit(segments).all() else None
        partitioner = self._make_partitioner(segments)
        policies = [_stop_after_one_segment] if self.index.holds_items else []
        for choose_stop in (*policies, _stop_at_balanced_boundary, _stop_at_limit):
            if (stops := partitioner.find_stops(choose_stop)) is not None:
                return partitioner.split_segments(stops)
        return None

    def _make_partitioner(self, segments: Segments) -> _SegmentPartitioner:
        # A round-robin order gives every ring a similar mix of ages and lengths.
        by_age = np.lexsort(self._get_age_keys(segments))
        preferred_ring = np.arange(len(by_age)) % self.num_rings
        order = by_age[np.argsort(preferred_ring, kind="stable")]
        return _SegmentPartitioner(self, segments.take_rows(order))


class _SegmentPartitioner:
    """Partitions concatenated segments into one range per ring. Offsets count steps.

    Attributes:
      boundaries: `[S + 1]` the offset at which each segment starts, and then `step_count`.
    """

    def __init__(self, planner: Planner, segments: Segments) -> None:
        self._index, self._segments, self._num_rings = planner.index, segments, planner.num_rings
        self._obs_ring_length = observations.get_ring_length(planner.config)
        self._obs_offsets = compute_offsets(self._index.count_obs_slots(segments))
        self.ring_length = planner.config.ring_length
        self.boundaries = np.append(0, np.cumsum(segments.length))
        self.step_count = int(self.boundaries[-1])

    def find_segment(self, offset: int) -> int:
        """Returns the index of the segment that contains the step at `offset`."""
        return int(self.boundaries.searchsorted(offset, "right")) - 1

    def _count_obs_slots(self, start: int, stop: int) -> int:
        """Returns the number of observation slots that the steps in `[start, stop)` need."""
        if self._index.holds_items:
            return 0
        index, (ring, first, _) = self._index, self._segments
        i, j = self.find_segment(start), self.find_segment(stop - 1)
        first_id = first[i] + start - self.boundaries[i]
        last_id = first[j] + stop - 1 - self.boundaries[j]
        skipped = index.get_obs_start(ring[i], first_id) - index.get_obs_start(ring[i], first[i])
        in_last = index.get_obs_stop(ring[j], last_id) - index.get_obs_start(ring[j], first[j])
        return int(self._obs_offsets[j] - self._obs_offsets[i] + in_last - skipped)

    def _find_limit(self, start: int) -> int:
        """Returns the largest `stop` for which the steps in `[start, stop)` fit one ring."""

        def has_obs_slots(count: int) -> bool:
            return self._count_obs_slots(start, start + count) <= self._obs_ring_length

        max_count = min(self.ring_length, self.step_count - start)
        if has_obs_slots(max_count):
            return start + max_count
        return start + int(_bisect_largest(has_obs_slots, max_count - 1))

    def find_stops(self, choose_stop: _StopPolicy) -> list[int] | None:
        """Returns the offset at which each nonempty ring stops, or `None` if steps remain."""
        stops = [0]
        for free_ring_count in range(self._num_rings, 0, -1):
            if (start := stops[-1]) < self.step_count:
                stops.append(choose_stop(self, start, self._find_limit(start), free_ring_count))
        return stops[1:] if stops[-1] == self.step_count else None

    def split_segments(self, stops: list[int]) -> tuple[Segments, np.ndarray]:
        """Returns the segments, split at the offsets `stops`, and the new ring of each."""
        offsets = np.sort(np.append(self.boundaries, np.array(stops, np.int64)))
        length = np.diff(offsets)
        start, length = offsets[:-1][length > 0], length[length > 0]
        parent = self.boundaries.searchsorted(start, "right") - 1
        first = self._segments.first[parent] + start - self.boundaries[parent]
        new_ring = np.searchsorted(stops, start, "right")
        return Segments(self._segments.ring[parent], first, length), new_ring


# Chooses the offset at which a ring stops. The integers are the ring's start, the largest stop that
# fits, and the number of unfilled rings including this one.
type _StopPolicy = Callable[[_SegmentPartitioner, int, int, int], int]


def _stop_after_one_segment(
    partitioner: _SegmentPartitioner, start: int, limit: int, free_ring_count: int
) -> int:
    """Gives a ring one segment, because no sequence of plain items crosses a segment boundary."""
    return min(int(partitioner.boundaries[partitioner.find_segment(start) + 1]), limit)


def _stop_at_balanced_boundary(
    partitioner: _SegmentPartitioner, start: int, limit: int, free_ring_count: int
) -> int:
    """Stops at a segment boundary near an equal split, if the remaining steps then still fit."""
    balanced_stop = min(start - (start - partitioner.step_count) // free_ring_count, limit)
    segment = partitioner.find_segment(balanced_stop - 1)
    before, after = partitioner.boundaries[segment : segment + 2].tolist()
    if after <= limit:
        return int(after)
    rest_fits = partitioner.step_count - before <= (free_ring_count - 1) * partitioner.ring_length
    return before if before > start and rest_fits else limit


def _stop_at_limit(
    partitioner: _SegmentPartitioner, start: int, limit: int, free_ring_count: int
) -> int:
    """Fills a ring completely."""
    return limit


def _count_newest_by_ring(count: int, sizes: np.ndarray, ring_buffer: np.ndarray) -> np.ndarray:
    """Returns `[R]` how many of the `count` newest steps each source ring holds.

    Args:
      count: The number of steps to keep. Steps of a later input buffer count as newer.
      sizes: `[R]` the number of steps in each ring.
      ring_buffer: `[R]` the input buffer of each ring.
    """
    buffer_count = ring_buffer[-1] + 1
    buffer_sizes = sum_by_group(ring_buffer, sizes, buffer_count)
    quota = np.clip(count - (buffer_sizes.sum() - np.cumsum(buffer_sizes)), 0, buffer_sizes)

    def count_younger(age: np.ndarray) -> np.ndarray:
        return sum_by_group(ring_buffer, np.minimum(sizes, age[ring_buffer]), buffer_count)

    age = _bisect_largest(lambda age: count_younger(age) <= quota, quota)
    # Among steps of equal age, those of later environments fill the rest of a buffer's quota.
    has_older = sizes > age[ring_buffer]
    rank = np.cumsum(sum_by_group(ring_buffer, has_older, buffer_count))[ring_buffer]
    rank -= np.cumsum(has_older)
    keeps_one_more = has_older & (rank < (quota - count_younger(age))[ring_buffer])
    kept_count: np.ndarray = np.minimum(sizes, age[ring_buffer]) + keeps_one_more
    return kept_count


def _bisect_largest(predicate: Callable[[Any], Any], high: Any) -> Any:
    """Returns, elementwise, the largest integer in `[0, high]` that satisfies `predicate`.

    `predicate` must be monotone, and true at 0.
    """
    low = 0 * high
    while np.any(low < high):
        middle = (low + high + 1) // 2
        is_true = predicate(middle)
        low, high = low + is_true * (middle - low), high - (1 - is_true) * (high - middle + 1)
    return low
