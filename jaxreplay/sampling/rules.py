"""Draws steps: the rules that select them, and their probabilities and importance weights.

A `Rule` returns a `Selection`, and `compute_draws` turns its masses into the public `Draw`. Every
reader takes that `Draw` and the `Address` of its steps, from `draw_steps` or `resolve_index`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreplay import backend
from jaxreplay._utils import arguments, randomness
from jaxreplay._utils.arrays import expand_mask, make_column_indices, mask_tree
from jaxreplay._utils.records import Record
from jaxreplay.buffer import priorities, steps
from jaxreplay.buffer.search import split_position
from jaxreplay.buffer.state import MAX_CAPACITY, State, validate_single_buffer
from jaxreplay.buffer.steps import Address
from jaxreplay.inputs.dispatch import make_jit_decorator
from jaxreplay.sum_tree import Tree
from jaxreplay.types import AxisName, BatchSize, Draw, Index

RuleFunction = Callable[[State, Array, tuple[int, ...]], tuple[Index, Array]]

_SCAN_BLOCK_SIZE = 64
_TINY = np.finfo(np.float32).tiny


class Strata(NamedTuple):
    """Divides the total mass into `size` equal intervals, and assigns one to each row."""

    stratum: Array  # Has the batch's shape.
    size: Array | int


class Eligibility(NamedTuple):
    """The conditions under which a sampler can use a step.

    Attributes:
      newer_count: Minimum number of newer steps in its ring, as an int or `[E]`.
      older_count: Minimum number of older steps in its ring, likewise.
      predicate: A further condition. Evaluating it requires a scan of all slots.
    """

    newer_count: Any = 0
    older_count: Any = 0
    predicate: Callable[[State, Address], Array] | None = None

    def gather_envs(self, env: Array) -> Eligibility:
        """Returns the conditions for each environment index in `env`."""
        newer_count, older_count = (
            backend.take_in_bounds(x, env) if jnp.ndim(x) else x for x in self[:2]
        )
        return Eligibility(newer_count, older_count, self.predicate)

    def count_steps(self, ring_size: Array, age_limit: Any = MAX_CAPACITY) -> Array:
        """Counts the eligible steps with an age below `age_limit`, ignoring `predicate`."""
        stop = jnp.minimum(ring_size - self.older_count, age_limit)
        return jnp.maximum(stop - self.newer_count, 0)

    def is_satisfied(self, state: State, address: Address) -> Array:
        newer_count, older_count, predicate = self.gather_envs(address.env)
        age = address.age
        address = address.mask_address(
            (age >= newer_count) & (age < address.pointers.size - older_count)
        )
        return address.valid if predicate is None else address.valid & predicate(state, address)


class Selection(Record):
    """The steps that a rule selected. A row's probability is `mass / total_mass`.

    Attributes:
      address: One step per row.
      mass: Its mass, or 0 in an invalid row.
      total_mass: The total mass of the candidate steps.
      candidate_count: The number of candidate steps.
      min_mass: A lower bound on `mass` that normalises the weights, or `None` to normalise them
        over the batch.
      is_uniform: Whether every mass is 1.
    """

    address: Address
    mass: Array
    total_mass: Array
    candidate_count: Array
    min_mass: Any = None
    is_uniform: bool = dataclasses.field(default=False, metadata={"static": True})


class Rule(Record):
    """The base class of the draw rules."""

    def select_steps(
        self, state: State, key: Array, strata: Strata, eligibility: Eligibility | None
    ) -> Selection:
        """Selects one eligible step for each row of `strata`."""
        raise NotImplementedError


class Uniform(Rule):
    """The rule that draws stored steps uniformly, ignoring their priorities.

    Examples:
      >>> state = replay.update_priorities(state, replay.index_at(state, 0), 100.0)
      >>> print(replay.draw(state, key, 2, rule=replay.Uniform()).probability)
      [0.2 0.2]
    """

    def select_steps(
        self, state: State, key: Array, strata: Strata, eligibility: Eligibility | None
    ) -> Selection:
        return _select_uniformly(state, key, strata.stratum.shape, eligibility, MAX_CAPACITY)


class Recent(Rule):
    """The rule that draws uniformly from the newest steps of every environment.

    Attributes:
      steps: The number of steps per environment. A traced value is clipped to at least 1.

    Examples:
      >>> sorted(set(replay.sample(state, key, 50, rule=replay.Recent(2)).reward.tolist()))
      [4.0, 5.0]
    """

    steps: Any

    def select_steps(
        self, state: State, key: Array, strata: Strata, eligibility: Eligibility | None
    ) -> Selection:
        age_limit = jnp.clip(self.steps, 1, MAX_CAPACITY).astype(jnp.int32)
        return _select_uniformly(state, key, strata.stratum.shape, eligibility, age_limit)


class Prioritized(Rule):
    """The rule that draws steps in proportion to `priority**alpha`.

    It is the default of every sampler except `sample_episodes`. In a uniform buffer all priorities
    are 1.

    Examples:
      >>> drawn = replay.sample_episodes(state, key, 1, 3, rule=replay.Prioritized())
      >>> drawn.steps.reward.tolist()
      [[1.0, 2.0, 3.0]]
    """

    def select_steps(
        self, state: State, key: Array, strata: Strata, eligibility: Eligibility | None
    ) -> Selection:
        if not state.config.prioritized:
            return Uniform().select_steps(state, key, strata, eligibility)
        bits = randomness.generate_bits(key, "step", strata.stratum.shape)
        position = strata.stratum.astype(jnp.float32) + randomness.to_unit_interval(bits[0])
        position /= jnp.float32(strata.size)
        total_mass, min_mass = priorities.get_total_and_min_mass(state)
        get_mass = functools.partial(priorities.get_masses, state)
        if eligibility is None:
            slot, count = (
                priorities.find_slots(state, position, bits[1]),
                _count_stored_steps(state),
            )
            address = steps.locate_by_slot(state, slot)
        elif eligibility.predicate is None:
            counts = eligibility.count_steps(steps.get_pointers(state).size)
            ranges = steps.compute_slot_ranges(state, eligibility.newer_count, counts)
            slot, total_mass = priorities.find_slots_within(state, ranges, position, bits[1])
            count = counts.sum(dtype=jnp.int32)
            address = steps.locate_by_slot(state, slot).mask_address(count > 0)
        else:
            scanned = _select_by_scan(state, key, position, bits[1], eligibility, get_mass)
            return scanned.replace(min_mass=min_mass)
        return Selection(address, get_mass(address.slot), total_mass, count, min_mass)


class _UserDefined(Rule):
    """Wraps a function `(state, key, shape) -> (index, probability)`."""

    function: RuleFunction

    def select_steps(
        self, state: State, key: Array, strata: Strata, eligibility: Eligibility | None
    ) -> Selection:
        shape = strata.stratum.shape
        match self.function(state, key, shape):
            case (Index(shape=index_shape) as index, probability) if (
                index_shape == shape and jnp.shape(probability) in ((), shape)
            ):
                address = steps.locate_by_index(state, index).mask_address(probability > 0)
            case result:
                raise TypeError(
                    f"rule must return an Index of shape {shape} and each row's probability, but "
                    f"returned {jax.tree.map(jnp.shape, result)}. Create the index with "
                    "index_by_age."
                )
        if eligibility is not None:
            address = address.mask_address(eligibility.is_satisfied(state, address))
        mass = mask_tree(address.valid, jnp.asarray(probability, jnp.float32))
        count = _count_stored_steps(state)
        return Selection(address, mass, (count > 0).astype(jnp.float32), count)


_DEFAULT_RULE = Prioritized()


def validate_rule(rule: Rule | RuleFunction | None) -> Rule:
    """Validates a sampler's `rule`, and returns it as a pytree that `jit` accepts."""
    if rule is None:
        return _DEFAULT_RULE
    if isinstance(rule, Recent):
        count = arguments.validate_count("Recent's steps", rule.steps)
        return Recent(min(count, MAX_CAPACITY)) if type(count) is int else rule
    if isinstance(rule, Rule):
        return rule
    if isinstance(rule, type) or not callable(rule):
        raise TypeError(
            "rule must be jaxreplay.Uniform(), Recent(steps), Prioritized(), or a function "
            f"(state, key, shape) -> (index, probability), but got {rule!r}."
        )
    return _UserDefined(jax.tree_util.Partial(rule) if jax.tree_util.all_leaves([rule]) else rule)


