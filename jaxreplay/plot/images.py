"""Plots of frames in a grid."""

import operator
from collections.abc import Callable, Sequence

import jax
import matplotlib as mpl
import numpy as np
from jax.typing import ArrayLike
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from jaxreplay import get, index_at
from jaxreplay._utils import arguments, devices, formatting
from jaxreplay.buffer.state import State, to_host, validate_concrete
from jaxreplay.inputs.casting import to_numeric_array
from jaxreplay.inspection import access
from jaxreplay.plot import canvas
from jaxreplay.types import PyTree

_COLUMNS, _GAP = 8, 0.06


def frames(images: ArrayLike, *, limit: int = 24, ax: Axes | None = None) -> Axes:
    """Draws a stack or an episode of frames in order, each labelled with its index.

    Args:
      images: `[T, H, W]` or `[T, H, W, C]`, such as `batch.obs[0]` or `episode.steps.obs`. One
        channel is greyscale and three are RGB. Any other count, or several bool channels, are
        object planes, as in MinAtar, with one colour each.
      limit: The maximum number of frames. More are subsampled at equal intervals.
      ax: The axes to draw on; by default those of a new figure.

    Examples:
      >>> [text.get_text() for text in frames(np.zeros((9, 5, 5)), limit=3).texts]
      ['0', '4', '8']
    """
    array = images if isinstance(images, jax.Array) else to_numeric_array("images", images)
    if array.ndim not in (3, 4) or not array.size:
        raise ValueError(
            f"images has shape {array.shape}, but must be [T, H, W] or [T, H, W, C], and not "
            "empty. Pass one row of a batch, as in batch.obs[0]; for one frame, pass frame[None]."
        )
    frame_indices = _subsample_indices(len(array), limit)
    if isinstance(array, jax.Array) and array.sharding.num_devices > 1:
        array = to_host(array)  # A gather along an explicitly sharded axis needs an out_sharding.
    with devices.without_mesh():
        return _draw_grid(ax, np.asarray(array[frame_indices]), frame_indices)


def episode(
    state: State,
    number: int = -1,
    *,
    image: Callable[[PyTree], ArrayLike] | None = None,
    limit: int = 24,
    ax: Axes | None = None,
) -> Axes:
    """Draws a stored episode's frames, including its final `next_obs`. No other frame is read.

    Args:
      state: A buffer of transitions.
      number: The episode's index in `episodes(state)`; by default the last.
      image: Maps one observation to its image; by default the identity.
      limit: The maximum number of frames. More are subsampled at equal intervals.
      ax: The axes to draw on; by default those of a new figure.

    Examples:
      >>> episode(state, 0, image=lambda obs: np.full((5, 5), obs)).get_title()
      'Episode 0, of environment 0: 3 steps stored, terminated'
    """
    validate_concrete(state, "plot.episode")
    config = state.config
    if config.holds_items:
        raise TypeError(
            "state holds plain items, which have no episodes. Pass an array of them to plot.frames."
        )
    table = access.read_episode_table(state)
    if not len(table.env):
        return canvas.draw_empty_message(canvas.resolve_axes(ax, 2))
    number = arguments.normalize_index("number", number, len(table.env))
    env, start, length, first_step, terminated, truncated = (x[number] for x in table)

    frame_indices, shard_index = _subsample_indices(length + 1, limit), env // config.num_rings
    start -= access.read_ring_status(state).size[: shard_index * config.num_rings].sum()
    images = _read_frames(access.get_shard(state, shard_index), start, length, frame_indices, image)
    ax = _draw_grid(ax, images, frame_indices + first_step)
    end = "terminated" if terminated else "truncated" if truncated else "running"
    ax.set_title(f"Episode {number:,}, of environment {env:,}: {length:,} steps stored, {end}")
    return ax


@devices.without_mesh()
def _read_frames(
    state: State, start: int, length: int, frame_indices: np.ndarray, image: Callable | None
) -> np.ndarray:
    """Returns some of the `length + 1` frames of the episode that begins at position `start`."""
    batch = get(state, index_at(state, start + np.minimum(frame_indices, length - 1)))
    obs, next_obs = jax.device_get((batch.obs, batch.next_obs))
    images = []
    for row, frame_index in enumerate(frame_indices):
        get_frame = operator.itemgetter((row, -1) if state.config.frame_stack else row)
        frame = jax.tree.map(get_frame, next_obs if frame_index == length else obs)
        images.append(frame if image is None else image(frame))
    if getattr(images[0], "ndim", None) not in (2, 3):
        actual = ", ".join(" ".join(row).strip() for row in formatting.format_leaf_rows(images[0]))
        raise ValueError(
            f"A frame must be one array, [H, W] or [H, W, C], but got {actual}. Pass image=, a "
            "function that maps an observation to such an array."
        )
    return np.stack(images)


def _subsample_indices(count: int, limit: int) -> np.ndarray:
    """Returns at most `limit` equally spaced indices from 0 to `count - 1`."""
    sample_count = min(count, arguments.validate_integer("limit", limit))
    return np.linspace(0, count - 1, sample_count).round().astype(int)


def as_rgb(images: np.ndarray) -> np.ndarray:
    """Returns `[T, H, W, 3]` in [0, 1]. All frames share one scale, so they can be compared."""
    values = np.nan_to_num(images.astype(float), posinf=0, neginf=0).reshape(*images.shape[:3], -1)
    channels = values.shape[-1]
    if channels != 1 and (channels != 3 or images.dtype == bool):
        colors = np.array(mpl.color_sequences["tab10" if channels <= 10 else "tab20"])
        top_plane = channels - 1 - values[..., ::-1].argmax(axis=-1)
        planes: np.ndarray = colors[top_plane % len(colors)] * (values != 0).any(
            axis=-1, keepdims=True
        )
        return planes
    low, high = min(values.min(), 0), values.max()
    scaled: np.ndarray = (values - low) / ((high - low) or 1)
    return np.broadcast_to(scaled, (*values.shape[:3], 3))


def _draw_grid(ax: Axes | None, images: np.ndarray, labels: Sequence[int] | np.ndarray) -> Axes:
    """Draws frames in rows. Coordinates are in units of one frame's width."""
    columns, height = min(len(images), _COLUMNS), images.shape[1] / images.shape[2]
    width, pitch = columns * (1 + _GAP) - _GAP, height + 0.03 * max(columns, 4)
    rows = -(-len(images) // columns)
    ax = canvas.resolve_axes(ax, min(0.45 + 7.9 * rows * pitch / max(width, 4), 12))
    for i, (rgb, label) in enumerate(zip(as_rgb(images), labels, strict=True)):
        x, y = i % columns * (1 + _GAP), i // columns * pitch
        ax.imshow(rgb, extent=(x, x + 1, y + height, y))
        ax.add_patch(Rectangle((x, y), 1, height, fill=False, linewidth=0.5, clip_on=False))
        ax.text(x + 0.5, y, str(label), ha="center", va="bottom", size=8)
    ax.set(xlim=(0, width), ylim=((rows - 1) * pitch + height, height - pitch))
    ax.set_axis_off()
    return ax
