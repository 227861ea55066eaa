"""The operations of `reference`, tuned for XLA's CPU backend. docs/backend.md has their gains."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._utils.arrays import broadcast_like, make_column_indices, reduce_any_over_vmap
from jaxreplay._utils.randomness import hash_uint32
from jaxreplay.backend import internals, reference
from jaxreplay.backend.barriers import materialize_on_cpu, with_cpu_kernel, with_read_barrier

_MAP_BATCH_SIZE, _MAX_LOOP_LENGTH = 60, 4096
# Fewer rows are not worth a pass, and more would be evicted from the cache before they are copied.
_MIN_PREFETCHED_ROWS, _MAX_PREFETCHED_ROWS = 8, 2**15
# LLVM vectorises no shorter loop than the first, and unrolls none as long as the second.
_MIN_VECTORISED_WIDTH, _MIN_ROLLED_WIDTH = 16, 80
# For patches of fewer numbers, XLA's own convolution is the slower one even without a gradient.
_SMALL_PATCH = 64

_unchecked_scatter = internals.select_at_lowering(
    reference.scatter_rows, lambda: reference.scatter_rows
)


def gather_rows(array: Array, rows: Array, *, skips: bool = True) -> Array:
    """Copies rows with a few wide loads each, so that many cache misses overlap.

    Such a copy gets a kernel of its own. Fused with a reshape, it would iterate over the last
    axis of the new shape, which may be too short for wide loads.
    """
    if array.ndim == 1:
        return reference.gather_rows(array, rows)
    if array.shape[1] >= _MIN_ROLLED_WIDTH:
        return with_cpu_kernel(reference.gather_rows)(array, rows)
    if array.shape[1] >= _MIN_VECTORISED_WIDTH and array.dtype.kind in "iuf":
        return _gather_without_unrolling(array, rows)
    return reference.gather_rows(array, prefetch_rows(array, rows))


@with_cpu_kernel
def _gather_without_unrolling(array: Array, rows: Array) -> Array:
    """LLVM unrolls a loop over a short row into one load and one store for each number.

    It unrolls only below a total instruction count. So this pads the loop with a hash of the
    column, which LLVM folds away only after it has vectorised the loop.
    """
    values = reference.take_in_bounds(array, jnp.maximum(rows, 0))
    bits = np.dtype(f"u{array.dtype.itemsize}")
    # LLVM would turn a mask that it can see through into a branch.
    mask = with_cpu_kernel(lambda rows: (~rows >> 31).astype(bits))(rows)[..., None]
    padding = make_column_indices(values.shape).astype(jnp.uint32)
    for _ in range(math.ceil(_MIN_ROLLED_WIDTH / array.shape[1]) - 1):
        padding = hash_uint32(padding)
    mask *= (padding != 1).astype(bits)  # No column of so short a row hashes to 1.
    return lax.bitcast_convert_type(lax.bitcast_convert_type(values, bits) & mask, array.dtype)


def prefetch_rows(array: Array, rows: Array) -> Array:
    """An elementwise copy stalls on each row's cache miss. This pass overlaps the misses."""
    if not array.size or not _MIN_PREFETCHED_ROWS <= rows.size <= _MAX_PREFETCHED_ROWS:
        return rows
    return _load_cache_lines(array, rows)


@with_cpu_kernel
def _load_cache_lines(array: Array, rows: Array) -> Array:
    row_bytes = array.shape[1] * array.dtype.itemsize
    columns = (0, array.shape[1] - 1) if row_bytes > 32 else (0,)  # Those may span two cache lines.
    nonzero_count = sum(
        (reference.take_in_bounds(array, (jnp.maximum(rows, 0), x)) != 0).astype(jnp.int32)
        for x in columns
    )
    # So that the loads are not removed, they determine the value of a negative row.
    return rows - (rows >> 31 & nonzero_count)


def scatter_rows(array: Array, *writes: reference.Write, **options: Any) -> Array:
    """Makes the writes one after another, since joining them would copy their values."""
    for write in writes:
        array = reference.scatter_rows(array, write, **options)
    return array


def compute_prefix_scan(x: Array, *, how: str) -> Array:
    """Takes one pass. XLA's own form sums windows, and keeps its call from being merged."""
    if len(x) > _MAX_LOOP_LENGTH:
        return reference.compute_prefix_scan(x, how=how)
    join = lax.add if how == "sum" else lax.max
    first = jnp.zeros_like(x[0]) if how == "sum" else x[0]
    return lax.scan(lambda total, row: (join(total, row),) * 2, first, x)[1]


def split_columns(rows: Array, *, sizes: tuple[int, ...]) -> list[Array]:
    """Hides where each part starts, so that parts of one size share a kernel, compiled once."""
    starts = with_cpu_kernel(lambda: [jnp.int32(x) for x in np.cumsum((0, *sizes[:-1]))])()
    return [
        lax.dynamic_slice_in_dim(rows, start, size, -1 % rows.ndim, allow_negative_indices=False)
        for start, size in zip(starts, sizes, strict=True)
    ]


def call_with_joined_results[T](fn: Callable[..., T], *args: Any) -> T:
    """Returns the results separately, since a merged call computes them in one kernel anyway."""
    return with_read_barrier(fn)(*args)


