"""Samples one batch from several buffers in given proportions, and updates their priorities."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreplay import backend
from jaxreplay._utils import arguments, randomness
from jaxreplay._utils.arrays import expand_mask, mask_tree, select_tree
from jaxreplay._utils.records import Record
from jaxreplay.buffer.state import (
    State,
    get_layout_leaf,
    validate_not_donated,
    validate_single_buffer,
)
from jaxreplay.buffer.steps import Address
from jaxreplay.inputs.dispatch import make_jit_decorator
from jaxreplay.sampling import rules, sequences, transitions
from jaxreplay.sampling.rules import DrawOptions, Rule, RuleFunction, Selection, Strata
from jaxreplay.sampling.sequences import SequenceOptions
from jaxreplay.sampling.transitions import NStep, WindowOptions
from jaxreplay.types import AxisName, BatchSize, Draw, Index
from jaxreplay.writing.updates import update_priorities


class MixtureIndex(Record):
    """The index of a mixed batch.

    Attributes:
      source: The position in `states` of each row's buffer.
      within: The row's index in that buffer.
    """

    source: Array
    within: Index

    def of(self, source: int) -> Index:
        """Returns an index into buffer `source`, in which the rows of other buffers are invalid."""
        return _mask_other_sources(self, source)


@make_jit_decorator()
def _mask_other_sources(index: MixtureIndex, source: int) -> Index:
    return mask_tree(index.source == source, index.within)


def sample_mixture(
    states: Sequence[State],
    key: Array,
    batch_size: BatchSize,
    shares: Sequence[ArrayLike] | ArrayLike,
    *,
    rule: Rule | RuleFunction | None = None,
    n_step: NStep = 1,
    gamma: ArrayLike = 0.99,
    beta: ArrayLike = 0.4,
    max_n_step: int | None = None,
    length: int | None = None,
    burn_in: int = 0,
    cross_episodes: bool = False,
    full: bool = False,
    axis_name: AxisName = None,
) -> Any:
    """Draws one batch from several buffers with the same transition structure.

    A buffer's row count is its share of the batch, randomly rounded up or down, and the rows are
    in random order. The share of an empty buffer is redistributed. `probability` includes the
    share. `weight` corrects for the prioritisation within each buffer, but not for the shares. It
    is normalised over the buffers if all prioritised ones have `weight_norm="buffer"`, and
    otherwise over the batch. `index` is a `MixtureIndex`, for `update_mixture`.

    Args:
      states: The buffers, in a tuple or list. Their capacities and options may differ.
      key: A PRNG key.
      batch_size: A number or a shape.
      shares: A non-negative number for each buffer; they need not sum to 1, and may be traced.
        If only empty buffers have a share, the others get equal shares.
      rule: As in `sample`. It applies to each buffer.
      n_step: As in `sample`.
      gamma: As in `sample`.
      beta: As in `sample`.
      max_n_step: As in `sample`.
      length: If given, the result is `Sequences` of this length, not a `Batch`.
      burn_in: As in `sample_sequences`.
      cross_episodes: As in `sample_sequences`.
      full: As in `sample_sequences`. A buffer with no complete sequence counts as empty.
      axis_name: As in `sample`.

    Examples:
      >>> demos = replay.add(replay.init(example, 10, prioritized=False), steps)
      >>> batch = replay.sample_mixture((demos, state), key, 8, (0.25, 0.75))
      >>> sorted(batch.index.source.tolist())
      [0, 0, 1, 1, 1, 1, 1, 1]
    """
    _validate_states(states)
    share_list = _validate_shares(shares, len(states))
    window_options = transitions.validate_window_options(n_step, max_n_step, gamma)
    if length is None:
        sequence_options, has_conflict = None, burn_in or cross_episodes or full
    else:
        sequence_options = sequences.validate_sequence_options(
            length, burn_in, cross_episodes, full
        )
        has_conflict = window_options.max_n_step > 1
    if has_conflict:
        raise ValueError(
            "n_step is for transitions, and burn_in, cross_episodes and full are for sequences. "
            "Pass length to sample sequences, and omit the arguments that do not apply."
        )
    draw_options = rules.validate_draw_options(batch_size, rule, beta, axis_name)
    return _sample_mixture(
        tuple(states), key, share_list, draw_options, window_options, sequence_options
    )


def _validate_states(states: Sequence[State]) -> None:
    if not isinstance(states, tuple | list) or not states:
        raise TypeError(
            f"states must be a tuple or list of buffers, but got {type(states).__name__}."
        )


def _validate_shares(shares: Any, buffer_count: int) -> list[Any]:
    if not hasattr(shares, "__len__") or len(shares) != buffer_count:
        raise ValueError(
            f"shares must have one number for each of {buffer_count} buffers, but got {shares}."
        )
    share_list = [arguments.validate_range("shares", share, 0) for share in shares]
    if not any(isinstance(share, jax.core.Tracer) or share for share in share_list):
        raise ValueError(f"shares must not all be 0, but got {shares}.")
    return share_list


@make_jit_decorator(5)
def _sample_mixture(
    states: tuple[State, ...],
    key: Array,
    shares: list[Any],
    draw_options: DrawOptions,
    window_options: WindowOptions,
    sequence_options: SequenceOptions | None,
) -> Any:
    for source, state in enumerate(states):
        validate_single_buffer(state, None if sequence_options else "steps")
        config, first = state.config, states[0].config
        if (config.example, config.frame_stack) != (first.example, first.frame_stack):
            raise ValueError(
                f"Buffers 0 and {source} store different transitions, so they cannot be mixed: "
                f"{first} and {config}. Create them with the same example and frame_stack."
            )

    def read_source(source: int, state: State, address: Address, draw: Draw) -> Any:
        if sequence_options is None:
            rows: Any = transitions.read_batch(state, address, draw, window_options, key)
        else:
            rows = sequences.read_sequences(state, address, draw, sequence_options)

        def add_source(node: Any) -> Any:
            if not isinstance(node, Index):
                return node
            sources = jnp.full(node.shape, source, jnp.int32)
            return MixtureIndex(mask_tree(expand_mask(rows.valid, node.ring), sources), node)

        return jax.tree.map(add_source, rows, is_leaf=lambda node: isinstance(node, Index))

    @backend.with_read_barrier
    def draw_and_read(states: tuple[State, ...]) -> Any:
        selections, fractions = _select_by_share(
            states, key, jnp.array(shares, jnp.float32), draw_options, sequence_options
        )
        draws = rules.compute_draws(
            selections, draw_options.beta, draw_options.axis_name, fractions
        )
        batches = (
            read_source(source, state, selections[source].address, draws[source])
            for source, state in enumerate(states)
        )
        return functools.reduce(lambda rows, other: select_tree(rows.valid, rows, other), batches)

    key = randomness.fold_in_axis_index(key, draw_options.axis_name)
    return draw_and_read(states)


def _select_by_share(
    states: tuple[State, ...],
    key: Array,
    shares: Array,
    draw_options: DrawOptions,
    sequence_options: SequenceOptions | None,
) -> tuple[list[Selection], Array]:
    """Assigns each buffer a contiguous range of the batch's strata, and selects steps for them.

    Returns:
      A selection per buffer, valid only in its rows, and the shares normalised over the non-empty
      buffers.
    """

    def select_steps(state: State, strata: Strata) -> Selection:
        eligibility = None
        if sequence_options is not None:
            eligibility = sequences.get_eligibility(state, sequence_options)
        selected = draw_options.rule.select_steps(state, key, strata, eligibility)
        is_assigned = (strata.stratum >= 0) & (strata.stratum < strata.size)
        return selected.replace(
            address=selected.address.mask_address(is_assigned),
            mass=mask_tree(is_assigned, selected.mass),
        )

    *batch_axes, row_count = draw_options.shape
    stratum = randomness.permute_last_axis(key, draw_options.shape)
    # Only `total_mass` of these selections is used, so XLA eliminates the rest.
    has_steps = jnp.stack(
        [select_steps(state, Strata(stratum, row_count)).total_mass > 0 for state in states]
    )
    shares = jnp.where(has_steps, jnp.maximum(shares, 0), 0)
    shares = jnp.where(shares.sum() > 0, shares, has_steps)
    shares = mask_tree(shares > 0, shares / shares.sum())

    # Rounding all range boundaries with one uniform offset makes each row count unbiased.
    offset = jax.random.uniform(randomness.derive_key(key, "share"), (*batch_axes, 1), jnp.float32)
    selections, start = [], jnp.zeros_like(offset, jnp.int32)
    for source, state in enumerate(states):
        stop = jnp.minimum(shares[: source + 1].sum() * row_count + offset, row_count)
        stop = jnp.where(shares[source + 1 :].sum() > 0, stop.astype(jnp.int32), row_count)
        stop = jnp.where(shares[source] > 0, stop, start)
        selections.append(select_steps(state, Strata(stratum - start, stop - start)))
        start = stop
    return selections, shares


def update_mixture(
    states: Sequence[State],
    index: MixtureIndex,
    priority: ArrayLike,
    *,
    donate: bool = False,
    axis_name: AxisName = None,
) -> tuple[State, ...]:
    """Applies `update_priorities` to each buffer, with the rows that were drawn from it.

    Examples:
      >>> states = (state, replay.add(replay.init(example, 10), steps))
      >>> batch = replay.sample_mixture(states, key, 2, (1, 1))
      >>> states = replay.update_mixture(states, batch.index, 3.0 + batch.index.source)
      >>> [float(replay.priorities(state).max()) for state in states]
      [3.0, 4.0]
    """
    if not isinstance(index, MixtureIndex):
        raise TypeError(
            f"index must be a MixtureIndex from sample_mixture, but got {type(index).__name__}. "
            "For one buffer, use update_priorities."
        )
    _validate_states(states)
    for state in states:  # Validate all buffers before donating any.
        validate_single_buffer(state)
        validate_not_donated(state)
    if donate and len({id(get_layout_leaf(state)) for state in states}) < len(states):
        raise ValueError("states contains one buffer twice, so it cannot be donated. Pass it once.")
    return tuple(
        update_priorities(state, index.of(source), priority, donate=donate, axis_name=axis_name)
        for source, state in enumerate(states)
    )
