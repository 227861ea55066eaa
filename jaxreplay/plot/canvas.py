"""The colours, axes and titles that all plots share."""

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator

ACCENT, MAIN, EMPTY = "tab:red", "tab:blue", "0.88"


def resolve_axes(ax: Axes | None, height: float) -> Axes:
    """Returns `ax`, or if it is `None` the axes of a new figure that is `height` inches high."""
    if ax is None:
        return plt.subplots(figsize=(8, height), layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(
            f"ax must be one Matplotlib Axes, but got {type(ax).__name__}. Pass one element of "
            "the array that plt.subplots returned, or omit ax."
        )
    return ax


def draw_empty_message(ax: Axes) -> Axes:
    ax.text(0.5, 0.5, "nothing is stored", ha="center", va="center", transform=ax.transAxes)
    ax.set(xticks=[], yticks=[])
    return ax


def set_title_and_legend(ax: Axes, title: str) -> None:
    """Sets the title, with the legend between it and the plot area."""
    ax.set_title(title, pad=24)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False, borderpad=0)


def set_integer_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    axis.set_major_formatter("{x:,.0f}")
