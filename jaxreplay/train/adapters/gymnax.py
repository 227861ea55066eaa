"""The adapter for gymnax's environments."""

from typing import Any

import jax
from jax import Array
from jax.typing import DTypeLike

from jaxreplay.inputs import casting
from jaxreplay.train.adapters.functional import FunctionalAdapter, GymnaxState, StepResult
from jaxreplay.train.adapters.gymnax_wrappers import FINAL_OBS_KEY, correct_final_obs
from jaxreplay.train.errors import UsageError, format_suggestion, translate_import_error
from jaxreplay.types import PyTree

__all__ = ["GymnaxAdapter", "GymnaxState", "make_gymnax"]


class GymnaxAdapter(FunctionalAdapter):
    """Steps a batch of gymnax environments, which autoreset.

    Args:
      env: A gymnax id, or an environment, which may be wrapped.
      params: The environment's parameters; by default `env.default_params`.
      sticky_actions: The probability of executing the previous action in place of the given one.
        The transition stores the given one.
      obs_dtype: The dtype to cast observations to, by the rule of `add`. The default is bool for
        an unwrapped MinAtar game, and otherwise the environment's dtype.
      **options: For `gymnax.make`.

    Attributes:
      example: One step, for `init`.
      action_space: The action space of one environment.
      observation_space: The observation space of one environment.

    Examples:
      >>> env, key = GymnaxAdapter("Breakout-MinAtar"), jax.random.key(0)
      >>> state, transition = env.step(env.reset(key, num_envs=2), key, [0, 1])
      >>> transition.next_obs.shape, transition.next_obs.dtype.name
      ((2, 10, 10, 4), 'bool')
    """

    def __init__(
        self,
        env: Any,
        params: Any = None,
        *,
        sticky_actions: float = 0.0,
        obs_dtype: DTypeLike | None = None,
        **options: Any,
    ) -> None:
        self.env = make_gymnax(env, **options) if isinstance(env, str) else env
        self.params = (
            self.env.default_params
            if params is None
            else casting.copy_numpy_inputs("params", params)
        )
        self.observation_space = self.env.observation_space(self.params)
        self._corrected_env = correct_final_obs(self.env)
        # Only MinAtar's classes are known to return 0 or 1. A wrapper or a subclass has the same
        # `name`, and may return anything.
        self._is_binary = type(self.env).__module__.startswith("gymnax.environments.minatar.")
        obs_dtype = bool if obs_dtype is None and self._is_binary else obs_dtype
        super().__init__(self.env.action_space(self.params), sticky_actions, obs_dtype)

    def _reset_single(self, key: Array) -> tuple[PyTree, PyTree]:
        obs, state = self.env.reset(key, self.params)
        return obs, state

    def _step_single(self, key: Array, state: PyTree, action: Array) -> StepResult:
        obs, state, reward, terminated, truncated, info = self._corrected_env.step(
            key, state, action, self.params
        )
        if FINAL_OBS_KEY not in info:
            raise UsageError(
                f'{type(self.env).__name__}.step returns no info["{FINAL_OBS_KEY}"]. Put the '
                "observation from before any reset there, as gymnax's Environment does."
            )
        return StepResult(obs, state, reward, terminated, truncated, info[FINAL_OBS_KEY])

    def _cast_obs(self, obs: PyTree) -> PyTree:
        if self._is_binary:
            obs = jax.tree.map(lambda x: x.astype(bool), obs)
        return super()._cast_obs(obs)


def make_gymnax(name: str, /, **options: Any) -> Any:
    """Returns the environment that gymnax registers as `name`."""
    with translate_import_error("train"):
        import gymnax
    if name not in gymnax.registered_envs:
        raise UsageError(
            f"gymnax has no environment {name!r}.{format_suggestion(name, gymnax.registered_envs)}"
        )
    return gymnax.make(name, **options)[0]