class DrawOptions(Record):
    """The validated arguments that all samplers share."""

    rule: Rule
    beta: Any
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    axis_name: AxisName = dataclasses.field(metadata={"static": True})


def validate_draw_options(
    batch_size: BatchSize, rule: Rule | RuleFunction | None, beta: ArrayLike, axis_name: AxisName
) -> DrawOptions:
    beta, shape = (
        arguments.validate_range("beta", beta, 0),
        arguments.normalize_batch_shape(batch_size),
    )
    validate_batch_size(shape)
    return DrawOptions(rule=validate_rule(rule), beta=beta, shape=shape, axis_name=axis_name)


def validate_batch_size(shape: tuple[int, ...], length: int = 1) -> None:
    """Raises if a batch of `shape`, with `length` steps per row, exceeds 32-bit indexing."""
    if (row_count := math.prod(shape)) > randomness.MAX_STREAM_LENGTH:
        raise ValueError(
            f"batch_size requests {row_count:,} rows, but one call returns at most "
            f"{randomness.MAX_STREAM_LENGTH:,}. Pass a smaller batch_size."
        )
    if row_count * length >= 2**31:
        raise ValueError(
            f"A batch of {row_count:,} rows of length {length:,} has {row_count * length:,} steps, "
            f"but one call returns at most {2**31 - 1:,}. Reduce the batch size or the length."
        )


