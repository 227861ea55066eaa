"""Plots of a buffer's rings and of its priorities."""

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from jaxreplay.buffer.state import State, capacity, validate_concrete
from jaxreplay.inspection import access
from jaxreplay.plot import canvas

# Above these counts, individual rings, slots and markers are too small to distinguish.
_MAX_RINGS, _MAX_COLUMNS, _MAX_END_MARKERS, _MAX_DOTS = 32, 600, 100, 3_000
_AGE_BINS, _PRIORITY_BINS, _MIN_STEPS_PER_BIN = 100, 60, 20


def rings(
    state: State, *, envs: slice | None = None, slots: slice | None = None, ax: Axes | None = None
) -> Axes:
    """Draws each environment's ring, with its episodes and its write pointer.

    The colour shows a step's `episode_step`, or an item's age. If slots are too narrow to
    distinguish, each column shows their mean, and the markers of episode ends are omitted.

    Args:
      state: A buffer.
      envs: The rings to draw; by default the first 32.
      slots: The slots to draw; by default all.
      ax: The axes to draw on; by default those of a new figure.

    Examples:
      >>> rings(state).get_title()
      '5 of 100 steps in 2 episodes'
    """
    validate_concrete(state, "plot.rings")
    status, holds_items = access.read_ring_status(state), state.config.holds_items
    rows = _normalize_slice("envs", slice(_MAX_RINGS) if envs is None else envs, len(status.size))
    columns = _normalize_slice(
        "slots", slice(None) if slots is None else slots, state.config.ring_length
    )
    fields = () if holds_items else ("episode_step", "terminated", "truncated")
    age, *steps = (x[rows, columns] for x in access.read_fields_by_slot(state, *fields))

    ax = canvas.resolve_axes(ax, min(1.9 + 0.25 * len(age), 7))
    title = f"{status.size.sum():,} of {capacity(state):,} {'items' if holds_items else 'steps'}"
    title += "" if holds_items else f" in {status.num_episodes.sum():,} episodes"
    if len(age) < len(status.size):
        title += f" ({len(age):,} of {len(status.size):,} rings shown)"
    _draw_slots(ax, age if holds_items else steps[0], age >= 0, rows, columns, holds_items)
    if not holds_items:
        _mark_episode_ends(ax, steps[1], steps[2] & ~steps[1], rows, columns)
    write_pointer = status.write_pointer[rows]
    is_visible = (write_pointer >= columns.start) & (write_pointer < columns.stop)
    x, env = write_pointer[is_visible] - 0.5, np.arange(rows.start, rows.stop)[is_visible]
    ax.plot(
        x, env, ">", c=canvas.ACCENT, mec="w", ms=9, clip_on=False, zorder=3, label="write pointer"
    )

    ax.set(xlabel="slot", ylabel="environment")
    canvas.set_title_and_legend(ax, title)
    canvas.set_integer_ticks(ax.xaxis)
    canvas.set_integer_ticks(ax.yaxis)
    return ax


def _normalize_slice(name: str, value: slice, count: int) -> slice:
    """Returns `value` with explicit, nonnegative bounds within `[0, count]`."""
    if not isinstance(value, slice):
        raise TypeError(f"{name} must be a slice, such as slice(0, 8), but got {value!r}.")
    start, stop, step = value.indices(count)
    if step != 1 or start >= stop:
        raise ValueError(
            f"{name} must select a nonempty, contiguous range within [0, {count:,}), but got "
            f"{value}."
        )
    return slice(start, stop)


