"""Heads: what the outputs of a network's last layer represent, and their losses.

Distributional heads compute with the batch as the last axis. A CPU then vectorizes the sums over
atoms, which is about twice as fast, and XLA cancels the transposes between consecutive functions.
"""

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.scipy.special import ndtr
from jax.typing import ArrayLike, DTypeLike

from jaxreplay._utils import arguments
from jaxreplay._utils.records import Record
from jaxreplay.backend import materialize_on_cpu, project_onto_atoms
from jaxreplay.dqn.inputs import copy_inputs, get_compute_dtype
from jaxreplay.types import PyTree


class Output(Record):
    """A network's output. Under `jit`, unused fields are not computed.

    With D action branches, `[D, A]` replaces `A`, where `A` is the size of the largest branch.

    Attributes:
      q_values: `[B, A]` expected returns; `-inf` for illegal actions.
      logits: `[B, A, Z]`, or None without atoms.
      probs: `[B, A, Z]`, or None without atoms.
      atoms: `[Z]`, or None without atoms.
      carry: A recurrent network's state after this step, or None.
      outputs: `[B, A, Z]` the last layer's outputs, such as the quantiles.
    """

    q_values: Array
    logits: Array | None = None
    probs: Array | None = None
    atoms: Array | None = None
    carry: PyTree = None
    outputs: Array | None = None


@dataclasses.dataclass(frozen=True)
class Head:
    """Interprets a network's `size` outputs for each action, and defines their loss.

    A user-defined head is a frozen dataclass that derives from this one, and defines `size`,
    `distribution` and `loss`.

    Examples:
      >>> @dataclasses.dataclass(frozen=True)
      ... class Squared(Head):
      ...     size = 1
      ...
      ...     def distribution(self, outputs):
      ...         return outputs, jnp.ones_like(outputs)
      ...
      ...     def loss(self, outputs, returns, probs):
      ...         error = (returns - outputs)[:, 0]
      ...         return error**2, abs(error)
      >>> Squared().read(jnp.ones((2, 3, 1))).q_values.shape
      (2, 3)
    """

    if TYPE_CHECKING:  # A subclass may make it a field, or a constant.

        @property
        def size(self) -> int: ...

    def distribution(self, outputs: Array) -> tuple[Array, Array]:
        """Returns the support and the probabilities that `outputs`, `[..., Z]`, predict.

        Both are `[..., K]`, for any K. A target that mixes several actions averages each
        separately, so one of them should be the same for all actions.
        """
        raise NotImplementedError

    def loss(self, outputs: Array, returns: Array, probs: Array) -> tuple[Array, Array]:
        """Returns each row's loss and priority, `[B]`.

        Args:
          outputs: `[B, Z]` the online network's outputs for the action taken.
          returns: `[B, K]` the target's returns: reward plus the discounted `distribution`.
          probs: `[B, K]` their probabilities.
        """
        raise NotImplementedError

    def read(self, outputs: Array) -> Output:
        """Returns the `Output` for `outputs`, `[B, A, Z]`."""
        returns, probs = self.distribution(outputs)
        return Output(jnp.sum(returns * probs, axis=-1), outputs=outputs)


def validate_head(head: object) -> None:
    """Raises unless `head` is an instance of a head. Passing the class is a common mistake."""
    if not isinstance(head, Head):
        raise TypeError(f"head must be a Head, such as dqn.Quantile(), but got {head!r}.")


@dataclasses.dataclass(frozen=True)
class Scalar(Head):
    """Learns the expected return by the Huber loss. The priority is the absolute TD error.

    Examples:
      >>> loss, priority = Scalar().loss(jnp.zeros((1, 1)), jnp.full((1, 1), 3.0), jnp.ones((1, 1)))
      >>> loss.tolist(), priority.tolist()
      ([2.5], [3.0])
    """

    size = 1

    def distribution(self, outputs: Array) -> tuple[Array, Array]:
        return outputs, jnp.ones_like(outputs)

    def loss(self, outputs: Array, returns: Array, probs: Array) -> tuple[Array, Array]:
        error = (returns - outputs)[:, 0]
        return optax.huber_loss(error), jnp.abs(error)


