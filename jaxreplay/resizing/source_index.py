"""Indexes the episodes in the input buffers, and the observation slots that they occupy.

Each shard of each input buffer is a *source*. The rings of all sources are numbered consecutively.
A *step ID* is a step's offset in the concatenation of those rings, each ordered oldest step first.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay.buffer import observations, steps
from jaxreplay.buffer.state import State, get_shard_count
from jaxreplay.inputs.dispatch import make_jit_decorator
from jaxreplay.inspection import access


class Segments(NamedTuple):
    """Ranges of consecutive steps, each within one episode or one contiguous range of items.

    Attributes:
      ring: `[S]` the source ring of each segment.
      first: `[S]` the ID of its first step.
      length: `[S]` its number of steps.
    """

    ring: np.ndarray
    first: np.ndarray
    length: np.ndarray

    @property
    def last(self) -> np.ndarray:
        """The ID of each segment's last step."""
        return self.first + self.length - 1

    def take_rows(self, rows: np.ndarray | slice) -> Segments:
        return Segments(*(x[rows] for x in self))

    def take_suffixes(self, length: np.ndarray) -> Segments:
        """Returns the last `length` steps of each segment, without the segments left empty."""
        return Segments(self.ring, self.first + self.length - length, length).take_rows(length > 0)


class SourceIndex:
    """The contents of the input buffers, in NumPy, as far as they affect placement.

    Attributes:
      sources: The shards of all input buffers, each on one device.
      locations: For each source, on its device, the `obs_location` of every slot at the new stack
        depth; `None` for plain items.
      pointers: `[R]` the pointers of all source rings.
      ring_buffer: `[R]` the input buffer of each ring.
      ring_source: `[R]` the source of each ring.
      ring_env: `[R]` the environment of each ring within its source.
      newest_id: `[R]` the ID of each ring's newest step.
      segments: All steps whose stacks can be kept, sorted by ring and then oldest first.
    """

    def __init__(self, states: Sequence[State], num_frames: int) -> None:
        """Reads the metadata of `states`, for a new buffer with stacks of `num_frames`."""
        self.holds_items = states[0].config.holds_items
        # A buffer that is listed twice yields the same shard objects, so its memory counts once.
        shards = {
            id(x): [_get_local_shard(x, i) for i in range(get_shard_count(x))] for x in states
        }
        self.sources = [shard for x in states for shard in shards[id(x)]]
        slots = [_read_slot_metadata(x, num_frames) for x in self.sources]
        self.locations = [x.location for x in slots]

        configs = [x.config for x in self.sources]
        pointers = [steps.fetch_pointers(x) for x in states]
        self.pointers = steps.Pointers(*map(np.concatenate, zip(*pointers, strict=True)))
        self.ring_buffer = np.repeat(np.arange(len(states)), [len(x.size) for x in pointers])
        self.ring_source = np.repeat(np.arange(len(configs)), [x.num_rings for x in configs])
        self.ring_env = np.concatenate([np.arange(x.num_rings) for x in configs])
        self._ring_length = np.array([x.ring_length for x in configs])[self.ring_source]
        self._oldest_id = compute_offsets(self._ring_length)
        self.newest_id = self._oldest_id + self.pointers.size - 1
        self._slot_offset = self.pointers.slot - 1 - self.newest_id

        self._progress = _concatenate_on_host([x.progress for x in slots])
        if not self.holds_items:
            self._location = _concatenate_on_host(self.locations)
            self._episode = _concatenate_on_host([x.episode for x in slots])
            self._stack_start = self._location[:, 0]
            if num_frames > 1:
                self._stack_start = _concatenate_on_host([x.stack_start for x in slots])

        segments = self._find_segments()
        old_num_frames = np.array([x.num_frames for x in configs])[self.ring_source[segments.ring]]
        episode_step = self._progress[self._get_row(segments.ring, segments.first)] >> 1
        drop_count = observations.count_incomplete_stacks(old_num_frames, num_frames, episode_step)
        if drop_count.any():
            segments = segments.take_suffixes(segments.length - drop_count)
        self.segments = segments

    @property
    def num_rings(self) -> int:
        return len(self.ring_env)

    def _find_segments(self) -> Segments:
        """Returns a segment for each stored episode, or for each contiguous range of items."""
        is_last = (self._progress & 1).astype(bool)
        nonempty = np.flatnonzero(self.pointers.size)
        is_last[self._get_row(nonempty, self.newest_id[nonempty])] = True
        row = np.flatnonzero(is_last)
        ring = np.searchsorted(self._oldest_id, row, "right") - 1
        oldest = self._oldest_id[ring]
        last = oldest + (row - oldest - self.get_slot(ring, oldest)) % self._ring_length[ring]
        # An ID past its ring's newest belongs to an empty slot, whose flags are stale.
        is_stored = last <= self.newest_id[ring]
        last = np.sort(last[is_stored], kind="stable")
        first = np.maximum(np.append(0, last + 1)[:-1], oldest[is_stored])
        return Segments(ring[is_stored], first, last + 1 - first)

    def get_slot(self, ring: Any, step_id: Any) -> Any:
        """Returns the slots of steps within their rings."""
        return (step_id + self._slot_offset[ring]) % self._ring_length[ring]

    def _get_row(self, ring: Any, step_id: Any) -> Any:
        """Returns the slots of steps, numbered across all sources."""
        return self._oldest_id[ring] + self.get_slot(ring, step_id)

    def get_episode_number(self, segments: Segments) -> np.ndarray:
        """Returns the episode number of each segment of transitions in its source."""
        number: np.ndarray = self._episode[self._get_row(segments.ring, segments.first)]
        return number

    def get_obs_start(self, ring: Any, step_id: Any) -> Any:
        """Returns the observation position of the oldest frame in each step's stack."""
        return self._stack_start[self._get_row(ring, step_id)]

    def get_obs_stop(self, ring: Any, step_id: Any) -> Any:
        """Returns the observation position after each step's `next_obs`."""
        return observations.get_run_stop(self._location, self._get_row(ring, step_id))

    def count_obs_slots(self, segments: Segments) -> np.ndarray:
        """Returns the number of observation slots that each segment needs."""
        if self.holds_items:
            return np.zeros_like(segments.first)
        start = self.get_obs_start(segments.ring, segments.first)
        count: np.ndarray = self.get_obs_stop(segments.ring, segments.last) - start
        return count

    def has_end_flag(self, segments: Segments) -> np.ndarray:
        """Returns which segments end with a flagged step, or with an item before a boundary."""
        return self._progress[self._get_row(segments.ring, segments.last)] & 1 > 0

    def is_cut(self, segments: Segments) -> np.ndarray:
        """Returns which segments lack the first step of their episode."""
        return self._progress[self._get_row(segments.ring, segments.first)] >> 1 > 0

    def sum_by_ring(self, segments: Segments, values: np.ndarray) -> np.ndarray:
        """Returns `[R]` the sum of one value per segment, for each source ring."""
        return sum_by_group(segments.ring, values, self.num_rings)

    def count_steps(self, segments: Segments) -> np.ndarray:
        """Returns `[R]` the number of steps in `segments`, for each source ring."""
        return self.sum_by_ring(segments, segments.length)


