"""Writes and reads named Zarr v2 arrays in a directory, without a second copy in memory.

A *chunk* is the unit that Zarr stores. A *block* is the unit that is transferred between a device
and the store: several chunks, of bounded total size. A *region* is a tuple of slices.
"""

import collections
import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore as ts
from jax import Array

from jaxreplay.checkpoint import database
from jaxreplay.checkpoint.atomic import WriterGroup

type Shape = tuple[int, ...]
type Region = tuple[slice, ...]
type Convert = Callable[[np.ndarray], np.ndarray]

_CHUNK_BYTES = 2**21
_BLOCK_BYTES = 2**24
_MAX_CHUNKS_PER_BLOCK = 2**12  # Each chunk in flight has a memory overhead, however small it is.
_MAX_PENDING_BYTES = 2 * _BLOCK_BYTES
# Level 0 skips compression, which would take several times as long as the write. It still gives
# each chunk a CRC-32, which TensorStore verifies on every read.
_COMPRESSOR = {"id": "gzip", "level": 0}
_SHARED_DIRECTORY_HINT = (
    "All processes must save to the same directory, on a shared file system with file locks."
)


class MismatchError(ValueError):
    """The stored arrays are intact, but their names, shapes or dtypes are not the expected ones."""


def write_arrays(directory: Path, arrays: Mapping[str, Any], writers: WriterGroup) -> None:
    """Writes the non-empty arrays, and verifies that every chunk is stored."""
    arrays = {name: array for name, array in arrays.items() if array.size}
    with writers.synchronize_errors(), _translate_write_errors(directory):
        if writers.is_leader:
            directory.mkdir(exist_ok=True)
            with database.open_for_writing(directory) as store, ts.Transaction() as transaction:
                for name, array in arrays.items():
                    _create_array(store.with_transaction(transaction), name, array)
    with writers.synchronize_errors(), _translate_write_errors(directory):
        if not directory.exists():
            raise OSError(
                f"This process cannot see {directory}, which process 0 created. "
                f"{_SHARED_DIRECTORY_HINT}"
            )
        with database.open_for_writing(directory) as store:
            _write_local_shards(store, arrays, writers.is_leader)
    with writers.synchronize_errors(), _translate_write_errors(directory):
        if writers.is_leader:
            _verify_chunks(directory, list(arrays))


@contextlib.contextmanager
def _translate_write_errors(directory: Path) -> Iterator[None]:
    """Raises TensorStore's errors as `OSError`."""
    try:
        yield
    except ValueError as error:  # TensorStore raises this even for a full disk.
        cause = database.extract_os_error(error, directory)
        raise cause or OSError(f"Failed to write {directory}: {error}") from error


def _verify_chunks(directory: Path, names: Sequence[str]) -> None:
    with database.open_for_reading(directory) as store:
        for name in names:
            statistics = (
                _open_array(store, name).storage_statistics(query_fully_stored=True).result()
            )
            if not statistics.fully_stored:
                raise OSError(
                    f"Chunks of {name} are missing from {directory}, so the save was discarded. "
                    f"{_SHARED_DIRECTORY_HINT}"
                )


def _get_stored_dtype(dtype: Any) -> np.dtype:
    """Returns `dtype`, or the unsigned integer type of its size if TensorStore lacks it."""
    dtype = np.dtype(dtype)
    return dtype if hasattr(ts, dtype.name) else np.dtype(f"u{dtype.itemsize}")


def _create_array(store: ts.KvStore, name: str, array: Any) -> None:
    shape = array.shape
    shard_shape = array.sharding.shard_shape(shape) if isinstance(array, Array) else shape
    chunk_shape = _compute_block_shape(
        shard_shape, (1,) * array.ndim, _CHUNK_BYTES // array.dtype.itemsize
    )
    spec = {"driver": "zarr", "metadata": {"compressor": _COMPRESSOR, "chunks": chunk_shape}}
    dtype = ts.dtype(_get_stored_dtype(array.dtype))
    ts.open(spec, kvstore=store / f"{name}/", create=True, dtype=dtype, shape=shape).result()


def _open_array(store: ts.KvStore, name: str, cache_bytes: int = 0) -> ts.TensorStore:
    spec = {
        "driver": "zarr",
        "cache_pool": {"total_bytes_limit": cache_bytes},
        # A missing chunk must be an error, so chunks of zeros are written too.
        "fill_missing_data_reads": False,
        "store_data_equal_to_fill_value": True,
    }
    return ts.open(spec, kvstore=store / f"{name}/").result()


