"""Creates the environment adapter that a run's settings describe."""

import ast
import contextlib
import dataclasses
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from jaxreplay.train.adapters.atari import AtariAdapter
from jaxreplay.train.adapters.gymnasium import GymnasiumAdapter
from jaxreplay.train.adapters.gymnax import GymnaxAdapter, make_gymnax
from jaxreplay.train.errors import UsageError, translate_import_error
from jaxreplay.train.settings import Settings

Adapter = GymnaxAdapter | GymnasiumAdapter

ACTION_MASK_KEY = "action_mask"
_DEFAULT_FRAME_SKIP = 4  # Of ale-py's v5 games.
_LIFE_LOSS_OPTIONS = ("episodic_life", "life_loss_info")  # Options of ale-py.
_GYMNAX_INTERFACE = ("default_params", "reset", "step", "action_space", "observation_space")


def make_env(settings: Settings, num_envs: int, *, render: bool = False) -> Adapter:
    """Returns `num_envs` environments that reset as soon as they end, with zero-based actions.

    With `render`, a Gymnasium environment gets the render mode `"rgb_array"` if it has one.
    """
    options = dict(map(_parse_env_arg, settings.env_args))
    if settings.env.startswith("ALE/"):
        return _make_atari_adapter(settings, num_envs, options)
    if settings.full_actions and not settings.env.endswith("-MinAtar"):
        raise UsageError("--full-actions is for MinAtar and ALE/ games only. Omit it.")
    if settings.env.startswith("gymnasium:"):
        return _make_gymnasium_adapter(settings, num_envs, options, render)
    return _make_gymnax_adapter(settings, options)


def to_evaluation_settings(settings: Settings) -> Settings:
    """Returns the settings without Atari's reward clipping and termination on life loss."""
    if not settings.env.startswith("ALE/"):
        return settings
    env_args = tuple(x for x in settings.env_args if _parse_env_arg(x)[0] not in _LIFE_LOSS_OPTIONS)
    return dataclasses.replace(settings, life_loss=False, clip_rewards=False, env_args=env_args)


def get_action_counts(name: str, space: Any) -> int | tuple[int, ...]:
    """Returns the number of actions, or that of each branch. Raises unless they are discrete."""
    if type(space).__name__ == "Discrete":
        return int(space.n)
    if np.ndim(getattr(space, "nvec", 0)) == 1:
        return tuple(np.asarray(space.nvec).tolist())
    space_type = "continuous" if type(space).__name__ == "Box" else type(space).__name__
    raise UsageError(
        f"{name} has {space_type} actions, and a DQN needs a Discrete or a flat MultiDiscrete "
        "space. Choose another environment, such as CartPole-v1."
    )


def _parse_env_arg(argument: str) -> tuple[str, Any]:
    """Parses `NAME=VALUE`. The value is a Python literal, `true`, `false`, or else a string."""
    name, separator, text = argument.partition("=")
    if not (separator and name.isidentifier()):
        raise UsageError(f"--env-args takes NAME=VALUE, as in size=8, but got {argument!r}.")
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except ValueError, SyntaxError:
        return name, text


@contextlib.contextmanager
def _translate_constructor_error(settings: Settings) -> Iterator[None]:
    """Turns a `TypeError` from an environment's constructor into advice on `--env-args`."""
    try:
        yield
    except TypeError as error:
        hint = "Check --env-args." if settings.env_args else "Pass arguments with --env-args."
        raise UsageError(f"{settings.env} could not be created: {error}. {hint}") from error