def update_in_place[T](
    fn: Callable[..., T], storage: Callable[[T], Any], state: T, *inputs: Any
) -> T:
    """Keeps XLA from copying storage that another part of the program reads.

    Instead of copying an array, XLA can move unrelated reads ahead of a write, but not ahead of
    one inside a call. So each array first gets an empty write, which waits for `inputs` as the
    real one does, and the call runs in a loop of one pass, which hides it.
    """
    skipped_rows, written = _make_skipped_rows(inputs), jax.tree.leaves(storage(state))

    def write_nothing(x: Array, result: Any) -> Array:
        if x.size and any(x is array for array in written):
            # Two different values, because XLA would launch a kernel to broadcast a repeated one.
            values = np.arange(2).astype(x.dtype).reshape((2, 1)[: x.ndim])
            x = _unchecked_scatter(x, (skipped_rows, jnp.asarray(values)))
        return x if jax.typeof(x) == jax.typeof(result) else broadcast_like(x, result)

    state = jax.tree.map(write_nothing, state, jax.eval_shape(fn, state, *inputs))
    pending = reduce_any_over_vmap(skipped_rows[0] < 0)
    finished = broadcast_like(jnp.bool_(False), pending)
    return lax.while_loop(
        lambda x: x[1], lambda x: (fn(x[0], *inputs), finished), (state, pending)
    )[0]


@with_read_barrier
def _make_skipped_rows(inputs: Any) -> Array:
    skipped_rows: Array = lax.optimization_barrier((jnp.full(2, -1, jnp.int32), inputs))[0]
    return skipped_rows


def run_short_loop(
    body: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any, *, fuse: bool = True
) -> tuple[Any, Any]:
    """Keeps the loop. Unrolled, its steps would be fused, and each would repeat the ones before."""
    return lax.scan(body, carry, xs)


def call_with_fast_path[T](
    slow_fn: Callable[..., T], fast_fn: Callable[..., T], is_fast: Array, *args: Any
) -> T:
    """Branches, which costs a CPU nothing."""
    result: T = lax.cond(reduce_any_over_vmap(~is_fast), slow_fn, fast_fn, *args)
    return result


def map_in_batches[T](fn: Callable[[Array], T], xs: Array) -> T:
    """Keeps the temporaries small, since a CPU does not fuse a gather into a reduction."""
    size = min(len(xs), _MAP_BATCH_SIZE)
    batches = jnp.pad(xs, (0, -len(xs) % size), mode="edge").reshape(-1, size)
    mapped: T = jax.tree.map(lambda x: x.ravel()[: len(xs)], lax.map(jax.vmap(fn), batches))
    return mapped


def convolve_images(x: Array, kernel: Array, *, stride: int) -> Array:
    """Uses a matrix product over patches for a gradient. In a loop, XLA's is much slower."""
    is_small = kernel[..., 0].size < _SMALL_PATCH
    return (_convolve_as_matmul if is_small else _convolve_with_xla)(x, kernel, stride)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _convolve_with_xla(x: Array, kernel: Array, stride: int) -> Array:
    return reference.convolve_images(x, kernel, stride=stride)


@_convolve_with_xla.defjvp
def _compute_convolution_jvp(stride: int, args: Any, tangents: Any) -> tuple[Array, Array]:
    return jax.jvp(functools.partial(_convolve_as_matmul, stride=stride), args, tangents)


def _convolve_as_matmul(x: Array, kernel: Array, stride: int) -> Array:
    (batch, height, width, channels), size = x.shape, len(kernel)
    # A patch's row is contiguous once width and channels are merged, and is one copy.
    lines = materialize_on_cpu(x.reshape(batch, height, width * channels))
    lefts = range(0, width - size + 1, stride)
    rows = jnp.stack([lines[..., j * channels : (j + size) * channels] for j in lefts], axis=2)
    span = height - size + 1
    patches = jnp.concatenate(
        [lax.slice_in_dim(rows, i, i + span, stride, axis=1) for i in range(size)], axis=-1
    )
    flat = materialize_on_cpu(patches).reshape(-1, patches.shape[-1])
    return (flat @ kernel.reshape(flat.shape[1], -1)).reshape(*patches.shape[:-1], -1)


def project_onto_atoms(mass: Array, position: Array) -> Array:
    """Scatters, which takes Z operations a column."""
    length, columns = mass.shape
    below = jnp.clip(position.astype(jnp.int32), 0, length - 1)
    upper = mass * (position - below.astype(position.dtype))
    slots = materialize_on_cpu(below * columns + jnp.arange(columns, dtype=jnp.int32)[None]).ravel()
    # Packed into one complex number, both fractions take a single pass.
    fractions = materialize_on_cpu(
        lax.complex(*map(materialize_on_cpu, (mass - upper, upper)))
    ).ravel()
    sums = (
        jnp.zeros_like(fractions)
        .at[slots]
        .add(fractions, mode="promise_in_bounds", wrap_negative_indices=False)
    )
    sums = sums.reshape(mass.shape)
    return sums.real + jnp.pad(sums.imag[:-1], ((1, 0), (0, 0)))