def _write_local_shards(store: ts.KvStore, arrays: Mapping[str, Any], is_leader: bool) -> None:
    """Writes this process's blocks of each array, with at most `_MAX_PENDING_BYTES` in flight."""
    pending: collections.deque[tuple[Any, int]] = collections.deque()
    try:
        for name, array in arrays.items():
            stored, dtype = _open_array(store, name), _get_stored_dtype(array.dtype)
            chunk_shape: Any = stored.chunk_layout.write_chunk.shape or ()
            block_shape = _compute_block_shape(
                array.shape, chunk_shape, _BLOCK_BYTES // array.dtype.itemsize
            )
            for region, block in _iterate_local_blocks(array, block_shape, is_leader):
                pending.append((stored[region].write(block.view(dtype)), block.nbytes))
                while sum(byte_count for _, byte_count in pending) > _MAX_PENDING_BYTES:
                    pending.popleft()[0].result()
        while pending:
            pending.popleft()[0].result()
    finally:
        for future, _ in pending:  # No write may outlive this call, even after a failure.
            future.exception()


def _iterate_local_blocks(
    array: Any, block_shape: Shape, is_leader: bool
) -> Iterator[tuple[Region, np.ndarray]]:
    """Yields the blocks of `array` that this process writes. Only one replica is written."""
    if not isinstance(array, Array):
        for region in _split_region(_to_region(array.shape), block_shape) if is_leader else ():
            yield region, np.asarray(array[region])
        return
    for shard in (shard for shard in array.addressable_shards if shard.replica_id == 0):
        shard_region = _normalize_region(shard.index, array.shape)
        for region in _split_region(shard_region, block_shape):
            block = shard.data
            if region != shard_region:
                block = _extract_block(block, _get_offset(region, shard_region), _get_shape(region))
            yield region, np.asarray(block)


@contextlib.contextmanager
def open_reader(directory: Path, checkpoint: Path) -> Iterator[Reader]:
    """Yields a reader of the arrays in `directory`. Its errors name the path `checkpoint`."""
    with contextlib.ExitStack() as stack:
        with _translate_read_errors(checkpoint, "index"):
            store = stack.enter_context(database.open_for_reading(directory))
        yield Reader(store, checkpoint)


@contextlib.contextmanager
def _translate_read_errors(checkpoint: Path, part: str) -> Iterator[None]:
    """Raises TensorStore's errors as `OSError`, or otherwise as corruption of `part`."""
    try:
        yield
    except ValueError as error:
        cause = database.extract_os_error(error, checkpoint)
        raise cause or database.make_corruption_error(checkpoint, part) from error


class Reader:
    """Reads arrays by name."""

    def __init__(self, store: ts.KvStore, checkpoint: Path) -> None:
        self._store, self._checkpoint = store, checkpoint

    def list_names(self) -> set[str]:
        """Returns the names of the stored arrays."""
        with _translate_read_errors(self._checkpoint, "index"):
            names = {key.decode().rpartition("/")[0] for key in self._store.list().result()}
        if not names:
            raise database.make_corruption_error(self._checkpoint, "index")
        return names

    def read_host_array(self, name: str) -> np.ndarray:
        """Reads a small array into host memory in one transfer."""
        stored = self._open_array(name)
        with _translate_read_errors(self._checkpoint, name):
            return np.asarray(stored.read().result())

    def array(
        self,
        name: str,
        like: jax.ShapeDtypeStruct,
        sharding: Any,
        row_axis: int,
        source_rows: np.ndarray | None = None,
        convert: Convert | None = None,
    ) -> Array:
        """Reads each local shard of an array onto its device, block by block.

        Args:
          name: The stored array.
          like: The shape and dtype of the result.
          sharding: The sharding of the result.
          row_axis: The axis that indexes rows. A block always holds complete rows.
          source_rows: The stored row for each loaded row, of shape `like.shape[: row_axis + 1]`.
            Reading is fast if they are mostly increasing.
          convert: Applied to each block, which has all axes up to `row_axis`. It may change the
            dtype and the shape of a row.
        """
        if not like.size:
            return jnp.zeros(like.shape, like.dtype, device=sharding)
        block_shape, read_block = self._plan_read(name, like, row_axis, source_rows, convert)
        shards = [
            _read_shard(
                device, _normalize_region(region, like.shape), block_shape, like.dtype, read_block
            )
            for device, region in sharding.addressable_devices_indices_map(like.shape).items()
        ]
        return jax.make_array_from_single_device_arrays(like.shape, sharding, shards)

    def read_into(
        self,
        name: str,
        target: np.ndarray,
        source_rows: np.ndarray | None = None,
        convert: Convert | None = None,
    ) -> None:
        """Like `array`, but fills the host array `target`, whose first axis indexes rows."""
        if target.size:
            like = jax.ShapeDtypeStruct(target.shape, target.dtype)
            block_shape, read_block = self._plan_read(name, like, 0, source_rows, convert)
            for region in _split_region(_to_region(like.shape), block_shape):
                target[region] = read_block(region)

    def _plan_read(
        self,
        name: str,
        like: jax.ShapeDtypeStruct,
        row_axis: int,
        source_rows: np.ndarray | None,
        convert: Convert | None,
    ) -> tuple[Shape, Callable[[Region], np.ndarray]]:
        """Returns the block shape for reading an array, and a function that reads one block."""
        # Remapped rows are not aligned with chunks, so consecutive blocks may share a chunk.
        stored = self._open_array(name, 0 if source_rows is None else 2 * _BLOCK_BYTES)
        rank = row_axis + 1  # The number of leading axes, which together identify a row.
        self._validate_array(name, stored, like, rank, source_rows, convert is not None)

        def read_block(region: Region) -> np.ndarray:
            index: Any = region[:rank]
            if source_rows is not None:
                batch_indices = (x[..., None] for x in np.ogrid[region[:row_axis]])
                index = (*batch_indices, source_rows[region[:rank]])
            source = stored[index]
            with _translate_read_errors(self._checkpoint, name):
                block = source.read().result()
            block = block.view(like.dtype) if convert is None else convert(block)
            column_index: Any = (..., *region[rank:])
            return block[column_index]

        return _compute_read_shape(stored, like.shape[:rank]) + like.shape[rank:], read_block

    def _open_array(self, name: str, cache_bytes: int = 0) -> ts.TensorStore:
        with _translate_read_errors(self._checkpoint, name):
            return _open_array(self._store, name, cache_bytes)

    def _validate_array(
        self,
        name: str,
        stored: ts.TensorStore,
        like: jax.ShapeDtypeStruct,
        rank: int,
        source_rows: np.ndarray | None,
        is_converted: bool,
    ) -> None:
        shape, dtype = stored.shape, stored.dtype.numpy_dtype
        if source_rows is not None:
            shape = source_rows.shape + shape[rank:]
        if is_converted:
            is_compatible = shape[:rank] == like.shape[:rank]
        else:
            is_compatible = shape == like.shape and dtype == _get_stored_dtype(like.dtype)
        if not is_compatible:
            raise MismatchError(
                f"The checkpoint at {self._checkpoint} stores {name} as {dtype}{list(shape)}, but "
                f"{like.dtype}{list(like.shape)} is needed."
            )


