"""Owns one state and its external observations, and runs writes and reads on them.

Every method runs on the worker thread, and returns only when its dispatches have completed. One
that raises has either changed nothing or left its remaining work for the next to finish.
"""

import collections
import functools
import itertools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay import checkpoint
from jaxreplay._utils import formatting
from jaxreplay._utils.devices import get_memory_size
from jaxreplay.buffer import observations, steps
from jaxreplay.buffer.state import State, copy_to_state_device, get_device
from jaxreplay.host import programs, storage
from jaxreplay.host.programs import ReadSignature, ReadSpec, WriteSignature
from jaxreplay.inputs.dispatch import MAX_PACKED_BYTES, count_bytes
from jaxreplay.writing import create

_COMMAND_BUFFER_BYTES = 2**19
_END_OFFSET, _WRITE_HEADER = struct.Struct("i"), struct.Struct(f"{programs.WRITE_HEADER_LENGTH}i")
# A program for several signatures saves microseconds and takes a second to compile, so a
# combination gets one only after this many occurrences.
_FUSION_THRESHOLD, _MAX_FUSED_SIGNATURES = 200, 3
_ALIGNMENT = 64
# Bounds the scratch memory of `run_update`, for each step of capacity and each byte of arguments.
_SCRATCH_BYTES_PER_STEP, _SCRATCH_BYTES_PER_BYTE = 32, 4
_get_serial_number = operator.attrgetter("serial_number")


class WriteCall(NamedTuple):
    """A validated `add` or `update_priorities`, with copies of its arguments."""

    signature: WriteSignature
    packed: bytes
    separate: list[np.ndarray]
    step_count: int  # The steps that it adds, excluding masked ones.


