"""Owns the priorities and the trees over their masses. It is independent of the step data.

A *priority* is the user's value, and its *mass* is `priority**alpha`. A slot without a step has
mass 0. A uniform buffer has none of these arrays, and each of its steps has priority and mass 1.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreplay import backend
from jaxreplay._utils import counters, records
from jaxreplay.buffer.state import Config, State, get_shard_count, get_vmap_shape, is_traced
from jaxreplay.sum_tree import Tree
from jaxreplay.types import AxisName

MIN_PRIORITY, MAX_PRIORITY = 1e-6, 1e20
# Every stored step has a nonzero probability, and the sum of 2**29 masses is finite in float32.
MIN_MASS, MAX_MASS = 1e-12, 1e20


COUNTERS = ("priorities_stale", "priorities_rejected")


class _Scalars(NamedTuple):
    """The per-shard scalars, `[..., shards]`, which are packed in one int32 array."""

    alpha: Array
    default: Array  # The priority of a step that is added without one.
    counts: Array  # `[..., shards, 2 * len(COUNTERS)]`.

    @classmethod
    def from_state(cls, state: State) -> _Scalars:
        assert state.priority_scalars is not None
        floats = lax.bitcast_convert_type(state.priority_scalars[..., :2], jnp.float32)
        return cls(floats[..., 0], floats[..., 1], state.priority_scalars[..., 2:])

    def pack(self) -> Array:
        shape = (*self.counts.shape[:-1], 1)
        floats = (jnp.broadcast_to(jnp.asarray(x, jnp.float32)[..., None], shape) for x in self[:2])
        return jnp.concatenate(
            [*(lax.bitcast_convert_type(x, jnp.int32) for x in floats), self.counts], axis=-1
        )


def _with_scalars(state: State, **changes: Any) -> State:
    return state.replace(priority_scalars=_Scalars.from_state(state)._replace(**changes).pack())


def get_trees(config: Config) -> tuple[Tree, ...]:
    """Returns the sum-tree and the min-tree, omitting those that `config` does not need."""
    tree_count = config.prioritized * (2 if config.weight_norm == "buffer" else 1)
    return tuple(
        Tree.from_layout(config.tree_layout, config.capacity, minimum)
        for minimum in (False, True)[:tree_count]
    )


def create_fields(config: Config, alpha: ArrayLike) -> dict[str, Any]:
    """Returns this module's fields of a new `State`."""
    if not config.prioritized:
        return {"step_priorities": None, "mass_trees": (), "priority_scalars": None}
    zero_counts = jnp.zeros((1, 2 * len(COUNTERS)), jnp.int32)
    return {
        "step_priorities": jnp.zeros(config.capacity, jnp.float32),
        "mass_trees": tuple(tree.create_nodes() for tree in get_trees(config)),
        "priority_scalars": _Scalars(_clamp_alpha(alpha), jnp.float32(1), zero_counts).pack(),
    }


def _clamp_alpha(alpha: ArrayLike) -> Array:
    """Maps a negative or NaN `alpha` to 0, since a traced value cannot be rejected."""
    alpha = lax.stop_gradient(jnp.asarray(alpha, jnp.float32))
    return jnp.where(alpha > 0, alpha, 0)


def get_storage(state: State) -> dict[str, Array]:
    """Returns the arrays that grow with the capacity, by user-facing name."""
    if state.step_priorities is None:
        return {}
    trees = zip(("sum-tree", "tree of minima"), state.mass_trees, strict=False)
    return {"priorities": state.step_priorities, **dict(trees)}


def get_settings(state: State) -> tuple[Array, Array]:
    """Returns alpha and the default priority of a prioritised buffer, each `[..., shards]`."""
    return _Scalars.from_state(state)[:2]


def get_counters(state: State) -> dict[str, Array]:
    """Returns each of `COUNTERS`, for each shard. A uniform buffer has none."""
    return (
        counters.unpack_counters(_Scalars.from_state(state).counts, COUNTERS)
        if state.config.prioritized
        else {}
    )


def _get_priority_array(state: State) -> Array:
    assert state.step_priorities is not None
    return state.step_priorities


def compute_mass(state: State, priority: Array) -> Array:
    return jnp.clip(priority ** get_settings(state)[0][0], MIN_MASS, MAX_MASS)


def synchronize_default(state: State, axis_name: AxisName) -> State:
    """Sets the default priority to its maximum over `axis_name`, if given."""
    if axis_name is None or not state.config.prioritized:
        return state
    return _with_scalars(state, default=lax.pmax(get_settings(state)[1][0], axis_name))