def draw(
    state: State,
    key: Array,
    batch_size: BatchSize,
    *,
    rule: Rule | RuleFunction | None = None,
    beta: ArrayLike = 0.4,
    axis_name: AxisName = None,
) -> Draw:
    """Draws steps or items without reading them. `sample` is `draw` followed by `get`.

    Args:
      state: A buffer.
      key: A PRNG key.
      batch_size: A number or a shape.
      rule: `Prioritized()` (the default), `Uniform()`, `Recent(steps)`, or a function from
        `(state, key, shape)` to an index and each row's probability.
      beta: The exponent of the importance weights. It may be traced.
      axis_name: The mesh axis of a sharded buffer. Each shard draws `batch_size` rows.

    Examples:
      >>> drawn = replay.draw(state, key, 5)
      >>> sorted(replay.get(state, drawn).reward.tolist()), drawn.weight.tolist()
      ([1.0, 2.0, 3.0, 4.0, 5.0], [1.0, 1.0, 1.0, 1.0, 1.0])
    """
    return _draw_without_reading(
        state, key, validate_draw_options(batch_size, rule, beta, axis_name)
    )


@make_jit_decorator()
@backend.with_read_barrier
def _draw_without_reading(state: State, key: Array, options: DrawOptions) -> Draw:
    validate_single_buffer(state)
    return draw_steps(state, randomness.fold_in_axis_index(key, options.axis_name), options)[1]


def draw_steps(
    state: State, key: Array, options: DrawOptions, eligibility: Eligibility | None = None
) -> tuple[Address, Draw]:
    """Draws from one buffer with a per-shard `key`. Strata are along the batch's last axis."""

    @backend.with_cpu_kernel
    def select_steps(state: State, key: Array, rule: Rule) -> Selection:
        strata = Strata(randomness.permute_last_axis(key, options.shape), options.shape[-1])
        return rule.select_steps(state, key, strata, eligibility)

    selected = select_steps(state, key, options.rule)
    return selected.address, compute_draws([selected], options.beta, options.axis_name)[0]


def resolve_index(state: State, index: Index | Draw) -> tuple[Address, Draw]:
    """Looks up the steps passed to a reader. The row of an evicted step becomes invalid.

    A `Draw` keeps its probabilities and weights. An `Index` gets weight 1, and its current
    probability under the default rule.
    """
    if isinstance(index, Draw):
        address = steps.locate_by_index(state, index.index)
        probability, weight = mask_tree(address.valid, (index.probability, index.weight))
        return address, Draw(address.index, probability, weight, address.valid)
    address, count = steps.locate_by_index(state, index), _count_stored_steps(state)
    if state.config.prioritized:
        total_mass, min_mass = priorities.get_total_and_min_mass(state)
        mass = priorities.get_masses(state, address.slot)
        selected = Selection(address, mass, total_mass, count, min_mass)
    else:
        selected = make_uniform_selection(address, count)
    return address, compute_draws([selected], None, None)[0]


