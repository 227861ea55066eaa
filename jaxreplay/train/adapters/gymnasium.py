"""The adapter for Gymnasium's single and vector environments, in every autoreset mode.

A single environment's `info` is a dict. A vector environment's is a list of such dicts, or one dict
of `[E]` arrays in which the optional mask `info["_key"]` says which rows of `info["key"]` are set.
"""

import contextlib
import copy
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxreplay.train.adapters import conversion
from jaxreplay.train.adapters.gymnax_wrappers import FINAL_OBS_KEY as _GYMNAX_KEY
from jaxreplay.train.errors import UsageError, translate_import_error
from jaxreplay.types import PyTree, Transition

_AUTORESET_MODES = ("NextStep", "SameStep", "Disabled")


class GymnasiumAdapter:
    """Steps a Gymnasium environment, and handles its resets.

    Arrays have a leading axis `[E]` for a vector environment, and none for a single one.

    Args:
      env: A single or a vector environment.
      autoreset_mode: `"NextStep"`, `"SameStep"`, `"Disabled"` or an `AutoresetMode`, for a vector
        environment that declares none.

    Attributes:
      obs: The observation to act on next.
      is_first: Whether `obs` is the first of its episode.
      info: The `info` of `obs`. After a reset, `info["final_info"]` is that of the last step.
      example: One step, for `init`.
      num_envs: For `init`; None for a single environment.
      action_space: The action space of one environment.
      observation_space: The observation space of one environment.

    Examples:
      >>> import gymnasium
      >>> env = GymnasiumAdapter(gymnasium.make_vec("CartPole-v1", 2, "sync"))
      >>> obs = env.reset(seed=0)
      >>> transition, mask = env.step([0, 1])
      >>> transition.next_obs.shape, mask.tolist()
      ((2, 4), [True, True])
    """

    def __init__(self, env: Any, *, autoreset_mode: Any = None) -> None:
        with translate_import_error("gymnasium"):
            from gymnasium import vector
        self.env = env
        self.num_envs: int | None = None
        self.obs: PyTree = None
        self._autoreset_mode = "Disabled"
        # Set while an `AsyncVectorEnv` has not been checked for observations that it overwrites.
        self._make_sub_env = None
        if isinstance(env, vector.VectorEnv):
            self.num_envs = env.num_envs
            self._autoreset_mode = _resolve_autoreset_mode(env, autoreset_mode)
            self.action_space: Any = env.single_action_space
            self.observation_space = env.single_observation_space
            unwrapped = env.unwrapped
            if isinstance(unwrapped, vector.SyncVectorEnv):
                for sub_env in unwrapped.envs:
                    conversion.patch_sub_env(sub_env)
            if self._autoreset_mode == "SameStep" and isinstance(unwrapped, vector.AsyncVectorEnv):
                self._make_sub_env = unwrapped.env_fns[0]
        elif autoreset_mode is not None:
            raise UsageError("autoreset_mode applies only to vector environments. Omit it.")
        else:
            self.action_space, self.observation_space = env.action_space, env.observation_space
        self._batch_shape = () if self.num_envs is None else (self.num_envs,)
        # Use JAX's canonical dtypes, so that JAX cannot narrow an observation unchecked later.
        self._obs_example = obs = jax.tree.map(
            lambda x: x.astype(jax.dtypes.canonicalize_dtype(x.dtype)),
            conversion.make_example("observation_space", self.observation_space),
        )
        action = conversion.make_example("action_space", self.action_space)
        self.example = Transition(obs, action, np.float32(0), obs, False, False)

    def reset(self, seed: int | None = None) -> PyTree:
        """Starts a new episode in every environment, and returns `obs`."""
        obs, self.info = self.env.reset(seed=seed)
        self.obs = self._convert_obs(obs, self._batch_shape)
        self.is_first = np.ones(self._batch_shape, bool)
        self._is_autoreset_pending = ~self.is_first
        return self.obs

    def step(self, action: PyTree) -> tuple[Transition, NDArray[np.bool_]]:
        """Returns the step, and the `mask` for `add`, which is false for an autoreset step."""
        if self.obs is None:
            raise UsageError("Call reset before the first step.")
        # The environment gets a separate copy, which it may clip in place.
        action, env_action = (
            conversion.convert_action(self.example.action, action) for _ in range(2)
        )
        returned_obs, reward, terminated, truncated, self.info = self.env.step(env_action)
        reward, terminated, truncated = conversion.convert_reward_and_flags(
            reward, terminated, truncated, self._batch_shape, np.float32
        )
        ended, mask = terminated | truncated, ~self._is_autoreset_pending
        obs, self.obs = self.obs, self._convert_obs(returned_obs, self._batch_shape)
        next_obs = self._build_next_obs(ended)
        self.is_first = ended
        if self._autoreset_mode == "NextStep":
            self.is_first, self._is_autoreset_pending = self._is_autoreset_pending, ended
        elif self._autoreset_mode == "Disabled" and ended.any():
            self._reset_ended(ended)
        return Transition(obs, action, reward, next_obs, terminated, truncated), mask

    def close(self) -> None:
        """Closes the environment."""
        self.env.close()

    def _convert_obs(self, obs: Any, batch_shape: tuple[int, ...]) -> PyTree:
        """Returns a copy, since an environment may reuse the array for its next observation."""
        return conversion.convert_obs(self._obs_example, obs, batch_shape)

    def _reset_ended(self, ended: NDArray[np.bool_]) -> None:
        options = None if self.num_envs is None else {"reset_mask": ended.copy()}
        step_info = _copy_info(self.info)
        obs, reset_info = self.env.reset(options=options)
        self.obs = self._convert_obs(obs, self._batch_shape)
        self.info = _merge_reset_info(step_info, reset_info, ended)

    def _build_next_obs(self, ended: NDArray[np.bool_]) -> PyTree:
        """Returns a copy of `obs`, with the final observation wherever the step has autoreset."""
        next_obs = jax.tree.map(np.copy, self.obs)
        if not ended.all():
            self._validate_gymnax_final_obs(int(ended.argmin()))
        for env_index in np.flatnonzero(ended).tolist():
            if (final_leaves := self._find_final_obs(env_index)) is None:
                continue
            pairs = list(zip(self._slice_leaves(next_obs, env_index), final_leaves, strict=True))
            if self._make_sub_env and any(x.ndim and np.array_equal(x, y, True) for x, y in pairs):
                # The final observation equals the reset observation: either a coincidence, or the
                # reset overwrote it in the worker process. One new sub-environment shows which.
                _validate_obs_not_reused(self._make_sub_env)
                self._make_sub_env = None
            for leaf, final_leaf in pairs:
                leaf[...] = final_leaf
        return next_obs

    def _find_final_obs(self, env_index: int) -> list[np.ndarray] | None:
        """Returns the leaves of the final observation in `info`, or None if it has none."""
        # gymnax's key takes precedence. Its environments autoreset even inside a vector
        # environment, whose "final_obs" is then a reset observation.
        for path in (("final_info", _GYMNAX_KEY), (_GYMNAX_KEY,), ("final_obs",)):
            if (leaves := self._read_obs_from_info(env_index, *path)) is not None:
                return leaves
        if self._autoreset_mode == "SameStep":
            raise UsageError(
                'An episode ended in SameStep mode, but info has no "final_obs", so its final '
                "observation is lost. Return it from the environment, or correct autoreset_mode."
            )
        return None

    def _validate_gymnax_final_obs(self, env_index: int) -> None:
        """Raises if gymnax's final observation differs from `obs` in a running episode."""
        if (final_leaves := self._read_obs_from_info(env_index, _GYMNAX_KEY)) is None:
            return
        pairs = zip(self._slice_leaves(self.obs, env_index), final_leaves, strict=True)
        if not all(np.array_equal(x, y, equal_nan=True) for x, y in pairs):
            raise UsageError(
                f'A wrapper changes the observation but not info["{_GYMNAX_KEY}"], so each '
                "episode's last next_obs would be wrong. Make the wrapper change both."
            )

    def _read_obs_from_info(self, env_index: int, *path: str) -> list[np.ndarray] | None:
        obs = _get_info_value(self.info, env_index if self._batch_shape else None, *path)
        return None if obs is None else jax.tree.leaves(self._convert_obs(obs, ()))

    def _slice_leaves(self, obs: PyTree, env_index: int) -> list[np.ndarray]:
        """Returns writable views of one environment's part of `obs`."""
        return [x[env_index, ...] if self._batch_shape else x for x in jax.tree.leaves(obs)]


