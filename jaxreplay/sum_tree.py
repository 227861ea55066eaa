"""A wide sum-tree in one flat array. It knows numbers only: no steps, no episodes.

Each level is padded to complete rows of `fan_out` siblings. The top level is one row, and the last
holds the leaves. The array stores the lowest levels, top first, and any levels above those are
computed when the tree is read. A parent is always recomputed from its children, never adjusted by
a difference, so the tree cannot drift from its leaves.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay import backend
from jaxreplay._utils.arrays import broadcast_like, select_tree
from jaxreplay._utils.randomness import GOLDEN_RATIO_BITS, hash_uint32, to_unit_interval

# A float32 position cannot distinguish the leaves below a node that holds less than this fraction
# of the total. Such a node is a small part of a stratum, so a new position is drawn within it.
_REDRAW_BELOW = 2.0**-12
# A wider row is halved first, which takes fewer operations to trace and compile.
_MAX_UNSTACKED_WIDTH = 8


class _Cursor(NamedTuple):
    """The state of `[B]` descents."""

    node: Array  # Numbered within its level.
    offset: Array  # The position within that node's value.


# Takes `[B]` rows, and a function from their sums to offsets. Returns the child in each row that
# holds the offset, numbered within the row, and the offset within that child.
_RowSearch = Callable[[Array, Callable[[Array], Array]], _Cursor]


class _UpperLevel(NamedTuple):
    """A level that a read passes over in full, as `[rows, fan_out]` arrays."""

    values: Array
    ends: Array  # The inclusive prefix sums of each row.


@dataclasses.dataclass(frozen=True)
class Tree:
    """The shape of a tree, and the operations on its array of nodes.

    Attributes:
      leaf_count: How many numbers it holds.
      fan_out: Children per node, a power of two.
      max_stored_levels: How many levels the array holds at most, the leaves included.
      is_minimum: Whether a parent is the minimum of its children, not their sum.
    """

    leaf_count: int
    fan_out: int
    max_stored_levels: int
    is_minimum: bool = False

    @classmethod
    def from_layout(cls, layout: str, leaf_count: int, is_minimum: bool = False) -> Tree:
        """Returns a tree in a layout that `backend.choose_tree_layout` gave."""
        return cls(leaf_count, *backend.choose_tree_shape(layout, leaf_count), is_minimum)

    @functools.cached_property
    def _row_counts(self) -> tuple[int, ...]:
        """The number of rows in each level, stored or not, leaves first."""
        counts = [-(-self.leaf_count // self.fan_out)]
        while counts[-1] > 1:
            counts.append(-(-counts[-1] // self.fan_out))
        return tuple(counts)

    @functools.cached_property
    def _first_rows(self) -> tuple[int, ...]:
        """The array's row at which each stored level starts, leaves first."""
        top_first = self._row_counts[: self.max_stored_levels][::-1]
        return (0, *itertools.accumulate(top_first[:-1]))[::-1]

    @property
    def _level_bits(self) -> int:
        return self.fan_out.bit_length() - 1

    @property
    def identity(self) -> float:
        """The identity element, which an unused leaf holds."""
        return np.inf if self.is_minimum else 0.0

    def create_nodes(self) -> Array:
        """Returns the nodes of a tree whose leaves are all unused."""
        row_count = self._first_rows[0] + self._row_counts[0]
        return jnp.full(row_count * self.fan_out, self.identity, jnp.float32)

    def build_nodes(self, leaves: Array) -> Array:
        """Returns the nodes over `[leaf_count]` values."""
        padding = (self._first_rows[0] * self.fan_out, -self.leaf_count % self.fan_out, 0)
        nodes = lax.pad(backend.materialize_on_cpu(leaves), np.float32(self.identity), [padding])
        return self._recompute_above(nodes, 0)

    def get_root(self, nodes: Array) -> Array:
        """Returns the sum, or the minimum, of all leaves."""
        if self.is_minimum:
            return self._slice_level(nodes, len(self._first_rows) - 1).min()
        if upper_levels := self._compute_upper_levels(nodes):
            return upper_levels[-1].ends[0, -1]
        return self._reduce_rows(nodes[: self.fan_out])

    def gather_leaves(self, nodes: Array, leaf: Array) -> Array:
        """Returns the values of some leaves, and 0 for negative ones."""
        return backend.gather_rows(nodes, self._locate_leaf(leaf))

    def get_leaves(self, nodes: Array) -> Array:
        """Returns the `[leaf_count]` values."""
        return self._slice_level(nodes, 0)[: self.leaf_count]

    def update_leaves(self, nodes: Array, leaf: Array, value: Array) -> Array:
        """Returns the nodes with `[B]` leaves changed.

        A negative leaf is skipped. One that occurs twice must get the same value twice.
        """
        first_rows = self._first_rows
        if leaf.size == 1 and len(first_rows) > 1:
            path = backend.with_read_barrier(self._compute_path)(nodes, leaf[0], value[0])
            return backend.scatter_rows(nodes, path)
        nodes = backend.scatter_rows(nodes, (self._locate_leaf(leaf), value))

        @backend.with_read_barrier
        def compute_parents(nodes: Array, leaf: Array, level: Array) -> tuple[Array, Array]:
            first_child_row, first_parent_row, shift = level
            parent = jnp.maximum(leaf, 0) >> shift
            children = _gather_rows(nodes.reshape(-1, self.fan_out), first_child_row + parent)
            return first_parent_row * self.fan_out + parent, self._reduce_rows(children)

        def update_level(nodes: Array, level: Array) -> tuple[Array, None]:
            return backend.scatter_rows(nodes, compute_parents(nodes, leaf, level)), None

        # Levels with fewer rows than there are changes are cheaper to reduce in full. One alone
        # would take as many kernels as in the loop, but new ones to compile.
        highest = len(first_rows) - 1
        height = sum(count > leaf.size for count in self._row_counts[:highest])
        height = highest if height == highest - 1 else height
        levels = [(*first_rows[h : h + 2], self._level_bits * (h + 1)) for h in range(height)]
        if levels:
            nodes, _ = backend.run_short_loop(
                update_level, nodes, jnp.array(levels, jnp.int32), fuse=False
            )
        return self._recompute_above(nodes, height)

    def find_leaves(self, nodes: Array, position: Array, noise: Array) -> Array:
        """Returns the leaves at `[B]` positions along the total.

        A leaf of value 0 is never returned, unless all are 0.

        Args:
          nodes: Of a sum-tree.
          position: Fractions of the total, in [0, 1].
          noise: Random uint32s, for the precision that `position` lacks.
        """
        return self._descend_from_root(nodes, position, noise).node

    def find_leaves_within(
        self, nodes: Array, ranges: tuple[Array, Array], longest: int, position: Array, noise: Array
    ) -> tuple[Array, Array]:
        """Does `find_leaves` as if only some ranges of leaves existed. Also returns their total.

        Each range is the union of a few complete subtrees. This finds one of those in a small tree
        over their sums, and descends from there. Nothing is subtracted from a sum, so the excluded
        leaves may have any magnitude.

        Args:
          nodes: Of a sum-tree.
          ranges: The `[R]` starts and stops of ranges that do not overlap.
          longest: A bound on their lengths.
          position: Fractions of their total, in [0, 1].
          noise: Random uint32s.
        """
        depth = min((longest.bit_length() - 1) // self._level_bits + 1, len(self._row_counts))
        row, sums = self._cover_ranges(nodes, *ranges, depth)
        small = dataclasses.replace(self, leaf_count=sums.size)
        small_nodes = small.build_nodes(sums.ravel())
        subtree, offset = small._descend_from_root(
            small_nodes, position, hash_uint32(noise + GOLDEN_RATIO_BITS)
        )
        subtree_row, sibling = subtree >> self._level_bits, subtree & (self.fan_out - 1)
        cursor = _Cursor(
            backend.take_in_bounds(row.ravel(), subtree_row) * self.fan_out + sibling, offset
        )
        total = small.get_root(small_nodes)
        height = lax.rem(subtree_row >> 1, np.int32(depth))  # Each height has two rows.
        return self._descend(nodes, cursor, total, noise, depth - 1, height).node, total

    def _locate_leaf(self, leaf: Array) -> Array:
        return jnp.where(leaf < 0, -1, self._first_rows[0] * self.fan_out + leaf)

    def _slice_level(self, nodes: Array, height: int) -> Array:
        start = self._first_rows[height] * self.fan_out
        return nodes[start : start + self._row_counts[height] * self.fan_out]

    def _reduce_rows(self, siblings: Array) -> Array:
        return _reduce_siblings(siblings, lax.min if self.is_minimum else lax.add)

    def _pad_level(self, values: Array) -> Array:
        return lax.pad(values, np.float32(self.identity), [(0, -values.size % self.fan_out, 0)])

    def _compute_upper_levels(self, nodes: Array) -> list[_UpperLevel]:
        """Returns a sum-tree's highest stored level and those above it, unless all are stored."""
        levels: list[_UpperLevel] = []
        if len(self._first_rows) < len(self._row_counts):
            values = self._slice_level(nodes, len(self._first_rows) - 1)
            for _ in self._row_counts[len(self._first_rows) - 1 :]:
                rows = values.reshape(-1, self.fan_out)
                levels.append(_UpperLevel(rows, _compute_row_ends(rows)))
                values = self._pad_level(levels[-1].ends[:, -1])
        return levels

    def _recompute_above(self, nodes: Array, height: int) -> Array:
        """Recomputes all stored levels above the one at `height`."""
        if not (count := len(self._first_rows) - 1 - height):
            return nodes

        @backend.with_read_barrier
        def compute_top(nodes: Array) -> Array:
            levels = [self._slice_level(nodes, height)]
            for _ in range(count):
                parents = self._reduce_rows(levels[0].reshape(-1, self.fan_out))
                # Otherwise a GPU kernel would recompute all that is below each of its nodes.
                levels.insert(0, backend.materialize_on_accelerator(self._pad_level(parents)))
            return jnp.concatenate(levels[:-1])

        top = compute_top(nodes)
        # Under `vmap`, XLA would turn an update of a slice into a pass over all nodes.
        return backend.scatter_rows(nodes, (lax.iota(jnp.int32, len(top)), top))

    def _compute_path(self, nodes: Array, leaf: Array, value: Array) -> tuple[Array, Array]:
        """Returns the indices of one leaf and its stored ancestors, and their new values."""
        first_rows: Any = np.array(self._first_rows, np.int32)
        path = jnp.maximum(leaf, 0) >> np.arange(len(first_rows), dtype=np.int32) * self._level_bits
        rows = first_rows + (path >> self._level_bits)
        siblings = _gather_rows(nodes.reshape(-1, self.fan_out), rows)

        def compute_parent(value: Array, level: tuple[Array, Array]) -> tuple[Array, Array]:
            row, node = level
            is_changed = np.arange(self.fan_out, dtype=np.int32) == node & (self.fan_out - 1)
            return self._reduce_rows(jnp.where(is_changed, value, row)), value

        start = broadcast_like(value, siblings[0, 0])
        _, values = backend.run_short_loop(compute_parent, start, (siblings, path))
        return jnp.where(leaf < 0, -1, first_rows * self.fan_out + path), values

    def _cover_ranges(
        self, nodes: Array, start: Array, stop: Array, depth: int
    ) -> tuple[Array, Array]:
        """Returns the largest subtrees in the lowest `depth` levels that are within some ranges.

        In each level they are among the siblings of a range's first or last complete node.

        Returns:
          `[R, depth, 2, 1]` those two rows of siblings, leaves first and numbered within their
          level. Then their nodes' sums along the last axis, with 0 for those that are not used.
        """
        fan_out, bits = self.fan_out, self._level_bits
        height = np.arange(depth, dtype=np.int32).reshape(1, -1, 1, 1)
        start, stop = (x.reshape(-1, 1, 1, 1) for x in (start, stop))
        low, high = -(-start >> height * bits), stop >> height * bits
        row = jnp.where(low < high, jnp.concatenate([low, high - 1], axis=2) >> bits, 0)
        node = row * fan_out + np.arange(fan_out, dtype=np.int32).reshape(1, 1, 1, -1)
        # The parent of a complete row represents it.
        is_complete = (low <= row * fan_out) & ((row + 1) * fan_out <= high) & (height < depth - 1)
        is_repeat = (row == row[:, :, :1]) & np.array([False, True]).reshape(1, 1, 2, 1)
        is_used = (low <= node) & (node < high) & ~is_complete & ~is_repeat
        first_rows = np.array(self._first_rows[:depth], np.int32).reshape(1, -1, 1)
        stored_count = first_rows.size
        sums = [_gather_rows(nodes.reshape(-1, fan_out), row[:, :stored_count, :, 0] + first_rows)]
        upper_levels = self._compute_upper_levels(nodes)[1 : depth + 1 - stored_count]
        for h, level in enumerate(upper_levels, stored_count):
            sums.append(_gather_rows(level.values, row[:, h : h + 1, :, 0]))
        return row, jnp.where(is_used, jnp.concatenate(sums, axis=1), 0)

    def _descend_from_root(self, nodes: Array, position: Array, noise: Array) -> _Cursor:
        total = self.get_root(nodes)
        # Rounding to exactly 0 or 1 would bias draws to the outermost leaves, however light.
        offset = jnp.clip(position, 2.0**-32, 1 - 2.0**-24) * total
        cursor = _Cursor(jnp.zeros_like(offset, jnp.int32), offset)
        return self._descend(nodes, cursor, total, noise, len(self._row_counts))

    def _descend(
        self,
        nodes: Array,
        cursor: _Cursor,
        total: Array,
        noise: Array,
        count: int,
        start_height: Array | None = None,
    ) -> _Cursor:
        """Descends through the lowest `count` levels, and returns leaves and offsets within them.

        Args:
          nodes: Of a sum-tree.
          cursor: `[B]` nodes just above those levels, and an offset within each.
          total: What the offsets were fractions of.
          noise: `[B]` random uint32s.
          count: How many levels.
          start_height: `[B]` how far above the leaves each node is, if some are below `count`.
        """

        def descend_level(cursor: _Cursor, height: Any, search_row: _RowSearch) -> _Cursor:
            is_active = None if start_height is None else height < start_height
            row = cursor.node if is_active is None else jnp.where(is_active, cursor.node, 0)
            level_noise = noise + jnp.uint32(height) * GOLDEN_RATIO_BITS
            fit_offset = functools.partial(_fit_offset, cursor.offset, total, level_noise)
            child, offset = search_row(row, fit_offset)
            below = _Cursor(row * self.fan_out + child, offset)
            return below if is_active is None else select_tree(is_active, below, cursor)

        def descend_stored_level(cursor: _Cursor, level: Array) -> tuple[_Cursor, None]:
            first_row, height = level
            search = functools.partial(_search_values, nodes.reshape(-1, self.fan_out), first_row)
            return descend_level(cursor, height, search), None

        upper_levels = self._compute_upper_levels(nodes)
        lower_count = len(self._first_rows) - bool(upper_levels)
        for height in reversed(range(lower_count, count)):
            search = functools.partial(_search_ends, upper_levels[height - lower_count].ends)
            cursor = descend_level(cursor, height, search)
        levels = [(self._first_rows[h], h) for h in reversed(range(min(lower_count, count)))]
        if levels:
            table = jnp.array(levels, jnp.int32)
            cursor, _ = backend.run_short_loop(
                descend_stored_level, cursor, table, fuse=len(levels) == 1
            )
        return cursor


@backend.with_cpu_kernel
def _gather_rows(rows: Array, index: Array) -> Array:
    return backend.take_in_bounds(rows, index)


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _reduce_siblings(siblings: Array, combine: Callable[[Array, Array], Array]) -> Array:
    """Reduces the last axis in a fixed order. `lax.reduce` may use another in another program."""
    while (width := siblings.shape[-1]) > _MAX_UNSTACKED_WIDTH:
        siblings = combine(*lax.split(siblings, (width // 2,) * 2, siblings.ndim - 1))
    return functools.reduce(combine, jnp.unstack(siblings, axis=-1))


def _compute_row_ends(rows: Array) -> Array:
    """Returns each row's inclusive prefix sums, from one kernel.

    Every sum adds in the same order, so they never decrease, and a value of 0 changes nothing.
    A parallel `cumsum` guarantees neither.
    """
    last, column = (lax.broadcasted_iota(jnp.int32, (1, *rows.shape[1:] * 2), x) for x in (1, 2))
    prefixes = jnp.where(column <= last, rows[:, None], 0)
    return backend.materialize_on_accelerator(_reduce_siblings(prefixes, lax.add))


@functools.partial(jax.jit, inline=True)
def _fit_offset(offset: Array, total: Array, noise: Array, row_sum: Array) -> Array:
    """Returns an offset in `[0, row_sum)`, which therefore falls into a non-empty child."""
    redrawn = to_unit_interval(hash_uint32(noise)) * row_sum
    offset = lax.select(row_sum < total * _REDRAW_BELOW, redrawn, offset)
    # In an empty row, a negative offset selects the first child.
    return lax.min(offset, jnp.where(row_sum > 0, row_sum * np.float32(1 - 2.0**-24), -1))


def _search_values(
    rows: Array, first_row: Array, row: Array, fit_offset: Callable[[Array], Array]
) -> _Cursor:
    """A `_RowSearch` that gathers each row and accumulates it."""
    children = _gather_rows(rows, backend.prefetch_rows(rows, first_row + row))
    *ends, row_sum = itertools.accumulate(jnp.unstack(children, axis=-1), lax.add)
    offset = fit_offset(row_sum)
    child, start = jnp.zeros_like(row), jnp.zeros_like(offset)
    for end in ends:
        is_past = lax.le(end, offset)
        child = lax.add(child, lax.convert_element_type(is_past, jnp.int32))
        start = lax.select(is_past, end, start)
    return _Cursor(child, offset - start)


def _search_ends(ends: Array, row: Array, fit_offset: Callable[[Array], Array]) -> _Cursor:
    """A `_RowSearch` that bisects the prefix sums of an `_UpperLevel`."""
    fan_out, ends = ends.shape[1], ends.ravel()
    node = first_node = row * fan_out
    offset = fit_offset(backend.take_in_bounds(ends, first_node + (fan_out - 1)))
    start, stride = jnp.zeros_like(offset), fan_out
    while stride := stride // 2:
        end = backend.take_in_bounds(ends, node + (stride - 1))
        is_past = lax.le(end, offset)
        node, start = lax.select(is_past, node + stride, node), lax.select(is_past, end, start)
    return _Cursor(node - first_node, offset - start)
