"""Jits the public functions, with and without donation, and transfers their arguments.

JAX may read a NumPy argument after the call has returned, so each one is copied. Dispatch time
grows with the number of arrays, so small arrays are packed into one int32 vector.
"""

import collections
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay import backend
from jaxreplay._utils import formatting
from jaxreplay._utils.records import Record
from jaxreplay.buffer.state import (
    Config,
    State,
    get_layout_leaf,
    is_traced,
    nbytes,
    validate_not_donated,
)

_LARGE_COPY_BYTES = 64e6
_warned_configs: set[Config] = set()
_SCALAR_TYPES = {type(None), bool, int, float, str}
# Packing copies a leaf twice. Above this size, that costs more than passing one more array.
_MAX_LEAF_BYTES = 2**14
MAX_PACKED_BYTES = 2**16
# Each shape and dtype needs one kernel to unpack, which adds compile time.
_MAX_KINDS = 24
_PADS = [np.zeros(count, np.uint8) for count in range(4)]
_PACKABLE = {np.dtype(x) for x in ("?", "i1", "u1", "i2", "u2", "i4", "u4", "f4")}
_UNPACKED_KIND = (0,), np.dtype(np.int32)  # A leaf of this shape and dtype is never packed.


def make_jit_decorator[**P, T](
    *static_argnums: int, donate: bool = False
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Returns a decorator like `jax.jit`, for functions that take their arguments by position.

    It copies NumPy arguments, and raises a descriptive error if the state was already donated.
    """

    def decorate(fn: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(fn)
        def call_with_standard_promotion(*args: Any) -> T:
            # `casting` validates the input dtypes, so the user's promotion mode need not apply.
            with jax.numpy_dtype_promotion("standard"):
                return fn(*args)  # type: ignore[call-arg]

        compiled = jax.jit(
            call_with_standard_promotion,
            static_argnums=static_argnums,
            donate_argnums=0 if donate else (),
        )

        def call(*args: Any) -> T:
            try:
                result: T = compiled(
                    *[copy_numpy_leaves(x) if _can_alias_caller(x) else x for x in args]
                )
            except RuntimeError, ValueError:
                for state in jax.tree.leaves(args[0], lambda x: isinstance(x, State)):
                    if isinstance(state, State):
                        validate_not_donated(state)
                raise
            return result

        return call  # type: ignore[return-value]

    return decorate


def _can_alias_caller(argument: Any) -> bool:
    """Returns false for common arguments that need no copy, without traversing their leaves."""
    if type(argument) is State:
        return isinstance(get_layout_leaf(argument), np.ndarray)
    return type(argument) is not PackedInputs


def make_state_writer(fn: Callable[..., State], *static_argnums: int) -> Callable[..., State]:
    """Returns `fn(state, *args)` jitted, as `call(donate, state, *args)`."""
    copying, donating = (
        make_jit_decorator(*static_argnums)(fn),
        make_jit_decorator(*static_argnums, donate=True)(fn),
    )

    def call(donate: bool, state: State, *args: Any) -> State:
        if donate:
            return donating(state, *args)
        result = copying(state, *args)
        if not is_traced(result):
            _warn_of_large_copy(result)
        return result

    return call


def _warn_of_large_copy(state: State) -> None:
    if nbytes(state) > _LARGE_COPY_BYTES and state.config not in _warned_configs:
        _warned_configs.add(state.config)
        warnings.warn(
            f"This call copied a buffer of {formatting.format_bytes(nbytes(state))}, to keep the "
            "old state valid. In a Python loop, pass donate=True to update it in place.",
            stacklevel=4,
        )


def copy_numpy_leaves[T](tree: T) -> T:
    """Returns a pytree whose NumPy arrays share no memory with those of `tree`."""
    if type(tree) in _SCALAR_TYPES:
        return tree
    leaves, structure = jax.tree_util.tree_flatten(tree)
    if not any([isinstance(x, np.ndarray) for x in leaves]):
        return tree
    copy: T = jax.tree.unflatten(
        structure, [x.copy() if isinstance(x, np.ndarray) else x for x in leaves]
    )
    return copy


class Packing:
    """Assigns each leaf to an offset in the packed vector, or to a separate array.

    Args:
      leaves: Objects with `shape` and `dtype`.
      separate: The indices of leaves that must not be packed.

    Attributes:
      packed: The indices of the leaves in the vector. Leaves of one dtype are contiguous.
      separate: The indices of the other leaves.
      length: The vector's length in int32s.
    """

    def __init__(self, leaves: Sequence[Any], separate: Collection[int] = ()) -> None:
        self.leaves = leaves
        self._groups: dict[np.dtype, list[int]] = {}
        free_bytes = MAX_PACKED_BYTES
        for index, x in enumerate(leaves):
            fits = 0 < count_bytes(x) <= min(_MAX_LEAF_BYTES, free_bytes)
            if fits and x.dtype in _PACKABLE and index not in separate:
                self._groups.setdefault(x.dtype, []).append(index)
                free_bytes -= count_bytes(x) + -count_bytes(x) % 4
        self._parts = []  # `split` joins these entries of `[*leaves, *_PADS]` to make the vector.
        self._offsets, end = {}, 0
        for group in self._groups.values():
            for index in group:
                self._offsets[index], end = end, end + count_bytes(leaves[index])
            self._parts += [*group, len(leaves) + -end % 4] if end % 4 else group
            end += -end % 4
        self.length = end // 4
        self.packed = sorted(self._offsets)
        self.separate = [index for index in range(len(leaves)) if index not in self._offsets]
        # With this structured dtype, NumPy splits a vector into its leaves in one call.
        self._record_dtype = np.dtype(
            {
                "names": [str(index) for index in self.packed],
                "formats": [(leaves[index].dtype, leaves[index].shape) for index in self.packed],
                "offsets": [self._offsets[index] for index in self.packed],
                "itemsize": end,
            }
        )

    def split(self, leaves: Sequence[Any]) -> tuple[bytes, list[np.ndarray]]:
        """Returns a copy of the vector, and the other leaves themselves, on the host."""
        padded = [*leaves, *_PADS]
        parts: list[Any] = [padded[index] for index in self._parts]
        try:
            vector = b"".join(parts)
        except TypeError:  # One of them is not contiguous.
            vector = b"".join([x.tobytes() for x in parts])
        return vector, [leaves[index] for index in self.separate] if self.separate else []

    def unpack(self, vector: Any, separate: Sequence[Any]) -> list[Any]:
        """The inverse of `split`, under `jit`."""
        leaves = dict(zip(self.separate, separate, strict=True))
        if vector is not None:
            leaves |= backend.with_cpu_kernel(self._unpack_vector)(vector)
        return [leaves[index] for index in range(len(leaves))]

    def _unpack_vector(self, vector: Array) -> dict[int, Array]:
        leaves = {}
        for dtype, group in self._groups.items():
            start, sizes = self._offsets[group[0]] // 4, tuple(self.leaves[x].size for x in group)
            group_words = vector[start : start + -(-sum(sizes) * dtype.itemsize // 4)]
            flat = (
                lax.bitcast_convert_type(group_words, _get_bitcast_dtype(dtype))
                .ravel()
                .astype(dtype)
            )
            for index, x in zip(
                group, backend.split_columns(flat[: sum(sizes)], sizes=sizes), strict=True
            ):
                leaves[index] = x.reshape(self.leaves[index].shape)
        return leaves

    def pack(self, leaves: Sequence[Array]) -> list[Array]:
        """Packs `[N, ...]` leaves under `jit`: `[N, length]` vectors, then the separate leaves."""

        def pack_group(group: list[int]) -> Array:
            x = jnp.concatenate([leaves[n].reshape(len(leaves[n]), -1) for n in group], axis=1)
            x = x.astype(_get_bitcast_dtype(x.dtype))
            if (per_int := 4 // x.itemsize) > 1:
                x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % per_int))).reshape(len(x), -1, per_int)
            return lax.bitcast_convert_type(x, jnp.int32)

        parts = [pack_group(group) for group in self._groups.values()]
        vectors = jnp.concatenate(parts or [jnp.zeros((len(leaves[0]), 0), jnp.int32)], axis=1)
        return [vectors, *(leaves[index] for index in self.separate)]

    def unpack_on_host(self, arrays: Sequence[Array]) -> list[Sequence[np.ndarray]]:
        """Returns the leaves of each of the N rows from `pack`, as NumPy views."""
        vectors = np.asarray(arrays[0])
        rows: list[Any] = (
            np.frombuffer(vectors, self._record_dtype).tolist()
            if self.packed
            else [()] * len(vectors)
        )
        if self.separate:
            rows = [list(leaves) for leaves in rows]
            for index, array in zip(self.separate, map(np.asarray, arrays[1:]), strict=True):
                for row, leaves in enumerate(rows):
                    leaves.insert(index, array[row, ...])
        return rows


class PackedInputs(Record):
    """Arguments whose small NumPy arrays are copied into one vector, and the others separately."""

    vector: np.ndarray | None
    separate: list[Any]
    packing: Packing = dataclasses.field(metadata={"static": True})

    @classmethod
    def pack(cls, values: Sequence[Any], is_tracing: bool) -> PackedInputs:
        """Copies each NumPy array once. If `is_tracing`, packs none, to keep them constants."""
        kinds = [
            (x.shape, x.dtype) if type(x) is np.ndarray and not is_tracing else _UNPACKED_KIND
            for x in values
        ]
        packing = _make_packing(tuple(kinds))
        vector, separate = packing.split(values)
        return cls(
            np.frombuffer(vector, np.int32) if vector else None,
            copy_numpy_leaves(separate),
            packing,
        )

    def unpack(self) -> list[Any]:
        """Returns the values that `pack` was given, under `jit`."""
        return self.packing.unpack(self.vector, self.separate)


@functools.cache
def _make_packing(kinds: tuple[tuple[tuple[int, ...], np.dtype], ...]) -> Packing:
    rare_kinds = {kind for kind, _ in collections.Counter(kinds).most_common()[_MAX_KINDS:]}
    separate = {index for index, kind in enumerate(kinds) if kind in rare_kinds}
    return Packing([jax.ShapeDtypeStruct(*x) for x in kinds], separate)


def count_bytes(x: Any) -> int:
    size: int = math.prod(x.shape) * x.dtype.itemsize
    return size


def _get_bitcast_dtype(dtype: np.dtype) -> np.dtype:
    """Returns uint8 for bool, which XLA cannot bitcast, and any other dtype unchanged."""
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype
