"""Validates input arrays against the example, and casts them by one rule for all inputs.

NumPy and Python values are cast on the host, where their range can be checked. They are always
copied, because JAX may read an argument after the call has returned. Shapes and JAX dtypes are
checked while tracing, which happens once, and before anything is donated.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxreplay.buffer.layout import Leaf, Spec
from jaxreplay.buffer.priorities import MAX_PRIORITY
from jaxreplay.types import PyTree, Transition

FLAG_PATHS = (".terminated", ".truncated")
_EXAMPLE = "the example given to init"


def infer_spec(name: str, example: PyTree) -> Spec:
    """Returns the stored spec of `example`: each leaf has the dtype that `jnp.asarray` infers."""
    return Spec.from_tree(
        jax.tree.map_with_path(
            lambda path, x: _infer_stored_type(name + jax.tree_util.keystr(path), x), example
        )
    )


def _infer_stored_type(name: str, value: Any) -> jax.ShapeDtypeStruct:
    if not isinstance(value, jax.ShapeDtypeStruct | Array):
        value = to_numeric_array(name, value)
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        raise TypeError(f"{name} is a PRNG key. Store jax.random.key_data(key) instead.")
    return jax.ShapeDtypeStruct(value.shape, jax.dtypes.canonicalize_dtype(value.dtype))


def to_numeric_array(name: str, value: Any) -> np.ndarray:
    """Returns a NumPy or Python value as a numeric array, in native byte order."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"{name} has rows of different lengths. Pad them to equal length."
        ) from error
    if array.dtype.kind in "biufc" or jnp.issubdtype(array.dtype, jnp.number):
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    if isinstance(value, int):
        raise ValueError(f"{name} is {value}, which fits no integer type. Pass a float.")
    raise TypeError(
        f"{name} must be an array or a number, but got {type(value).__name__} of dtype "
        f"{array.dtype}. Convert it to a numeric array, or omit it."
    )


def flatten_like(name: str, spec: Spec, tree: PyTree, optional: bool = False) -> list[Any]:
    """Returns the leaves of `tree`, which may be `None` if `optional`.

    A list of numbers may represent an array.
    """
    leaves, structure = jax.tree.flatten(tree)
    if structure == spec.structure:
        return leaves
    try:
        leaves = spec.structure.flatten_up_to(tree)
    except ValueError, TypeError:
        pass
    else:
        if all(_is_array(x) or (optional and x is None) for x in leaves):
            return leaves
    if type(tree) is not type(example := spec.make_example()) and isinstance(example, Transition):
        raise ValueError(
            f"{name} must be a jaxreplay.Transition, but got {type(tree).__name__}. Build one from "
            "obs, action, reward, next_obs, terminated and truncated."
        )
    actual = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]
    expected = [leaf.path for leaf in spec.leaves]
    missing = [f"lacks {name}{path}" for path in expected if path not in actual]
    extra = [f"has an unexpected {name}{path}" for path in actual if path not in expected]
    raise ValueError(
        f"{name} {', '.join(missing[:4] + extra[:4]) or 'has different container types'}: this "
        f"buffer expects {spec.structure}, but got {structure}. Give it the structure of the "
        "example given to init."
    )


def _is_array(value: Any) -> bool:
    if isinstance(value, list):
        return all(np.isscalar(x) for x in jax.tree.leaves(value))
    return jax.tree_util.all_leaves([value])