def _compute_read_shape(stored: ts.TensorStore, leading_shape: Shape) -> Shape:
    """Returns a block's extent along the leading axes, as a multiple of the chunk shape."""
    chunk_shape: Any = stored.chunk_layout.read_chunk.shape or ()
    max_size = min(
        _BLOCK_BYTES // stored.dtype.numpy_dtype.itemsize,
        _MAX_CHUNKS_PER_BLOCK * math.prod(chunk_shape),
    )
    rank = len(leading_shape)
    row_size = math.prod(stored.shape[rank:])
    return _compute_block_shape(leading_shape, chunk_shape[:rank], max_size // row_size)


def _read_shard(
    device: Any,
    shard_region: Region,
    block_shape: Shape,
    dtype: Any,
    read_block: Callable[[Region], np.ndarray],
) -> Array:
    """Returns `shard_region` of an array on `device`, read block by block."""
    regions = list(_split_region(shard_region, block_shape))
    if len(regions) == 1:
        # XLA cannot update an array in place if NumPy owns its memory, so this forces a copy.
        shard: Array = jax.device_put(read_block(shard_region), device, may_alias=False)
        return shard.block_until_ready()
    shard = jnp.zeros(_get_shape(shard_region), dtype, device=device)
    for region in regions:
        offset = _get_offset(region, shard_region)
        shard = _insert_block(shard, read_block(region), offset).block_until_ready()
    return shard


_extract_block = jax.jit(jax.lax.dynamic_slice, static_argnums=2)
_insert_block = jax.jit(jax.lax.dynamic_update_slice, donate_argnums=0)


def _compute_block_shape(shape: Shape, unit: Sequence[int], max_size: int) -> Shape:
    """Returns a multiple of `unit` with at most `max_size` elements, or one unit if that is more.

    Trailing axes are filled first, so that a block is contiguous. An axis is split into nearly
    equal parts, because Zarr pads the last one.
    """
    block = [min(step, length) for step, length in zip(unit, shape, strict=True)]
    for axis in reversed(range(len(shape))):
        unit_count = -(-shape[axis] // block[axis])
        part_count = -(-unit_count // max(1, max_size // math.prod(block)))
        block[axis] = min(shape[axis], -(-unit_count // part_count) * block[axis])
        if part_count > 1:
            break
    return tuple(block)


def _split_region(region: Region, block_shape: Shape) -> Iterator[Region]:
    """Yields the intersections of `region` with a grid of blocks that starts at the origin."""
    return itertools.product(
        *(
            [
                slice(max(start, bounds.start), min(start + step, bounds.stop))
                for start in range(bounds.start - bounds.start % step, bounds.stop, step)
            ]
            for bounds, step in zip(region, block_shape, strict=True)
        )
    )


def _to_region(shape: Shape) -> Region:
    return tuple(slice(0, length) for length in shape)


def _normalize_region(region: Region, shape: Shape) -> Region:
    """Returns `region` with an integer start and stop in every slice."""
    return tuple(slice(*x.indices(length)[:2]) for x, length in zip(region, shape, strict=True))


def _get_shape(region: Region) -> Shape:
    return tuple(bounds.stop - bounds.start for bounds in region)


def _get_offset(inner: Region, outer: Region) -> Shape:
    return tuple(x.start - y.start for x, y in zip(inner, outer, strict=True))