def validate_priorities(
    state: State, priority: Array, is_stored: Array, is_stale: Array
) -> tuple[Array, Array, Array]:
    """Clips the user's `[B]` priorities, and counts those that are stale or not finite.

    Args:
      state: A prioritised buffer.
      priority: The unprocessed values.
      is_stored: Where the step is in the buffer.
      is_stale: Where the step was evicted.

    Returns:
      The clipped priorities, where they are finite, and the new packed scalars.
    """
    magnitude = jnp.abs(priority.astype(jnp.promote_types(priority.dtype, jnp.float32)))
    clipped = jnp.clip(magnitude, MIN_PRIORITY, MAX_PRIORITY).astype(jnp.float32)
    is_finite, old = jnp.isfinite(magnitude), _Scalars.from_state(state)
    largest, *increments = backend.reduce_together(
        largest=[jnp.where(is_stored & is_finite, clipped, 0)],
        summed=[flags.astype(jnp.int32) for flags in (is_stale, is_stored & ~is_finite)],
    )
    counts = counters.increment_counters(
        old.counts, COUNTERS, dict(zip(COUNTERS, (x[None] for x in increments), strict=True))
    )
    return (
        clipped,
        is_finite,
        old._replace(default=jnp.maximum(old.default, largest), counts=counts).pack(),
    )


class PriorityWrite(NamedTuple):
    """A planned write of `[B]` incoming steps' priorities. Negative slots are skipped."""

    slot: Array
    priority: Array  # A scalar if all steps get the default priority.
    mass: Array  # With the shape of `priority`.
    scalars: Array | None  # From `validate_priorities`, if priorities were given.
    evicted_slot: Array | None  # Slots whose steps are evicted without being overwritten.


def plan_write(
    state: State, slot: Array, priority: Array | None, is_step: Array, evicted_slot: Array | None
) -> PriorityWrite:
    """Plans the priorities of `[T, E]` incoming steps. `is_step` is false where masked."""
    stored, scalars, is_step = get_settings(state)[1][0], None, is_step.ravel()
    if priority is not None:
        clipped, is_finite, scalars = validate_priorities(
            state, priority.ravel(), is_step, jnp.zeros_like(is_step)
        )
        stored = jnp.where(is_finite, clipped, stored)
    return PriorityWrite(slot.ravel(), stored, compute_mass(state, stored), scalars, evicted_slot)


def apply_write(state: State, plan: PriorityWrite) -> State:
    """Applies the result of `plan_write`."""
    priority, mass = (jnp.broadcast_to(x, plan.slot.shape) for x in (plan.priority, plan.mass))
    stored = backend.scatter_rows(_get_priority_array(state), (plan.slot, priority))
    state = _set_masses(state.replace(step_priorities=stored), plan.slot, mass, plan.evicted_slot)
    return state if plan.scalars is None else state.replace(priority_scalars=plan.scalars)


def clear_slots(state: State, slot: Array) -> State:
    """Removes the masses of `[B]` slots from the trees. Negative slots are skipped."""
    return _set_masses(state, slot[:0], jnp.zeros(0, jnp.float32), slot)


def _set_masses(state: State, slot: Array, mass: Array, cleared_slot: Array | None = None) -> State:
    def update_tree(tree: Tree, nodes: Array) -> Array:
        if cleared_slot is None:
            return tree.update_leaves(nodes, slot, mass)
        identities = jnp.full(cleared_slot.shape, tree.identity, jnp.float32)
        return tree.update_leaves(
            nodes, jnp.concatenate([slot, cleared_slot]), jnp.concatenate([mass, identities])
        )

    return state.replace(
        mass_trees=tuple(map(update_tree, get_trees(state.config), state.mass_trees, strict=True))
    )


def update_slots(state: State, slot: Array, priority: Array, scalars: Array) -> State:
    """Writes validated priorities to `[B]` non-negative slots. Duplicates keep the maximum."""
    # The order of colliding writes is device-dependent, but their maximum is deterministic.
    stored = backend.scatter_rows(_get_priority_array(state), (slot, jnp.zeros_like(priority)))
    stored = backend.scatter_rows(stored, (slot, priority), how="max")
    state = state.replace(step_priorities=stored, priority_scalars=scalars)
    return _set_masses(state, slot, _compute_slot_masses(state, slot))


@backend.with_cpu_kernel
def _compute_slot_masses(state: State, slot: Array) -> Array:
    return compute_mass(state, get_priorities(state, slot))


def restore_priorities(
    state: State,
    is_stored: Array,
    priority: Array,
    settings: tuple[Array, Array],
    counts: Mapping[str, Array],
) -> State:
    """Returns the state with these priorities, and trees over the slots where `is_stored`."""
    scalars = _Scalars(*settings, counters.pack_counters(counts, COUNTERS)).pack()
    return rebuild_trees(
        state.replace(step_priorities=priority, priority_scalars=scalars), is_stored
    )


def copy_spans(target: State, source: State, spans: Array, length: int) -> State:
    """Copies priorities, if both buffers have them. `finalize_copy` builds the trees."""
    if not (target.config.prioritized and source.config.prioritized):
        return target
    copied = backend.copy_spans(
        _get_priority_array(target), _get_priority_array(source), spans, length=length
    )
    return target.replace(step_priorities=copied)


def finalize_copy(
    state: State, is_stored: Array, default: Array, counts: Mapping[str, Array]
) -> State:
    """Builds the trees after `copy_spans`. A step copied without a priority gets `default`."""
    priority = jnp.where(
        is_stored & (_get_priority_array(state) == 0), default, _get_priority_array(state)
    )
    return restore_priorities(state, is_stored, priority, (get_settings(state)[0], default), counts)


