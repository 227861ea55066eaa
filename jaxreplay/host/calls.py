"""Validates and copies the arguments of a handle's calls, by the rules of the pure functions.

This runs in the calling thread, before the commit, so it changes nothing except caches.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxreplay import backend
from jaxreplay._utils import arguments
from jaxreplay.buffer import steps
from jaxreplay.buffer.state import Config
from jaxreplay.host.engine import Engine, WriteCall, allocate_aligned
from jaxreplay.host.programs import MAX_CACHE_SIZE, LeafTypes, ReadSpec, WriteSignature
from jaxreplay.host.worker import Worker
from jaxreplay.inputs import casting
from jaxreplay.sampling import rules
from jaxreplay.sampling.transitions import validate_dynamic_n_step
from jaxreplay.types import Index, PyTree
from jaxreplay.writing import add

_NUMPY_TYPES = np.ndarray, np.generic
# Padding costs time, so the first few chunk lengths are compiled exactly. Later ones are padded to
# a power of two, which bounds the number of programs.
_MAX_EXACT_LENGTHS, _MIN_PADDED_LENGTH = 3, 16
_TRACED_MESSAGE = (
    "HostBuffer cannot be called under jit, scan or vmap. Call it from Python, or use the pure "
    "functions on its .state."
)


class ReadCall(NamedTuple):
    """A validated call of a sampler or of `get`, without its key and its `beta`.

    Attributes:
      spec: The static arguments.
      leaves: Copies of the traced arguments.
      cache_key: Equal for two calls if a batch that was drawn for one can serve the other.
      row_count: The number of rows in a batch.
    """

    spec: ReadSpec
    leaves: list[np.ndarray]
    cache_key: Any
    row_count: int


class CallParser:
    """Turns the arguments of one buffer's methods into `WriteCall`s and `ReadCall`s.

    NumPy arrays with the shapes and dtypes of an earlier call's validated leaves skip validation.
    """

    def __init__(self, config: Config, engine: Engine, worker: Worker) -> None:
        self._config, self._engine, self._worker = config, engine, worker
        self._signatures: dict[Any, Any] = {}
        self._exact_lengths: set[int] = set()
        self._parse_hashable_read = functools.lru_cache(32, typed=True)(_parse_read)
        self._untraced_state = worker.call(backend.get_trace_state)

    def parse_add(self, transition: PyTree, priority: Any, mask: Any, env: Any) -> WriteCall:
        config = self._config
        leaves, structure = jax.tree_util.tree_flatten(transition)
        if priority is not None:
            priority = casting.cast_host_priority(_to_numpy(priority))
        if mask is not None:
            mask = casting.cast_host_mask(_to_numpy(mask))
        if env is not None:
            env = np.int32(arguments.validate_index("env", env, config.num_rings))
        leaves, is_given = _append_optional(leaves, priority, mask, env)
        signature = None
        if structure == config.example.structure:
            signature = self._signatures.get((_get_numpy_leaf_types(leaves), is_given))
        if signature is None:
            leaves = add.cast_host_arguments(
                config, jax.tree.map(_to_numpy, transition), None, mask, None
            )[0]
            leaves, priority, mask = self._pad_chunk(leaves, priority, mask, env)
            leaves, is_given = _append_optional(leaves, priority, mask, env)
            signature = self._get_signature("get_add_signature", _get_leaf_types(leaves), is_given)
        step_count = signature.step_count
        if mask is not None:
            step_count = int(np.count_nonzero(mask)) * (1 if mask.shape else step_count)
        return _copy_arguments(signature, leaves, step_count)

    def parse_priority_update(self, index: Index, priority: Any) -> WriteCall:
        leaves = [steps.validate_index_type(index).ring, index.number, priority]
        signature = self._signatures.get((_get_numpy_leaf_types(leaves),))
        if signature is None:
            priority = casting.cast_host_priority(_to_numpy(priority))
            leaves = [*map(_copy_with_canonical_dtype, leaves[:2]), priority]
            signature = self._get_signature("get_update_signature", _get_leaf_types(leaves))
        return _copy_arguments(signature, leaves, 0)

    def parse_read(self, reader: Callable[..., Any], batch_size: Any, options: Any) -> ReadCall:
        """Parses a call of a sampler, or of `get` if `batch_size` is `None`."""
        if backend.get_trace_state() != self._untraced_state:  # The batch would become a constant.
            raise TypeError(_TRACED_MESSAGE)
        if "index" in options:  # An index is rarely repeated, so caching gains nothing.
            return _parse_read(reader, batch_size, **options)
        try:
            hash((batch_size, *options.values()))
        except TypeError:  # An array or a list cannot be a cache key.
            return _parse_read(reader, batch_size, **options)
        return self._parse_hashable_read(reader, batch_size, **options)

    def clear_caches(self) -> None:
        self._signatures = {}
        self._parse_hashable_read.cache_clear()

    def _get_signature(self, cache_name: str, *key: Any) -> Any:
        return self._signatures.get(key) or self._worker.call(self._add_signature, cache_name, key)

    def _add_signature(self, cache_name: str, key: tuple[Any, ...]) -> WriteSignature:
        """Runs on the worker thread, because it may trace."""
        signature: WriteSignature = getattr(self._engine.cache, cache_name)(*key)
        if len(self._signatures) >= MAX_CACHE_SIZE:
            self._signatures = {}
        self._signatures[key] = signature
        return signature

    def _pad_chunk(
        self, leaves: list[Any], priority: Any, mask: Any, env: Any
    ) -> tuple[list[Any], Any, Any]:
        """Returns the leaves, `priority` and `mask`, with masked steps appended if necessary."""
        env_axes = self._config.env_axes if env is None else ()
        shape = add.infer_leading_shape(self._config, leaves, env_axes)
        is_valid = all(x is None or x.shape in ((), shape) for x in (priority, mask))
        if len(shape) == len(env_axes) or not is_valid:  # Tracing reports an invalid shape.
            return leaves, priority, mask
        if shape[0] in self._exact_lengths or len(self._exact_lengths) < _MAX_EXACT_LENGTHS:
            self._exact_lengths.add(shape[0])
            return leaves, priority, mask
        padded_length = max(1 << (shape[0] - 1).bit_length(), _MIN_PADDED_LENGTH)

        def pad_leaf(x: np.ndarray) -> np.ndarray:
            padded = np.zeros((padded_length, *x.shape[1:]), x.dtype)
            padded[: len(x)] = x
            return padded

        if priority is not None:
            priority = pad_leaf(np.broadcast_to(priority, shape))
        mask = pad_leaf(np.broadcast_to(True if mask is None else mask, shape))
        return [pad_leaf(x) for x in leaves], priority, mask


def copy_to_host(tree: PyTree) -> PyTree:
    """Returns `tree` with its arrays in NumPy, sharing no mutable memory with the caller's."""
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else _to_numpy(x), tree)