def _import_user_module(module: str) -> Any:
    """Imports a user's module, searching the current directory first."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    if not all(part.isidentifier() for part in module.split(".")) or module.endswith(".py"):
        raise UsageError(f"{module!r} is not a module name. For envs/maze.py, write envs.maze.")
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise UsageError(
            f"There is no {module}.py in {os.getcwd()}, and no such package is installed. Run the "
            "command in the module's directory."
        ) from error


def _import_env_class(name: str) -> Any:
    module, _, attribute = name.partition(":")
    cls = getattr(_import_user_module(module), attribute, None)
    # A policy file names its environment, so reject arbitrary callables.
    if not (isinstance(cls, type) and all(hasattr(cls, method) for method in _GYMNAX_INTERFACE)):
        raise UsageError(
            f"{module} has no class {attribute} with gymnax's {', '.join(_GYMNAX_INTERFACE)}. "
            "For a Gymnasium environment, write gymnasium:MODULE:ID."
        )
    return cls


def _make_gymnax_adapter(settings: Settings, options: dict[str, Any]) -> GymnaxAdapter:
    if ":" in settings.env:
        constructor, hint = _import_env_class(settings.env), ""
    else:
        constructor = functools.partial(make_gymnax, settings.env)
        hint = " Other libraries' names are gymnasium:ID and ALE/ID."
    if settings.full_actions:
        options["use_minimal_action_set"] = False
    # An option that is not a constructor parameter may name a field of `default_params`.
    declared = options.keys() & inspect.signature(constructor).parameters.keys()
    try:
        with _translate_constructor_error(settings):
            default_params = constructor(**{x: options[x] for x in declared}).default_params
            param_names = {field.name for field in dataclasses.fields(default_params)} - declared
            param_overrides = {name: options.pop(name) for name in param_names & options.keys()}
            env = constructor(**options)
    except UsageError as error:
        raise UsageError(f"{error}{hint}") from error
    if settings.max_episode_steps is not None:
        param_overrides.setdefault("max_steps_in_episode", settings.max_episode_steps)
    params = dataclasses.replace(env.default_params, **param_overrides)
    get_action_counts(
        settings.env, env.action_space(params)
    )  # Raises unless the actions are discrete.
    return GymnaxAdapter(env, params, sticky_actions=settings.sticky_actions)


def _make_gymnasium_adapter(
    settings: Settings, num_envs: int, options: dict[str, Any], render: bool
) -> GymnasiumAdapter:
    with translate_import_error("gymnasium"):
        import gymnasium
    module, _, name = settings.env.removeprefix("gymnasium:").rpartition(":")
    if module:
        _import_user_module(module)
    options.setdefault("max_episode_steps", settings.max_episode_steps)

    def make_registered_env() -> Any:
        with _translate_constructor_error(settings):
            return gymnasium.make(name, **options)

    def make_sub_env() -> Any:
        env = make_registered_env()
        space, spaces = env.action_space, gymnasium.spaces
        action_counts: Any = get_action_counts(settings.env, space)
        if np.any(space.start):
            is_flat = isinstance(action_counts, int)
            space_class: Any = spaces.Discrete if is_flat else spaces.MultiDiscrete
            shift_action = functools.partial(np.add, space.start)
            env = gymnasium.wrappers.TransformAction(env, shift_action, space_class(action_counts))
        if settings.sticky_actions:
            env = gymnasium.wrappers.StickyAction(env, settings.sticky_actions)
        return env

    try:
        if render:
            with contextlib.closing(make_registered_env()) as probe:
                if "rgb_array" in probe.metadata.get("render_modes", ()):
                    options["render_mode"] = "rgb_array"
        sub_envs = [make_sub_env() for _ in range(num_envs)]
        if settings.action_mask and _has_mask_in_info(sub_envs[0]):
            mask_size = int(np.sum(get_action_counts(settings.env, sub_envs[0].action_space)))
            sub_envs = [_add_mask_to_obs(sub_env, mask_size) for sub_env in sub_envs]
        factories: list[Any] = [lambda sub_env=sub_env: sub_env for sub_env in sub_envs]
        env = gymnasium.vector.SyncVectorEnv(factories, autoreset_mode="SameStep")
    except gymnasium.error.Error as error:
        raise UsageError(f"Gymnasium cannot make {name!r}: {error}") from error
    return GymnasiumAdapter(env)


def _make_atari_adapter(settings: Settings, num_envs: int, options: dict[str, Any]) -> AtariAdapter:
    frame_skip = options.get("frameskip", _DEFAULT_FRAME_SKIP)
    # ale-py rejects a frame skip of any other type.
    if settings.max_episode_steps is not None and isinstance(frame_skip, int):
        frame_count = min(frame_skip * settings.max_episode_steps, 2**31 - 1)
        options.setdefault("max_num_frames_per_episode", frame_count)
    with _translate_constructor_error(settings):
        return AtariAdapter(
            settings.env,
            num_envs,
            life_loss=settings.life_loss,
            clip_rewards=settings.clip_rewards,
            repeat_action_probability=settings.sticky_actions,
            full_action_space=settings.full_actions,
            **options,
        )


def _has_mask_in_info(env: Any) -> bool:
    """Resets `env`, and returns whether `info` has a mask and the observation has none."""
    obs, info = env.reset(seed=0)
    return ACTION_MASK_KEY in info and not (isinstance(obs, dict) and ACTION_MASK_KEY in obs)


def _add_mask_to_obs(env: Any, mask_size: int) -> Any:
    """Wraps `env` so that observations are `{"action_mask": [mask_size], "observation": ...}`."""
    import gymnasium

    def build_obs(obs: Any, info: dict[str, Any], terminated: bool) -> dict[str, Any]:
        # No action follows a terminal step, so its mask is optional.
        mask = info.get(ACTION_MASK_KEY, np.ones(mask_size) if terminated else ())
        if (mask := np.hstack([(), *mask]) != 0).shape != (mask_size,):
            raise UsageError(
                f'info["{ACTION_MASK_KEY}"] has {mask.size} entries; expected {mask_size} at '
                "every step, one per action. Correct the environment, or pass --no-action-mask."
            )
        return {ACTION_MASK_KEY: mask, "observation": obs}

    class MaskWrapper(gymnasium.Wrapper):
        def reset(self, **options: Any) -> Any:
            obs, info = self.env.reset(**options)
            return build_obs(obs, info, False), info

        def step(self, action: Any) -> Any:
            obs, reward, terminated, truncated, info = self.env.step(action)
            return build_obs(obs, info, terminated), reward, terminated, truncated, info

    wrapped = MaskWrapper(env)
    mask_space = gymnasium.spaces.Box(0, 1, (mask_size,), cast(Any, bool))
    wrapped.observation_space = gymnasium.spaces.Dict(
        {ACTION_MASK_KEY: mask_space, "observation": env.observation_space}
    )
    return wrapped