def _resolve_autoreset_mode(env: Any, requested: Any) -> str:
    """Returns the `requested` mode, or else the one that the vector environment declares."""
    from gymnasium.vector import VectorEnv

    actual = getattr(env.unwrapped, "autoreset_mode", None)
    gymnax = sys.modules.get("gymnax.wrappers.gym")
    if gymnax and isinstance(env.unwrapped, gymnax.GymnaxToVectorGymWrapper):
        actual = "SameStep"
    # `metadata` has the lowest precedence, because all instances of a class share it. That of the
    # base class is ignored: ale-py writes its mode there.
    declared = None if env.metadata is VectorEnv.metadata else env.metadata.get("autoreset_mode")
    requested, actual, declared = (getattr(x, "value", x) for x in (requested, actual, declared))
    mode, choices = requested or actual or declared, ", ".join(map(repr, _AUTORESET_MODES))
    name = type(env.unwrapped).__name__
    if mode is None:
        raise UsageError(
            f"{name} declares no autoreset mode. Pass autoreset_mode to GymnasiumAdapter: one of "
            f"{choices}."
        )
    if mode not in _AUTORESET_MODES:
        raise UsageError(f"autoreset_mode must be one of {choices}, but is {mode!r}.")
    if actual in _AUTORESET_MODES and actual != mode:
        raise UsageError(f"autoreset_mode is {mode!r}, but {name} uses {actual!r}. Omit it.")
    return str(mode)


