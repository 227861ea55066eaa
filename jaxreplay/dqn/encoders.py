"""The MLP and recurrent encoders, which map a batch of observations to features `[B, F]`."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.dqn.bridge import as_linen, validate_no_captured_parameters
from jaxreplay.dqn.inputs import copy_inputs
from jaxreplay.dqn.layers import Encoder, apply_activation
from jaxreplay.types import PyTree


class MLP(Encoder):
    """Dense ReLU layers over all leaves of the observation, flattened and concatenated.

    Attributes:
      features: The width of each layer.
      scale: The divisor of the flattened input: one number, or one for each element.
      categories: For each leaf in pytree order, its number of classes if it is to be one-hot
        encoded, and otherwise 0.
      layer_norm: Whether each layer is normalized before its ReLU.
      encoders: For each leaf in pytree order, an encoder whose features replace it, or None.
      dtype: The dtype of the computation and the output, as in Flax. Parameters stay float32.

    Examples:
      >>> obs = {"cell": jnp.array([2, 0]), "speed": jnp.ones((2, 3))}
      >>> encoder = MLP((32, 16), categories=(5, 0))
      >>> encoder.init_with_output(jax.random.key(0), obs)[0].shape
      (2, 16)
    """

    features: Sequence[int] = (256, 256)
    scale: float | Sequence[float] = 1.0
    categories: Sequence[int] = ()
    layer_norm: bool = False
    encoders: Sequence[Any] = ()

    def __post_init__(self) -> None:
        for name in ("features", "scale", "categories"):
            if isinstance(array := getattr(self, name), np.ndarray):
                # A tuple is hashable, and unaffected if the caller mutates the array.
                setattr(self, name, tuple(array.ravel().tolist()))
        self.encoders = as_linen(self.encoders)
        super().__post_init__()

    @nn.compact
    @copy_inputs
    def __call__(self, obs: PyTree) -> Array:
        leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(obs)]
        if self.categories and len(self.categories) != len(leaves):
            raise ValueError(
                f"MLP has {len(self.categories)} categories, but obs has {len(leaves)} leaves. "
                "Pass one for each leaf, 0 for those that are not categorical."
            )
        if self.encoders and len(self.encoders) != len(leaves):
            raise ValueError(
                f"MLP has {len(self.encoders)} encoders, but obs has {len(leaves)} leaves. Pass "
                "one for each leaf, None for those that are only flattened."
            )
        if len({leaf.shape[:1] for leaf in leaves}) != 1 or leaves[0].ndim == 0:
            raise ValueError(
                f"obs has shapes {[leaf.shape for leaf in leaves]}, with no common batch axis. "
                "For one observation, add it with jax.tree.map(lambda x: x[None], obs)."
            )
        for index, class_count in enumerate(self.categories):
            if class_count:  # The modulo supports class labels with any offset.
                leaves[index] = jax.nn.one_hot(
                    leaves[index].astype(jnp.int32) % class_count, class_count
                )
        for index, encoder in enumerate(self.encoders):
            if encoder is not None:
                if self.is_initializing():
                    validate_no_captured_parameters("A leaf's encoder", encoder, leaves[index])
                leaves[index] = encoder(leaves[index])
        x = jnp.concatenate([x.reshape(len(x), -1).astype(jnp.float32) for x in leaves], axis=1)
        if np.size(self.scale) not in (1, x.shape[1]):
            raise ValueError(
                f"MLP has {np.size(self.scale)} scales, but an observation has {x.shape[1]} "
                "elements. Pass one number, or one for each."
            )
        x /= jnp.asarray(self.scale, x.dtype).reshape(1, -1)
        for width in self.features:
            x = apply_activation(nn.Dense(width, dtype=self.dtype)(x), self.layer_norm, self.dtype)
        return x if self.dtype is None else x.astype(self.dtype)


class Recurrent(Encoder):
    """A GRU after another encoder. Its carry, `[B, features]`, is also its output.

    Attributes:
      torso: The encoder of each observation.
      features: The size of the carry.
      dtype: The dtype of the GRU's gates. Its parameters and its carry stay float32.

    Examples:
      >>> encoder = Recurrent(MLP((8,)), features=16)
      >>> obs, carry, is_first = jnp.ones((2, 3)), encoder.initial_carry(2), jnp.ones(2, bool)
      >>> encoder.init_with_output(jax.random.key(0), obs, carry, is_first)[0].shape
      (2, 16)
    """

    torso: Any = MLP((64,))
    features: int = 64

    def __post_init__(self) -> None:
        self.torso = as_linen(self.torso)
        super().__post_init__()

    def setup(self) -> None:
        self.cell = nn.GRUCell(self.features, dtype=self.dtype)

    @nn.nowrap
    def initial_carry(self, batch_size: int) -> Array:
        """Returns the carry at the start of an episode."""
        return jnp.zeros((batch_size, self.features), jnp.float32)

    @copy_inputs
    def __call__(self, obs: PyTree, carry: Array, is_first: Array) -> Array:
        return self.advance(self.encode(obs), carry, is_first)

    def encode(self, obs: PyTree) -> Array:
        """Returns the torso's features, flattened to `[B, F]`."""
        if self.is_initializing():
            validate_no_captured_parameters("torso", self.torso, obs)
        features = self.torso(obs)
        return features.reshape(len(features), -1)

    @copy_inputs
    def advance(self, x: Array, carry: Array, is_first: Array) -> Array:
        """Returns the carry after the torso's features `x`, reset first where `is_first`."""
        with jax.numpy_dtype_promotion("standard"):  # The gates may have fewer bits than the carry.
            return self.cell(jnp.where(jnp.reshape(is_first, (-1, 1)), 0, carry), x)[0]
