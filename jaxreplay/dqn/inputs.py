"""Input handling: copies NumPy arguments, and resolves the dtype to compute in."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.inputs.casting import copy_numpy_inputs


def copy_inputs[**P, T](fn: Callable[P, T]) -> Callable[P, T]:
    """Decorates `fn` to copy its NumPy arguments, which JAX may read asynchronously."""
    names = list(inspect.signature(fn).parameters)

    @functools.wraps(fn)
    def call_with_copies(*args: Any, **kwargs: Any) -> T:
        # Extra arguments are forwarded, so that `fn` raises the usual TypeError.
        copies = [*map(copy_numpy_inputs, names, args, strict=False), *args[len(names) :]]
        return fn(*copies, **{name: copy_numpy_inputs(name, x) for name, x in kwargs.items()})

    return call_with_copies


def get_compute_dtype(*arrays: Any) -> np.dtype:
    """Returns the common float dtype, of at least 32 bits, in any dtype promotion mode."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(jnp.float32, *arrays)


class Module(nn.Module):
    """A Linen module whose `apply` and `bind` copy the NumPy arrays in `variables`."""

    @nn.nowrap
    def apply(self, variables: Any, *args: Any, **kwargs: Any) -> Any:
        return super().apply(copy_numpy_inputs("variables", variables), *args, **kwargs)

    @nn.nowrap
    def bind(self, variables: Any, *args: Any, **kwargs: Any) -> Any:
        return super().bind(copy_numpy_inputs("variables", variables), *args, **kwargs)
