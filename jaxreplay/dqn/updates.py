"""Parameter updates: the optimizer's step and the target network's moving average.

bfloat16 and float16 round a small step to zero, so both updates accumulate in float32.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreplay._utils import arguments
from jaxreplay.dqn.inputs import copy_inputs, get_compute_dtype
from jaxreplay.types import PyTree

# The state classes of optimizers that `Agent` cannot drive, with the reason.
_UNSUPPORTED_OPTIMIZERS = {
    optax.LookaheadState: (
        "optax.lookahead, which needs separate fast and slow parameters. Pass its fast optimizer"
    ),
    optax.contrib.DifferentiallyPrivateAggregateState: (
        "differentially private aggregation, which needs per-example gradients. Remove it"
    ),
}


class MixedPrecisionState(NamedTuple):
    """The optimizer state of a network with parameters of fewer than 32 bits.

    Attributes:
      inner_state: The optimizer's state, for float32 parameters.
      residuals: The float32 rounding error of each such parameter; None for the others.
    """

    inner_state: PyTree
    residuals: PyTree


def init_optimizer(optimizer: optax.GradientTransformation, params: PyTree) -> PyTree:
    """Returns the optimizer state. Raises `ValueError` if the optimizer is not supported."""
    opt_state = optimizer.init(upcast_to_float32(params))
    for state_class, reason in _UNSUPPORTED_OPTIMIZERS.items():
        if _find_states(opt_state, state_class):
            raise ValueError(f"optimizer uses {reason}, or write a training loop around dqn.loss.")
    for state in _find_states(opt_state, optax.contrib.ScheduleFreeState):
        try:
            jax.tree.map(lambda *_: None, params, state.z)
        except ValueError as error:
            raise ValueError(
                "optimizer is schedule-free, but its state does not have the structure of the "
                "parameters, so a policy cannot export their average. Remove optax.flatten."
            ) from error
    residuals = jax.tree.map(
        lambda x: jnp.zeros_like(x, jnp.float32) if _is_low_precision(x) else None, params
    )
    return MixedPrecisionState(opt_state, residuals) if jax.tree.leaves(residuals) else opt_state


def apply_optimizer(
    optimizer: optax.GradientTransformation,
    opt_state: PyTree,
    params: PyTree,
    value: Array,
    grads: PyTree,
    value_fn: Callable[[PyTree], Array],
) -> tuple[PyTree, PyTree]:
    """Returns the parameters and the optimizer state after one step.

    Args:
      optimizer: Receives the extra arguments that Optax's optimizers define.
      opt_state: From `init_optimizer`.
      params: The trainable parameters.
      value: The loss at `params`.
      grads: Its gradient.
      value_fn: The loss as a function of the parameters, for line searches and curvature estimates.
    """
    if isinstance(opt_state, MixedPrecisionState):
        exact_params, inner_state = apply_optimizer(
            optimizer,
            opt_state.inner_state,
            _add_residuals(params, opt_state.residuals),
            value,
            upcast_to_float32(grads),
            lambda candidate: value_fn(downcast_like(candidate, params)),
        )
        rounded = jax.tree.map(_round_like, exact_params, params)
        residuals = jax.tree.map(
            lambda x, exact, new: exact - new if _is_low_precision(x) else None,
            params,
            exact_params,
            rounded,
        )
        return downcast_like(rounded, params), MixedPrecisionState(inner_state, residuals)
    # Some optimizers reject arguments that they do not use, so no single set serves all of them.
    extra_args: dict[str, Any] = {"value": value, "grad": grads, "value_fn": value_fn}
    if _find_states(opt_state, optax.contrib.SophiaState):
        extra_args["obj_fn"] = value_fn
    if _find_states(opt_state, optax.contrib.SAMState):
        extra_args = {"grad_fn": lambda candidate, _step: jax.grad(value_fn)(candidate)}
    if not isinstance(optimizer, optax.MultiSteps):  # It forwards them, but has another type.
        optimizer = optax.with_extra_args_support(optimizer)
    with jax.numpy_dtype_promotion("standard"):  # Optax mixes dtypes.
        updates, opt_state = optimizer.update(grads, opt_state, params, **extra_args)
        return optax.apply_updates(params, updates), opt_state


def get_evaluation_params(opt_state: PyTree, params: PyTree) -> PyTree:
    """Returns a schedule-free optimizer's averaged parameters; for any other, `params`."""
    states = _find_states(opt_state, optax.contrib.ScheduleFreeState)
    if not states:
        return params
    is_mixed = isinstance(opt_state, MixedPrecisionState)
    result = _add_residuals(params, opt_state.residuals) if is_mixed else params
    for state in states:
        result = _apply_schedule_free_average(state, result)
    return downcast_like(result, params)


