"""Hindsight replay: relabels goals when sampling."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreplay import backend
from jaxreplay._utils import arguments, randomness
from jaxreplay._utils.arrays import select_tree
from jaxreplay.buffer import episodes
from jaxreplay.buffer.state import State, validate_single_buffer
from jaxreplay.buffer.steps import Address
from jaxreplay.inputs import casting
from jaxreplay.inputs.dispatch import make_jit_decorator
from jaxreplay.sampling import rules, transitions
from jaxreplay.sampling.fields import read_obs, read_steps
from jaxreplay.sampling.rules import DrawOptions, Rule, RuleFunction
from jaxreplay.sampling.transitions import NStep, WindowOptions
from jaxreplay.types import AxisName, Batch, BatchSize, Draw, Index, PyTree, Transition

Strategy = Literal["future", "final", "episode"]


@dataclasses.dataclass(frozen=True)
class Goals:
    """An environment's goal functions. Each takes one observation or step, without batch axes.

    Create it once: it is a static argument, so a new instance recompiles the sampler.

    Attributes:
      achieved: Maps an observation to the goal that it has reached.
      relabel: Maps an observation and a goal to that observation with the goal as its target.
      reward: Maps a relabelled `Transition` to its reward.
      terminated: Maps a relabelled `Transition` to whether it is terminal. If `None`, goals do not
        end episodes, and the stored flags are used.
    """

    achieved: Callable[[PyTree], PyTree]
    relabel: Callable[[PyTree, PyTree], PyTree]
    reward: Callable[[Transition], ArrayLike]
    terminated: Callable[[Transition], ArrayLike] | None = None


def sample_hindsight(
    state: State,
    key: Array,
    batch_size: BatchSize,
    goals: Goals,
    *,
    rule: Rule | RuleFunction | None = None,
    strategy: Strategy = "future",
    ratio: ArrayLike = 0.8,
    n_step: NStep = 1,
    gamma: ArrayLike = 0.99,
    beta: ArrayLike = 0.4,
    max_n_step: int | None = None,
    axis_name: AxisName = None,
) -> Batch:
    """Draws like `sample`, and relabels a fraction of the rows with a goal from their episode.

    The reward and termination of every step in a relabelled window are recomputed, and the window
    stops at the first terminal step. An episode end that is no longer terminal becomes truncated.

    Args:
      state: A buffer.
      key: A PRNG key.
      batch_size: A number or a shape.
      goals: The environment's goal functions.
      rule: As in `sample`.
      strategy: The step whose `next_obs` gives the goal: the drawn step or a later one ("future"),
        the episode's last stored step ("final"), or any of its stored steps ("episode").
      ratio: Each row's probability of being relabelled. It may be traced.
      n_step: As in `sample`.
      gamma: As in `sample`.
      beta: As in `sample`.
      max_n_step: As in `sample`.
      axis_name: As in `sample`.

    Examples:
      >>> reached = lambda step: step.next_obs[0] == step.next_obs[1]  # [position, goal]
      >>> goals = replay.Goals(lambda x: x[0], lambda x, goal: x.at[1].set(goal), reached, reached)
      >>> step = replay.Transition(np.array([0, 9]), 0, 0.0, np.array([1, 9]), False, True)
      >>> state = replay.add(replay.init(step, 100), step)
      >>> batch = replay.sample_hindsight(state, key, 1, goals, ratio=1.0)
      >>> batch.obs.tolist(), batch.reward.tolist(), batch.terminated.tolist()
      ([[0, 1]], [1.0], [True])
    """
    draw_options = rules.validate_draw_options(batch_size, rule, beta, axis_name)
    options = transitions.validate_window_options(n_step, max_n_step, gamma)
    relabelling = _validate_relabelling(ratio, goals, strategy)
    return _read_relabelled(state, key, draw_options, options, *relabelling, axis_name)


def get_hindsight(
    state: State,
    index: Index | Draw,
    key: Array,
    goals: Goals,
    *,
    strategy: Strategy = "future",
    ratio: ArrayLike = 0.8,
    n_step: NStep = 1,
    gamma: ArrayLike = 0.99,
    max_n_step: int | None = None,
    axis_name: AxisName = None,
) -> Batch:
    """Returns the steps at `index`, relabelled as by `sample_hindsight`. `key` draws the goals.

    Weights and probabilities are as in `get`.

    Examples:
      >>> goals = replay.Goals(lambda x: x, lambda x, goal: x - goal, lambda step: step.next_obs)
      >>> index = replay.index_at(state, 0)
      >>> float(replay.get_hindsight(state, index, key, goals, strategy="final", ratio=1.0).obs)
      -3.0
    """
    options = transitions.validate_window_options(n_step, max_n_step, gamma)
    relabelling = _validate_relabelling(ratio, goals, strategy)
    return _read_relabelled(state, key, index, options, *relabelling, axis_name)


def _validate_relabelling(ratio: Any, goals: Goals, strategy: str) -> tuple[Any, Goals, str]:
    if not isinstance(goals, Goals):
        raise TypeError(f"goals must be a jaxreplay.Goals, but got {type(goals).__name__}.")
    strategy = arguments.validate_choice("strategy", strategy, get_args(Strategy))
    return arguments.validate_range("ratio", ratio, 0, 1), goals, strategy


@make_jit_decorator(5, 6, 7)
def _read_relabelled(
    state: State,
    key: Array,
    rows: DrawOptions | Index | Draw,
    options: WindowOptions,
    ratio: Any,
    goals: Goals,
    strategy: str,
    axis_name: AxisName,
) -> Batch:
    """Returns a relabelled batch. `rows` is either the options of a new draw or existing steps."""
    validate_single_buffer(state, "steps")

    @backend.with_read_barrier
    def read_rows(state: State, key: Array, rows: Any, options: WindowOptions, ratio: Any) -> Batch:
        if isinstance(rows, DrawOptions):
            first, draw = rules.draw_steps(state, key, rows)
        else:
            first, draw = rules.resolve_index(state, rows)
        goal_key = randomness.derive_key(key, "goal")
        bits = jax.random.bits(goal_key, (3, *first.valid.shape), jnp.uint32)
        goal_obs = read_obs(
            state, _select_goal_step(state, first, strategy, bits), is_next_obs=True
        )
        goal = _map_over_rows(goals.achieved, first.valid.ndim)(goal_obs)
        is_relabelled = first.valid & (randomness.to_unit_interval(bits[2]) < ratio)
        window = transitions.locate_window(state, first, options, key)
        window, rewards, terminated = _relabel_window(state, window, goals, goal, is_relabelled)
        batch = transitions.reduce_window(
            state, first, draw, window, options.gamma, rewards, terminated
        )
        relabel = _map_over_rows(functools.partial(_relabel_obs, goals), first.valid.ndim)
        relabelled = relabel(batch.obs, goal), relabel(batch.next_obs, goal)
        obs, next_obs = select_tree(is_relabelled, relabelled, (batch.obs, batch.next_obs))
        return batch.replace(obs=obs, next_obs=next_obs)

    return read_rows(state, randomness.fold_in_axis_index(key, axis_name), rows, options, ratio)


def _select_goal_step(state: State, first: Address, strategy: str, bits: Array) -> Address:
    start, end = episodes.find_episode_bounds(
        state, first, episodes.count_newer_episodes(state, first)
    )
    earliest = {"future": first, "final": end, "episode": start}[strategy]
    return end.offset_address(-randomness.to_bounded_integer(bits, earliest.age - end.age + 1))


def _map_over_rows(function: Callable[..., Any], axis_count: int) -> Callable[..., Any]:
    for _ in range(axis_count):
        function = jax.vmap(function)
    return function


def _relabel_obs(goals: Goals, obs: PyTree, goal: PyTree) -> PyTree:
    return _cast_result("relabel", goals.relabel(obs, goal), obs)


def _relabel_window(
    state: State, window: Address, goals: Goals, goal: PyTree, is_relabelled: Array
) -> tuple[Address, PyTree, Array]:
    """Recomputes the rewards and termination of the windows where `is_relabelled` is true.

    Returns:
      The `[..., n]` windows, ending at their first terminal step; their `[..., n]` rewards; and
      `[...]` whether they terminated.
    """

    def evaluate_step(step: Transition, goal: PyTree) -> tuple[Array, Array]:
        obs, next_obs = (_relabel_obs(goals, x, goal) for x in (step.obs, step.next_obs))
        step = step.replace(obs=obs, next_obs=next_obs)
        terminated = step.terminated if goals.terminated is None else goals.terminated(step)
        return (
            _cast_result("reward", goals.reward(step), step.reward),
            _cast_result("terminated", terminated, step.terminated),
        )

    steps = read_steps(state, window)
    evaluated = _map_over_rows(jax.vmap(evaluate_step, (0, None)), is_relabelled.ndim)(steps, goal)
    rewards, is_terminal = select_tree(is_relabelled, evaluated, (steps.reward, steps.terminated))
    window = window.mask_address(jnp.cumsum(is_terminal, axis=-1) == is_terminal)
    return window, rewards, (is_terminal & window.valid).any(axis=-1)


def _cast_result(name: str, result: PyTree, stored: PyTree) -> PyTree:
    """Validates the shapes that `Goals.<name>` returned, and casts to the dtypes of `stored`."""
    shapes, expected_shapes = (jax.tree.map(jnp.shape, x) for x in (result, stored))
    if shapes != expected_shapes:
        raise ValueError(
            f"Goals.{name} returned shapes {shapes}, but must return {expected_shapes}. It is "
            "called on one step, without batch axes."
        )

    def cast_leaf(path: Any, leaf: Any, stored_leaf: Array) -> Any:
        label = f"The result of Goals.{name}{jax.tree_util.keystr(path)}"
        if name == "terminated":
            return casting.cast_to_bool(label, jnp.asarray(leaf))
        return casting.cast_value(label, leaf, stored_leaf.dtype)

    return jax.tree.map_with_path(cast_leaf, result, stored)
