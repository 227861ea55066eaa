"""Temporal-difference targets and losses as functions of arrays, for any head."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreplay._utils import arguments
from jaxreplay._utils.records import Record
from jaxreplay.backend import materialize_on_cpu
from jaxreplay.dqn.heads import Categorical, Head, Output, Scalar, validate_atoms
from jaxreplay.dqn.inputs import copy_inputs, get_compute_dtype
from jaxreplay.types import PyTree


class LossInfo(Record):
    """Each row's loss and new priority, before any importance weight, and metrics to log.

    Attributes:
      loss: The head's loss.
      priority: The head's measure of error.
      mean_value: The mean value of the actions taken, over the valid rows.
      mean_target: The mean of their targets.
      grad_norm: The gradient's norm, before any clipping. `Agent.update` sets it.
      variables: The collections that training changed, such as `{"batch_stats": ...}`, or None.
        `Agent.update` stores them in its state.
    """

    loss: Array
    priority: Array
    mean_value: Array | None = None
    mean_target: Array | None = None
    grad_norm: Array | None = None
    variables: PyTree = None


class Munchausen(Record):
    """Munchausen targets, with the defaults of Vieillard et al. 2020. Each number may be traced.

    The reward gains `scale * max(temperature * log(policy(action)), clip)`, and the bootstrap is
    the policy's mean value plus `temperature` times its entropy. The policy is the softmax of the
    values divided by `temperature`.

    Examples:
      >>> Munchausen(temperature=0.01).scale
      0.9
    """

    temperature: ArrayLike = 0.03
    scale: ArrayLike = 0.9
    clip: ArrayLike = -1.0


def compute_row_losses(
    head: Head,
    online: Output,
    step: tuple[Array, Array, Array],
    target: Output,
    selector: Array,
    is_valid: Array | None = None,
    munchausen: tuple[Munchausen, Array] | None = None,
) -> LossInfo:
    """Returns the head's loss against the target, which gets no gradient.

    Args:
      head: The head that interprets the outputs.
      online: The online network's output at the observation.
      step: The action, reward and discount.
      target: The target network's output at the next observation.
      selector: The values at the next observation that select the next action.
      is_valid: `[B]` the rows to include in the logged means. By default all.
      munchausen: The options, and the target network's values at the observation.
    """
    assert online.outputs is not None and target.outputs is not None
    action, reward, discount = step
    _validate_step(online.q_values.shape[:-1], action=action, reward=reward, discount=discount)
    dtype = get_compute_dtype(online.outputs, target.outputs, reward, discount)
    row_count, size = len(action), head.size

    def merge_branches(x: Array, *inner: int) -> Array:
        """Merges the batch and branch axes: `[B * D, A, ...]`."""
        return jnp.asarray(x, dtype).reshape(action.size, -1, *inner)

    def split_branches(x: Array) -> Array:
        """Splits the leading axis again: `[B, D, ...]`."""
        return x.reshape(row_count, -1, *x.shape[1:])

    action, selector, next_outputs = (
        action.ravel(),
        merge_branches(selector),
        merge_branches(target.outputs, size),
    )
    reward, discount = reward.astype(dtype), discount.astype(dtype)
    # The best value is `-inf` if no action is legal, and NaN if any value is.
    best_value = split_branches(selector.max(axis=-1))
    is_terminal = ((discount == 0) | jnp.isneginf(best_value).any(axis=1))[:, None]
    # `argmax` would hide a NaN by selecting an action whose target value is finite.
    discount = jnp.where(jnp.isnan(best_value).any(axis=1), jnp.nan, discount)[:, None]
    if munchausen is None:
        returns, probs = head.distribution(
            _select_action(next_outputs, jnp.argmax(selector, axis=-1))
        )
    else:
        options, target_at_obs = munchausen
        returns, probs = _compute_soft_bootstrap(head, next_outputs, selector, options)
        reward += split_branches(
            _compute_munchausen_bonus(merge_branches(target_at_obs), action, options)
        ).mean(axis=1)
    # All branches learn one target, the mean of their bootstraps (Tavakoli et al. 2018).
    returns, probs = (split_branches(x).mean(axis=1) for x in (returns, probs))
    # A terminal row must not depend on `next_obs`, which may be NaN. All of its returns equal the
    # reward, so any probabilities give the same loss.
    returns = reward[:, None] + jnp.where(is_terminal, 0, discount * returns)
    probs = jnp.where(is_terminal, 1 / probs.shape[-1], probs)
    returns, probs = lax.stop_gradient((returns, probs))

    value = lax.stop_gradient(_select_action(merge_branches(online.q_values), action))
    is_legal = ~jnp.isneginf(value)
    taken = jnp.where(
        is_legal[:, None], _select_action(merge_branches(online.outputs, size), action), 0
    )
    results = head.loss(
        taken, *(jnp.repeat(x, len(action) // row_count, 0) for x in (returns, probs))
    )
    loss, priority = (split_branches(jnp.where(is_legal, x, 0)).mean(axis=1) for x in results)

    is_valid = split_branches(is_legal).all(axis=1) & (True if is_valid is None else is_valid)
    mean_value, mean_target = (
        jnp.sum(jnp.where(is_valid, x, 0)) / jnp.maximum(is_valid.sum(), 1).astype(dtype)
        for x in (split_branches(value).mean(axis=1), jnp.sum(returns * probs, axis=-1))
    )
    return LossInfo(loss, lax.stop_gradient(priority), mean_value, mean_target)


@copy_inputs
def q_loss(
    q_values: Array,
    action: Array,
    reward: Array,
    discount: Array,
    next_q_values: Array,
    selector: Array,
) -> LossInfo:
    """Returns the Huber loss of `q_values[action]` against its target, which gets no gradient.

    Args:
      q_values: `[B, A]` online values. A row whose action is illegal (`-inf`) has no loss.
      action: `[B]` the actions taken.
      reward: `[B]`.
      discount: `[B]` the factor on the bootstrap value.
      next_q_values: `[B, A]` the target network's values of the next observation.
      selector: `[B, A]` values whose argmax selects the next action: the online network's for
        double Q-learning, else `next_q_values`. Where all are `-inf`, the bootstrap is 0.

    Examples:
      >>> online, target = jnp.array([[1.0, 2.0]]), jnp.array([[10.0, 3.0]])
      >>> action, reward, discount = jnp.array([0]), jnp.array([0.0]), jnp.array([0.5])
      >>> q_loss(jnp.zeros((1, 2)), action, reward, discount, target, online).priority.tolist()
      [1.5]
    """
    online, target = (Output(x, outputs=x[..., None]) for x in (q_values, next_q_values))
    return compute_row_losses(Scalar(), online, (action, reward, discount), target, selector)


@copy_inputs
def categorical_loss(
    atoms: Array,
    logits: Array,
    action: Array,
    reward: Array,
    discount: Array,
    next_logits: Array,
    selector: Array,
) -> LossInfo:
    """Returns C51's cross-entropy of `logits[action]` to the projected target.

    It takes `atoms` `[Z]`, and `logits` and `next_logits` `[B, A, Z]` instead of values. The other
    arguments are those of `q_loss`.

    Examples:
      >>> atoms, logits = jnp.array([0.0, 1.0]), jnp.zeros((1, 3, 2))
      >>> action, reward, discount = jnp.array([0]), jnp.array([1.0]), jnp.array([0.0])
      >>> selector = jnp.zeros((1, 3))
      >>> info = categorical_loss(atoms, logits, action, reward, discount, logits, selector)
      >>> round(info.loss.item(), 3)  # log(2)
      0.693
    """
    validate_atoms(atoms, jnp.shape(logits))
    head = Categorical(len(atoms), atoms[0], atoms[-1])
    online, target = (
        head.read(jnp.asarray(x, get_compute_dtype(x))) for x in (logits, next_logits)
    )
    return compute_row_losses(head, online, (action, reward, discount), target, selector)


def _compute_log_policy(q_values: Array, options: Munchausen) -> Array:
    """Returns `temperature * log(policy)`: `-inf` for illegal actions, and 0 if all of them are."""
    temperature = jnp.asarray(
        arguments.validate_range("temperature", options.temperature, 1e-12), q_values.dtype
    )
    q_values = jnp.where(jnp.isneginf(q_values).all(axis=-1, keepdims=True), 0, q_values)
    return temperature * jax.nn.log_softmax(q_values / temperature)


def _compute_soft_bootstrap(
    head: Head, outputs: Array, selector: Array, options: Munchausen
) -> tuple[Array, Array]:
    """Returns the policy's mean returns, plus its entropy bonus, and mean probs, each `[B, K]`."""
    log_policy = _compute_log_policy(selector, options)
    policy = jnp.exp(log_policy / jnp.asarray(options.temperature, selector.dtype))

    def average_over_actions(x: Array) -> Array:
        is_illegal = jnp.isneginf(log_policy)[..., None]
        return jnp.sum(jnp.where(is_illegal, 0, policy[..., None] * x), axis=1)

    returns, probs = head.distribution(outputs)
    return average_over_actions(returns - log_policy[..., None]), average_over_actions(probs)


