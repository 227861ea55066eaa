"""Each backend operation in ordinary JAX, with no wait for the host."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._utils.arrays import mask_tree
from jaxreplay.backend.barriers import with_read_barrier

Write = tuple[Array, Array]  # `[B]` rows, and the `[B]` or `[B, width]` values to put there.

_MAX_JOINED_SIZE = 2**16


def take_in_bounds(array: Array, where: Any) -> Array:
    """Returns `array[where]`, for positions that are known to be in range."""
    return array.at[where].get(mode="promise_in_bounds", wrap_negative_indices=False)


def gather_rows(array: Array, rows: Array, *, skips: bool = True) -> Array:
    """Returns rows of a large array. With `skips`, a row may be negative, and then gives zeros."""
    if not skips:
        return take_in_bounds(array, rows)
    return mask_tree(rows >= 0, take_in_bounds(array, jnp.maximum(rows, 0)))


def prefetch_rows(array: Array, rows: Array) -> Array:
    """Returns `rows`, and lets the platform start to load those rows of a 2-D array."""
    return rows


def scatter_rows(array: Array, *writes: Write, how: str = "set", column: int = 0) -> Array:
    """Writes values to rows of an array with one axis or two, and skips negative rows.

    Args:
      array: The storage.
      *writes: Pairs of rows and values. With "set", equal rows must get equal values.
      how: "set", "max" or "add".
      column: Where in a row the values start.
    """
    rows, values = (jnp.concatenate(parts) for parts in zip(*writes, strict=True))
    if len(rows) == 1:
        # XLA turns a scatter of one row into a read and a write, and then copies the array.
        rows = lax.pad(rows, np.int32(-1), [(0, 1, 0)])
        values = jnp.broadcast_to(values, (2, *values.shape[1:]))
    starts = lax.pad(rows[:, None], np.int32(column), [(0, 0, 0), (0, int(column > 0), 0)])
    axes = tuple(range(array.ndim))
    # XLA would bring any other form of a scatter into this one, at times by copying the values.
    form = lax.ScatterDimensionNumbers(tuple(x + 1 for x in axes), (), axes[: starts.shape[1]])
    write: Any = {"set": lax.scatter, "max": lax.scatter_max, "add": lax.scatter_add}[how]
    written: Array = write(array, starts, values[:, None], form, mode="drop")
    return written


def copy_spans(
    target: Array,
    source: Array,
    spans: Array,
    *,
    length: int,
    change: Callable[[Array, Array], Array] | None = None,
) -> Array:
    """Copies spans of consecutive rows. Those that overlap in `target` must agree there.

    Args:
      target: The storage to write to.
      source: The storage to read.
      spans: `[values, B]` where each starts in `source`, where in `target`, and any more values.
      length: How many rows each has.
      change: Gets a span's rows and its values, and returns the rows to write.
    """
    window = tuple(range(1, source.ndim + 1))
    gather_axes, sizes = lax.GatherDimensionNumbers(window, (), (0,)), (length, *source.shape[1:])
    rows = lax.gather(source, spans[0, :, None], gather_axes, sizes, mode="promise_in_bounds")
    rows = rows if change is None else jax.vmap(change, (0, 1))(rows, spans)
    scatter_axes = lax.ScatterDimensionNumbers(window, (), (0,))
    return lax.scatter(target, spans[1, :, None], rows, scatter_axes, mode="drop")


def compute_prefix_scan(x: Array, *, how: str) -> Array:
    """Returns the running "sum" or "max" of integers along the first axis."""
    return lax.cumsum(x) if how == "sum" else lax.cummax(x)


def split_columns(rows: Array, *, sizes: tuple[int, ...]) -> list[Array]:
    """Splits an array along its last axis into many parts."""
    return list(lax.split(rows, sizes, rows.ndim - 1))


def call_with_joined_results[T](fn: Callable[..., T], *args: Any) -> T:
    """Returns a jitted `fn(*args)` behind a read barrier, its small 32-bit results from one kernel.

    Those are all computed if any is used.
    """
    template = fn(*args)  # Only its types are used.
    types = jax.tree.leaves(template)
    dtypes = [jnp.int32 if x.dtype == jnp.float32 else x.dtype for x in types]
    groups: dict[Any, list[int]] = {}
    for i, x in enumerate(types):
        is_small = x.dtype in (jnp.int32, jnp.float32) and x.size <= _MAX_JOINED_SIZE
        # In `shard_map`, joining arrays that vary along different axes would change their types.
        group = jax.typeof(x.ravel()[:0].astype(jnp.int32)) if is_small else i
        groups.setdefault(group, []).append(i)

    @with_read_barrier
    def compute_joined(*args: Any) -> list[Array]:
        leaves = jax.tree.leaves(fn(*args))
        return [
            jnp.concatenate([leaves[i].ravel().view(dtypes[group[0]]) for i in group])
            for group in groups.values()
        ]

    parts: dict[int, Array] = {}
    for group, x in zip(groups.values(), compute_joined(*args), strict=True):
        parts.update(zip(group, lax.split(x, [types[i].size for i in group]), strict=True))
    results = (parts[i].view(x.dtype).reshape(x.shape) for i, x in enumerate(types))
    result: T = jax.tree.unflatten(jax.tree.structure(template), results)
    return result


def update_in_place[T](
    fn: Callable[..., T], storage: Callable[[T], Any], state: T, *inputs: Any
) -> T:
    """Returns `fn(state, *inputs)`, where `fn` overwrites the arrays that `storage` returns."""
    return fn(state, *inputs)


def run_short_loop(
    body: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any, *, fuse: bool = True
) -> tuple[Any, Any]:
    """`lax.scan` over a few steps. Unrolled, it needs no kernels for its counter and carry.

    Steps that each load much and pass on little should not `fuse`, which would repeat the loads.
    Unfused, they also share one kernel, which is compiled once.
    """

    def add_barriers(tree: Any) -> Any:
        return tree if fuse else jax.tree.map(lax.optimization_barrier, tree)

    carry, ys = lax.scan(lambda *args: body(*add_barriers(args)), carry, xs, unroll=True)
    return add_barriers(carry), ys


def call_with_fast_path[T](
    slow_fn: Callable[..., T], fast_fn: Callable[..., T], is_fast: Array, *args: Any
) -> T:
    """Returns `slow_fn(*args)`, which equals `fast_fn(*args)` if the scalar `is_fast` holds."""
    return slow_fn(*args)


def convolve_images(x: Array, kernel: Array, *, stride: int) -> Array:
    """Convolves `[B, H, W, C]` images with a `[size, size, C, F]` kernel, without padding."""
    axes = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), "VALID", dimension_numbers=axes)


def project_onto_atoms(mass: Array, position: Array) -> Array:
    """Moves `[Z, B]` masses to fractional positions along Z, splitting each between two neighbours.

    It takes Z * Z operations a column, since on a GPU colliding adds are slow and not repeatable.
    """
    distance = jnp.abs(position[None] - lax.iota(position.dtype, len(mass))[:, None, None])
    return jnp.sum(jnp.maximum(1 - distance, 0) * mass[None], axis=1)


def reduce_together(*, largest: Sequence[Array], summed: Sequence[Array] = ()) -> list[Array]:
    """Returns the maxima of some arrays and the sums of others along the last axis, in one pass.

    No number may be negative or NaN, since floats are compared by their bits, which can be
    vectorised. Only integers can be summed.
    """
    arrays, joins = [*largest, *summed], [lax.max] * len(largest) + [lax.add] * len(summed)
    bits = [lax.bitcast_convert_type(x, f"u{x.itemsize}") for x in arrays]
    joined = lax.reduce(
        bits,
        [np.zeros((), x.dtype) for x in bits],
        lambda xs, ys: [join(x, y) for join, x, y in zip(joins, xs, ys, strict=True)],
        (bits[0].ndim - 1,),
    )
    return [lax.bitcast_convert_type(x, old.dtype) for x, old in zip(joined, arrays, strict=True)]


def map_in_batches[T](fn: Callable[[Array], T], xs: Array) -> T:
    """Returns `jax.vmap(fn)(xs)` for a long `xs`, which the platform may process in batches."""
    return jax.vmap(fn)(xs)