def allocate_aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Returns zeros that a CPU device can read in place. It copies an unaligned array."""
    memory = np.zeros(count_bytes(jax.ShapeDtypeStruct(shape, dtype)) + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


class Engine:
    """Updates a state in place.

    Attributes:
      pending_writes: The committed writes that have not been dispatched, in order.
      is_empty: Whether no step is stored, after the pending writes.
    """

    def __init__(self, state: State, external: storage.ObservationStorage | None) -> None:
        self.pending_writes: list[WriteCall] = []
        self._storage = external
        self._commands = allocate_aligned((_COMMAND_BUFFER_BYTES // 4,), np.int32)
        self._command_bytes = memoryview(self._commands).cast("B")  # type: ignore[arg-type]
        self._staging: dict[WriteSignature, list[np.ndarray]] = {}
        # Dispatched adds whose observations are not stored yet: the call, the slots and its row.
        self._unstored_adds: collections.deque[tuple[WriteCall, Any, int]] = collections.deque()
        self._get_occurrence_counter = functools.lru_cache(256)(lambda *_: itertools.count())
        self._config, self.cache = state.config, programs.get_program_cache(state.config)
        self._memory_bytes = get_memory_size(get_device(state) or jax.local_devices()[0])
        self._set_state(state)
        self._is_state_empty = not self.get_size()

    @property
    def is_empty(self) -> bool:
        return self._is_state_empty and not any(x.step_count for x in self.pending_writes)

    def flush_writes(self) -> None:
        self._run_pending(None, b"", [])

    def run_write(self, write: WriteCall) -> None:
        """Runs a write at once, and drops it if that fails before the dispatch."""
        self.flush_writes()
        self.pending_writes.append(write)
        try:
            self.flush_writes()
        finally:
            self.pending_writes.clear()

    def run_read(self, spec: ReadSpec, batch_count: int, leaves: Sequence[Any]) -> list[Any]:
        """Returns `batch_count` NumPy batches, which reflect all pending writes."""
        read = self.cache.get_read_signature(spec, batch_count)
        if read.result_bytes > self._memory_bytes:  # Under overcommit, trying can kill the process.
            raise ValueError(
                f"The requested batches need {formatting.format_bytes(read.result_bytes)}, but "
                f"the device has {formatting.format_bytes(self._memory_bytes)}. Lower batch_size "
                "or prefetch."
            )
        batches = read.unpack_batches(self._run_pending(read, *read.arguments.split(leaves)))
        if self._storage is None:
            return batches
        return [storage.fill_observations(self._storage, self._config, x) for x in batches]

    def run_update(self, function: Callable[..., State], args: Sequence[Any]) -> None:
        """Replaces the state by the result of a pure function that takes `donate`."""
        state = self.get_state()
        argument_bytes = sum(getattr(x, "nbytes", 8) for x in jax.tree.leaves(args))
        programs.probe_allocation(
            _SCRATCH_BYTES_PER_STEP * self._config.capacity
            + _SCRATCH_BYTES_PER_BYTE * argument_bytes
        )
        self._set_state(function(state, *args, donate=True))
        self._is_state_empty = not self.get_size()

    def get_state(self) -> State:
        """Returns the state after all pending writes. The next write donates it."""
        self.flush_writes()
        state: State = self._structure.unflatten(self._leaves)
        return state

    def get_size(self) -> int:
        return int(steps.fetch_pointers(self.get_state()).size.sum())

    def copy_state(self) -> State:
        """Returns an ordinary state that shares no memory with this one."""
        state = self._get_complete_state()
        if self._storage is not None:
            create.validate_memory_size(state.config, get_device(state))
        copy: State = jax.block_until_ready(copy_to_state_device(state, state))
        return copy

    def save_checkpoint(self, path: Any, overwrite: bool) -> None:
        checkpoint.save(path, self._get_complete_state(), overwrite=overwrite)

    def load_checkpoint(self, path: Any) -> int:
        """Replaces the contents, only once the new ones are complete, and returns their size."""
        state, external = self.get_state(), self._storage
        if external is None:
            state = checkpoint.load(path, state)
        else:
            external = external if self.is_empty else external.create_empty()
            state = checkpoint.load_with_external_obs(path, state, external.rings)
            state = storage.restore_newest_observations(external, state)
        size = int(steps.fetch_pointers(jax.block_until_ready(state)).size.sum())
        self._set_state(state)
        self._storage, self._is_state_empty = external, not size
        return size

    def release_resources(self) -> None:
        """Drops the state, the storage and the compiled programs. No method works afterwards."""
        self.pending_writes.clear()
        vars(self).clear()

    def _set_state(self, state: State) -> None:
        # Loading a buffer of items may change `has_segment_boundaries`, and thereby the structure.
        self._leaves = jax.block_until_ready(jax.tree.leaves(state))
        self._structure: Any = jax.tree.structure(state)
        get_program = functools.partial(self.cache.get_program, self._structure)
        self._get_program = functools.lru_cache(8)(get_program)  # Hashing a structure is slow.

    def _get_complete_state(self) -> State:
        """Returns the state with views of the external rings, if it has any."""
        state = self.get_state()
        if self._storage is None:
            return state
        return observations.with_rings(state, self._storage.rings)

    def _run_pending(self, read: ReadSignature | None, packed: bytes, separate: Any) -> Any:
        """Runs all pending writes and then `read`, if given, and returns its packed result."""
        self._store_observations()
        pending = self.pending_writes
        signatures = tuple(sorted({x.signature for x in pending}, key=_get_serial_number))
        fused_read = read if read is not None and read.is_fusable else None
        is_fused = (
            0 < len(signatures) <= _MAX_FUSED_SIGNATURES
            and next(self._get_occurrence_counter(signatures, fused_read)) >= _FUSION_THRESHOLD
        )
        if len(self._staging) > 2 * _MAX_FUSED_SIGNATURES:
            self._staging.clear()
        while pending:
            group = signatures if is_fused else (pending[0].signature,)
            rows, end = self._stage_writes(group)
            if is_fused and fused_read is not None and len(rows) == len(pending):
                return self._dispatch(group, rows, end, fused_read, packed, separate)
            self._dispatch(group, rows, end, None, b"", [])
        if read is not None:
            return self._dispatch((), [], _END_OFFSET.size, read, packed, separate)

    def _stage_writes(self, signatures: tuple[WriteSignature, ...]) -> tuple[list[int], int]:
        """Copies the arguments of as many leading pending writes as one dispatch can run.

        Returns:
          Each staged write's row, and the byte offset at which their commands end.
        """
        rows, row_counts, end = list[int](), [0] * len(signatures), _END_OFFSET.size
        for signature, packed, separate, _ in self.pending_writes:
            if signature not in signatures:
                break
            index = signatures.index(signature)
            row, stop = row_counts[index], end + _WRITE_HEADER.size + len(packed)
            if row == signature.max_rows or stop > _COMMAND_BUFFER_BYTES - MAX_PACKED_BYTES:
                break
            self._command_bytes[end:stop] = _WRITE_HEADER.pack(index, row) + packed
            if signature.max_rows == 1:  # The call's own copy is aligned, and too large to repeat.
                self._staging[signature] = [x[None] for x in separate]
            elif separate:
                for array, x in zip(self._get_staging(signature), separate, strict=True):
                    array[row] = x
            rows.append(row)
            row_counts[index], end = row + 1, stop
        return rows, end

    def _get_staging(self, signature: WriteSignature) -> list[np.ndarray]:
        """Returns a `[max_rows, ...]` array for each separate argument of `signature`."""
        if signature not in self._staging:
            leaves = [signature.arguments.leaves[i] for i in signature.arguments.separate]
            self._staging[signature] = [
                allocate_aligned((signature.max_rows, *x.shape), x.dtype) for x in leaves
            ]
        return self._staging[signature]

    def _dispatch(
        self,
        signatures: tuple[WriteSignature, ...],
        rows: list[int],
        end: int,
        read: ReadSignature | None,
        read_packed: bytes,
        read_separate: Any,
    ) -> Any:
        """Runs the staged writes and then `read`, and returns its packed result."""
        _END_OFFSET.pack_into(self._command_bytes, 0, end // 4)
        self._command_bytes[end : end + len(read_packed)] = read_packed
        separate = [self._get_staging(signature) for signature in signatures]
        program = self._get_program(signatures, read)
        leaves, slots, result = program(self._leaves, self._commands, separate, read_separate)
        if signatures:
            self._leaves, writes = leaves, self.pending_writes[: len(rows)]
            self._is_state_empty = self._is_state_empty and not any(x.step_count for x in writes)
            del self.pending_writes[: len(rows)]
            if self._storage is not None:
                self._unstored_adds += [
                    (write, slots[signatures.index(write.signature)], row)
                    for write, row in zip(writes, rows, strict=True)
                    if write.signature.obs_leaf_indices
                ]
        # This raises the error of a failed program, where `np.asarray` would abort the process.
        (leaves if result is None else result)[0].block_until_ready()
        self._store_observations()
        for signature in signatures:
            if signature.max_rows == 1:
                del self._staging[signature]
        return result

    def _store_observations(self) -> None:
        while self._storage is not None and self._unstored_adds:
            (signature, _, separate, _), slots, row = self._unstored_adds[0]
            leaves = dict(zip(signature.arguments.separate, separate, strict=True))
            for slot, indices in zip(
                np.asarray(slots)[row], signature.obs_leaf_indices, strict=True
            ):
                obs = [leaves[i] for i in indices]
                storage.write_observations(self._storage, self._config, slot, obs)
            self._unstored_adds.popleft()
