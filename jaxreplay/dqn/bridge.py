"""Adapts user-defined modules: wraps NNX as Linen, and sets the training mode."""

import contextlib
import contextvars
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import InvalidRngError

from jaxreplay import backend
from jaxreplay.types import PyTree


def as_linen(value: Any) -> Any:
    """Returns a module in which every NNX module, however deeply nested, is a Linen one."""
    # Importing NNX takes time, and has failed on new releases of JAX. If it has not been imported,
    # `value` contains no NNX module.
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return value
    if isinstance(value, nnx.Module):
        return NNXModule(_Snapshot(value))
    if isinstance(value, nn.Module) and not isinstance(value, nnx.bridge.ToLinen):
        names = [f.name for f in dataclasses.fields(value) if f.init and f.name != "parent"]
        fields = {name: getattr(value, name) for name in names}
        changed = {name: new for name, x in fields.items() if (new := as_linen(x)) is not x}
        return value.clone(**changed) if changed else value
    if isinstance(value, list | tuple | Mapping):
        parts, structure = jax.tree.flatten(value, lambda x: x is not value)
        converted = [x if x is value else as_linen(x) for x in parts]
        if any(new is not old for new, old in zip(converted, parts, strict=True)):
            return jax.tree.unflatten(structure, converted)
    return value


class _Snapshot:
    """A copy of an NNX module, hashed by identity, because Linen's fields must be hashable."""

    def __init__(self, module: Any) -> None:
        from flax import nnx

        self._graph, state = nnx.split(module)
        # The arrays are copied too, since the user may mutate or donate the module's.
        self.state = jax.tree.map(lambda x: jnp.array(x, copy=True), state)
        self.name = type(module).__name__

    def build_module(self, arrays: list[Any] | None = None) -> Any:
        """Returns a new module, with `arrays` as its state if they are given."""
        from flax import nnx

        leaves, structure = jax.tree.flatten(self.state)
        state = jax.tree.unflatten(structure, leaves if arrays is None else arrays)
        return nnx.merge(self._graph, state)


class NNXModule(nn.Module):
    """Runs an NNX module on Linen variables, initialized to its values at wrapping.

    `nnx.bridge.ToLinen` takes a class, not an instance, and silently drops a call's updates to the
    module's state, so that dropout would always sample the same mask.
    """

    source: _Snapshot

    @nn.nowrap
    def initial_carry(self, batch_size: int) -> PyTree:
        """Returns the NNX module's initial carry, or None if it is not recurrent."""
        return getattr(self.source.build_module(), "initial_carry", lambda _: None)(batch_size)

    @nn.compact
    def __call__(self, *args: Any, train: bool = False, **kwargs: Any) -> Any:
        from flax import nnx

        variable_types = {"params": nnx.Param, "batch_stats": nnx.BatchStat, "constants": object}
        names, linen_variables, old_values = [], {}, []
        for name, (variable, value) in _flatten_state(self.source.state).items():
            names.append(name)
            if isinstance(variable, nnx.RngKey) and self.has_rng("dropout"):
                value = jax.random.split(self.make_rng("dropout"), value.shape)
            elif not isinstance(variable, nnx.RngState):
                collection = next(
                    c for c, cls in variable_types.items() if isinstance(variable, cls)
                )
                linen_variables[name] = self.variable(collection, name, jnp.copy, value)
                value = linen_variables[name].value
            old_values.append(value)

        module = self.source.build_module(old_values)
        if not train:  # Training preserves the user's mode, so that submodules can be frozen.
            module.eval()
        method = type(module).__call__
        if self.has_rng("dropout") and "rngs" in inspect.signature(method).parameters:
            kwargs = {"rngs": nnx.Rngs(self.make_rng("dropout"))} | kwargs
        result = module(*args, **_get_mode_arguments(method, len(args), train) | kwargs)

        new_entries = _flatten_state(nnx.state(module))
        for name, old in zip(names, old_values, strict=True):
            if (new := new_entries[name][1]) is old:
                continue
            if not train:
                raise ValueError(
                    f"{self.source.name} changes its {name} even after .eval(), but a network may "
                    "update state only in training. Make the update depend on a train argument."
                )
            if name in linen_variables:
                linen_variables[name].value = new
            else:
                self.make_rng("dropout")  # The module consumed an rng: raises if there is no key.
        return result


def _flatten_state(state: Any) -> dict[str, tuple[Any, Any]]:
    """Returns each array of an NNX state, with its variable, under a unique dotted name."""
    from flax import nnx

    entries = {}
    for path, variable in nnx.to_flat_state(state):
        leaves = jax.tree.leaves(variable)
        for index, value in enumerate(leaves):
            parts = (*path, index) if len(leaves) > 1 else path
            entries[".".join(map(str, parts))] = variable, value
    return entries


def validate_no_captured_parameters(name: str, encoder: Any, obs: PyTree) -> None:
    """Raises if `encoder` is not a module and captures a float array, which cannot be trained."""
    if isinstance(encoder, nn.Module):
        return
    # The lambda allows an unhashable encoder.
    for array in _find_constants(jax.make_jaxpr(lambda obs: encoder(obs))(obs)):
        if jnp.issubdtype(array.dtype, jnp.inexact):
            raise TypeError(
                f"{name} is a {type(encoder).__name__} that holds a {array.dtype} array of shape "
                f"{array.shape}, which would never be trained. Pass the Linen or NNX module "
                "itself. If the array is a constant, use it inside such a module."
            )


def _find_constants(value: Any) -> Iterator[Any]:
    """Yields the arrays that a jaxpr, and those nested in it, have captured."""
    if isinstance(value, list | tuple):
        for part in value:
            yield from _find_constants(part)
    elif backend.is_literal(value):
        if np.ndim(value.val):  # Scalars are literals in the function's source.
            yield value.val
    elif hasattr(value, "eqns"):
        yield from getattr(value, "consts", ())
        for equation in value.eqns:
            yield from _find_constants([*equation.invars, *equation.params.values()])


# Each argument's value in training.
_MODE_ARGUMENTS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}

# Flax runs the outermost of nested interceptors first, and it must pass the innermost mode.
_is_training: contextvars.ContextVar[bool] = contextvars.ContextVar("train")


def _get_mode_arguments(
    method: Callable[..., Any], positional_count: int, train: bool
) -> dict[str, bool]:
    """Returns the mode keywords of `method` that follow its `positional_count` arguments."""
    names = list(inspect.signature(method).parameters)[1 + positional_count :]
    return {name: _MODE_ARGUMENTS[name] == train for name in names if name in _MODE_ARGUMENTS}


@contextlib.contextmanager
def set_training_mode(train: bool) -> Iterator[None]:
    """Sets the mode of each Linen module called in the block, unless an argument or field does."""

    def pass_mode(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if context.method_name != "__call__":
            return call(*args, **kwargs)
        keywords = _get_mode_arguments(type(context.module).__call__, len(args), _is_training.get())
        unset = {
            name: x for name, x in keywords.items() if getattr(context.module, name, None) is None
        }
        return call(*args, **unset | kwargs)

    token = _is_training.set(train)
    try:
        with nn.intercept_methods(pass_mode):
            yield
    except InvalidRngError as error:
        if not train:
            raise
        raise ValueError(
            "This network draws random numbers in training, so it requires a key: pass key= to the "
            'loss or to update, or rngs={"dropout": key} to apply. Its streams must be named '
            '"dropout" or "noise".'
        ) from error
    finally:
        _is_training.reset(token)
