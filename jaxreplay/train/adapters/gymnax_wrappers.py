"""Applies every wrapper of a gymnax environment to its final observations.

gymnax resets inside `step`, and moves the final observation to `info["final_observation"]`. A
wrapper that transforms only `obs` leaves that value untransformed. To recover the right one, each
wrapper is also stepped over a *continuing* copy of what it wraps, which returns the final
observation as `obs` and reports no episode end. Both steps have the same inputs, so XLA can compute
their common part once.
"""

import sys
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.types import PyTree

FINAL_OBS_KEY = "final_observation"

_INTERFACE = ("default_params", "reset", "step")


def correct_final_obs(env: Any) -> Any:
    """Returns an environment like `env` whose final observations pass through all its wrappers."""
    return _build_variants(env, ())[0]


def _build_variants(env: Any, wrappers: tuple[Any, ...]) -> tuple[Any, Any]:
    """Returns the corrected and the continuing variant of `env`, which `wrappers` enclose."""
    # gymnax is optional. If it is not imported, nothing derives from its class.
    base_class = getattr(sys.modules.get("gymnax.environments.environment"), "Environment", None)
    continuing_class = type(env)
    if base_class is not None and isinstance(env, base_class):
        continuing_class = _make_continuing_class(env)
        if type(env).step is base_class.step:
            return env, _copy_env(env, continuing_class, {})
    wrappers = (*wrappers, env)
    corrected_members, continuing_members = {}, {}
    for name, member in getattr(env, "__dict__", {}).items():
        if _is_environment(member) and not any(member is wrapper for wrapper in wrappers):
            corrected_members[name], continuing_members[name] = _build_variants(member, wrappers)
    actual = _copy_env(env, type(env), corrected_members)
    shadow = _copy_env(env, continuing_class, continuing_members)
    return _Variant(actual, shadow, is_continuing=False), _Variant(
        actual, shadow, is_continuing=True
    )


def _is_environment(value: Any) -> bool:
    return not isinstance(value, type) and all(hasattr(value, name) for name in _INTERFACE)


def _make_continuing_class(env: Any) -> type:
    """Returns a subclass for a gymnax `Environment`, in which `step` finds no reason to reset."""

    def step_env(self: Any, *inputs: Any, **options: Any) -> tuple[Any, ...]:
        obs, state, reward, terminated, info = env.step_env(*inputs, **options)
        return obs, state, reward, jnp.zeros_like(terminated), info

    methods = {"step_env": step_env, "is_truncated": lambda *_: jnp.bool_(False)}
    return type(type(env).__name__, (type(env),), methods)


def _copy_env(env: Any, cls: type, members: dict[str, Any]) -> Any:
    """Returns `env` as an instance of `cls`, with some attributes replaced by `members`."""
    if cls is type(env) and not members:
        return env
    # `copy.copy` overflows the stack in `GymnaxWrapper.__getattr__`.
    result: Any = object.__new__(cls)
    vars(result).update(vars(env) | members)
    return result


class _Variant:
    """One layer of a chain of wrappers, with its final observation corrected.

    Args:
      actual: The layer, over corrected environments.
      shadow: The layer, over continuing environments.
      is_continuing: Whether `step` returns the final observation as `obs`, and no episode end.
    """

    def __init__(self, actual: Any, shadow: Any, *, is_continuing: bool) -> None:
        self._actual, self._shadow, self._is_continuing = actual, shadow, is_continuing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._actual, name)

    def step(self, *inputs: Any, **options: Any) -> Any:
        outputs = self._actual.step(*inputs, **options)
        if len(outputs) != 6:  # Another interface, which an enclosing wrapper converts.
            return outputs
        obs, state, reward, terminated, truncated, info = outputs
        final_obs, final_state = info.get(FINAL_OBS_KEY), state
        # Without a reported value, nothing shows that the shadow's `obs` is from before a reset.
        if final_obs is not None and self._shadow is not self._actual:
            shadow_outputs = self._shadow.step(*inputs, **options)
            final_obs, final_state = _select_final_obs(final_obs, shadow_outputs), shadow_outputs[1]
        if final_obs is None:
            return outputs
        if self._is_continuing:
            obs, state = final_obs, final_state
            terminated, truncated = jnp.zeros_like(terminated), jnp.zeros_like(truncated)
        return obs, state, reward, terminated, truncated, {**info, FINAL_OBS_KEY: final_obs}


def _select_final_obs(reported: PyTree, shadow_outputs: tuple[Any, ...]) -> PyTree:
    """Returns a layer's `reported` final observation if it is reliable, else the shadow's `obs`.

    `reported` is preferred, because a layer can depend on the flags, as an action repeat does.
    """
    obs, _, _, terminated, truncated, info = shadow_outputs
    shadow_reported = info.get(FINAL_OBS_KEY)
    if jax.tree.map(jnp.shape, shadow_reported) != jax.tree.map(jnp.shape, obs):
        return obs
    # In a step that ends no episode, the two are equal unless the layer transforms only `obs`.
    is_equal = jax.tree.map(
        lambda x, y: jnp.isclose(x, y, rtol=1e-6, atol=0, equal_nan=True).all(),
        obs,
        shadow_reported,
    )
    # If the layer itself ends the episode, the shadow's `obs` is a reset observation.
    is_reliable = jnp.logical_or(terminated, truncated) | jnp.array(jax.tree.leaves(is_equal)).all()
    return jax.tree.map(
        lambda x, y: jnp.where(is_reliable, x, y).astype(jnp.result_type(y)), reported, obs
    )
