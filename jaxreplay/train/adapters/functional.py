"""The library-independent part of an adapter for environments that are pure JAX functions.

It batches the environments, splits keys, applies sticky actions, casts values and tracks where
episodes start. A subclass only resets and steps one environment.
"""

import abc
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxreplay._utils.records import Record
from jaxreplay.inputs import casting
from jaxreplay.train.errors import UsageError
from jaxreplay.types import PyTree, Transition


# The field names are keys in the checkpoints of run directories.
class GymnaxState(Record):
    """The state of `E` environments.

    Attributes:
      obs: `[E, ...]` the observations to act on next.
      is_first: `[E]` whether `obs` is the first of its episode.
      inner: The environment library's state.
      last_action: `[E]` the last executed action, which a sticky action repeats.
    """

    obs: PyTree
    is_first: Array
    inner: PyTree
    last_action: Array


class StepResult(NamedTuple):
    """One step of one environment, followed by a reset if the episode ended."""

    obs: PyTree  # From after any reset.
    state: PyTree  # From after any reset.
    reward: Array
    terminated: Array
    truncated: Array
    final_obs: PyTree  # From before any reset.


class FunctionalAdapter(abc.ABC):
    """Steps a batch of environments inside `jit`.

    Args:
      action_space: The action space of one environment, with a method `sample(key)`.
      sticky_actions: The probability of executing the previous action in place of the given one.
      obs_dtype: The dtype of observations, or None to keep the environment's.
    """

    def __init__(
        self, action_space: Any, sticky_actions: float, obs_dtype: DTypeLike | None
    ) -> None:
        if not 0 <= sticky_actions <= 1:
            raise UsageError(f"sticky_actions must be in [0, 1], but is {sticky_actions}.")
        self.action_space, self.obs_dtype = action_space, obs_dtype
        self.sticky_actions = float(sticky_actions)
        key = jax.eval_shape(jax.random.key, 0)
        with _allow_dtype_promotion():
            self._env_action = jax.eval_shape(action_space.sample, key)
        # In x64 mode JAX's default integer is int64, while a space's actions stay int32.
        dtype = self._env_action.dtype
        self._stored_action_dtype = jax.dtypes.canonicalize_dtype(
            int if dtype == jnp.int32 else dtype
        )
        state = jax.eval_shape(lambda key: self.reset(key, 1), key)
        _, step = jax.eval_shape(self.step, state, key, state.last_action)
        self.example: Transition = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), step
        )

    @abc.abstractmethod
    def _reset_single(self, key: Array) -> tuple[PyTree, PyTree]:
        """Returns the first observation and the state of one environment."""

    @abc.abstractmethod
    def _step_single(self, key: Array, state: PyTree, action: Array) -> StepResult:
        """Steps one environment, and resets it if its episode ends."""

    def reset(self, key: Array, num_envs: int) -> GymnaxState:
        """Starts an episode in each of `num_envs` environments."""
        keys = jax.random.split(casting.copy_numpy_inputs("key", key), num_envs)
        with _allow_dtype_promotion():
            obs, inner = jax.vmap(self._reset_single)(keys)
        # Remove weak types, which would make a caller's step compile twice.
        inner = jax.tree.map(lambda x: x.astype(x.dtype), inner)
        last_action = jnp.zeros((num_envs, *self._env_action.shape), self._env_action.dtype)
        return GymnaxState(self._cast_obs(obs), jnp.ones(num_envs, bool), inner, last_action)

    def step(self, state: GymnaxState, key: Array, action: Array) -> tuple[GymnaxState, Transition]:
        """Returns the next state and the steps `[E]`, whose `next_obs` is from before any reset."""
        state, key = (
            casting.copy_numpy_inputs("state", state),
            casting.copy_numpy_inputs("key", key),
        )
        action = self._convert_action(action, state.last_action.shape)
        num_envs = len(action)
        keys = jax.random.split(key, num_envs + 1)
        executed = action.astype(self._env_action.dtype)
        if self.sticky_actions:
            shape = (num_envs,) + (1,) * self._env_action.ndim
            is_repeated = jax.random.bernoulli(keys[-1], self.sticky_actions, shape)
            executed = jnp.where(is_repeated, state.last_action, executed)
        with _allow_dtype_promotion():
            result = jax.vmap(self._step_single)(keys[:-1], state.inner, executed)
        terminated = casting.cast_to_bool("terminated", result.terminated)
        truncated = casting.cast_to_bool("truncated", result.truncated)
        reward = casting.cast_value("reward", result.reward, np.float32)
        obs, next_obs = self._cast_obs(result.obs), self._cast_obs(result.final_obs)
        transition = Transition(state.obs, action, reward, next_obs, terminated, truncated)
        return GymnaxState(obs, terminated | truncated, result.state, executed), transition

    def _convert_action(self, action: Any, expected_shape: tuple[int, ...]) -> Array:
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(action)):
            action = jnp.asarray(action)  # It may be a list of tracers.
        array = jnp.asarray(
            casting.cast_value(
                "action", action, self._stored_action_dtype, declared_in="the action space"
            )
        )
        if array.shape != expected_shape:
            raise UsageError(
                f"action has shape {array.shape}; expected {expected_shape}, one action per "
                "environment."
            )
        return array

    def _cast_obs(self, obs: PyTree) -> PyTree:
        def cast_leaf(x: Array) -> Array:
            dtype = x.dtype if self.obs_dtype is None else self.obs_dtype
            return casting.cast_value("The observation", x, dtype, declared_in="obs_dtype")

        return jax.tree.map(cast_leaf, obs)


def _allow_dtype_promotion() -> AbstractContextManager[Any]:
    """Environment libraries mix dtypes, which a caller's strict promotion mode would reject."""
    return jax.numpy_dtype_promotion("standard")
