"""Matplotlib plots of buffers and of learning. Each function takes and returns an `Axes`."""

from jaxreplay.plot.buffer import priorities, rings
from jaxreplay.plot.images import episode, frames
from jaxreplay.plot.learning import distributions, learning_curves
from jaxreplay.plot.tree import sum_tree

__all__ = [
    "distributions",
    "episode",
    "frames",
    "learning_curves",
    "priorities",
    "rings",
    "sum_tree",
]
