"""Copies stored steps into a new buffer of another capacity or with other options.

`target` resolves the options, `source_index` indexes the stored episodes, `placement` assigns them
to the new rings, `metadata` computes the new pointers and counters, and `copying` copies the rows.
"""

import concurrent.futures
from collections.abc import Sequence
from typing import Any

from jaxreplay._utils import devices
from jaxreplay.buffer.layout import Spec
from jaxreplay.buffer.state import State, validate_concrete
from jaxreplay.resizing.copying import CopyPlan, fill_shard, plan_copies
from jaxreplay.resizing.metadata import compute_metadata
from jaxreplay.resizing.placement import Placement, Planner
from jaxreplay.resizing.source_index import SourceIndex
from jaxreplay.resizing.target import resolve_target


def resize(state: State, capacity: float | None, **options: Any) -> State:
    """Returns a new buffer with the newest steps of `state` that fit. `state` stays usable.

    Steps keep their priorities, flags, `episode_step` and stacks, and the counters are preserved.
    With the same number of environments, each keeps its steps and continues its running episode.
    With another number, episodes are redistributed, and one that is split or was running reads as
    truncated there. An old index refers to the same step or is stale. Eager only.

    Args:
      state: A buffer, which may be sharded.
      capacity: Steps over all environments, or `None` for the minimum that holds every stored step.
      **options: Any option of `init`, such as `num_envs`, `frame_stack`, `sharding` or `device`.
        Omitted options keep their values.

    Examples:
      >>> smaller = replay.resize(state, 3)
      >>> replay.contents(smaller).reward.tolist(), replay.stats(smaller).steps_evicted
      ([3.0, 4.0, 5.0], 2)
      >>> wider = replay.resize(state, 100, num_envs=2)
      >>> [(episode.env, episode.length) for episode in replay.episodes(wider)]
      [(0, 3), (1, 2)]
    """
    validate_concrete(state, "resize")
    return _rebuild_buffer([state], capacity, options)


def merge(states: Sequence[State], capacity: float | None = None, **options: Any) -> State:
    """Returns a new buffer with the steps of several, which stay usable.

    As in a `resize` to another number of environments, running episodes read as truncated, and old
    indices are stale. The counters are summed. Merging one buffer equals resizing it. Eager only.

    Args:
      states: Buffers created from the same example. Earlier ones count as older.
      capacity: Steps over all environments. The default is the minimum that holds every step.
      **options: Any option of `init`. Omitted options are those of `states[0]`.

    Examples:
      >>> both = replay.merge([state, state])
      >>> replay.capacity(both), replay.stats(both).episodes_stored
      (10, 4)
    """
    _validate_states(states)
    return _rebuild_buffer(states, capacity, options)


def _validate_states(states: Sequence[State]) -> None:
    """Raises unless `states` are one or more concrete buffers with the same example."""
    if not isinstance(states, Sequence):
        raise TypeError(
            f"states must be a list or tuple of buffers, but got {type(states).__name__}. Call "
            "merge([first, second])."
        )
    if not states:
        raise ValueError("states is empty. Pass at least one buffer, or create one with init.")
    for i, state in enumerate(states):
        if not isinstance(state, State):
            raise TypeError(
                f"states[{i}] must be a buffer, but got {type(state).__name__}. Create one with "
                "init, and add the steps to it."
            )
        validate_concrete(state, "merge")
        actual, expected = state.config, states[0].config
        if actual.holds_items != expected.holds_items:
            kinds = ["plain items" if x.holds_items else "transitions" for x in (actual, expected)]
            raise TypeError(
                f"states[{i}] holds {kinds[0]}, but states[0] holds {kinds[1]}. Merge buffers that "
                "were all created by init, or all by init_items."
            )
        if actual.example != expected.example:
            raise ValueError(
                f"states[{i}] stores {_format_difference(actual.example, expected.example)}, but "
                f"states[0] stores {_format_difference(expected.example, actual.example)}. Merge "
                "buffers that were created from the same example, or convert the contents of one "
                "and add them to the other."
            )


def _format_difference(spec: Spec, other: Spec) -> str:
    """Returns the leaves of `spec` that `other` lacks, or its structure if there are none."""
    leaves, other_leaves = (
        [f"{leaf.path.lstrip('.')}: {leaf.dtype}{list(leaf.shape)}" for leaf in x.leaves]
        for x in (spec, other)
    )
    difference = ", ".join(leaf for leaf in leaves if leaf not in other_leaves)
    return difference or f"the structure {spec.structure}"


@devices.without_mesh()
def _rebuild_buffer(
    states: Sequence[State], capacity: float | None, options: dict[str, Any]
) -> State:
    target = resolve_target(states, 1 if capacity is None else capacity, options)
    index = SourceIndex(states, target.config.num_frames)
    num_rings = target.config.num_rings * target.num_shards
    same_envs = len(states) == 1 and index.num_rings == num_rings
    if index.holds_items and (not same_envs or states[0].config.has_segment_boundaries):
        target = target.replace_config(has_segment_boundaries=True)
    if capacity is None:
        ring_length = Planner(index, target.config, num_rings, same_envs).find_min_ring_length()
        target = target.replace_config(ring_length=ring_length)
    planner = Planner(index, target.config, num_rings, same_envs)
    devices = target.select_build_devices(index.sources)

    def plan_shards() -> tuple[Placement, dict[int, list[CopyPlan]]]:
        placement = planner.compute_placement()
        return placement, {i: plan_copies(planner.config, index, placement, i) for i in devices}

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        # Planning runs in NumPy, and takes about as long as a CPU needs to zero the new arrays.
        planning = pool.submit(plan_shards)
        empty_shards = [(i, target.allocate_shard(x)) for i in devices for x in devices[i]]
    placement, plans = planning.result()
    metadata = compute_metadata(states, planner, placement)
    shards = [fill_shard(x, index, plans[i], metadata.get_shard(i)) for i, x in empty_shards]
    return target.assemble_shards(shards)
