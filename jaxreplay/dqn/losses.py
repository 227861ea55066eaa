"""The loss of a network on a sampled batch, or on sequences (R2D2, Kapturowski et al. 2019)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreplay._utils import arguments
from jaxreplay._utils.arrays import make_column_indices, select_tree
from jaxreplay._utils.returns import compute_n_step_return
from jaxreplay.dqn.heads import Output
from jaxreplay.dqn.inputs import copy_inputs
from jaxreplay.dqn.q_network import QNetwork, Rngs, apply_method, as_network
from jaxreplay.dqn.td import LossInfo, Munchausen, compute_row_losses
from jaxreplay.dqn.updates import downcast_like
from jaxreplay.types import Batch, PyTree, Sequences


@copy_inputs
def loss(
    net: Any,
    params: PyTree,
    target_params: PyTree,
    batch: Batch,
    key: Array | None = None,
    *,
    munchausen: Munchausen | None = None,
) -> tuple[Array, LossInfo]:
    """Returns `mean(batch.weight * info.loss)`, and each row's loss and priority, `[B]`.

    Args:
      net: A `DQN`, a `Network`, or a module that a `Network` can wrap. Only the online values
        are computed in training mode.
      params: Its online variables.
      target_params: Its target variables, which get no gradient.
      batch: From `sample`.
      key: Required if the network is noisy or has dropout.
      munchausen: Enables Munchausen targets.

    Examples:
      >>> import jaxreplay as replay
      >>> from jaxreplay.dqn import DQN, MLP
      >>> step = replay.Transition(jnp.zeros(3), 0, 1.0, jnp.ones(3), False, False)
      >>> batch = replay.sample(replay.add(replay.init(step, 8), step), jax.random.key(0), 4)
      >>> net = DQN(2, MLP((8,)))
      >>> params = net.init(jax.random.key(1), batch.obs)
      >>> value, info = loss(net, params, params, batch)
      >>> value.shape, info.priority.shape
      ((), (4,))
    """
    net = as_network(net)
    if net.recurrent:
        raise ValueError(
            "A recurrent network learns from sequences: use sample_sequences and dqn.sequence_loss."
        )
    if jnp.ndim(batch.weight) != 1:
        raise ValueError(
            f"dqn.loss takes one batch, with axis [B], but this one has {jnp.shape(batch.weight)}. "
            "Scan or vmap over the leading axes."
        )
    online_rngs, target_rngs, selector_rngs = _split_rngs(net, key)
    target_params = downcast_like(target_params, params)

    def apply_without_gradient(variables: PyTree, obs: PyTree, rngs: Rngs) -> Output:
        return apply_method(net, lax.stop_gradient(variables), "__call__", obs, rngs=rngs)[0]

    online, updated = apply_method(net, params, "__call__", batch.obs, rngs=online_rngs, train=True)
    if munchausen:
        # One pass over both observations launches fewer kernels than two passes.
        row_count = len(batch.weight)
        both_obs = jax.tree.map(lambda *x: jnp.concatenate(x), batch.next_obs, batch.obs)
        output = apply_without_gradient(target_params, both_obs, target_rngs).replace(atoms=None)
        target = jax.tree.map(lambda x: x[:row_count], output)
        target_at_obs = jax.tree.map(lambda x: x[row_count:], output)
    else:
        target = apply_without_gradient(target_params, batch.next_obs, target_rngs)
    # In one batch with `obs`, the rows of `next_obs` would go through the backward pass too.
    selector = (
        apply_without_gradient(params, batch.next_obs, selector_rngs) if net.double_q else target
    )
    info = compute_row_losses(
        net.resolved_head,
        online,
        (batch.action, batch.reward, batch.discount),
        target,
        selector.q_values,
        batch.valid,
        (munchausen, target_at_obs.q_values) if munchausen else None,
    )
    value = jnp.mean(batch.weight.astype(info.loss.dtype) * info.loss)
    return value, info.replace(variables=updated or None)


def _split_rngs(net: QNetwork, key: Array | None) -> tuple[Rngs, Rngs, Rngs]:
    """Returns independent rngs for the online values, the target's, and action selection."""
    if key is None:
        if net.noisy:
            raise ValueError("This network is noisy, so its loss requires a key: pass key=.")
        return {}, {}, {}
    *keys, dropout = jax.random.split(key, 4)
    online, target, selector = ({"noise": noise} if net.noisy else {} for noise in keys)
    return online | {"dropout": dropout}, target, selector


