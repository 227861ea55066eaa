"""Converts buffers to and from recorded data: Minari datasets, and arrays in the style of D4RL."""

from jaxreplay.offline.arrays import from_arrays, to_arrays
from jaxreplay.offline.minari_datasets import from_minari, to_minari

__all__ = ["from_arrays", "from_minari", "to_arrays", "to_minari"]
