"""Maps pytree leaves to storage arrays: a `Table` for steps, and `Bundle`s for observations.

Both store many small leaves in one array, because each array adds kernels to every operation, and
each kernel must be compiled and launched.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay import backend
from jaxreplay._utils.arrays import make_column_indices, mask_tree
from jaxreplay.types import PyTree

# Leaves of up to this many 32-bit elements share a row, and therefore a write and a cache line.
_MAX_PACKED_SIZE = 8
# Checkpoints store the bundles, so a change to these two constants requires a new format.
_MIN_MEMBER_COUNT = 4
# Floats are bundled by size class, because members are padded to equal length for comparison.
_SIZE_CLASSES = (4, 16, 64, 256)

LeafName = tuple[str, int]  # A field's name, and a leaf's index in that field.
Arrays = tuple[Array, ...]


class Leaf(NamedTuple):
    """One array of one step: its pytree path, its shape and its stored dtype."""

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Spec(NamedTuple):
    """The structure of a pytree, and its leaves."""

    structure: Any
    leaves: tuple[Leaf, ...]

    @classmethod
    def from_tree(cls, tree: PyTree) -> Spec:
        """Returns the spec of a pytree of arrays or `ShapeDtypeStruct`s."""
        pairs, structure = jax.tree.flatten_with_path(tree)
        leaves = (Leaf(jax.tree_util.keystr(path), x.shape, np.dtype(x.dtype)) for path, x in pairs)
        return cls(structure, tuple(leaves))

    def make_example(self) -> PyTree:
        """Returns the pytree as `ShapeDtypeStruct`s."""
        structs = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.leaves)
        return self.structure.unflatten(structs)


def to_stored_dtype(x: Any) -> Any:
    """Views floats under 32 bits as integers: a CPU would upcast the entire array to write one."""
    is_narrow = jnp.issubdtype(x.dtype, jnp.floating) and jnp.finfo(x.dtype).bits in (8, 16)
    return x.view(f"u{x.itemsize}") if is_narrow else x


def from_stored_dtype(x: Any, leaf: Leaf) -> Any:
    """The inverse of `to_stored_dtype`."""
    return x if x.dtype == leaf.dtype else x.view(leaf.dtype)


class _Column(NamedTuple):
    name: LeafName
    leaf: Leaf
    packed: bool
    offset: int  # Its first column in the packed row, or the index of its array if not packed.


@dataclasses.dataclass(frozen=True)
class Table:
    """The storage layout of each field of a step, with its read and write operations.

    The first array holds the packed int32 rows. Each other leaf, called *wide*, has one array. Each
    is `[slots, size]`, because XLA may copy storage that is reshaped.
    """

    fields: tuple[tuple[str, Spec], ...]
    always_packed: tuple[str, ...] = ()

    @functools.cached_property
    def specs(self) -> dict[str, Spec]:
        return dict(self.fields)

    @functools.cached_property
    def columns(self) -> list[_Column]:
        columns, width, num_arrays = [], 0, 1
        for name, spec in self.fields:
            for leaf_index, leaf in enumerate(spec.leaves):
                is_small = 0 < leaf.size <= _MAX_PACKED_SIZE or name in self.always_packed
                packed = leaf.dtype.itemsize == 4 and is_small
                columns.append(
                    _Column((name, leaf_index), leaf, packed, width if packed else num_arrays)
                )
                width, num_arrays = width + leaf.size * packed, num_arrays + (not packed)
        return columns

    def _get_columns(self, name: str) -> list[_Column]:
        return [column for column in self.columns if column.name[0] == name]

    def list_array_names(self) -> list[str]:
        """Returns a user-facing name for each array."""
        packed, wide = (
            [x.name[0] + x.leaf.path for x in self.columns if x.packed == flag]
            for flag in (True, False)
        )
        return [f"rows [{', '.join(packed)}]", *wide]

    def allocate_arrays(self, count: int) -> Arrays:
        """Returns `count` slots of zeros."""
        width = sum(x.leaf.size for x in self.columns if x.packed)
        wide = (
            to_stored_dtype(jnp.zeros((count, x.leaf.size), x.leaf.dtype))
            for x in self.columns
            if not x.packed
        )
        return jnp.zeros((count, width), jnp.int32), *wide

    def list_wide_names(self) -> list[LeafName]:
        """Returns the leaf name of each array after the first."""
        return [column.name for column in self.columns if not column.packed]

    def pack(self, values: Mapping[str, PyTree], count: int) -> Arrays:
        """Returns the arrays that hold every field's values for `count` slots."""
        flat_values = jax.tree.leaves([values[name] for name in self.specs])
        pairs = zip(self.columns, flat_values, strict=True)
        leaves = {column.name: x.reshape(count, column.leaf.size) for column, x in pairs}
        return self.pack_rows(leaves, count), *(
            to_stored_dtype(leaves[name]) for name in self.list_wide_names()
        )

    def pack_rows(self, leaves: Mapping[LeafName, Array], count: int) -> Array:
        """Returns the packed rows for `count` slots."""
        packed = (x for x in self.columns if x.packed)
        parts = [_bitcast_to_int32(leaves[x.name]).reshape(count, x.leaf.size) for x in packed]
        return jnp.concatenate(parts or [jnp.zeros((count, 0), jnp.int32)], axis=-1)

    def unpack_rows(self, rows: Array) -> dict[LeafName, Array]:
        """The inverse of `pack_rows`."""
        return {
            column.name: _unpack_column(rows, column) for column in self.columns if column.packed
        }

    def overwrite_rows(self, rows: Array, leaves: Mapping[LeafName, Array]) -> Array:
        """Returns `rows` with the packed `leaves` replaced. Wide leaves are ignored."""
        for column in (x for x in self.columns if x.packed and x.name in leaves):
            values = _bitcast_to_int32(leaves[column.name]).reshape(
                *rows.shape[:-1], column.leaf.size
            )
            for element in range(column.leaf.size):
                is_target = make_column_indices(rows.shape) == column.offset + element
                rows = jnp.where(is_target, values[..., element : element + 1], rows)
        return rows

    def read(self, arrays: Arrays, slot: Array, name: str, rows: Array | None = None) -> PyTree:
        """Gathers one field; zeros at negative slots. `rows` are preloaded packed rows, if any."""

        def read_column(column: _Column) -> Array:
            if not column.packed:
                stored = backend.gather_rows(arrays[column.offset], slot)
                return from_stored_dtype(stored, column.leaf).reshape(
                    slot.shape + column.leaf.shape
                )
            packed_rows = (
                backend.take_in_bounds(arrays[0], jnp.maximum(slot, 0)) if rows is None else rows
            )
            return mask_tree(slot >= 0, _unpack_column(packed_rows, column))

        return self.specs[name].structure.unflatten(map(read_column, self._get_columns(name)))

    def update_field(
        self, arrays: Arrays, slot: Array, name: str, leaves: list[Array | None], how: str = "set"
    ) -> Arrays:
        """Writes the leaves of one field at `[B]` slots, except those given as `None`."""
        updated = list(arrays)
        for column, x in zip(self._get_columns(name), leaves, strict=True):
            if x is None:
                continue
            x = x.reshape(slot.size, column.leaf.size)
            if column.packed:
                write = slot, _bitcast_to_int32(x)
                updated[0] = backend.scatter_rows(updated[0], write, how=how, column=column.offset)
            else:
                updated[column.offset] = backend.scatter_rows(
                    updated[column.offset], (slot, to_stored_dtype(x)), how=how
                )
        return tuple(updated)