def cast_value(
    name: str, value: Any, dtype: DTypeLike, *, mask: Any = None, declared_in: str = _EXAMPLE
) -> Any:
    """Returns `value` as `dtype`, or raises if the cast could change it by more than rounding.

    A JAX value, possibly traced, is validated by dtype and returned as a JAX array. Other values
    are also range-checked, and returned as a new NumPy array.

    Args:
      name: The value's name in error messages.
      value: An array, a number or a list of numbers.
      dtype: The target dtype.
      mask: Over the leading axes. Rows where it is false may hold any number.
      declared_in: Where the user declared `dtype`, for error messages.
    """
    if type(value) is np.ndarray and value.dtype == dtype:
        return value.copy()
    if isinstance(value, Array):
        return _cast_jax(name, value, jax.dtypes.canonicalize_dtype(dtype), declared_in)
    array, dtype = to_numeric_array(name, value), np.dtype(dtype)
    if np.can_cast(array.dtype, dtype) and dtype.kind in "biufc":
        return array.astype(dtype)
    _validate_castable_kind(name, array.dtype, dtype, declared_in)
    result, is_out_of_range = _cast_with_range_check(array, dtype)
    if (
        is_out_of_range is not None
        and (is_out_of_range := _drop_masked_rows(is_out_of_range, mask)).any()
    ):
        invalid_value = array[is_out_of_range][:1]
        fix = f"Give it a wider type in {declared_in}, or rescale it."
        if (
            _cast_with_range_check(invalid_value, jax.dtypes.canonicalize_dtype(array.dtype))[1]
            is not None
        ):
            fix = (
                'JAX has 64-bit types only in x64 mode: call jax.config.update("jax_enable_x64", '
                f"True) or set JAX_ENABLE_X64=1, and give it {array.dtype} in {declared_in}. Or "
                "rescale it."
            )
        raise ValueError(
            f"{name} holds {invalid_value[0]}, which does not fit the {dtype} that it is stored "
            f"as. {fix}"
        )
    return result


def cast_to_bool(name: str, value: Any, *, mask: Any = None) -> Any:
    """Returns `value != 0`, and rejects NaN on the host. Arguments are as in `cast_value`."""
    if type(value) is np.ndarray and value.dtype == bool:
        return value.copy()
    if isinstance(value, Array):
        return value if value.dtype == bool else value != 0
    array = to_numeric_array(name, value)
    if array.dtype.kind not in "biu" and _drop_masked_rows(np.isnan(array), mask).any():
        raise ValueError(f"{name} holds NaN, which is neither true nor false. Make it 0 or 1.")
    return array.astype(bool)


def copy_numpy_inputs(name: str, tree: PyTree) -> PyTree:
    """Returns a pytree whose NumPy arrays are copies, in the dtypes that JAX would give them."""

    def copy_leaf(path: Any, x: Any) -> Any:
        if not isinstance(x, np.ndarray):
            return x
        label = name + jax.tree_util.keystr(path)
        return cast_value(label, x, _infer_stored_type(label, x).dtype, declared_in="your call")

    has_numpy = any(isinstance(x, np.ndarray) for x in jax.tree.leaves(tree))
    return jax.tree.map_with_path(copy_leaf, tree) if has_numpy else tree


