"""Action selection: the greedy `Policy`, and epsilon-greedy exploration."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import serialization
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._utils import arguments
from jaxreplay._utils.records import Record
from jaxreplay.dqn.inputs import copy_inputs, get_compute_dtype
from jaxreplay.dqn.q_network import as_network
from jaxreplay.types import PyTree


class Policy(Record):
    """A network with its online parameters, without the target network or the optimizer.

    Attributes:
      net: The network.
      params: Its variables.
      notes: Any text to store with it, such as the training settings.
      is_state_dict: Whether `params` is a `flax.serialization` state dict. `load_policy` sets it if
        the file does not record the container types, which `act` then takes from `net.init`.

    Examples:
      >>> from jaxreplay.dqn import DQN, MLP
      >>> net = DQN(2, MLP((8,)))
      >>> policy = Policy(net, net.init(jax.random.key(0), jnp.ones((1, 3))))
      >>> action, carry = policy.act(jnp.ones((5, 3)))
      >>> action.shape, carry
      ((5,), None)
    """

    net: Any = dataclasses.field(metadata={"static": True})
    params: PyTree
    notes: str = dataclasses.field(default="", metadata={"static": True})
    is_state_dict: bool = dataclasses.field(default=False, metadata={"static": True})

    @copy_inputs
    def act(
        self, obs: PyTree, carry: PyTree = None, is_first: Array | None = None
    ) -> tuple[Array, PyTree]:
        """Returns the greedy actions `[B]`, without noise, and a recurrent network's next carry."""
        net, params = as_network(self.net), self.params
        if self.is_state_dict:
            template = jax.eval_shape(lambda: net.init(jax.random.key(0), obs))
            template = {name: template.get(name, params[name]) for name in params}
            params = serialization.from_state_dict(template, serialization.to_state_dict(params))
        output = net.bind(params)(obs, carry, is_first)
        return jnp.argmax(output.q_values, axis=-1).astype(jnp.int32), output.carry


@copy_inputs
def epsilon_greedy(key: Array, q_values: Array, epsilon: ArrayLike) -> Array:
    """Returns each row's greedy action, or with probability `epsilon` a uniformly drawn legal one.

    Args:
      key: A random key.
      q_values: `[..., A]`; `-inf` marks an illegal action. If all are, the result is 0.
      epsilon: A scalar, or one for each row.

    Examples:
      >>> epsilon_greedy(jax.random.key(0), jnp.array([[-jnp.inf, 0.0, -jnp.inf]]), 1.0).tolist()
      [1]
    """
    arguments.validate_fractions("epsilon", epsilon)
    uniforms = jax.random.uniform(key, (*q_values.shape[:-1], q_values.shape[-1] + 1), jnp.float32)
    is_random = uniforms[..., 0] < jnp.asarray(epsilon, uniforms.dtype)
    uniforms, q_values = (x.astype(get_compute_dtype(q_values)) for x in (uniforms, q_values))
    scores = jnp.where(is_random[..., None] & ~jnp.isneginf(q_values), uniforms[..., 1:], q_values)
    return jnp.argmax(scores, axis=-1).astype(jnp.int32)
