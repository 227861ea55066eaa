"""Call signatures, and the compiled programs that run any number of writes and then one read.

The calls' small arguments are packed into a *command buffer*, one int32 vector:

    end | signature, row, arguments | signature, row, arguments | ... | the read's arguments

`end` is the offset at which the writes end. Each write has the index of its signature in the
program, and its row in the `[max_rows, ...]` arrays that hold that signature's *separate*
arguments: those that are not packed.

Only worker threads trace and compile, because an interrupt could leave JAX's caches inconsistent.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay.buffer.state import Config, State
from jaxreplay.inputs.dispatch import Packing, count_bytes
from jaxreplay.types import Index, Transition
from jaxreplay.writing import add, updates
from jaxreplay.writing.create import make_abstract_state

type LeafTypes = tuple[tuple[tuple[int, ...], np.dtype], ...]  # Each leaf's shape and dtype.

WRITE_HEADER_LENGTH = 2  # In int32s.
MAX_CACHE_SIZE = 64  # Of each cache of signatures or programs.
_MAX_ROWS, _MAX_STAGING_BYTES = 128, 2**21
_serial_numbers = itertools.count()


class CallSignature:
    """The calls of one function with the same argument shapes and dtypes.

    The constructor traces the function, so invalid arguments raise before their call is committed.

    Args:
      config: The buffer's configuration.
      function: Takes a state and the leaves of the arguments.
      leaf_types: The shapes and dtypes of those leaves.
      separate: The indices of leaves not to pack, because the host stores them.
    """

    def __init__(
        self,
        config: Config,
        function: Callable[..., Any],
        leaf_types: LeafTypes,
        separate: Collection[int] = (),
    ) -> None:
        def call_with_standard_promotion(*args: Any) -> Any:
            # Lossy casts were rejected on the host, whatever the user's promotion mode.
            with jax.numpy_dtype_promotion("standard"):
                return function(*args)

        leaves = [jax.ShapeDtypeStruct(*leaf_type) for leaf_type in leaf_types]
        self.function = jax.jit(call_with_standard_promotion, inline=True)
        self.arguments = Packing(leaves, separate)
        self.result_shape = self.function.eval_shape(make_abstract_state(config), *leaves)


class WriteSignature(CallSignature):
    """Its function returns the state, and the `[2, N]` slots of external observations or `None`.

    Attributes:
      obs_leaf_indices: The arguments that are leaves of `obs` and of `next_obs`, if the host stores
        those. Otherwise empty.
      serial_number: Orders the signatures of a program.
      separate_bytes: The size of one call's separate arguments.
      max_rows: How many calls one dispatch can run.
    """

    def __init__(
        self,
        config: Config,
        function: Callable[..., Any],
        leaf_types: LeafTypes,
        obs_leaf_indices: Sequence[Sequence[int]] = (),
    ) -> None:
        super().__init__(config, function, leaf_types, set().union(*obs_leaf_indices))
        self.obs_leaf_indices, self.serial_number = obs_leaf_indices, next(_serial_numbers)
        self.separate_bytes = sum(
            count_bytes(self.arguments.leaves[i]) for i in self.arguments.separate
        )
        self.max_rows = min(max(_MAX_STAGING_BYTES // max(self.separate_bytes, 1), 1), _MAX_ROWS)


class AddSignature(WriteSignature):
    """Its arguments are the leaves of a transition, and then `priority`, `mask` and `env`.

    Args:
      config: The buffer's configuration.
      leaf_types: The shapes and dtypes of the arguments.
      is_given: Which of the last three arguments the calls have.

    Attributes:
      step_count: How many steps a call has, including masked ones.
    """

    def __init__(self, config: Config, leaf_types: LeafTypes, is_given: tuple[bool, ...]) -> None:
        leaf_count = len(config.example.leaves)
        step_leaves = [jax.ShapeDtypeStruct(*x) for x in leaf_types[:leaf_count]]
        env_axes = () if is_given[2] else config.env_axes
        self.step_count = math.prod(add.infer_leading_shape(config, step_leaves, env_axes))
        obs_leaf_indices = []
        if config.external_obs:
            indices: Transition = config.example.structure.unflatten(range(leaf_count))
            obs_leaf_indices = [jax.tree.leaves(x) for x in (indices.obs, indices.next_obs)]

        def add_steps(state: State, *leaves: Array) -> tuple[State, Array | None]:
            optional = iter(leaves[leaf_count:])
            priority, mask, env = (next(optional) if given else None for given in is_given)
            args = state, list(leaves[:leaf_count]), priority, mask, env
            if config.external_obs:
                return add.add_external(*args)
            return add.add_traced(*args, None), None

        super().__init__(config, add_steps, leaf_types, obs_leaf_indices)


def _create_update_signature(config: Config, leaf_types: LeafTypes) -> WriteSignature:
    def update_priorities(state: State, ring: Array, number: Array, priority: Array) -> Any:
        return updates.update_priorities_traced(state, Index(ring, number), priority, None), None

    return WriteSignature(config, update_priorities, leaf_types)


class ReadSpec(NamedTuple):
    """The static part of a call of a sampler or of `get`.

    Attributes:
      reader: The public pure function.
      batch_shape: `None` for `get`.
      static_options: Each option's name, value and type. Without the type, `True`, which is
        rejected as a length, would equal 1.
      structure: The tree structure of the traced options.
      leaf_types: The shapes and dtypes of their leaves.
    """

    reader: Callable[..., Any]
    batch_shape: tuple[int, ...] | None
    static_options: tuple[tuple[str, Any, type], ...]
    structure: Any
    leaf_types: LeafTypes


class ReadSignature(CallSignature):
    """Reads `batch_count` batches. Its arguments are key data, `beta` and the traced options.

    Attributes:
      is_fusable: Whether it may share a program with writes. That program donates the state, so
        it must not contain user-defined code, which could raise from a callback.
      result_bytes: The size of all its batches.
    """

    def __init__(self, config: Config, spec: ReadSpec, batch_count: int) -> None:
        static_options = {name: value for name, value, _ in spec.static_options}
        reader, shape = spec.reader, spec.batch_shape

        def read_batches(state: State, key_data: Array, beta: Array, *leaves: Array) -> Any:
            options = static_options | spec.structure.unflatten(leaves)
            if shape is None:
                return jax.tree.map(lambda x: x[None], reader(state, **options))
            key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
            if batch_count == 1:
                batch = reader(state, key, shape, beta=beta, **options)
                return jax.tree.map(lambda x: x[None], batch)
            if isinstance(n_step := options.get("n_step"), Array) and n_step.shape:
                options["n_step"] = lax.broadcast(n_step, (batch_count,))
            return reader(state, key, (batch_count, *shape), beta=beta, **options)

        key_and_beta = ((2,), np.dtype(np.uint32)), ((), np.dtype(np.float32))
        super().__init__(config, read_batches, key_and_beta + spec.leaf_types)
        traced_options = spec.structure.unflatten(spec.leaf_types)
        self.is_fusable = "goals" not in static_options and "rule" not in traced_options
        stacked, self._structure = jax.tree.flatten(self.result_shape)
        self.result_bytes = sum(map(count_bytes, stacked))
        leaves = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in stacked]
        # NumPy would return a packed scalar as a Python number.
        self.results = Packing(leaves, [i for i, x in enumerate(leaves) if not x.shape])

    def unpack_batches(self, arrays: Sequence[Array]) -> list[Any]:
        """Returns each batch in NumPy, from a program's result, which must be ready."""
        return [jax.tree.unflatten(self._structure, x) for x in self.results.unpack_on_host(arrays)]


