"""Evaluates a policy on complete episodes, one per environment."""

import collections
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from jaxreplay import dqn
from jaxreplay.train.adapters.functional import FunctionalAdapter, GymnaxState
from jaxreplay.train.environments import make_env, to_evaluation_settings
from jaxreplay.train.learner import View, update_view
from jaxreplay.train.runs import derive_env_seed, derive_key
from jaxreplay.train.settings import Settings
from jaxreplay.types import PyTree, Transition


class Scores(NamedTuple):
    """The progress of each environment's first episode."""

    returns: Any  # [E] the sum of its rewards so far.
    is_running: Any  # [E] whether it has not ended.


class _PolicyState(NamedTuple):
    view: View
    carry: Array | None


class _Rollout(NamedTuple):
    """The loop state for JAX environments."""

    step_count: Array | int
    env_state: GymnaxState
    policy_state: _PolicyState
    scores: Scores


class Evaluator:
    """Scores policies on whole games with unclipped rewards, whatever the training settings."""

    def __init__(self, settings: Settings, *, render: bool = False) -> None:
        self.settings = to_evaluation_settings(settings)
        self.env = make_env(self.settings, settings.eval_episodes, render=render)
        self._select_actions = jax.jit(functools.partial(_select_actions, settings))
        self._run_compiled = jax.jit(self._run_rollout)

    def __call__(self, policy: dqn.Policy, seed: int, train_step: int) -> NDArray[np.float32]:
        """Returns each episode's return. `seed` and `train_step` determine the episodes."""
        if isinstance(self.env, FunctionalAdapter):
            return np.asarray(self._run_compiled(policy, derive_key(seed, "eval", train_step)))
        ((_, scores),) = collections.deque(self.iterate_steps(policy, seed, train_step), maxlen=1)
        return np.asarray(scores.returns)

    def iterate_steps(
        self, policy: dqn.Policy, seed: int, train_step: int
    ) -> Iterator[tuple[Any, Scores]]:
        """Runs the episodes in a Python loop, and yields after the reset and after each step.

        Each item holds an object with the current `obs`, and the scores. The object is the
        `GymnaxState` of a JAX environment, or else the adapter.
        """
        key, env, policy = derive_key(seed, "eval", train_step), self.env, jax.device_put(policy)
        if isinstance(env, FunctionalAdapter):
            rollout, step_rollout = self._start_rollout(policy, key), jax.jit(self._step_rollout)
            yield rollout.env_state, rollout.scores
            while self._is_unfinished(rollout):
                rollout = step_rollout(policy, key, rollout)
                yield rollout.env_state, rollout.scores
            return
        state, scores = self._start_episodes(
            policy, env.reset(derive_env_seed(seed, "eval", train_step))
        )
        yield env, scores
        for time in range(self.settings.eval_max_steps):
            state, action = self._select_actions(policy, key, time, state, env.obs, env.is_first)
            scores = _update_scores(scores, env.step(action)[0])
            yield env, scores
            if not scores.is_running.any():
                return

    def close(self) -> None:
        """Closes the environments."""
        if not isinstance(self.env, FunctionalAdapter):
            self.env.close()

    def _start_episodes(self, policy: dqn.Policy, obs: PyTree) -> tuple[_PolicyState, Scores]:
        episode_count = self.settings.eval_episodes
        view = update_view(None, obs, jnp.ones(episode_count, bool), self.settings.frame_stack)
        scores = Scores(np.zeros(episode_count, np.float32), np.ones(episode_count, bool))
        return _PolicyState(view, policy.net.initial_carry(episode_count)), scores

    def _run_rollout(self, policy: dqn.Policy, key: Array) -> Any:
        step_rollout = functools.partial(self._step_rollout, policy, key)
        rollout = self._start_rollout(policy, key)
        return lax.while_loop(self._is_unfinished, step_rollout, rollout).scores.returns

    def _start_rollout(self, policy: dqn.Policy, key: Array) -> _Rollout:
        assert isinstance(self.env, FunctionalAdapter)
        env_state = self.env.reset(jax.random.fold_in(key, 0), self.settings.eval_episodes)
        return _Rollout(0, env_state, *self._start_episodes(policy, env_state.obs))

    def _is_unfinished(self, rollout: _Rollout) -> Any:
        return (rollout.step_count < self.settings.eval_max_steps) & rollout.scores.is_running.any()

    def _step_rollout(self, policy: dqn.Policy, key: Array, rollout: _Rollout) -> _Rollout:
        assert isinstance(self.env, FunctionalAdapter)
        time, env_state = rollout.step_count + 1, rollout.env_state  # The reset uses time 0.
        policy_state, action = self._select_actions(
            policy, key, time, rollout.policy_state, env_state.obs, env_state.is_first
        )
        env_state, step = self.env.step(env_state, jax.random.fold_in(key, time), action)
        return _Rollout(time, env_state, policy_state, _update_scores(rollout.scores, step))


def _select_actions(
    settings: Settings,
    policy: dqn.Policy,
    key: Array,
    time: Array,
    state: _PolicyState,
    obs: PyTree,
    is_first: Array,
) -> tuple[_PolicyState, Array]:
    view = update_view(state.view, obs, is_first, settings.frame_stack)
    output = policy.net.bind(policy.params)(view.obs, state.carry, is_first)
    # The environments' keys are folded with `time`, so `~time` gives the actions distinct keys.
    key = jax.random.fold_in(key, ~time)
    action = dqn.epsilon_greedy(key, output.q_values, settings.eval_epsilon)
    return _PolicyState(view, output.carry), action


def _update_scores(scores: Scores, step: Transition) -> Scores:
    returns = scores.returns + scores.is_running.astype(np.float32) * step.reward
    return Scores(returns, scores.is_running & ~(step.terminated | step.truncated))