def compute_draws(
    selections: Sequence[Selection], beta: Any, axis_name: AxisName, shares: Array | None = None
) -> list[Draw]:
    """Computes the probabilities and importance weights of selected steps, for every sampler.

    `weight = (size * probability) ** -beta`, divided by its maximum. `size` and `probability`
    refer to the row's source buffer, and their product is the row's relative probability.

    Args:
      selections: One per buffer of a mixture. A row is valid in at most one of them.
      beta: The exponent, or `None` for weights of 1 on a single shard.
      axis_name: The mesh axis of the shards. Every non-empty shard draws the same number of rows.
      shares: Each buffer's fraction of the rows, or `None` for a single buffer.
    """

    def sum_over_shards(x: Array) -> Array:
        return x if axis_name is None else lax.psum(x.astype(jnp.float32), axis_name)

    is_single = axis_name is None and shares is None
    relative_probabilities, lower_bounds = [], []
    for source, selected in enumerate(selections):
        share = 1 if shares is None else shares[source]
        # The relative probability per unit of mass, omitting factors common to all rows.
        scale = 1 if is_single else share / selected.total_mass
        if shares is not None:
            scale *= sum_over_shards(selected.candidate_count) / sum_over_shards(shares[source])
        scaled_mass = jnp.maximum(selected.mass * scale, _TINY)
        relative_probabilities.append(mask_tree(selected.mass > 0, scaled_mass))
        if selected.min_mass is not None:
            is_drawn = (selected.total_mass > 0) & (share > 0)
            lower_bounds.append(jnp.where(is_drawn, selected.min_mass * scale, np.inf))

    relative = sum(relative_probabilities[1:], relative_probabilities[0])
    shard_count: Any = 1
    if beta is None or (is_single and selections[0].is_uniform):
        weight = (relative > 0).astype(jnp.float32)
    else:
        # Only non-uniform selections determine whether weights are normalised over the batch.
        is_per_batch = [x.min_mass is None for x in selections if not x.is_uniform]
        if any(is_per_batch) or not is_per_batch:
            minimum = jnp.where(relative > 0, relative, np.inf).min(axis=-1)
        else:
            minimum = jnp.stack(lower_bounds).min()
        if axis_name is not None:
            has_steps = selections[0].total_mass > 0 if shares is None else (shares > 0).any()
            shard_count, minimum = _reduce_count_and_minimum(has_steps, minimum, axis_name)
        ratio = jnp.clip(expand_mask(minimum, relative) / relative, _TINY, 1)
        weight = ratio ** jnp.asarray(beta, jnp.float32)

    def make_draw(source: int, selected: Selection) -> Draw:
        share, address = 1 if shares is None else shares[source], selected.address
        probability = selected.mass / (selected.total_mass * shard_count) * share
        masked = mask_tree(selected.mass > 0, (probability, weight))
        return Draw(address.index, *masked, address.valid)

    return [make_draw(source, selected) for source, selected in enumerate(selections)]


def _reduce_count_and_minimum(
    flag: Array, value: Array, axis_name: AxisName
) -> tuple[Array, Array]:
    """Returns the number of shards with `flag` set and their minimum `value`, in one all-reduce."""
    local_row = jnp.concatenate([flag.astype(jnp.float32)[None], value.ravel()])
    is_local = lax.iota(jnp.int32, lax.axis_size(axis_name)) == lax.axis_index(axis_name)
    table = lax.psum(jnp.where(is_local[:, None], local_row[None], 0), axis_name)
    return table[:, 0].sum(), table[:, 1:].min(axis=0).reshape(value.shape)


def make_uniform_selection(address: Address, candidate_count: Array) -> Selection:
    """Returns the selection of steps drawn uniformly from `candidate_count` candidates."""
    mass, total_mass = address.valid.astype(jnp.float32), candidate_count.astype(jnp.float32)
    return Selection(address, mass, total_mass, candidate_count, min_mass=1.0, is_uniform=True)