class Program:
    """The compiled function for writes of some signatures, in any order, and then one read.

    It takes the state's leaves, the command buffer, the separate arguments of each write signature,
    and those of the read. It returns the new leaves, each write signature's `[max_rows, 2, N]`
    slots of external observations or `None`, and the read's packed result.

    Without writes, it neither donates nor returns the state, so its failure loses nothing.
    """

    def __init__(
        self, structure: Any, writes: tuple[WriteSignature, ...], read: ReadSignature | None
    ) -> None:
        def run_calls(leaves: Any, commands: Array, separate: Any, read_separate: Any) -> Any:
            state, slots, result = structure.unflatten(leaves), list[Any](), None
            if writes:
                state, slots = _run_writes(state, writes, commands, separate)
            if read is not None:
                vector = lax.dynamic_slice(commands, [commands[0]], [read.arguments.length])
                batches = read.function(state, *read.arguments.unpack(vector, read_separate))
                result = read.results.pack(jax.tree.leaves(batches))
            return jax.tree.leaves(state) if writes else None, slots, result

        self._function = jax.jit(run_calls, donate_argnums=0 if writes else ())
        self._scratch_bytes: int | None = None if writes else 0

    def __call__(self, *args: Any) -> Any:
        if self._scratch_bytes is None:
            memory: Any = self._function.lower(*args).compile().memory_analysis()
            new_output_bytes = memory.output_size_in_bytes - memory.alias_size_in_bytes
            self._scratch_bytes = memory.temp_size_in_bytes + new_output_bytes
        probe_allocation(self._scratch_bytes)
        return self._function(*args)