def _cast_with_range_check(
    array: np.ndarray, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns `array` as `dtype`, and a mask of out-of-range elements, or `None` if all fit."""
    if not _is_inexact(dtype):
        result = array.astype(dtype)
        is_out_of_range = result != array
    else:
        with np.errstate(over="ignore"):
            result = array.astype(dtype)
        is_out_of_range = np.isfinite(result) != np.isfinite(array)
    return result, is_out_of_range if np.count_nonzero(is_out_of_range) else None


def _drop_masked_rows(is_invalid: np.ndarray, mask: Any) -> np.ndarray:
    """Clears `is_invalid` in the rows that `mask` skips. A traced mask is not known to skip any."""
    if mask is None or isinstance(mask, jax.core.Tracer):
        return is_invalid
    is_unmasked = np.asarray(mask) != 0
    if is_unmasked.shape != is_invalid.shape[: is_unmasked.ndim]:
        return is_invalid
    return is_invalid & is_unmasked.reshape(
        is_unmasked.shape + (1,) * (is_invalid.ndim - is_unmasked.ndim)
    )


def _cast_jax(name: str, value: Array, dtype: np.dtype, declared_in: str) -> Array:
    _validate_castable_kind(name, value.dtype, dtype, declared_in)
    if not _is_inexact(dtype) and not np.can_cast(value.dtype, dtype):
        raise TypeError(
            f"{name} is a JAX {value.dtype}, whose values may not fit the {dtype} that it is "
            f"stored as. Cast it with .astype(jnp.{dtype}) if they do, or give it {value.dtype} "
            f"in {declared_in}."
        )
    return value.astype(dtype)


def _validate_castable_kind(
    name: str, source_dtype: Any, dtype: np.dtype, declared_in: str
) -> None:
    if _is_lossy_kind(source_dtype, dtype):
        raise TypeError(
            f"{name} is {source_dtype}, but is stored as {dtype}, which would change its value. "
            f"Convert it to {dtype} yourself, or give it {source_dtype} in {declared_in}."
        )


@functools.cache
def _is_lossy_kind(source_dtype: Any, dtype: np.dtype) -> bool:
    kinds = (jnp.complexfloating, jnp.inexact, jax.dtypes.prng_key)
    return any(jnp.issubdtype(source_dtype, k) and not jnp.issubdtype(dtype, k) for k in kinds)


@functools.cache
def _is_inexact(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def cast_host_leaf(
    name: str, leaf: Leaf, value: Any, is_flag: bool = False, mask: Any = None
) -> Any:
    """Casts a NumPy or Python value to `leaf.dtype`. Returns a JAX value unchanged."""
    if (type(value) is np.ndarray and value.dtype is leaf.dtype) or isinstance(value, Array):
        return value  # `dispatch` copies a NumPy array.
    if is_flag:
        return cast_to_bool(name + leaf.path, value, mask=mask)
    return cast_value(name + leaf.path, value, leaf.dtype, mask=mask)


def cast_device_leaf(name: str, leaf: Leaf, value: Array, is_flag: bool = False) -> Array:
    """Casts a JAX value to a leaf's type."""
    return (
        cast_to_bool(name + leaf.path, value)
        if is_flag
        else cast_value(name + leaf.path, value, leaf.dtype)
    )


def cast_host_leaves(name: str, spec: Spec, tree: PyTree, optional: bool = False) -> list[Any]:
    """Returns the leaves of a pytree like `spec`, with those on the host cast."""
    return [
        None if x is None else cast_host_leaf(name, leaf, x)
        for leaf, x in zip(spec.leaves, flatten_like(name, spec, tree, optional), strict=True)
    ]


def cast_device_leaves(
    name: str, spec: Spec, leaves: list[Any], leading: tuple[int, ...], reason: str
) -> list[Any]:
    """Casts the result of `cast_host_leaves`, which must have the `leading` axes."""
    pairs = list(zip(spec.leaves, leaves, strict=True))
    for leaf, x in pairs:
        if x is not None:
            validate_shape(name, leaf, x, leading, reason)
    return [None if x is None else cast_device_leaf(name, leaf, x) for leaf, x in pairs]


def validate_shape(
    name: str, leaf: Leaf, value: Array, leading: tuple[int, ...], reason: str
) -> None:
    """Raises unless `value.shape == leading + leaf.shape`. The error message includes `reason`."""
    if value.shape != leading + leaf.shape:
        raise ValueError(
            f"{name}{leaf.path} has shape {value.shape}, but this buffer expects "
            f"{leading + leaf.shape}: {reason}, and the example given to init had shape "
            f"{leaf.shape}."
        )


def broadcast_to_rows(name: str, value: Array, shape: tuple[int, ...]) -> Array:
    """Returns `value`, which has `shape` or is a scalar, with that shape."""
    if value.shape not in ((), shape):
        raise ValueError(
            f"{name} has shape {value.shape}, but must have shape {shape}, one value for each "
            "row, or be a scalar. Nothing else is broadcast: squeeze or reshape it."
        )
    return jnp.broadcast_to(value, shape)


def cast_host_priority(priority: Any) -> Any:
    """Casts a NumPy or Python priority to float32. Finite values remain finite."""
    if isinstance(priority, Array):
        return priority
    priority = to_numeric_array("priority", priority)
    if priority.dtype == np.float32:
        return priority
    magnitude = np.abs(priority).astype(np.float64)
    return np.where(magnitude < np.inf, magnitude.clip(max=MAX_PRIORITY), np.inf).astype(np.float32)


def cast_host_mask(mask: Any) -> Any:
    return mask if mask is None or isinstance(mask, Array) else cast_to_bool("mask", mask)


def cast_offsets(name: str, value: Any) -> Any:
    """Returns positions or offsets as int32. Values that exceed any capacity still do."""
    value = value if isinstance(value, Array) else to_numeric_array(name, value)
    if not jnp.issubdtype(value.dtype, jnp.integer) and value.size:
        raise TypeError(f"{name} must be integers, but got {value.dtype}. Convert it with int().")
    if np.can_cast(value.dtype, np.int32):
        return value.astype(np.int32)
    return value.clip(0 if value.dtype.kind == "u" else -(2**30), 2**30).astype(np.int32)