def sum_by_group(group: np.ndarray, values: np.ndarray, group_count: int) -> np.ndarray:
    """Returns `[group_count]` the sum of the `values` in each group."""
    return np.bincount(group, values, group_count).astype(np.int64)


def compute_offsets(lengths: np.ndarray) -> np.ndarray:
    """Returns the exclusive prefix sum of `lengths`."""
    return np.cumsum(lengths, dtype=np.int64) - lengths


def _get_local_shard(state: State, shard_index: int) -> State:
    """Returns a shard on one device: the first replica, if the shard is replicated."""
    shard: State = jax.tree.map(
        lambda x: x.addressable_data(0), access.get_shard(state, shard_index)
    )
    return shard


def _concatenate_on_host(arrays: Sequence[Any]) -> np.ndarray:
    """Concatenates device arrays in NumPy. A single CPU array is not copied."""
    return np.asarray(arrays[0]) if len(arrays) == 1 else np.concatenate(arrays)


class _SlotMetadata(NamedTuple):
    """The metadata of every slot of one source. Plain items have only `progress`.

    Attributes:
      progress: Bit 0 is set if the step ends its episode, or the item ends its segment. The higher
        bits hold `episode_step`, clipped to the old stack depth.
      episode: The episode number.
      location: `obs_location` at the new stack depth.
      stack_start: The observation position of the stack's oldest frame, if the new depth exceeds 1.
    """

    progress: Array
    episode: Array | None = None
    location: Array | None = None
    stack_start: Array | None = None


@make_jit_decorator(1)
def _read_slot_metadata(source: State, num_frames: int) -> _SlotMetadata:
    # Each output costs one pass over the step table, so `progress` packs two fields.
    config = source.config
    if config.holds_items:
        return _SlotMetadata(_find_item_boundaries(source).ravel().astype(np.uint8))
    leaves = steps.get_packed_leaves(source)
    episode_step = leaves["episode_step", 0]
    ended = leaves["terminated", 0] | leaves["truncated", 0]
    progress = jnp.minimum(episode_step, config.num_frames) << 1 | ended
    progress = progress.astype(np.min_scalar_type(2 * config.num_frames + 1))
    old_location = leaves["obs_location", 0].reshape(config.num_rings, config.ring_length, -1)
    newest_location = steps.get_newest_address(source).read(source, "obs_location")[:, None]
    location = observations.restack_locations(config, num_frames, old_location, newest_location)
    location = location.reshape(config.capacity, -1)
    start = (
        observations.get_run_start(num_frames, location, episode_step) if num_frames > 1 else None
    )
    return _SlotMetadata(progress, leaves["episode", 0], location, start)


def _find_item_boundaries(source: State) -> Array:
    """Returns `[E, slots]` whether the next item, stored or yet to be added, starts a segment."""
    shape = source.config.num_rings, source.config.ring_length
    if not source.config.has_segment_boundaries:
        return jnp.zeros(shape, bool)
    episode, newest = (
        steps.get_packed_leaves(source)["episode", 0].reshape(shape),
        steps.get_newest_address(source),
    )
    is_newest = lax.iota(jnp.int32, episode.size).reshape(shape) == newest.slot[:, None]
    following = jnp.where(
        is_newest, newest.pointers.newest_episode[:, None], jnp.roll(episode, -1, 1)
    )
    is_last: Array = episode != following
    return is_last