@copy_inputs
def sequence_loss(
    net: Any,
    params: PyTree,
    target_params: PyTree,
    sequences: Sequences,
    key: Array | None = None,
    *,
    carry: PyTree = None,
    n_step: ArrayLike = 1,
    gamma: ArrayLike = 0.99,
    munchausen: Munchausen | None = None,
) -> tuple[Array, LossInfo]:
    """Returns the weighted mean of each sequence's mean loss, and `[B, L]` losses and priorities.

    Both networks run through the burn-in, which gets no gradient, and reset at `is_first`.
    Losses and priorities are 0 outside `loss_mask`. A window ends early with its episode or its
    sequence, and bootstraps from its last step's `next_obs`.

    Args:
      net: A `DQN` with a `Recurrent` encoder, or a user-defined recurrent network.
      params: Its online parameters.
      target_params: Its target parameters, which get no gradient.
      sequences: From `sample_sequences`.
      key: Required if the network is noisy or has dropout.
      carry: `[B, L, F]` the carry stored before each step's action; the one at each sequence's
        `start` is used. None starts from the initial carry.
      n_step: The length of the return's window; may be traced.
      gamma: Discount per step; may be traced.
      munchausen: Enables Munchausen targets.

    Examples:
      >>> import jaxreplay as replay
      >>> from jaxreplay.dqn import DQN, Recurrent
      >>> step = replay.Transition(jnp.zeros(3), 0, 1.0, jnp.zeros(3), False, False)
      >>> state = replay.add(replay.init(step, 8), step)
      >>> sequences = replay.sample_sequences(state, jax.random.key(0), 4, length=3, burn_in=2)
      >>> net = DQN(2, Recurrent())
      >>> params = net.init(jax.random.key(1), jnp.zeros((1, 3)))
      >>> sequence_loss(net, params, params, sequences, n_step=2)[1].priority.shape
      (4, 5)
    """
    net = as_network(net)
    if not net.recurrent:
        raise ValueError(
            "sequence_loss needs a dqn.Recurrent encoder, or a network with initial_carry. For "
            "others, use dqn.loss."
        )
    arguments.validate_count("n_step", n_step)
    arguments.validate_fractions("gamma", gamma)
    steps, shape = sequences.steps, sequences.mask.shape
    if len(shape) != 2 or steps.reward.shape != shape:
        raise ValueError(
            f"sequence_loss takes one batch [B, L] of scalar rewards, but the mask has shape "
            f"{shape} and the reward {steps.reward.shape}. Reduce a vector reward first."
        )
    start_carry = _get_start_carry(net, sequences, carry)
    online_rngs, target_rngs, selector_rngs = _split_rngs(net, key)
    target_params = lax.stop_gradient(downcast_like(target_params, params))
    online, carries, updated = _unroll_network(
        net, params, sequences, start_carry, online_rngs, train=True
    )
    target_at_obs, target_carries, _ = _unroll_network(
        net, target_params, sequences, start_carry, target_rngs
    )
    reward, discount, last = _compute_windows(sequences, n_step, gamma)
    bootstrap_rows = (last + shape[1] * jnp.arange(shape[0], dtype=last.dtype)[:, None]).ravel()

    def evaluate_bootstrap(variables: PyTree, carries: PyTree, rngs: Rngs) -> Output:
        """Returns the outputs at the `next_obs` of each window's last step."""
        # `next_obs` is not the following position's `obs` at the end of an episode or a sequence.
        variables, carries = lax.stop_gradient((variables, carries))
        output, _ = apply_method(
            net, variables, "__call__", _merge_batch_and_time(steps.next_obs), carries, rngs=rngs
        )
        return jax.tree.map(lambda x: x[bootstrap_rows], output.replace(atoms=None))

    target = evaluate_bootstrap(target_params, target_carries, target_rngs)
    selector = evaluate_bootstrap(params, carries, selector_rngs) if net.double_q else target
    info = compute_row_losses(
        net.resolved_head,
        online,
        _merge_batch_and_time((steps.action, reward, discount)),
        target,
        selector.q_values,
        sequences.loss_mask.ravel(),
        (munchausen, target_at_obs.q_values) if munchausen else None,
    )
    losses, priority = (
        jnp.where(sequences.loss_mask, x.reshape(shape), 0) for x in (info.loss, info.priority)
    )
    counts = jnp.maximum(sequences.loss_mask.sum(axis=1), 1).astype(losses.dtype)
    value = jnp.mean(sequences.weight.astype(losses.dtype) * losses.sum(axis=1) / counts)
    return value, info.replace(loss=losses, priority=priority, variables=updated or None)