@dataclasses.dataclass(frozen=True)
class Categorical(Head):
    """Learns a distribution over fixed atoms (C51, Bellemare et al. 2017).

    The loss is the cross-entropy, and the priority is `KL(target || online)`.

    Attributes:
      size: The number of atoms.
      v_min: The lowest atom.
      v_max: The highest atom. The range should cover the discounted returns.

    Examples:
      >>> Categorical(3, 0.0, 2.0).read(jnp.zeros((1, 1, 3))).atoms.tolist()
      [0.0, 1.0, 2.0]
    """

    size: int
    v_min: Any
    v_max: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", arguments.validate_integer("size", self.size, 2))
        bounds = (self.v_min, self.v_max)
        if any(isinstance(x, jax.core.Tracer) for x in bounds):
            return
        if (
            any(x is None for x in bounds)
            or not 0 < float(self.v_max) - float(self.v_min) < math.inf
        ):
            raise ValueError(
                f"{self.size} atoms need v_min < v_max, but they are {self.v_min} and "
                f"{self.v_max}. Pass the range of the discounted returns."
            )

    def atoms(self, dtype: DTypeLike) -> Array:
        """Returns the `[Z]` atoms."""
        low, high = (jnp.asarray(x, dtype) for x in (self.v_min, self.v_max))
        return jnp.linspace(low, high, self.size, dtype=dtype)

    def read(self, outputs: Array) -> Output:
        atoms, logits = self.atoms(outputs.dtype), materialize_on_cpu(jnp.moveaxis(outputs, 0, -1))
        mass = jnp.exp(logits - lax.stop_gradient(logits).max(axis=-2, keepdims=True))
        total = jnp.sum(mass * atoms.reshape(*[1] * (mass.ndim - 2), -1, 1), axis=-2)
        q_values = jnp.moveaxis(total / mass.sum(axis=-2), -1, 0)
        return Output(q_values, outputs, jax.nn.softmax(outputs), atoms, outputs=outputs)

    def distribution(self, outputs: Array) -> tuple[Array, Array]:
        probs = jax.nn.softmax(outputs.T, axis=0).T
        return jnp.broadcast_to(self.atoms(outputs.dtype), outputs.shape), probs

    def loss(self, outputs: Array, returns: Array, probs: Array) -> tuple[Array, Array]:
        target = materialize_on_cpu(self.histogram(returns, probs))
        log_probs = jax.nn.log_softmax(outputs.T, axis=0)
        log_target = jnp.log(jnp.where(target > 0, target, 1))
        divergence = jnp.sum(target * (log_target - log_probs), axis=0)
        return -jnp.sum(target * log_probs, axis=0), jnp.maximum(divergence, 0)

    def histogram(self, returns: Array, probs: Array) -> Array:
        """Returns the mass, `[Z, B]`, of the target distribution on each atom."""
        return project_onto_atoms(probs.T, self.position(returns.T))

    def position(self, returns: Array) -> Array:
        """Returns each return's fractional index among the atoms, clipped to `[0, Z - 1]`."""
        return _compute_atom_position(returns, self.v_min, self.v_max, self.size)


def _compute_atom_position(returns: Array, low: ArrayLike, high: ArrayLike, size: int) -> Array:
    low, high = (jnp.asarray(x, returns.dtype) for x in (low, high))
    return jnp.clip((returns - low) * ((size - 1) / (high - low)), 0, size - 1)


@copy_inputs
def project(atoms: ArrayLike, probs: ArrayLike, reward: ArrayLike, discount: ArrayLike) -> Array:
    """Returns the distribution of `reward + discount * atoms`, projected onto `atoms`.

    Each atom's mass is split linearly between the two atoms nearest to its new position.

    Args:
      atoms: `[Z]` uniformly spaced and increasing.
      probs: `[..., Z]` the mass on each atom.
      reward: `[...]` or a scalar.
      discount: `[...]` or a scalar.

    Examples:
      >>> project(jnp.array([-1.0, 0.0, 1.0]), jnp.array([0.25, 0.25, 0.5]), 0.5, 0.0).tolist()
      [0.0, 0.5, 0.5]
    """
    shape = np.shape(probs)
    validate_atoms(atoms, shape, reward=reward, discount=discount)
    dtype = get_compute_dtype(jnp.asarray(probs))
    atoms = jnp.asarray(atoms, dtype)
    reward, discount = (
        jnp.broadcast_to(jnp.asarray(x, dtype), shape[:-1]).reshape(1, -1)
        for x in (reward, discount)
    )
    position = _compute_atom_position(
        reward + discount * atoms[:, None], atoms[0], atoms[-1], len(atoms)
    )
    mass = jnp.asarray(probs, dtype).reshape(-1, len(atoms)).T
    return project_onto_atoms(mass, position).T.reshape(shape)


def validate_atoms(atoms: ArrayLike, shape: tuple[int, ...], **rows: ArrayLike) -> None:
    """Raises unless the atoms, and each of `rows`, match distributions of shape `shape`."""
    if np.shape(atoms) != shape[-1:] or np.size(atoms) < 2:
        raise ValueError(
            f"C51 takes atoms [Z] and probs [..., Z] with Z >= 2, but got {np.shape(atoms)} "
            f"and {shape}."
        )
    for name, value in rows.items():
        if np.shape(value) not in ((), shape[:-1]):
            raise ValueError(
                f"{name} has shape {np.shape(value)}, but probs {shape} needs {shape[:-1]} or a "
                "scalar."
            )
    if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(atoms)):
        spacings = np.diff(np.asarray(atoms, float))
        if spacings.min() <= 0 or not np.allclose(spacings, spacings.mean(), rtol=1e-2, atol=0):
            raise ValueError("atoms must be uniformly spaced and increasing: use jnp.linspace.")