def _validate_obs_not_reused(make_sub_env: Callable[[], Any]) -> None:
    """Raises if `reset` overwrites the observation that the previous `step` returned."""
    with contextlib.closing(make_sub_env()) as env:
        env.reset(seed=0)
        step_leaves = jax.tree.leaves(env.step(env.action_space.sample())[0])
        snapshots = copy.deepcopy(step_leaves)
        reset_leaves = jax.tree.leaves(env.reset(seed=1)[0])
    is_shared = any(np.shares_memory(x, y) for x in step_leaves for y in reset_leaves)
    pairs = zip(step_leaves, snapshots, strict=True)
    if is_shared or not all(np.array_equal(x, y, equal_nan=True) for x, y in pairs):
        raise UsageError(
            "This environment's reset overwrites the array that its last step returned, so "
            "AsyncVectorEnv loses the final observation in SAME_STEP mode. Use NEXT_STEP mode, or "
            "make the environment return a copy."
        )


def _get_info_value(info: Any, env_index: int | None, *path: str) -> Any:
    """Returns one environment's value under the nested keys `path`, or None if it has none.

    `env_index` is None for a single environment.
    """
    if isinstance(info, list) and env_index is not None:
        info, env_index = info[env_index], None
    for key in path:
        if not isinstance(info, dict) or key not in info:
            return None
        if env_index is not None and f"_{key}" in info and not info[f"_{key}"][env_index]:
            return None
        info = info[key]
    return info if env_index is None else _get_row(info, env_index)


def _get_row(value: Any, env_index: int) -> Any:
    if isinstance(value, dict):
        return {key: _get_row(part, env_index) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(_get_row(part, env_index) for part in value)
    return value[env_index]


def _copy_info(info: Any) -> Any:
    """Copies the containers and arrays of `info`, which a reset may overwrite."""
    if isinstance(info, dict):
        return {key: _copy_info(value) for key, value in info.items()}
    if isinstance(info, list):
        return [_copy_info(value) for value in info]
    return info.copy() if isinstance(info, np.ndarray) else info


def _merge_reset_info(step_info: Any, reset_info: Any, ended: NDArray[np.bool_]) -> Any:
    """Returns `step_info`, but where `ended`, `reset_info` with `step_info` as `"final_info"`."""
    if not ended.ndim:
        return {**reset_info, "final_info": step_info}
    if isinstance(step_info, list):
        rows = zip(step_info, reset_info, ended, strict=True)
        return [_merge_reset_info(step, reset, end) if end else step for step, reset, end in rows]
    final_info = _select_rows(ended, step_info, {})
    return _select_rows(ended, {**reset_info, "final_info": final_info}, step_info)


def _select_rows(
    condition: NDArray[np.bool_], if_true: dict[Any, Any], if_false: dict[Any, Any]
) -> dict[Any, Any]:
    """Like `np.where` for two dicts of `[E]` arrays with masks, whose keys may differ."""
    result, entries = {}, if_false | if_true
    mask_keys = {f"_{key}" for key in entries}
    for key, value in entries.items():
        if key in mask_keys:
            continue
        if isinstance(value, dict):
            result[key] = _select_rows(condition, if_true.get(key, {}), if_false.get(key, {}))
        elif np.shape(value)[:1] == condition.shape:
            zeros = np.zeros_like(value)
            rows = condition.reshape(-1, *[1] * (zeros.ndim - 1))
            result[key] = np.where(rows, if_true.get(key, zeros), if_false.get(key, zeros))
        else:
            result[key] = value  # It is shared by all environments.
            continue
        masks = (info.get(f"_{key}", key in info) for info in (if_true, if_false))
        result[f"_{key}"] = np.where(condition, *masks)
    return result
