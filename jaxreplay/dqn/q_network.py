"""The network interface of the losses and the agent, and its wrapper for user-defined modules."""

from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._utils.arrays import select_tree
from jaxreplay.dqn.bridge import as_linen, set_training_mode
from jaxreplay.dqn.heads import Head, Output, Scalar, validate_head
from jaxreplay.dqn.inputs import Module, copy_inputs, get_compute_dtype
from jaxreplay.types import PyTree

Rngs = dict[str, Array]


class QNetwork(Module):
    """A network in three stages: `encode`, `advance` and `from_features`.

    Only `advance` depends on the previous step, so a loss on sequences scans only that stage.
    """

    if TYPE_CHECKING:

        @property
        def double_q(self) -> bool: ...
        @property
        def noisy(self) -> bool: ...

    @property
    def recurrent(self) -> bool:
        """Whether the network takes and returns a carry."""
        raise NotImplementedError

    @property
    def resolved_head(self) -> Head:
        """The head that interprets the last layer's outputs."""
        raise NotImplementedError

    @nn.nowrap
    def initial_carry(self, batch_size: int) -> PyTree:
        """Returns the carry at the start of an episode; None unless the network is recurrent."""
        raise NotImplementedError

    def encode(self, obs: PyTree) -> PyTree:
        """Returns the features that do not depend on the carry."""
        raise NotImplementedError

    def advance(self, x: PyTree, carry: PyTree, is_first: Array) -> tuple[PyTree, PyTree]:
        """Returns the features and the carry after one step of a recurrent network."""
        raise NotImplementedError

    def from_features(self, features: PyTree, obs: PyTree) -> Output:
        """Returns the output. `obs` determines the legal actions."""
        raise NotImplementedError

    @copy_inputs
    def __call__(
        self,
        obs: PyTree,
        carry: PyTree = None,
        is_first: Array | None = None,
        *,
        train: bool = False,
    ) -> Output:
        if self.recurrent and carry is None:
            if not self.is_initializing():
                raise ValueError(
                    "A recurrent network is applied as net.apply(params, obs, carry, is_first). "
                    "Start from carry = net.initial_carry(batch_size)."
                )
            carry = self.initial_carry(len(jax.tree.leaves(obs)[0]))
        with set_training_mode(train):
            x = self.encode(obs)
            if not self.recurrent:
                return self.from_features(x, obs)
            x, carry = self.advance(x, carry, jnp.asarray(False if is_first is None else is_first))
            return self.from_features(x, obs).replace(carry=carry)


class Network(QNetwork):
    """Wraps a Linen or NNX module to return an `Output`. The variables are the module's.

    The losses and `Agent` wrap a bare module automatically. Wrap it explicitly to set an option,
    or to `init` an NNX module.

    Attributes:
      module: Maps observations to values `[B, A]`, or for a head of several outputs to
        `[B, A, Z]`. `-inf` marks an illegal action. If it has `initial_carry(batch_size)`, it is
        called with `(obs, carry)` and returns `(values, carry)`.
      head: The head that interprets its outputs.
      double_q: Whether the losses choose the next action with the online parameters.
      noisy: Whether it uses the rng `"noise"` in `act` and in the losses.

    Examples:
      >>> net, obs = Network(nn.Dense(3), double_q=False), jnp.ones((2, 4))
      >>> net.apply(net.init(jax.random.key(0), obs), obs).q_values.shape
      (2, 3)
    """

    module: Any
    head: Head = Scalar()
    double_q: bool = True
    noisy: bool = False

    def __post_init__(self) -> None:
        validate_head(self.head)
        self.module = as_linen(self.module)
        if not isinstance(self.module, nn.Module):
            raise TypeError(
                f"A network must be a Linen or an NNX module, but got {self.module!r}. Pass an "
                "instance, not its class or its apply function."
            )
        super().__post_init__()

    def setup(self) -> None:
        nn.share_scope(self, self.module)

    @property
    def recurrent(self) -> bool:
        return self.initial_carry(1) is not None

    @property
    def resolved_head(self) -> Head:
        return self.head

    @nn.nowrap
    def initial_carry(self, batch_size: int) -> PyTree:
        return getattr(self.module, "initial_carry", lambda _: None)(batch_size)

    def encode(self, obs: PyTree) -> PyTree:
        return obs if self.recurrent else self.module(obs)

    def advance(self, x: PyTree, carry: PyTree, is_first: Array) -> tuple[PyTree, PyTree]:
        initial = self.initial_carry(len(jax.tree.leaves(carry)[0]))
        values, carry = self.module(x, select_tree(is_first, initial, carry))
        return values, carry

    def from_features(self, features: PyTree, obs: PyTree) -> Output:
        size = self.head.size
        outputs = features[..., None] if size == 1 and isinstance(features, Array) else features
        shape: Any = getattr(outputs, "shape", ())
        if len(shape) not in (3, 4) or shape[-1] != size:
            expected = "[B, A]" if size == 1 else f"[B, A, {size}]"
            raise ValueError(
                f"With {self.head}, a network must return one array {expected}, but it returned "
                f"{getattr(features, 'shape', type(features).__name__)}. For other outputs, wrap "
                "it in dqn.Network with the matching head."
            )
        legal = ~jnp.isneginf(outputs).all(axis=-1)
        outputs = jnp.where(legal[..., None], outputs, 0).astype(get_compute_dtype(outputs))
        return mask_illegal_actions(self.head.read(outputs), legal)


def as_network(net: Any) -> QNetwork:
    """Returns `net` if it is a `QNetwork`, and otherwise wraps it in a `Network`."""
    return net if isinstance(net, QNetwork) else Network(net)


def mask_illegal_actions(output: Output, legal: Array) -> Output:
    """Sets the values of illegal actions to `-inf`."""
    return output.replace(q_values=jnp.where(legal, output.q_values, -jnp.inf))


def apply_method(
    net: QNetwork, params: PyTree, method: str, *args: Any, rngs: Rngs, train: bool = False
) -> tuple[Any, PyTree]:
    """Returns the result of `method` and, if `train`, the updated mutable collections."""
    mutable = [name for name in params if train and name != "params"]
    with set_training_mode(train):
        result, updated = net.apply(params, *args, rngs=rngs, mutable=mutable, method=method)

    def get_shapes(tree: PyTree) -> PyTree:
        return jax.tree.map(jnp.shape, tree)

    # A collection that `Module.sow` appends to grows with every call, so it is dropped.
    return result, {
        name: x for name, x in updated.items() if get_shapes(x) == get_shapes(params[name])
    }