def _compute_munchausen_bonus(q_values: Array, action: Array, options: Munchausen) -> Array:
    """Returns the reward bonus: the action's scaled and clipped log-policy."""
    scale = jnp.asarray(arguments.validate_range("scale", options.scale, 0, 1), q_values.dtype)
    clip = jnp.asarray(arguments.validate_range("clip", options.clip, -1e30, 0), q_values.dtype)
    return scale * jnp.maximum(_select_action(_compute_log_policy(q_values, options), action), clip)


def _select_action(x: Array, action: Array) -> Array:
    """Returns `x[b, action[b]]`, and NaN for an action out of range."""
    x = materialize_on_cpu(jnp.moveaxis(x, 0, -1))  # The batch axis goes last, as in `heads`.
    action = jnp.asarray(action, int).reshape((1,) * (x.ndim - 1) + (-1,))
    # A masked sum, because a gather's gradient is a scatter.
    selected = jnp.where(lax.broadcasted_iota(action.dtype, x.shape, 0) == action, x, 0).sum(axis=0)
    return (selected * jnp.where((action[0] >= 0) & (action[0] < len(x)), 1, jnp.nan)).T


def _validate_step(shape: tuple[int, ...], **arrays: Array) -> None:
    for name, value in arrays.items():
        if jnp.shape(value) != (expected := shape if name == "action" else shape[:1]):
            hint = {
                "reward": "A DQN learns from one scalar: reduce a vector reward first, as in "
                "batch.replace(reward=batch.reward @ weights).",
                "action": "For multi-discrete actions, pass one size per branch in num_actions.",
            }.get(name, "Pass one scalar for each row.")
            raise ValueError(f"{name} has shape {jnp.shape(value)}, but must be {expected}. {hint}")
    if not jnp.issubdtype(arrays["action"].dtype, jnp.integer):
        raise TypeError(
            f"action is {arrays['action'].dtype}, but a DQN's actions are integers. Initialize the "
            "buffer from an example with an integer action."
        )