def _apply_schedule_free_average(state: Any, params: PyTree) -> PyTree:
    def average_leaf(param: Array, z: Any) -> Any:
        if isinstance(z, optax.MaskedNode):  # Another optimizer updates this parameter.
            return param
        with jax.numpy_dtype_promotion("standard"):
            return optax.contrib.schedule_free_eval_params(state._replace(z=z), param)

    return jax.tree.map(average_leaf, params, state.z)


def _find_states(opt_state: PyTree, state_class: type) -> list[Any]:
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda x: isinstance(x, state_class))
    return [node for node in nodes if isinstance(node, state_class)]


@copy_inputs
def init_target(params: PyTree) -> PyTree:
    """Returns a copy of `params`, so that both can be donated, with floats of at least 32 bits.

    Examples:
      >>> init_target({"w": jnp.ones(2)})["w"].tolist()
      [1.0, 1.0]
    """
    return jax.tree.map(jnp.copy, upcast_to_float32(params))


@copy_inputs
def update_target(target_params: PyTree, params: PyTree, tau: ArrayLike = 1.0) -> PyTree:
    """Moves float leaves the fraction `tau` of the way to `params`, and copies all other leaves.

    Unless `tau` is the constant 1, the result's floats have at least 32 bits, as `init_target`'s.

    Examples:
      >>> update_target({"w": jnp.zeros(1)}, {"w": jnp.ones(1)}, tau=0.25)["w"].tolist()
      [0.25]
    """
    arguments.validate_fractions("tau", tau)

    def update_leaf(old: Array, new: Array) -> Array:
        old, new = jnp.asarray(old), jnp.asarray(new)
        if not jnp.issubdtype(new.dtype, jnp.inexact):
            return jnp.copy(new)
        start, end, fraction = (
            jnp.asarray(x, get_compute_dtype(old, new)) for x in (old, new, tau)
        )
        # With tau = 1 the result is a copy, even if the target is not finite.
        return jnp.where(fraction == 1, end, start + fraction * (end - start)).astype(old.dtype)

    return jax.tree.map(update_leaf, upcast_target(target_params, tau), params)


def upcast_target(target_params: PyTree, tau: Any) -> PyTree:
    """Returns the target parameters in the dtypes that `update_target` returns for `tau`."""
    is_copy = not isinstance(tau, jax.core.Tracer) and np.all(np.asarray(tau) == 1)
    return target_params if is_copy else upcast_to_float32(target_params)


def upcast_to_float32(tree: PyTree) -> PyTree:
    """Casts the float leaves of fewer than 32 bits to float32."""
    return jax.tree.map(lambda x: x.astype(jnp.float32) if _is_low_precision(x) else x, tree)


def downcast_like(tree: PyTree, reference: PyTree) -> PyTree:
    """Casts each leaf whose path in `reference` holds a float of fewer than 32 bits to that dtype.

    The two structures may differ, as the online and the target variables of a user's loop can.
    """
    leaves = jax.tree.leaves_with_path(reference)
    dtypes = {path: x.dtype for path, x in leaves if _is_low_precision(x)}
    if not dtypes:
        return tree
    return jax.tree.map_with_path(
        lambda path, x: jnp.asarray(x, dtypes[path]) if path in dtypes else x, tree
    )


def _add_residuals(params: PyTree, residuals: PyTree) -> PyTree:
    return jax.tree.map(
        lambda x, residual: x if residual is None else x + residual,
        upcast_to_float32(params),
        residuals,
    )


def _round_like(x: Array, reference: Array) -> Array:
    """Rounds to the precision of `reference`. XLA may elide a cast to that dtype and back."""
    if not _is_low_precision(reference):
        return x
    limits = jnp.finfo(reference.dtype)
    return lax.reduce_precision(x, limits.nexp, limits.nmant)


def _is_low_precision(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
