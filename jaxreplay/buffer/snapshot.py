"""Converts a state to named arrays and back. They do not depend on row packing or tree layout.

A name is a group and a member: `("obs", 0)` for the ring of an observation bundle, `("action", 1)`
for a leaf of a field, `("pointer", "size")`, `("count", "steps_added")` or
`("selection", "alpha")`. *Large* arrays alias the state's arrays, and are never copied. *Small*
arrays are computed. `checkpoint/format.py` maps these names to the stored ones.
"""

from typing import Any

import jax

from jaxreplay._utils import records
from jaxreplay.buffer import observations, priorities, steps
from jaxreplay.buffer.state import Config, State

type Name = tuple[str, int | str]
type NamedArrays = dict[Name, Any]

SHARD_SETTINGS: tuple[Name, ...] = (("selection", "alpha"), ("selection", "default_priority"))
SHARD_COUNTERS: tuple[Name, ...] = tuple(("count", name) for name in priorities.COUNTERS)


def get_counters(state: State) -> dict[str, jax.Array]:
    """Returns all counters of a buffer, each per environment or per shard."""
    return steps.get_counters(state) | priorities.get_counters(state)


def get_large_arrays(state: State) -> NamedArrays:
    """Returns the observation rings, and the leaves of the step table that are not packed."""
    rings = observations.get_storage(state).values()
    return {("obs", index): ring for index, ring in enumerate(rings)} | steps.get_wide_leaves(state)


@jax.jit
def compute_small_arrays(state: State) -> NamedArrays:
    """Returns the packed leaves, pointers, counters and priorities. Any vmap axes come first."""
    arrays: NamedArrays = {name: leaf for name, leaf in steps.get_packed_leaves(state).items()}
    arrays |= {("pointer", name): x for name, x in steps.get_pointers(state)._asdict().items()}
    arrays |= {("count", name): counter for name, counter in get_counters(state).items()}
    if state.config.prioritized:
        arrays["selection", "priority"] = priorities.get_storage(state)["priorities"]
        arrays |= dict(zip(SHARD_SETTINGS, priorities.get_settings(state), strict=True))
    return arrays


def from_small_arrays(config: Config, arrays: NamedArrays) -> State:
    """Returns one buffer or shard without its large arrays. Rebuilds the trees."""
    pointers = steps.Pointers(*(arrays["pointer", name] for name in steps.Pointers._fields))
    counters = {str(name): x for (group, name), x in arrays.items() if group == "count"}
    fields = steps.restore_fields(config, arrays, pointers, counters) | priorities.create_fields(
        config, 0.0
    )
    state = State(**fields, **observations.restore_fields(()), config=config)
    if not config.prioritized:
        return state
    alpha, default_priority = (arrays[name] for name in SHARD_SETTINGS)
    priority, settings = arrays["selection", "priority"], (alpha, default_priority)
    return priorities.restore_priorities(
        state, steps.get_occupancy(state), priority, settings, counters
    )


def with_large_arrays(state: State, arrays: NamedArrays) -> State:
    """Adds the large arrays to a state from `from_small_arrays`."""
    rings = [arrays["obs", index] for index in range(len(state.config.obs_bundles))]
    return steps.with_wide_leaves(state, arrays).replace(**observations.restore_fields(rings))


@records.restore_record.register
def _restore_state(target: State, state_dict: dict[str, Any]) -> State:
    return priorities.restore_from_state_dict(target, state_dict, steps.get_occupancy)