def _count_stored_steps(state: State) -> Array:
    count: Array = steps.get_pointers(state).size.sum(dtype=jnp.int32)
    return count


def _select_uniformly(
    state: State,
    key: Array,
    shape: tuple[int, ...],
    eligibility: Eligibility | None,
    age_limit: Any,
) -> Selection:
    """Selects each row independently from the eligible steps with an age below `age_limit`."""
    eligibility, bits = eligibility or Eligibility(), randomness.generate_bits(key, "step", shape)
    if (predicate := eligibility.predicate) is not None:
        eligibility = eligibility._replace(
            predicate=lambda state, address: (address.age < age_limit) & predicate(state, address)
        )
        position = randomness.to_unit_interval(bits[0])
        scanned = _select_by_scan(state, key, position, bits[1], eligibility, lambda _: 1.0)
        return make_uniform_selection(scanned.address, scanned.candidate_count)

    counts = eligibility.count_steps(steps.get_pointers(state).size, age_limit)
    count = counts.sum(dtype=jnp.int32)
    env, rank = split_position(counts, randomness.to_bounded_integer(bits, count))
    ring, per_row = steps.get_pointers(state, env), eligibility.gather_envs(env)
    age = per_row.newer_count + per_row.count_steps(ring.size, age_limit) - 1 - rank
    return make_uniform_selection(
        steps.locate_in_ring(state, env, ring, age).mask_address(count > 0), count
    )


def _select_by_scan(
    state: State,
    key: Array,
    position: Array,
    noise: Array,
    eligibility: Eligibility,
    get_mass: Callable[[Array], Any],
) -> Selection:
    """Selects eligible steps in proportion to their mass, by scanning every slot once.

    No stored structure records which steps satisfy the predicate. This sums the eligible mass of
    each block of slots, finds a block in a tree of those sums, and then draws a slot within it.

    Args:
      state: A buffer.
      key: A PRNG key, for the draw within the block.
      position: Each row's fraction of the total eligible mass, in [0, 1].
      noise: Random uint32s, for `Tree.find_leaves`.
      eligibility: Which steps can be selected.
      get_mass: Maps slots to their masses.
    """
    capacity = state.config.capacity

    def compute_block_masses(block: Array) -> Array:
        slot = block[..., None] * _SCAN_BLOCK_SIZE + make_column_indices(
            (*block.shape, _SCAN_BLOCK_SIZE)
        )
        clipped = jnp.minimum(slot, capacity - 1)
        is_eligible = eligibility.is_satisfied(state, steps.locate_by_slot(state, clipped))
        return jnp.where((slot < capacity) & is_eligible, get_mass(clipped), jnp.float32(0))

    def reduce_block(block: Array) -> tuple[Array, Array]:
        masses = compute_block_masses(block)
        return masses.sum(), jnp.count_nonzero(masses).astype(jnp.int32)

    tree = Tree.from_layout(state.config.tree_layout, -(-capacity // _SCAN_BLOCK_SIZE))
    sums, counts = backend.map_in_batches(reduce_block, lax.iota(jnp.int32, tree.leaf_count))
    nodes = tree.build_nodes(sums)
    block = tree.find_leaves(nodes, position.ravel(), noise.ravel()).reshape(position.shape)

    masses = compute_block_masses(block)
    ends = jnp.cumsum(masses, axis=-1)
    starts = jnp.concatenate([jnp.zeros_like(ends[..., :1]), ends[..., :-1]], axis=-1)
    block_key = randomness.derive_key(key, "within block")
    offset = jax.random.uniform(block_key, position.shape, jnp.float32) * ends[..., -1]
    is_reached = (masses > 0) & (starts <= offset[..., None])
    column = jnp.where(is_reached, make_column_indices(masses.shape), 0).max(axis=-1)
    mass = jnp.take_along_axis(masses, column[..., None], axis=-1)[..., 0]
    address = steps.locate_by_slot(state, block * _SCAN_BLOCK_SIZE + column).mask_address(mass > 0)
    return Selection(address, mass, tree.get_root(nodes), counts.sum(dtype=jnp.int32))