def _append_optional(
    leaves: list[Any], priority: Any, mask: Any, env: Any
) -> tuple[list[Any], tuple[bool, ...]]:
    """Returns `leaves` followed by the arguments that are not `None`, and which those are."""
    given = [x for x in (priority, mask, env) if x is not None]
    return leaves + given, (priority is not None, mask is not None, env is not None)


def _copy_arguments(signature: WriteSignature, leaves: list[Any], step_count: int) -> WriteCall:
    packed, separate = signature.arguments.split(leaves)
    copy_leaf: Any = _copy_aligned if signature.max_rows == 1 else np.array
    return WriteCall(signature, packed, [copy_leaf(x) for x in separate], step_count)


def _copy_aligned(array: np.ndarray) -> np.ndarray:
    copy = allocate_aligned(array.shape, array.dtype)
    copy[...] = array
    return copy


def _parse_read(reader: Any, batch_size: Any, /, **options: Any) -> ReadCall:
    """Splits the options into static ones, and traced ones, which change without a compilation."""
    if options.pop("axis_name", None) is not None:
        raise ValueError("HostBuffer is stored on one device, so it does not take axis_name.")
    shape = None if "index" in options else arguments.normalize_batch_shape(batch_size)
    traced: dict[str, Any] = {
        name: arguments.validate_range(name, options.pop(name), 0, 1)
        for name in ("gamma", "ratio")
        if name in options
    }
    if options.get("rule") is not None:
        traced["rule"] = rules.validate_rule(options.pop("rule"))
    if isinstance(n_step := options.get("n_step"), list | tuple):
        options["n_step"] = tuple(arguments.validate_integer("n_step", n) for n in n_step)
    elif n_step is not None and options.get("max_n_step") is not None:
        traced["n_step"] = validate_dynamic_n_step(_to_numpy(options.pop("n_step")))
    if "index" in options:
        traced["index"] = options.pop("index")
    leaves, structure = jax.tree.flatten(traced)
    leaves = [_copy_with_canonical_dtype(x) for x in leaves]
    static = tuple((name, x := _to_static(name, y), type(x)) for name, y in sorted(options.items()))
    spec = ReadSpec(reader, shape, static, structure, _get_leaf_types(leaves))
    return ReadCall(spec, leaves, (spec, *(x.tobytes() for x in leaves)), math.prod(shape or ()))


def _to_static(name: str, value: Any) -> Any:
    return (
        arguments.validate_integer(name, value, 0)
        if isinstance(value, np.ndarray | Array)
        else value
    )


def _get_leaf_types(leaves: list[Any]) -> LeafTypes:
    return tuple([(x.shape, x.dtype) for x in leaves])


def _get_numpy_leaf_types(leaves: list[Any]) -> LeafTypes:
    """Like `_get_leaf_types`, but too short to match a signature unless all leaves are NumPy."""
    return tuple([(x.shape, x.dtype) for x in leaves if isinstance(x, _NUMPY_TYPES)])


def _to_numpy(x: Any) -> Any:
    if isinstance(x, jax.core.Tracer):
        raise TypeError(_TRACED_MESSAGE)
    # If the array's computation has failed, waiting raises, where `np.asarray` could abort.
    return np.asarray(x.block_until_ready()) if isinstance(x, Array) else x


def _copy_with_canonical_dtype(x: Any) -> np.ndarray:
    array = casting.to_numeric_array("An argument", _to_numpy(x))
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
