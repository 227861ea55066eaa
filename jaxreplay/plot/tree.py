"""The sum-tree, and the path of one draw through it."""

import numpy as np
from matplotlib.axes import Axes

from jaxreplay._utils import arguments
from jaxreplay.buffer.state import State, get_shard_count, validate_concrete
from jaxreplay.inspection import access
from jaxreplay.plot import canvas
from jaxreplay.types import Index

_FAN_OUT = 8  # A CPU's. A GPU's rows of 32 would be too narrow to label.
_MAX_FULL_LEAVES = 128  # With more leaves, only the siblings along the path are drawn.
_HALF_HEIGHT = 0.28


def sum_tree(
    state: State, draw: float | Index = 0.5, *, shard: int = 0, ax: Axes | None = None
) -> Axes:
    """Draws the tree's nodes as boxes as wide as their mass, and one draw's path in red.

    Above a capacity of 128, each level shows only the children of the node on the path.

    Args:
      state: A prioritised buffer.
      draw: A position along the total mass, from 0 to 1; or one step, as in `batch.index[0]`.
      shard: Whose tree, if the buffer is sharded.
      ax: Where to draw; by default a new figure.

    Examples:
      >>> sum_tree(state, 0.7).get_title()
      'The draw reaches slot 3 of ring 0, with probability 0.2'
    """
    validate_concrete(state, "plot.sum_tree")
    if not state.config.prioritized:
        raise ValueError(
            "A uniform buffer has no sum-tree to draw. Make one with prioritized=True, or use "
            "plot.rings."
        )
    shard = arguments.normalize_index("shard", shard, get_shard_count(state))
    state, config = access.get_shard(state, shard), state.config
    levels = _build_levels(access.read_masses(state))
    if not levels[0].any():
        return canvas.draw_empty_message(canvas.resolve_axes(ax, 2))
    leaf, position = _locate_draw(state, levels[-1], draw)

    ax = canvas.resolve_axes(ax, 0.9 + 0.65 * len(levels))
    before, above = np.append(0, np.cumsum(levels[-1])), None
    for depth, level in enumerate(levels):
        below = _FAN_OUT ** (len(levels) - 1 - depth)  # Leaves under each node.
        node = leaf // below
        first, last = 0, len(level)
        if config.capacity > _MAX_FULL_LEAVES:
            first = node - node % _FAN_OUT
            last = first + _FAN_OUT
        mass = level[first:last]
        edges = np.append(0, np.cumsum(mass)) / mass.sum()
        _plot_nodes(ax, depth, mass, edges, node - first)
        x = np.clip((position - before[first * below]) / mass.sum(), 0, 1)
        ax.plot([x, x], [depth - _HALF_HEIGHT, depth + _HALF_HEIGHT], "k", linewidth=1.5)
        if above is not None:
            spread = (0, 1) if config.capacity > _MAX_FULL_LEAVES else above
            gap = [depth - 1 + _HALF_HEIGHT, depth - _HALF_HEIGHT]
            left, right = zip(above, spread, strict=True)
            ax.fill_betweenx(gap, left, right, color=canvas.ACCENT, alpha=0.15, linewidth=0)
        above = edges[node - first : node - first + 2]

    env, slot = divmod(leaf + shard * config.capacity, config.ring_length)
    probability = levels[-1][leaf] / before[-1]
    names = ["total", *(f"level {depth}" for depth in range(1, len(levels) - 1)), "leaves"]
    ax.set(xlim=(0, 1), ylim=(len(levels) - 0.6, -0.4), xticks=[], frame_on=False)
    ax.set_title(
        f"The draw reaches slot {slot:,} of ring {env:,}, with probability {probability:.3g}"
    )
    ax.set_xlabel("mass: priority ** alpha")
    ax.set_yticks(range(len(levels)), names)
    ax.tick_params(length=0)
    return ax


def _build_levels(leaves: np.ndarray) -> list[np.ndarray]:
    """Returns the total, and each level below it, padded to complete rows of siblings."""
    levels = [leaves]
    while len(levels) == 1 or len(levels[0]) > 1:
        levels[0] = np.pad(levels[0], (0, -len(levels[0]) % _FAN_OUT))
        levels.insert(0, levels[0].reshape(-1, _FAN_OUT).sum(axis=1))
    return levels


def _locate_draw(state: State, leaves: np.ndarray, draw: float | Index) -> tuple[int, float]:
    """Returns the drawn leaf, and the draw's position in units of mass."""
    ends = np.cumsum(leaves)
    if not isinstance(draw, Index):
        position = arguments.validate_range("draw", draw, 0, 1) * ends[-1]
        leaf = min(np.searchsorted(ends, position, "right"), np.flatnonzero(leaves)[-1])
        return int(leaf), position
    if draw.shape:
        raise ValueError(f"draw names steps of shape {draw.shape}. Pick one, as in batch.index[0].")
    leaf = int(access.find_slot(state, draw))
    if leaf < 0:
        raise ValueError("draw names no stored step: it was evicted, or is invalid. Sample again.")
    return leaf, ends[leaf] - leaves[leaf] / 2


def _plot_nodes(ax: Axes, depth: int, mass: np.ndarray, edges: np.ndarray, chosen: int) -> None:
    widths, shown = np.diff(edges), np.flatnonzero(mass)
    ax.broken_barh(
        list(zip(edges[shown], widths[shown], strict=True)),
        (depth - _HALF_HEIGHT, 2 * _HALF_HEIGHT),
        facecolors=[canvas.ACCENT if node == chosen else canvas.MAIN for node in shown],
        edgecolor="white",
        alpha=0.45,
    )
    for node in shown:
        text = f"{mass[node]:,.0f}" if 100 <= mass[node] < 1e8 else f"{mass[node]:.3g}"
        if widths[node] > 0.012 * (len(text) + 1):
            box = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1}
            middle = edges[node] + widths[node] / 2
            ax.text(middle, depth, text, ha="center", va="center", size=8, bbox=box)
