"""The built-in Q-network: an encoder, and output layers that may be dueling and noisy."""

from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._utils import arguments
from jaxreplay.backend import materialize_on_cpu
from jaxreplay.dqn.bridge import as_linen, validate_no_captured_parameters
from jaxreplay.dqn.encoders import MLP, Recurrent
from jaxreplay.dqn.heads import Categorical, Head, Output, Scalar, validate_head
from jaxreplay.dqn.inputs import copy_inputs
from jaxreplay.dqn.layers import DenseWeights, apply_dense
from jaxreplay.dqn.q_network import QNetwork, mask_illegal_actions
from jaxreplay.types import PyTree


@copy_inputs
def dueling(value: Array, advantages: Array) -> Array:
    """Adds `value`, `[B, 1, ...]`, to `advantages`, `[B, A, ...]`, centred over the actions.

    Examples:
      >>> dueling(jnp.zeros((2, 1)), jnp.array([[1.0, 3.0], [10.0, 30.0]])).tolist()
      [[-1.0, 1.0], [-10.0, 10.0]]
    """
    return advantages + (value - advantages.mean(axis=1, keepdims=True))


class DQN(QNetwork):
    """Maps observations `[B, ...]` to an `Output`.

    Attributes:
      num_actions: A, or for multi-discrete actions the number of choices in each branch.
      encoder: A Linen or NNX module from observations to features `[B, ...]`, a function without
        parameters, or a `Recurrent`.
      dueling: Whether the head has a value stream and an advantage stream.
      double_q: Whether the losses choose the next action with the online parameters.
      num_atoms: Above 1, shorthand for `head=Categorical(num_atoms, v_min, v_max)`.
      v_min: The lowest atom.
      v_max: The highest atom.
      noisy: Whether the head's layers are noisy. Without `rngs={"noise": key}` they use their
        mean weights.
      legal_actions: A function from observations to a `[B, A]` mask, or the mask's key in a dict
        of observations. The masks of several branches are concatenated.
      head_hidden: The widths of the hidden layers of each stream.
      head: The representation of the return, and its loss. By default `Scalar()`.

    Examples:
      >>> net = DQN(num_actions=3, encoder=MLP((16,)), num_atoms=11, v_min=-1.0, v_max=1.0)
      >>> obs = jnp.ones((2, 4))
      >>> output = net.apply(net.init(jax.random.key(0), obs), obs)
      >>> output.q_values.shape, output.probs.shape
      ((2, 3), (2, 3, 11))
    """

    num_actions: int | Sequence[int]
    encoder: Any = MLP()
    dueling: bool = True
    double_q: bool = True
    num_atoms: int = 1
    v_min: float | None = None
    v_max: float | None = None
    noisy: bool = False
    legal_actions: Callable[[PyTree], Array] | str | None = None
    head_hidden: Sequence[int] = ()
    head: Head | None = None

    def __post_init__(self) -> None:
        sizes = tuple(
            arguments.validate_integer("num_actions", n)
            for n in np.ravel(self.num_actions).tolist()
        )
        if not sizes or np.ndim(self.num_actions) > 1:
            raise ValueError(
                f"num_actions must be a number or a flat list of them, but got {self.num_actions}."
            )
        self.num_actions = sizes if np.ndim(self.num_actions) else sizes[0]
        if arguments.validate_integer("num_atoms", self.num_atoms) > 1 and self.head is not None:
            raise ValueError(
                "Pass either head or num_atoms, which is shorthand for head=Categorical(...)."
            )
        validate_head(self.resolved_head)
        self.encoder = as_linen(self.encoder)
        super().__post_init__()

    @property
    def recurrent(self) -> bool:
        return isinstance(self.encoder, Recurrent)

    @property
    def resolved_head(self) -> Head:
        if self.num_atoms > 1:
            return Categorical(self.num_atoms, self.v_min, self.v_max)
        return Scalar() if self.head is None else self.head

    @nn.nowrap
    def initial_carry(self, batch_size: int) -> Array | None:
        return self.encoder.initial_carry(batch_size) if self.recurrent else None

    def encode(self, obs: PyTree) -> Array:
        if self.recurrent:
            return self.encoder.encode(obs)
        if self.is_initializing():
            validate_no_captured_parameters("encoder", self.encoder, obs)
        return self.encoder(obs)

    def advance(self, x: Array, carry: Array, is_first: Array) -> tuple[Array, Array]:
        carry = self.encoder.advance(x, carry, is_first)
        return carry, carry

    @copy_inputs
    def from_features(self, features: Array, obs: PyTree) -> Output:
        head, row_count = self.resolved_head, len(features)
        outputs = self._compute_outputs(features.reshape(row_count, -1), head.size).reshape(
            row_count, -1, head.size
        )
        output = head.read(self._stack_branches(outputs))
        if self.legal_actions is None and isinstance(self.num_actions, int):
            return output
        return mask_illegal_actions(
            output, self._stack_branches(self._get_legal_mask(obs, outputs.shape[:2]))
        )

    @nn.nowrap
    def _get_legal_mask(self, obs: PyTree, shape: tuple[int, ...]) -> Array:
        if self.legal_actions is None:
            return jnp.ones(shape, bool)
        if isinstance(self.legal_actions, str):
            # In a frame stack, the newest mask applies.
            masks = [
                x[:, -1] if x.ndim > 2 else x for x in jax.tree.leaves(obs[self.legal_actions])
            ]
            legal = jnp.concatenate([jnp.asarray(x, bool) for x in masks], axis=-1)
        else:
            legal = jnp.asarray(self.legal_actions(obs), bool)
        if legal.shape != shape:
            raise ValueError(
                f"legal_actions returned shape {legal.shape}, but must return [B, A], which is "
                f"{shape} here."
            )
        return legal

    @nn.nowrap
    def _split_branches(self, x: Array) -> list[Array]:
        """Splits `[B, total actions, ...]` into each branch's actions."""
        return jnp.split(x, np.cumsum(self.num_actions)[:-1], axis=1)

    @nn.nowrap
    def _stack_branches(self, x: Array) -> Array:
        """Returns `[B, D, A, ...]`, padded with zeros, if there are branches."""
        if isinstance(self.num_actions, int):
            return x
        max_size, trailing = max(self.num_actions), [(0, 0)] * (x.ndim - 2)
        padded = [
            jnp.pad(y, [(0, 0), (0, max_size - y.shape[1]), *trailing])
            for y in self._split_branches(x)
        ]
        return jnp.stack(padded, axis=1)

    @nn.compact
    def _compute_outputs(self, features: Array, size: int) -> Array:
        """Returns `[B, total actions * size]`."""

        def build_stream(name: str, count: int) -> tuple[Array, Array, Array]:
            """Returns the last layer's input, kernel and bias."""
            x = features
            for index, width in enumerate(self.head_hidden):
                weights = DenseWeights(width, self.noisy, name=f"{name}_hidden_{index}")
                x = nn.relu(apply_dense(x, *weights(x.shape[1])))
            return x, *DenseWeights(count * size, self.noisy, name=name)(x.shape[1])

        def combine_streams(value: Array, advantages: Array) -> Array:
            """Applies `dueling` to each branch of the streams' outputs, kernels or biases."""
            row_count = value.size // size
            value, by_action = (x.reshape(row_count, -1, size) for x in (value, advantages))
            branches = [dueling(value, branch) for branch in self._split_branches(by_action)]
            return materialize_on_cpu(jnp.concatenate(branches, axis=1)).reshape(advantages.shape)

        actions = build_stream("actions", int(np.sum(self.num_actions)))
        if not self.dueling:
            return apply_dense(*actions)
        value = build_stream("value", 1)
        if self.head_hidden or features.shape[1] > len(features):
            return combine_streams(apply_dense(*value), apply_dense(*actions))
        # Dueling is linear, so it can be applied to the weights. They have no more rows than the
        # batch has, and the two matrix products become one.
        return apply_dense(features, *map(combine_streams, value[1:], actions[1:], strict=True))