def _bitcast_to_int32(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _unpack_column(rows: Array, column: _Column) -> Array:
    part = lax.slice_in_dim(rows, column.offset, column.offset + column.leaf.size, axis=-1)
    x = lax.bitcast_convert_type(part, column.leaf.dtype)
    return x.reshape(rows.shape[:-1] + column.leaf.shape)


class Bundle(NamedTuple):
    """Leaves of one dtype, concatenated into one row. Most bundles have a single member.

    Attributes:
      leaf_indices: The members' indices among the observation's leaves, in increasing order.
      sizes: Each member's element count.
      leaf: The concatenated row.
    """

    leaf_indices: tuple[int, ...]
    sizes: tuple[int, ...]
    leaf: Leaf

    def join(self, members: Sequence[Any]) -> Any:
        """Concatenates the members into `[..., size]` rows, in JAX or in NumPy."""
        if len(members) == 1:
            return members[0]
        return (np if isinstance(members[0], np.ndarray) else jnp).concatenate(members, axis=-1)

    def split(self, rows: Any) -> Sequence[Any]:
        """The inverse of `join`."""
        if len(self.sizes) == 1:
            return [rows]
        if isinstance(rows, np.ndarray):
            return np.split(rows, np.cumsum(self.sizes)[:-1], axis=-1)
        return backend.split_columns(rows, sizes=self.sizes)

    def split_by_member(self, rows: Any) -> Any:
        """Returns `[..., members, longest]`, in which a shorter member repeats its last element."""
        sizes = np.array(self.sizes)[:, None]
        if sizes.min() == sizes.max():
            return rows.reshape(*rows.shape[:-1], len(sizes), -1)
        return rows[..., sizes.cumsum(0) - sizes + np.minimum(np.arange(sizes.max()), sizes - 1)]


def build_bundles(leaves: Sequence[Leaf]) -> tuple[Bundle, ...]:
    """Returns the bundles of `leaves`, ordered by their first members."""
    leaves_by_kind: dict[Any, list[int]] = {}
    for leaf_index, leaf in enumerate(leaves):
        size_class = int(np.searchsorted(_SIZE_CLASSES, leaf.size))
        is_small = leaf.size > 0 and size_class < len(_SIZE_CLASSES)
        kind = leaf.dtype, size_class * jnp.issubdtype(leaf.dtype, jnp.inexact)
        leaves_by_kind.setdefault(kind if is_small else leaf_index, []).append(leaf_index)
    groups = [
        tuple(group)
        for leaf_indices in leaves_by_kind.values()
        for group in (
            [leaf_indices] if len(leaf_indices) >= _MIN_MEMBER_COUNT else zip(leaf_indices)
        )
    ]

    def make_bundle(leaf_indices: tuple[int, ...]) -> Bundle:
        first, sizes = (
            leaves[leaf_indices[0]],
            tuple(leaves[leaf_index].size for leaf_index in leaf_indices),
        )
        path = first.path + f" and {len(leaf_indices) - 1} more" * (len(leaf_indices) > 1)
        return Bundle(leaf_indices, sizes, Leaf(path, (sum(sizes),), first.dtype))

    return tuple(map(make_bundle, sorted(groups)))
