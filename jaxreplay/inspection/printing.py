"""Builds the table that printing a buffer shows."""

import dataclasses

import numpy as np

from jaxreplay._utils import formatting, records
from jaxreplay.buffer.state import (
    State,
    capacity,
    get_layout_leaf,
    get_shard_count,
    get_vmap_shape,
    is_donated,
    is_traced,
    nbytes,
)
from jaxreplay.inspection import access
from jaxreplay.inspection.statistics import describe_likely_mistakes


@records.describe_record.register
def describe_state(state: State) -> tuple[str, list[formatting.Row]]:
    """Returns a title, and rows for the options, the example and any likely mistakes."""
    if not hasattr(get_layout_leaf(state), "shape"):  # As in a pytree of `PartitionSpec`s.
        return records.describe_fields(state)
    mistakes = describe_likely_mistakes(state) if _is_readable(state) else []
    example = formatting.format_leaf_rows(state.config.example.make_example())
    return _format_title(state), _format_option_rows(state) + example + [
        ("warning", x) for x in mistakes
    ]


def _is_readable(state: State) -> bool:
    # Printing must not wait for other processes.
    leaf = get_layout_leaf(state)
    return formatting.is_concrete(leaf) and getattr(leaf, "is_fully_addressable", True)


def _format_title(state: State) -> str:
    noun = "items" if state.config.holds_items else "steps"
    occupancy = f"capacity {capacity(state):,} {noun}"
    if _is_readable(state):
        rings = access.read_ring_status(state)
        occupancy = f"{_format_range(rings.size.sum(axis=-1))} of {capacity(state):,} {noun}"
        if not state.config.holds_items:
            episode_count = _format_range(rings.num_episodes.sum(axis=-1))
            occupancy += f" in {formatting.format_count(episode_count, 'episode')}"
    elif is_traced(state):
        occupancy += ", traced"
    elif is_donated(state):
        occupancy += ", donated"
    batch_shape = " x ".join(map(str, get_vmap_shape(state)))
    name = f"{batch_shape} replay buffers" if batch_shape else "Replay buffer"
    return f"{name}: {occupancy}, {formatting.format_bytes(nbytes(state))}"


def _format_option_rows(state: State) -> list[formatting.Row]:
    config = state.config
    rings = f"{config.num_rings * get_shard_count(state):,} x {config.ring_length:,}"
    if get_shard_count(state) > 1:
        rings += f", in {get_shard_count(state)} shards"
    sampling = "uniform"
    if config.prioritized:
        alpha = ""
        if _is_readable(state):
            alpha = f", alpha {_format_range(access.read_priority_settings(state).alpha, 'g')}"
        sampling = f"prioritised{alpha}, weights by {config.weight_norm}"
    options = [
        (field.name, repr(getattr(config, field.name)))
        for field in dataclasses.fields(config)
        if field.default not in (dataclasses.MISSING, getattr(config, field.name))
    ]
    return [("rings", rings), ("draws", sampling), *options]


def _format_range(values: np.ndarray, format_spec: str = ",") -> str:
    """Returns "3 to 5" if `values` differ, as they can over vmapped buffers, and otherwise "3"."""
    low, high = (format(x, format_spec) for x in (values.min(), values.max()))
    return low if low == high else f"{low} to {high}"