def probe_allocation(size: int) -> None:
    """Raises `MemoryError` unless `size` bytes can be allocated. No page is touched.

    XLA on a CPU allocates only after it has taken the donated state, which a failure then destroys.
    """
    np.empty(size, np.uint8)


def _run_writes(
    state: State, writes: Sequence[WriteSignature], commands: Array, separate: Any
) -> tuple[State, list[Array | None]]:
    """Runs the writes in the command buffer in order.

    Consecutive writes of one signature run in an inner loop, because XLA would copy the state to
    branch on the signature.
    """

    def has_next_write(index: int, carry: Any) -> Array:
        offset: Array = carry[0]
        return (offset < commands[0]) & (commands[offset] == index)

    def run_write(index: int, carry: Any) -> Any:
        (offset, state, slots), signature = carry, writes[index]
        length = WRITE_HEADER_LENGTH + signature.arguments.length
        vector = lax.dynamic_slice(commands, [offset], [length])
        row = vector[1]
        unpacked = [lax.dynamic_index_in_dim(x, row, keepdims=False) for x in separate[index]]
        leaves = signature.arguments.unpack(vector[WRITE_HEADER_LENGTH:], unpacked)
        state, new_slots = signature.function(state, *leaves)
        if new_slots is not None:
            slots = [*slots[:index], slots[index].at[row].set(new_slots), *slots[index + 1 :]]
        return offset + length, state, slots

    def run_each_signature(carry: Any) -> Any:
        for index in range(len(writes)):
            condition, body = (functools.partial(f, index) for f in (has_next_write, run_write))
            carry = lax.while_loop(condition, body, carry)
        return carry

    def create_slots(signature: WriteSignature) -> Array | None:
        like = signature.result_shape[1]
        return None if like is None else jnp.full((signature.max_rows, *like.shape), -1, np.int32)

    carry = jnp.int32(1), state, [create_slots(signature) for signature in writes]
    if len(writes) == 1:
        return run_each_signature(carry)[1:]  # type: ignore[no-any-return]
    return lax.while_loop(lambda carry: carry[0] < commands[0], run_each_signature, carry)[1:]


class ProgramCache:
    """Bounded caches of the signatures and programs for one configuration."""

    def __init__(self, config: Config) -> None:
        cached = functools.lru_cache(MAX_CACHE_SIZE)
        self.get_add_signature = cached(functools.partial(AddSignature, config))
        self.get_update_signature = cached(functools.partial(_create_update_signature, config))
        self.get_read_signature = cached(functools.partial(ReadSignature, config))
        self.get_program = cached(functools.partial(Program))


_caches: weakref.WeakValueDictionary[Config, ProgramCache] = weakref.WeakValueDictionary()


def get_program_cache(config: Config) -> ProgramCache:
    """Returns the cache that open handles of `config` share. The last to close frees it."""
    return _caches.setdefault(config, ProgramCache(config))
