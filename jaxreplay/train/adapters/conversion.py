"""Copies Gymnasium's values into the dtypes and shapes that its spaces declare.

Casts follow the rule of `add`, so one that would change a value raises.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxreplay.inputs import casting
from jaxreplay.train.errors import UsageError
from jaxreplay.types import PyTree


def make_example(name: str, space: Any) -> PyTree:
    """Returns zeros with the structure, shapes and dtypes of one element of `space`."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return {key: make_example(f"{name}[{key!r}]", part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(make_example(f"{name}[{i}]", part) for i, part in enumerate(space))
    if space.shape is None or space.dtype is None or space.dtype.kind not in "biufc":
        raise UsageError(
            f"{name} is a {type(space).__name__} space, but a buffer stores numeric arrays of "
            "fixed shape. Wrap the environment to omit this part, or to encode it as a Box."
        )
    return np.zeros(space.shape, space.dtype.newbyteorder("="))[()]


def convert_obs(example: PyTree, obs: Any, batch_shape: tuple[int, ...] = ()) -> PyTree:
    """Returns a copy of `obs` that matches `example`, with the leading axes `batch_shape`."""

    def convert_leaf(name: str, example_leaf: Any, value: Any) -> np.ndarray:
        array = _cast_leaf(name, example_leaf, value, "the environment's observation space")
        if array.shape != (expected_shape := batch_shape + example_leaf.shape):
            raise ValueError(
                f"{name} has shape {array.shape}; expected {expected_shape} from its space. "
                "Correct the environment's observation space."
            )
        return array

    with _translate_to_usage_error():
        return _map_leaves(convert_leaf, "The observation", example, obs)


def convert_action(example: PyTree, action: Any) -> PyTree:
    """Returns a copy of an action, or of a batch of actions, in the dtypes of `example`."""

    def convert_leaf(name: str, example_leaf: Any, value: Any) -> Any:
        # `[()]` turns a 0-d array into a scalar, which environments can use as a dict key.
        return _cast_leaf(name, example_leaf, value, "the environment's action space")[()]

    return _map_leaves(convert_leaf, "action", example, action)


def convert_reward_and_flags(
    reward: Any, terminated: Any, truncated: Any, batch_shape: tuple[int, ...], reward_dtype: type
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns copies of a step's reward and flags, each of shape `batch_shape`."""

    def reshape_value(name: str, value: Any) -> np.ndarray:
        array = casting.to_numeric_array(name, value)
        if array.shape not in (batch_shape, (*batch_shape, 1)):
            raise ValueError(
                f"{name} has shape {array.shape}; expected one scalar per environment. Reduce it "
                "in a wrapper, such as gymnasium.wrappers.TransformReward for a vector reward."
            )
        return array.reshape(batch_shape)

    with _translate_to_usage_error():
        reward = reshape_value("The reward", reward)
        return (
            casting.cast_value(
                "The reward", reward, reward_dtype, declared_in="a loop without the adapter"
            ),
            casting.cast_to_bool("terminated", reshape_value("terminated", terminated)),
            casting.cast_to_bool("truncated", reshape_value("truncated", truncated)),
        )


def patch_sub_env(env: Any) -> None:
    """Makes a sub-environment of a `SyncVectorEnv` return converted copies, in place.

    `SyncVectorEnv` casts values without validation, and in `SAME_STEP` mode it resets a
    sub-environment before the adapter can copy the final observation.
    """
    if getattr(env.step, "func", None) is not _step_sub_env:
        example = make_example("observation_space", env.observation_space)
        env.reset = functools.partial(_reset_sub_env, env.reset, example)
        env.step = functools.partial(_step_sub_env, env.step, example)


def _reset_sub_env(reset: Callable[..., Any], example: PyTree, **options: Any) -> tuple[Any, Any]:
    obs, info = reset(**options)
    return _copy_obs(example, obs), info


def _step_sub_env(step: Callable[..., Any], example: PyTree, action: Any) -> tuple[Any, ...]:
    obs, reward, terminated, truncated, info = step(action)
    if not (type(reward) in (int, float) and type(terminated) is type(truncated) is bool):
        arrays = convert_reward_and_flags(reward, terminated, truncated, (), np.float64)
        reward, terminated, truncated = (x[()] for x in arrays)
    return _copy_obs(example, obs), reward, terminated, truncated, info


def _copy_obs(example: PyTree, obs: Any) -> PyTree:
    """Like `convert_obs`, with a fast path: this runs for each sub-environment at each step."""
    is_array = type(obs) is type(example) is np.ndarray
    if is_array and (obs.shape, obs.dtype) == (example.shape, example.dtype):
        return obs.copy()
    return convert_obs(example, obs)


def _cast_leaf(name: str, example_leaf: Any, value: Any, declared_in: str) -> np.ndarray:
    # A JAX array is transferred to the host first, so that its values are validated too.
    array = casting.to_numeric_array(name, value)
    return casting.cast_value(name, array, example_leaf.dtype, declared_in=declared_in)


def _map_leaves(
    convert: Callable[[str, Any, Any], Any], name: str, example: PyTree, value: Any
) -> PyTree:
    # Unlike `jax.tree.map`, this accepts an `OrderedDict` for a dict, and a list for a tuple.
    if isinstance(example, dict):
        if not isinstance(value, Mapping) or example.keys() - value.keys():
            raise ValueError(f"{name} must be a dict with the keys {list(example)} of its space.")
        return {
            key: _map_leaves(convert, f"{name}[{key!r}]", part, value[key])
            for key, part in example.items()
        }
    if isinstance(example, tuple):
        if not hasattr(value, "__len__") or len(value) != len(example):
            raise ValueError(f"{name} must be a tuple of length {len(example)}, like its space.")
        return tuple(
            _map_leaves(convert, f"{name}[{i}]", part, value[i]) for i, part in enumerate(example)
        )
    return convert(name, example, value)


@contextlib.contextmanager
def _translate_to_usage_error() -> Iterator[None]:
    """Lets the command report an environment's invalid output in one line, at any step."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from None
