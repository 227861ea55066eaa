"""Finds hidden copies of a buffer in a compiled train step."""

import math
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxreplay._utils import formatting
from jaxreplay.buffer.state import State
from jaxreplay.writing.add import get_storage

_COMPUTATION = re.compile(r"^(?:ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
# Captures whether an instruction is its computation's root, its result types, and its operation.
_INSTRUCTION = re.compile(r"^\s*(ROOT )?\S+ = (.*?) ([\w-]+)\(", re.MULTILINE)
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\]")
_COPY_OPERATIONS = ("copy", "copy-start", "select", "transpose")
_XLA_TYPE_PREFIXES = {
    "bool": "pred",
    "uint": "u",
    "int": "s",
    "float": "f",
    "complex": "c",
    "_": "",
}

# A smaller copy has a negligible cost, and is indistinguishable from a copy of a batch.
_MIN_BYTES = 4096


def assert_in_place(fn: Callable[..., Any], *args: Any) -> None:
    """Raises `AssertionError` if `fn`, jitted with `args` donated, would copy a buffer.

    Such a copy is silent, and makes a step tens of times slower at a capacity of a million.
    The step is compiled but not run, so `args` stay usable, and may be `ShapeDtypeStruct`s.

    Args:
      fn: A train step that takes buffers and returns them. If it is already jitted, it is
        compiled with its existing donation and compiler options.
      *args: Its arguments, with the buffers at their real capacity.

    Examples:
      >>> def step(state, steps, key):
      ...     state = replay.add(state, steps)
      ...     batch = replay.sample(state, key, 32)
      ...     return replay.update_priorities(state, batch.index, batch.reward)
      >>> replay.assert_in_place(step, replay.init(example, 10_000), steps, key)
    """
    arrays = dict(_list_storage_arrays(args))
    if not arrays:
        raise ValueError("args contains no buffer. Pass the state as one of fn's arguments.")
    jitted: Any = fn if hasattr(fn, "lower") else jax.jit(fn, donate_argnums=range(len(args)))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        program = jitted.lower(*args).compile().as_text()
    copied, copied_names = set(_find_copies(program)), []
    for name, x in arrays.items():
        sharding = getattr(x, "sharding", None)  # A NumPy array has none.
        shape = sharding.shard_shape(x.shape) if sharding else x.shape
        size: int = math.prod(shape)
        num_bytes = size * x.dtype.itemsize
        if num_bytes >= _MIN_BYTES and (_to_xla_type(x.dtype), size) in copied:
            copied_names.append(f"{name} ({formatting.format_bytes(num_bytes)})")
    if copied_names:
        raise AssertionError(
            f"This step copies {', '.join(copied_names)} on every call. XLA does that unless it "
            "can prove that each read of a buffer precedes the next write. Add first and sample "
            "after; use only the newest state, return it and donate it; and do not pass it to "
            "jnp.where, or to lax.cond under vmap (use add's mask). If a step on a CPU must sample "
            "first, give jax.jit "
            'compiler_options={"xla_cpu_copy_insertion_use_region_analysis": True}.'
        )


def _find_copies(program: str) -> Iterator[tuple[str, int]]:
    """Yields the XLA type and element count of each array that the HLO text `program` copies."""
    fused = set(re.findall(r"calls=%?([\w.-]+)", program))
    for name, body in _COMPUTATION.findall(program):
        results, copied = set(), set()
        for is_root, types, operation in _INSTRUCTION.findall(body):
            arrays = {
                (dtype, math.prod(int(n) for n in dimensions.split(",") if n))
                for dtype, dimensions in _ARRAY.findall(types)
            }
            results |= arrays if is_root else set()
            copied |= arrays if operation in _COPY_OPERATIONS else set()
        # Within a fusion, only the root's results are written to memory.
        yield from copied & results if name in fused else copied


def _list_storage_arrays(args: tuple[Any, ...]) -> Iterator[tuple[str, Array]]:
    """Yields the arrays that grow with the capacity, with names for the error message."""
    for path, state in jax.tree.leaves_with_path(args, lambda x: isinstance(x, State)):
        if not isinstance(state, State):
            continue
        argument = f"args{jax.tree_util.keystr(path)}"
        yield from ((f"the {name} of {argument}", x) for name, x in get_storage(state).items())


def _to_xla_type(dtype: np.dtype) -> str:
    """Returns a dtype's name in a compiled program, such as "s32" for int32."""
    return re.sub(
        "|".join(_XLA_TYPE_PREFIXES), lambda match: _XLA_TYPE_PREFIXES[match[0]], dtype.name
    )
