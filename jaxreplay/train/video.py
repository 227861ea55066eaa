"""Records an episode as a video or a GIF."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxreplay import dqn
from jaxreplay._utils.filesystem import replace_file_atomically
from jaxreplay.dqn.convolutional import has_channels_first
from jaxreplay.plot.images import as_rgb
from jaxreplay.train.adapters.gymnax import GymnaxAdapter
from jaxreplay.train.agents import select_convolutional_encoder
from jaxreplay.train.environments import Adapter
from jaxreplay.train.errors import UsageError, translate_import_error
from jaxreplay.train.evaluation import Evaluator
from jaxreplay.train.settings import Settings

_FRAMES_PER_SECOND = 20
_MIN_FRAME_SIZE = 240  # In pixels, of the longer side. Smaller frames are upscaled.


def validate_video_options(path: Path, max_steps: int) -> None:
    """Raises unless `record_video` can write to `path` without replacing anything."""
    if path.suffix.lower() not in (".gif", ".mp4") or max_steps < 1:
        raise UsageError("--video must end in .gif or .mp4, and --video-steps must be at least 1.")
    if path.exists():
        raise UsageError(f"{path} exists. Delete it, or give --video another name.")
    _import_imageio()


def record_video(
    settings: Settings, policy: dqn.Policy, seed: int, path: Path, max_steps: int
) -> int:
    """Atomically writes a video of one episode of at most `max_steps`. Returns its frame count."""
    settings = dataclasses.replace(settings, eval_episodes=1, eval_max_steps=max_steps)
    suffix, frame_count = path.suffix.lower(), 0
    options: dict[str, Any] = {"fps": _FRAMES_PER_SECOND, "macro_block_size": 2}
    if suffix == ".gif":
        options = {"duration": 1000 / _FRAMES_PER_SECOND, "loop": 0}
    with (
        contextlib.closing(Evaluator(settings, render=True)) as evaluator,
        replace_file_atomically(path, overwrite=False) as temporary_path,
        _import_imageio().get_writer(temporary_path, mode="I", **options) as writer,
    ):
        for env_state, scores in evaluator.iterate_steps(policy, seed, 0):
            if scores.is_running[0]:  # Otherwise the frame belongs to the next episode.
                writer.append_data(_upscale_frame(_render_frame(evaluator.env, env_state)))
                frame_count += 1
    return frame_count


def _import_imageio() -> Any:
    with translate_import_error("video"):
        import imageio.v2
    return imageio.v2


def _render_frame(env: Adapter, env_state: Any) -> np.ndarray:
    """Returns the environment's rendering, or else the image in its observation, as uint8 RGB."""
    if not isinstance(env, GymnaxAdapter) and env.env.render_mode == "rgb_array":
        return np.asarray(env.env.render()[0])[..., :3]
    for leaf in jax.tree.leaves(env_state.obs):
        if leaf.ndim == 3 or select_convolutional_encoder(leaf.shape[1:]):
            return _convert_to_rgb(np.asarray(leaf[0]))
    if isinstance(env, GymnaxAdapter):
        return _render_gymnax_state(env, jax.tree.map(lambda x: x[0], env_state.inner))
    raise UsageError(
        'This environment has nothing to record: give it the render mode "rgb_array", or an '
        "image in its observation."
    )


def _convert_to_rgb(image: np.ndarray) -> np.ndarray:
    """Returns an image or a grid as uint8 RGB, with the axis order that its encoder assumes."""
    is_grid = select_convolutional_encoder(image.shape) in (
        "minatar",
        None,
    )  # A grid is always `[H, W, C]`.
    if image.ndim == 3 and not is_grid and has_channels_first(image.shape):
        image = np.moveaxis(image, 0, -1)
    if image.dtype == np.uint8 and image.shape[2:] == (3,) and image.max() > 1:
        return image
    return (as_rgb(image[None])[0] * 255).round().astype(np.uint8)


def _render_gymnax_state(env: GymnaxAdapter, state: Any) -> np.ndarray:
    """Returns the rendering of one gymnax environment's state, as uint8 RGB."""
    import matplotlib.pyplot as plt
    from gymnax.visualize import vis_gym

    if getattr(env.env, "name", None) in vis_gym.SUPPORTED_GYM_ENVS:
        with translate_import_error("video"):
            import pygame  # noqa: F401 (Gymnasium renders with it)
        return vis_gym.render_gym_frame(env.env.name, state, env.params)
    if not hasattr(env.env, "render"):
        raise UsageError(
            "This environment has nothing to record: give it a method render(state, params) that "
            "returns an image, or an image in its observation."
        )
    rendered = env.env.render(state, env.params)
    if not isinstance(rendered, tuple):
        return _convert_to_rgb(np.asarray(rendered))
    figure = rendered[0]  # gymnax's built-in environments return Matplotlib's figure and axes.
    figure.canvas.draw()
    plt.close(figure)
    return np.array(figure.canvas.buffer_rgba())[..., :3]


def _upscale_frame(frame: np.ndarray) -> np.ndarray:
    factor = -(-_MIN_FRAME_SIZE // max(frame.shape[:2]))
    return frame.repeat(factor, axis=0).repeat(factor, axis=1)