def set_alpha(state: State, is_stored: Array, alpha: Array) -> State:
    """Returns the state with a new `alpha`, and trees over the slots where `is_stored`."""
    return (
        rebuild_trees(_with_scalars(state, alpha=_clamp_alpha(alpha)), is_stored)
        if state.config.prioritized
        else state
    )


def rebuild_trees(state: State, is_stored: Array) -> State:
    mass = compute_mass(state, _get_priority_array(state))
    trees = (
        tree.build_nodes(jnp.where(is_stored, mass, tree.identity))
        for tree in get_trees(state.config)
    )
    return state.replace(mass_trees=tuple(trees))


def clear_trees(state: State) -> State:
    """Returns the state with no mass in any slot, and a default priority of 1."""
    if not state.config.prioritized:
        return state
    pairs = zip(get_trees(state.config), state.mass_trees, strict=True)
    trees = tuple(jnp.full_like(nodes, tree.identity) for tree, nodes in pairs)
    return _with_scalars(state.replace(mass_trees=trees), default=1.0)


def reset_default(state: State, is_stored: Array, axis_name: AxisName) -> State:
    """Sets the default priority to the maximum where `is_stored`, or to 1 if there is none."""
    if not state.config.prioritized:
        return state
    largest = jnp.where(is_stored, _get_priority_array(state), 0).max()
    largest = largest if axis_name is None else lax.pmax(largest, axis_name)
    return _with_scalars(state, default=jnp.where(largest > 0, largest, 1))


def get_priorities(state: State, slot: Array) -> Array:
    """Returns the priorities at `slot`; 0 for negative slots."""
    if not state.config.prioritized:
        return (slot >= 0).astype(jnp.float32)
    return backend.gather_rows(_get_priority_array(state), slot)


def get_masses(state: State, slot: Array) -> Array:
    """Returns the masses at `slot` of a prioritised buffer; 0 for negative slots."""
    return get_trees(state.config)[0].gather_leaves(state.mass_trees[0], slot)


def get_total_and_min_mass(state: State) -> tuple[Array, Array | None]:
    """Returns a prioritised buffer's total mass, and its minimum if it has a min-tree."""
    total, *minima = map(Tree.get_root, get_trees(state.config), state.mass_trees, strict=True)
    return total, minima[0] if minima else None


def find_slots(state: State, position: Array, noise: Array) -> Array:
    """Returns the slots at positions in [0, 1] along the total mass. `noise` is random uint32s."""
    search_tree = backend.with_cpu_kernel(get_trees(state.config)[0].find_leaves)
    return search_tree(state.mass_trees[0], position.ravel(), noise.ravel()).reshape(position.shape)


def find_slots_within(
    state: State, ranges: tuple[Array, Array], position: Array, noise: Array
) -> tuple[Array, Array]:
    """Like `find_slots`, within `ranges` of at most one ring each. Also returns their mass."""

    @backend.with_cpu_kernel
    def search_tree(
        nodes: Array, ranges: tuple[Array, Array], *draws: Array
    ) -> tuple[Array, Array]:
        return get_trees(state.config)[0].find_leaves_within(
            nodes, ranges, state.config.ring_length, *draws
        )

    slot, total = search_tree(state.mass_trees[0], ranges, position.ravel(), noise.ravel())
    return slot.reshape(position.shape), total


def get_all_masses(state: State) -> Array:
    """Returns the mass in each slot of one prioritised buffer or shard."""
    return get_trees(state.config)[0].get_leaves(state.mass_trees[0])


def restore_from_state_dict(
    target: State, state_dict: dict[str, Any], get_occupancy: Callable[[State], Array]
) -> State:
    """Restores a state, which may be vmapped or sharded, from `flax.serialization`'s dict.

    The saved trees may have another layout than the target's, so they are rebuilt.
    """
    target_trees = {str(index): nodes for index, nodes in enumerate(target.mass_trees)}
    state: State = records.restore_fields(target, state_dict | {"mass_trees": target_trees})
    vmap_shape, shard_count = get_vmap_shape(state), get_shard_count(state)

    def split_shards(x: Array) -> Array:
        length, *row_shape = x.shape[len(vmap_shape) :]
        return x.reshape(math.prod(vmap_shape) * shard_count, length // shard_count, *row_shape)

    @jax.jit
    def build_trees(state: State) -> list[Array]:
        shards = jax.tree.map(split_shards, state)
        trees = jax.vmap(lambda shard: rebuild_trees(shard, get_occupancy(shard)).mass_trees)(
            shards
        )
        return [nodes.reshape(*vmap_shape, -1) for nodes in trees]

    if not state.config.prioritized:
        return state
    # NumPy arrays, like the other leaves that Flax restores, follow the state to any device.
    trees = build_trees(state)
    return state.replace(mass_trees=tuple(trees if is_traced(state) else jax.device_get(trees)))