@dataclasses.dataclass(frozen=True)
class HLGauss(Categorical):
    """Learns the expected return by classification (HL-Gauss, Farebrother et al. 2024).

    The target is the histogram of a Gaussian around the scalar TD target, with a bin centred on
    each atom. The Gaussian is truncated at the outer bins, which biases values within two `sigma`
    of them inwards, so the range needs that margin.

    Attributes:
      sigma: The Gaussian's standard deviation, in bins.

    Examples:
      >>> HLGauss(3, 0.0, 2.0).read(jnp.zeros((1, 1, 3))).q_values.tolist()
      [[1.0]]
    """

    sigma: float = 0.75

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "sigma", arguments.validate_range("sigma", self.sigma, 1e-3, 1e3))

    def distribution(self, outputs: Array) -> tuple[Array, Array]:
        mean = self.read(outputs).q_values[..., None]
        return mean, jnp.ones_like(mean)

    def histogram(self, returns: Array, probs: Array) -> Array:
        edges = jnp.arange(self.size + 1, dtype=returns.dtype)[:, None] - 0.5
        cdf = ndtr((edges - self.position(returns.T)) / self.sigma)
        return (cdf[1:] - cdf[:-1]) / (cdf[-1:] - cdf[:1])


@dataclasses.dataclass(frozen=True)
class Quantile(Head):
    """Learns uniformly spaced quantiles (QR-DQN, Dabney et al. 2018). It needs no return range.

    The quantile Huber loss is summed over the quantiles, and the priority is its mean.

    Attributes:
      size: The number of quantiles.
      kappa: The error at which the loss changes from quadratic to linear; 0 is allowed. The
        Huber loss is divided by it, as in IQN, so that its slope is 1 for large errors.

    Examples:
      >>> Quantile(2).read(jnp.array([[[1.0, 5.0]]])).q_values.tolist()
      [[3.0]]
    """

    size: int = 32
    kappa: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", arguments.validate_integer("size", self.size))
        object.__setattr__(self, "kappa", arguments.validate_range("kappa", self.kappa, 0))

    def distribution(self, outputs: Array) -> tuple[Array, Array]:
        return outputs, jnp.full_like(outputs, 1 / self.size)

    def loss(self, outputs: Array, returns: Array, probs: Array) -> tuple[Array, Array]:
        # `[Z, K, B]`, with the batch last.
        error = returns.T[None] - outputs.T[:, None]
        level = (jnp.arange(self.size, dtype=error.dtype)[:, None, None] + 0.5) / self.size
        weight = jnp.where(error < 0, 1 - level, level) * probs.T[None]
        # A tiny kappa gives the absolute error, and needs no branch if it is traced.
        kappa = jnp.maximum(jnp.asarray(self.kappa, error.dtype), 1e-12)
        loss = jnp.sum(weight * _compute_huber_loss(error, kappa), axis=(0, 1))
        return loss, loss / self.size


@jax.custom_jvp
def _compute_huber_loss(error: Array, kappa: Array) -> Array:
    """Returns the Huber loss divided by `kappa`."""
    slope = _compute_huber_slope(error, kappa)
    return slope * (error - 0.5 * kappa * slope)


def _compute_huber_slope(error: Array, kappa: Array) -> Array:
    return jnp.clip(error / kappa, -1, 1)


# Automatic differentiation would store and read several more `[Z, K, B]` arrays.
_compute_huber_loss.defjvps(
    lambda tangent, _, error, kappa: tangent * _compute_huber_slope(error, kappa),
    lambda tangent, _, error, kappa: tangent * -0.5 * _compute_huber_slope(error, kappa) ** 2,
)


@dataclasses.dataclass(frozen=True)
class Rescaled(Head):
    """Wraps a head to learn returns on a square-root scale (Pohlen et al. 2018, as in R2D2).

    A return `x` becomes `sign(x) * (sqrt(|x| + 1) - 1) + epsilon * x`.
    `q_values` are unscaled. The loss, the priority and the head's range are rescaled.

    Examples:
      >>> round(Rescaled(epsilon=0.0).read(jnp.full((1, 1, 1), 9.0)).q_values.item())
      99
    """

    head: Head = Scalar()
    epsilon: float = 1e-3

    def __post_init__(self) -> None:
        validate_head(self.head)
        object.__setattr__(self, "epsilon", arguments.validate_range("epsilon", self.epsilon, 0))

    @property
    def size(self) -> int:
        return self.head.size

    def distribution(self, outputs: Array) -> tuple[Array, Array]:
        scaled, probs = self.head.distribution(outputs)
        # With r = sqrt(|x| + 1) - 1, |scaled| is a quadratic in r. The usual formula for its root
        # cancels, and loses four of float32's seven digits. `root` is r with the sign of x, because
        # a factor `sign(x)` would make the gradient vanish at 0.
        slope = 1 + 2 * self.epsilon
        root = 2 * scaled / (slope + jnp.sqrt(slope**2 + 4 * self.epsilon * jnp.abs(scaled)))
        return root * (jnp.abs(root) + 2), probs

    def loss(self, outputs: Array, returns: Array, probs: Array) -> tuple[Array, Array]:
        scaled = returns / (jnp.sqrt(jnp.abs(returns) + 1) + 1) + self.epsilon * returns
        return self.head.loss(outputs, scaled, probs)