def _draw_slots(
    ax: Axes,
    value: np.ndarray,
    is_stored: np.ndarray,
    rows: slice,
    columns: slice,
    holds_items: bool,
) -> None:
    width = value.shape[1]
    starts = np.linspace(0, width, min(width, _MAX_COLUMNS), endpoint=False).astype(int)
    total, count = (
        np.add.reduceat(x, starts, 1, dtype=float) for x in (value * is_stored, is_stored)
    )
    mean = np.ma.divide(total, count)
    image = ax.imshow(
        mean,
        mpl.colormaps["viridis"].with_extremes(bad=canvas.EMPTY),
        vmin=0,
        vmax=max(mean.filled(0).max(), 1),
        aspect="auto",
        interpolation="nearest",
        extent=(columns.start - 0.5, columns.stop - 0.5, rows.stop - 0.5, rows.start - 0.5),
    )
    if len(value) <= _MAX_RINGS:
        for edge in np.arange(rows.start + 0.5, rows.stop - 1):
            ax.axhline(edge, color="white", linewidth=2)
    label = ("mean " if width > len(starts) else "") + ("age" if holds_items else "episode step")
    canvas.set_integer_ticks(ax.figure.colorbar(image, ax=ax, label=label, pad=0.02).long_axis)


def _mark_episode_ends(
    ax: Axes, terminated: np.ndarray, truncated: np.ndarray, rows: slice, columns: slice
) -> None:
    if (
        len(terminated) > _MAX_RINGS
        or (terminated | truncated).sum(axis=1).max() > _MAX_END_MARKERS
    ):
        return
    markers = (("terminated", terminated, "k", "w"), ("truncated", truncated, "w", "k"))
    for label, ends, face, edge in markers:
        env, slot = np.nonzero(ends)
        ax.plot(
            slot + columns.start, env + rows.start, "o", mfc=face, mec=edge, mew=0.7, label=label
        )


def priorities(state: State, *, ax: Axes | None = None) -> Axes:
    """Draws the priorities, before `alpha`, against the age of their steps.

    Each step is a dot; a large buffer is drawn as a density. A line shows the mean.

    Args:
      state: A buffer.
      ax: The axes to draw on; by default those of a new figure.

    Examples:
      >>> priorities(state).get_title()
      'Priorities of 5 steps'
    """
    validate_concrete(state, "plot.priorities")
    age, priority = access.read_fields(state, "age", "priority")
    noun = "items" if state.config.holds_items else "steps"
    suffix = (
        "" if state.config.prioritized else ": a uniform buffer samples them with equal probability"
    )
    ax = canvas.resolve_axes(ax, 3.5)
    if not len(age):
        return canvas.draw_empty_message(ax)

    age_count = int(age.max()) + 1
    # Bins have an integer width. Otherwise their unequal counts would show as stripes.
    width = -(-age_count // min(max(len(age) // _MIN_STEPS_PER_BIN, 1), _AGE_BINS))
    age_bin = age // width
    ax.set(xlabel=f"age, in {noun} of its environment", ylabel="priority", yscale="log")
    if len(age) <= _MAX_DOTS:
        ax.scatter(age, priority, s=10, color=canvas.MAIN, alpha=0.6, linewidths=0)
    else:
        _draw_density(
            ax, age_bin, np.append(np.arange(0, age_count, width), age_count) - 0.5, priority, noun
        )
    count = np.bincount(age_bin)
    if len(count) > 1:
        means = (np.bincount(age_bin, x) / count for x in (age, priority))
        ax.plot(*means, color=canvas.ACCENT, label="mean")
    canvas.set_title_and_legend(ax, f"Priorities of {len(age):,} {noun}{suffix}")
    canvas.set_integer_ticks(ax.xaxis)
    return ax


def _draw_density(
    ax: Axes, age_bin: np.ndarray, age_edges: np.ndarray, priority: np.ndarray, noun: str
) -> None:
    log_priority = np.log10(priority)
    log_edges = np.linspace(
        log_priority.min() - 0.2, log_priority.max() + 0.2, _PRIORITY_BINS + 1, dtype=float
    )
    priority_bin = ((log_priority - log_edges[0]) / (log_edges[1] - log_edges[0])).astype(int)
    shape = (_PRIORITY_BINS, len(age_edges) - 1)
    count = np.bincount(priority_bin * shape[1] + age_bin, minlength=np.prod(shape)).reshape(shape)
    # The scale starts below 1, so that a bin with one step is not white.
    norm = LogNorm(0.3, int(count.max()))
    mesh = ax.pcolormesh(age_edges, 10**log_edges, count, cmap="Blues", norm=norm)
    ax.figure.colorbar(mesh, ax=ax, label=noun, pad=0.02)
