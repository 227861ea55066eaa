"""The agent: a network, its optimizer and its schedules, as pure functions of one state."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreplay import backend
from jaxreplay._utils import arguments
from jaxreplay._utils.arrays import select_tree
from jaxreplay._utils.records import Record
from jaxreplay.dqn.bridge import as_linen
from jaxreplay.dqn.inputs import copy_inputs, get_compute_dtype
from jaxreplay.dqn.losses import loss, sequence_loss
from jaxreplay.dqn.policy import Policy, epsilon_greedy
from jaxreplay.dqn.q_network import as_network
from jaxreplay.dqn.schedules import Schedule, as_schedule
from jaxreplay.dqn.td import LossInfo
from jaxreplay.dqn.updates import (
    apply_optimizer,
    downcast_like,
    get_evaluation_params,
    init_optimizer,
    init_target,
    upcast_target,
    upcast_to_float32,
    update_target,
)
from jaxreplay.inputs.casting import copy_numpy_inputs
from jaxreplay.types import Batch, PyTree, Sequences

_MAX_COUNT = 2**31 - 1

type _LocalLoss = Callable[[PyTree], tuple[Array, LossInfo]]


class AgentState(Record):
    """The state of an `Agent`. The counters are int32, and saturate instead of overflowing.

    Attributes:
      params: The online network's variables.
      target_params: The target network's variables.
      opt_state: The optimizer's state, for `params["params"]`.
      carry: `[E, F]` a recurrent network's carry for its next action; otherwise None.
      steps: The number of observations passed to `act`, which drives `epsilon` and `beta`.
      updates: The number of updates. After 2**31 - 1 it repeats its last `target_period` values.
      sampled_steps: The number of steps that contributed to a loss.
    """

    # Training checkpoints store these field names.
    params: PyTree
    target_params: PyTree
    opt_state: PyTree
    carry: PyTree
    steps: Array
    updates: Array
    sampled_steps: Array


@dataclasses.dataclass(frozen=True, eq=False)
class Agent:
    """Selects actions and trains a network. Any number in it may be traced, as under `vmap`.

    Attributes:
      net: A `DQN`, a `Network`, or a Linen or NNX module that a `Network` can wrap.
      optimizer: An Optax optimizer. `init` rejects `lookahead` and `dpsgd`.
      epsilon: The probability of a random action, as a schedule over environment steps.
      beta: The exponent of the importance weights, likewise; see `beta_at`.
      target_period: The number of updates between two target updates.
      tau: The weight of the online parameters in a target update.
      axis_name: The `shard_map` or `vmap` axis over which gradients are averaged and steps summed.
      loss: A function with the signature of `dqn.loss`, whose value is a mean over the rows. The
        default is `dqn.loss`, or `dqn.sequence_loss` for sequences.

    Examples:
      >>> import jaxreplay as replay
      >>> from jaxreplay.dqn import DQN, MLP
      >>> agent, key = Agent(DQN(2, MLP((8,))), optax.adam(1e-3)), jax.random.key(0)
      >>> state = agent.init(key, jnp.zeros((1, 3)))
      >>> state, action = agent.act(state, key, jnp.zeros((1, 3)))
      >>> step = replay.Transition(jnp.zeros(3), action[0], 1.0, jnp.ones(3), False, False)
      >>> buffer = replay.add(replay.init(step, 8), step)
      >>> batch = replay.sample(buffer, key, 4, beta=agent.beta_at(state))
      >>> state, info = agent.update(state, batch)
      >>> int(state.steps), int(state.updates), int(state.sampled_steps)
      (1, 1, 4)
    """

    net: Any
    optimizer: optax.GradientTransformation = optax.adam(2.5e-4)  # noqa: RUF009 (immutable)
    epsilon: Schedule = ((0, 1.0), (10_000, 0.05))
    beta: Schedule = 0.4
    target_period: ArrayLike = 100
    tau: ArrayLike = 1.0
    axis_name: str | None = None
    loss: Callable[..., tuple[Array, LossInfo]] | None = None

    def __post_init__(self) -> None:
        for name in ("epsilon", "beta", "target_period", "tau"):
            object.__setattr__(self, name, copy_numpy_inputs(name, getattr(self, name)))
        object.__setattr__(self, "net", as_linen(self.net))
        as_network(self.net)  # Validates the type.
        arguments.validate_count("target_period", self.target_period)
        arguments.validate_fractions("tau", self.tau)
        arguments.validate_fractions("epsilon", as_schedule(self.epsilon)(0))
        as_schedule(self.beta)

    @copy_inputs
    def init(self, key: Array, obs: PyTree) -> AgentState:
        """Returns the initial state, given observations `[E, ...]` of E environments."""
        net = as_network(self.net)
        params = dict(jax.jit(net.init)(key, obs))
        return AgentState(
            params,
            init_target(params),
            init_optimizer(self.optimizer, params["params"]),
            net.initial_carry(len(jax.tree.leaves(obs)[0])),
            *(jnp.zeros((), jnp.int32) for _ in range(3)),
        )

    @copy_inputs
    def act(
        self, state: AgentState, key: Array, obs: PyTree, is_first: Array | None = None
    ) -> tuple[AgentState, Array]:
        """Returns the state and epsilon-greedy actions `[E]`. Recurrence requires `is_first`."""
        net = as_network(self.net)
        if net.recurrent and is_first is None:
            raise ValueError(
                "A recurrent network resets its carry at episode starts: pass is_first."
            )
        if self.axis_name is not None:
            key = jax.random.fold_in(key, lax.axis_index(self.axis_name))
        rngs = {}
        if net.noisy:
            key, rngs["noise"] = jax.random.split(key)
        output = net.bind(state.params, rngs=rngs)(obs, state.carry, is_first)
        epsilon = self.epsilon_at(state)
        if jnp.ndim(epsilon) and output.q_values.ndim == 3:
            epsilon = epsilon[:, None]  # Broadcasts over the action branches.
        action = epsilon_greedy(key, output.q_values, epsilon)
        steps = _add_saturating(state.steps, self._sum_over_shards(len(action)))
        return state.replace(carry=output.carry, steps=steps), action

    @copy_inputs
    def update(
        self, state: AgentState, batch: Batch | Sequences, key: Array | None = None, **options: Any
    ) -> tuple[AgentState, LossInfo]:
        """Takes one gradient step, unless no row is valid, and updates the target if due.

        Args:
          state: The agent's state.
          batch: From `sample`, or for a recurrent network from `sample_sequences`.
          key: Required if the network is noisy or has dropout.
          **options: For the loss, such as `munchausen`, or for sequences `carry` and `n_step`.
        """
        loss_fn: Any = self.loss or (sequence_loss if isinstance(batch, Sequences) else loss)
        local_row_count = jnp.sum(batch.valid, dtype=jnp.int32)
        local_step_count = jnp.sum(getattr(batch, "loss_mask", batch.valid), dtype=jnp.int32)
        row_count, step_count = self._sum_over_shards((local_row_count, local_step_count))
        has_rows = row_count > 0
        target_params = downcast_like(state.target_params, state.params)

        def compute_local_loss(trainable: PyTree) -> tuple[Array, LossInfo]:
            params = {**state.params, "params": trainable}
            result = loss_fn(self.net, params, target_params, batch, key, **options)
            value, info = _validate_loss_result(result)
            value = value.astype(get_compute_dtype(value))
            # Summed over the shards, this is the mean over all valid rows.
            return value * len(batch.valid) / jnp.maximum(row_count, 1).astype(value.dtype), info

        trainable = state.params["params"]
        value, grads, info = self._compute_gradient(compute_local_loss, trainable)
        trainable, opt_state = apply_optimizer(
            self.optimizer,
            state.opt_state,
            trainable,
            value,
            grads,
            self._make_value_fn(compute_local_loss),
        )
        mean_value, mean_target, variables = self._average_over_shards(
            (info.mean_value, info.mean_target, dict(info.variables or {})),
            local_step_count,
            step_count,
        )
        params, opt_state = jax.tree.map(
            lambda new, old: jnp.where(has_rows, new, old),
            (dict(state.params) | variables | {"params": trainable}, opt_state),
            (dict(state.params), state.opt_state),
        )
        state = state.replace(
            params=params,
            opt_state=opt_state,
            sampled_steps=_add_saturating(state.sampled_steps, step_count),
        )
        info = LossInfo(info.loss, info.priority, mean_value, mean_target, _compute_norm(grads))
        return self._advance_target(state, has_rows), info

    def epsilon_at(self, state: AgentState) -> Array:
        """Returns the current epsilon."""
        return as_schedule(self.epsilon)(state.steps)

    def beta_at(self, state: AgentState) -> Array:
        """Returns the current beta, to pass to a sampler."""
        return as_schedule(self.beta)(state.steps)

    @copy_inputs
    def policy(self, state: AgentState) -> Policy:
        """Returns the greedy policy. A schedule-free optimizer gives its averaged parameters."""
        trainable = get_evaluation_params(state.opt_state, state.params["params"])
        return Policy(self.net, {**state.params, "params": trainable})

    def _advance_target(self, state: AgentState, has_updated: Array) -> AgentState:
        """Increments `updates`, and updates the target network at multiples of `target_period`."""
        period = jnp.asarray(self.target_period, jnp.int32)
        # At int32's maximum the counter goes back one period, which preserves its phase.
        increment = jnp.where(state.updates == _MAX_COUNT, 1 - period, 1)
        updates = state.updates + jnp.where(has_updated, increment, 0)
        is_due = has_updated & (updates % period == 0)

        def update_if_due(old: PyTree) -> PyTree:
            new = update_target(old, state.params, self.tau)
            return jax.tree.map(lambda x, y: jnp.where(is_due, x, y), new, old)

        target_params = upcast_target(state.target_params, self.tau)
        target_params = backend.call_with_fast_path(
            update_if_due, lambda old: old, ~is_due, target_params
        )
        return state.replace(target_params=target_params, updates=updates)

    def _compute_gradient(
        self, local_loss: _LocalLoss, trainable: PyTree
    ) -> tuple[Array, PyTree, LossInfo]:
        """Returns the loss and its gradient, summed over the shards, and this shard's info."""
        differentiate = jax.value_and_grad(local_loss, has_aux=True)
        (value, info), grads = differentiate(self._mark_varying(trainable))
        value, grads = self._sum_over_shards((value, grads))
        return value, grads, info

    def _make_value_fn(self, local_loss: _LocalLoss) -> Callable[[PyTree], Array]:
        """Returns the loss over all shards as a function that an optimizer can differentiate."""

        def compute_value(trainable: PyTree) -> Array:
            value: Array = self._sum_over_shards(local_loss(trainable)[0])
            return value

        if self.axis_name is None:
            return compute_value

        # Under `vmap`, the gradient of `psum` would be this shard's alone, times the shard count.
        def compute_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
            value, grads, _ = self._compute_gradient(local_loss, *primals)
            slope = optax.tree.vdot(*upcast_to_float32((grads, *tangents)))
            return value, jnp.asarray(slope, value.dtype)

        value_fn = jax.custom_jvp(compute_value)
        value_fn.defjvp(compute_jvp)
        return value_fn

    def _sum_over_shards(self, tree: PyTree) -> PyTree:
        """Sums over `axis_name`, if it is set."""
        return tree if self.axis_name is None else lax.psum(tree, self.axis_name)

    def _average_over_shards(self, tree: PyTree, local_count: Array, total_count: Array) -> PyTree:
        """Averages over `axis_name`, with the weight `local_count / total_count` for this shard."""

        def average_leaf(x: Array) -> Array:
            # Averaging the differences from the maximum is exact if all shards have the same value,
            # as for a constant or a counter.
            maximum = lax.pmax(x, self.axis_name)
            if not jnp.issubdtype(x.dtype, jnp.floating):
                return maximum
            weight = jnp.float32(local_count) / jnp.float32(jnp.maximum(total_count, 1))
            return maximum + self._sum_over_shards(weight.astype(x.dtype) * (x - maximum))

        return tree if self.axis_name is None else jax.tree.map(average_leaf, tree)

    def _mark_varying(self, tree: PyTree) -> PyTree:
        """Marks replicated values as varying by shard, so that gradients are per shard.

        `shard_map` sums the gradient of a replicated value implicitly, and `vmap` does not. With
        this mark neither does, and `_compute_gradient` sums it once under both.
        """
        if self.axis_name is None:
            return tree
        return select_tree(lax.axis_index(self.axis_name) >= 0, tree, tree)


def _validate_loss_result(result: Any) -> tuple[Array, LossInfo]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], LossInfo)):
        raise TypeError(
            "loss must return (value, dqn.LossInfo(losses, priorities)), but returned "
            f"{jax.tree.map(jnp.shape, result)}, shown as shapes."
        )
    return result


def _compute_norm(grads: PyTree) -> Array:
    """Returns the global norm, in at least float32: float16 squares overflow above 256."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.asarray(optax.tree.norm(upcast_to_float32(grads)))


def _add_saturating(counter: Array, increment: ArrayLike) -> Array:
    """Adds up to int32's maximum. An overflow would restart the schedules."""
    increment = jnp.asarray(increment, jnp.int32)
    return jnp.minimum(counter, _MAX_COUNT - increment) + increment
