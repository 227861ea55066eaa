"""Plots of an agent's return distributions and of its learning curves."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from jaxreplay._utils import arguments
from jaxreplay.plot import canvas

if TYPE_CHECKING:
    from jaxreplay.dqn import Output


def distributions(
    output: "Output",  # noqa: UP037  (Unquoted, `inspect.signature` would fail to find it.)
    row: int = 0,
    *,
    names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws each action's distribution of returns and its mean. The greedy action is red.

    Args:
      output: The output of a `DQN` with atoms, for a batch of observations.
      row: The index of the observation in that batch.
      names: One name for each action, shown as plain text.
      ax: The axes to draw on; by default those of a new figure.

    Examples:
      >>> from jaxreplay import dqn
      >>> probs, atoms = np.array([[[0.5, 0.5], [0.2, 0.8]]]), np.array([0.0, 10.0])
      >>> output = dqn.Output(probs @ atoms, probs=probs, atoms=atoms)
      >>> ax = distributions(output, names=["left", "right"])
      >>> [label.get_text() for label in ax.get_yticklabels()]
      ['left: 5', 'right: 8']
    """
    if np.ndim(getattr(output, "probs", 0)) != 3 or output.probs is None:
        raise ValueError(
            "output must have probs of shape [B, A, Z]. Pass net.apply(params, obs), for a batch "
            "of observations and a DQN with num_atoms above 1."
        )
    row = arguments.normalize_index("row", row, len(output.probs))
    probs, q_values = np.asarray(output.probs, float)[row], np.asarray(output.q_values, float)[row]
    atoms = np.asarray(output.atoms, float)
    names = [f"action {i}" for i in range(len(probs))] if names is None else names
    if len(names) != len(probs):
        raise ValueError(
            f"names has {len(names)} entries, but output has {len(probs)} actions. Pass one name "
            "per action."
        )

    ax = canvas.resolve_axes(ax, min(1.2 + 0.7 * len(probs), 8))
    half_width = (atoms[1] - atoms[0]) / 2
    edges, labels = np.append(atoms - half_width, atoms[-1] + half_width), []
    # All actions share one scale, so a narrower distribution has a higher peak.
    heights = 0.9 * probs / probs.max()
    for action, (name, height, value) in enumerate(zip(names, heights, q_values, strict=True)):
        is_legal = value != -np.inf
        color = canvas.ACCENT if action == q_values.argmax() else canvas.MAIN
        color = color if is_legal else "0.6"
        ax.stairs(height - action, edges, baseline=-action, fill=True, color=color, alpha=0.7)
        ax.axhline(-action, color="0.6", linewidth=0.5)
        if is_legal:
            ax.plot([value, value], [-action, 0.9 - action], "k", linewidth=1)
        labels.append(f"{name}: {value:.3g}" if is_legal else f"{name}: illegal")
    ax.set_yticks(0.45 - np.arange(len(probs)), labels, parse_math=False)
    ax.tick_params(axis="y", length=0)
    ax.set(xlim=(edges[0], edges[-1]), ylim=(1 - len(probs), 1), xlabel="return")
    ax.set_title("Distribution of returns, and its mean, for each action")
    return ax


def learning_curves(
    steps: ArrayLike, returns: ArrayLike, *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draws the mean over seeds, in a band from the minimum to the maximum.

    Args:
      steps: `[T]`; or one for each return, as in the rows of a run's `metrics.csv`.
      returns: `[seeds, T]`, or the shape of `steps`. NaN is ignored.
      label: The curve's name in the legend, shown as plain text.
      ax: The axes to draw on; by default those of a new figure.

    Examples:
      >>> ax = learning_curves([0, 100], [[1.0, 5.0], [3.0, 9.0]], label="two seeds")
      >>> ax.lines[0].get_ydata().tolist()
      [2.0, 7.0]
      >>> plt.close(ax.figure)
    """
    steps, returns = np.asarray(steps, float), np.asarray(returns, float)
    if steps.shape not in (returns.shape, returns.shape[-1:]):
        raise ValueError(
            f"steps has shape {steps.shape} and returns {returns.shape}, but they must be [T] and "
            "[seeds, T], or equal."
        )
    is_valid = ~np.isnan(returns)
    x, group = np.unique(np.broadcast_to(steps, returns.shape)[is_valid], return_inverse=True)
    low, high = np.full(len(x), np.inf), np.full(len(x), -np.inf)
    np.minimum.at(low, group, returns[is_valid])
    np.maximum.at(high, group, returns[is_valid])
    mean = np.bincount(group, returns[is_valid]) / np.bincount(group)

    if ax is None:
        ax = plt.subplots(layout="constrained")[1]
    (line,) = ax.plot(x, mean, label=label, marker="o" if len(x) == 1 else "")
    ax.fill_between(x, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    ax.set(xlabel="environment steps", ylabel="return")
    if label is not None:
        for text in ax.legend().get_texts():
            text.set_parse_math(False)
    return ax