def _get_start_carry(net: QNetwork, sequences: Sequences, stored: PyTree) -> PyTree:
    batch_size, length = sequences.mask.shape
    initial = net.initial_carry(batch_size)
    if stored is None:
        return _mark_varying(sequences, initial)
    expected = jax.tree.map(lambda x: (batch_size, length, *x.shape[1:]), initial)
    if (actual := jax.tree.map(jnp.shape, stored)) != expected:
        raise ValueError(
            f"carry has shape {actual}, but must be {expected}: the carry stored with every step, "
            "such as sequences.steps.extras."
        )
    return jax.tree.map(
        lambda x, reference: jnp.asarray(x, reference.dtype)[
            jnp.arange(batch_size), sequences.start
        ],
        stored,
        initial,
    )


def _mark_varying(sequences: Sequences, tree: PyTree) -> PyTree:
    """Marks `tree` as varying by shard, as a scan's carry must be inside `shard_map`."""
    return select_tree(sequences.mask[0, 0], tree, tree)


def _unroll_network(
    net: QNetwork,
    params: PyTree,
    sequences: Sequences,
    carry: PyTree,
    rngs: Rngs,
    train: bool = False,
) -> tuple[Output, PyTree, PyTree]:
    """Returns the outputs and the carries, `[B * L]`, and the collections that were updated."""
    obs, (batch_size, length) = _merge_batch_and_time(sequences.steps.obs), sequences.mask.shape
    if train and len(params) > 1:
        # Padding would bias batch statistics towards zero, so the first valid step replaces it.
        first = jax.tree.map(
            lambda x: x[jnp.arange(batch_size), sequences.start], sequences.steps.obs
        )
        replacement = jax.tree.map(lambda x: jnp.repeat(x, length, axis=0), first)
        obs = select_tree(sequences.mask.ravel(), obs, replacement)

    def advance_step(scan_state: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        (carry, updated), (time, x, is_first, mask, loss_mask) = scan_state, inputs
        step_rngs = {name: jax.random.fold_in(key, time) for name, key in rngs.items()}
        (features, new), updated = apply_method(
            net, {**params, **updated}, "advance", x, carry, is_first, rngs=step_rngs, train=train
        )
        # Padding preserves the carry, and the burn-in advances it without a gradient.
        carry = select_tree(loss_mask, new, lax.stop_gradient(select_tree(mask, new, carry)))
        return (carry, updated), (features, carry)

    x, updated = apply_method(net, params, "encode", obs, rngs=rngs, train=train)
    x = jax.tree.map(lambda x: x.reshape(batch_size, length, *x.shape[1:]), x)
    inputs = _swap_batch_and_time((x, sequences.is_first, sequences.mask, sequences.loss_mask))
    (_, updated), results = lax.scan(
        advance_step, (carry, _mark_varying(sequences, updated)), (jnp.arange(length), *inputs)
    )
    features, carries = _merge_batch_and_time(_swap_batch_and_time(results))
    return apply_method(net, params, "from_features", features, obs, rngs=rngs)[0], carries, updated


def _compute_windows(
    sequences: Sequences, n_step: ArrayLike, gamma: ArrayLike
) -> tuple[Array, Array, Array]:
    """Returns the reward, discount and last position, each `[B, L]`, of every position's window."""
    steps, length = sequences.steps, sequences.mask.shape[1]
    max_n_step = (
        length
        if isinstance(n_step, jax.core.Tracer)
        else min(arguments.validate_integer("n_step", n_step), length)
    )
    has_next = jnp.pad(sequences.mask[:, 1:], ((0, 0), (0, 1)))
    stops = (~has_next | steps.terminated | steps.truncated).astype(jnp.int32)
    # Two positions are in one window if there is no stop between them. The last position is a stop.
    stops_before = jnp.cumsum(stops, axis=1) - stops
    start, offset = np.indices((length, max_n_step), np.int32)
    positions = np.minimum(start + offset, length - 1)
    in_window = stops_before[:, positions] == stops_before[..., None]
    in_window &= ((start + offset < length) & (offset < jnp.maximum(jnp.int32(n_step), 1)))[None]
    reward, count, discount = compute_n_step_return(steps.reward[:, positions], in_window, gamma)
    last = make_column_indices(count.shape) + count - 1
    return reward, jnp.where(jnp.take_along_axis(steps.terminated, last, 1), 0, discount), last


def _merge_batch_and_time(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)


def _swap_batch_and_time(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)
