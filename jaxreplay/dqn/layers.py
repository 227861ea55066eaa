"""The parts of the built-in networks: the encoders' base class, dense layers and a convolution."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay import backend
from jaxreplay.dqn.inputs import Module, get_compute_dtype


class Encoder(Module):
    """The base class of the built-in encoders.

    Attributes:
      dtype: The dtype to compute in, such as `jnp.bfloat16`. Parameters stay float32.
    """

    dtype: Any = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.dtype is not None:
            # A scalar type, a dtype and its name must compare equal, as after `load_policy`.
            self.dtype = jnp.dtype(self.dtype)
            if not jnp.issubdtype(self.dtype, jnp.floating):
                raise TypeError(f"dtype must be a float, such as jnp.bfloat16; got {self.dtype}.")
        super().__post_init__()


class DenseWeights(nn.Module):
    """Creates a dense layer's kernel and bias, for `apply_dense`.

    With `noisy`, they include factorized Gaussian noise (Fortunato et al. 2018) from the rng
    `"noise"`. Without that rng, they are the means.
    """

    features: int
    noisy: bool = False

    @nn.compact
    def __call__(self, input_size: int) -> tuple[Array, Array]:
        shape, bound, dtype = (input_size, self.features), input_size**-0.5, jnp.float32
        if not self.noisy:
            kernel = self.param("kernel", nn.initializers.lecun_normal(), shape, dtype)
            return kernel, self.param("bias", nn.initializers.zeros, shape[1:], dtype)

        def init_uniform(key: Array, shape: tuple[int, ...]) -> Array:
            return jax.random.uniform(key, shape, dtype, -bound, bound)

        kernel, bias = (
            self.param("kernel", init_uniform, shape),
            self.param("bias", init_uniform, shape[1:]),
        )
        init_sigma = nn.initializers.constant(0.5 * bound)
        kernel_sigma = self.param("kernel_sigma", init_sigma, shape, dtype)
        bias_sigma = self.param("bias_sigma", init_sigma, shape[1:], dtype)
        if not self.has_rng("noise"):
            return kernel, bias
        noise = jax.random.normal(self.make_rng("noise"), (sum(shape),), dtype)
        input_noise, output_noise = jnp.split(
            jnp.sign(noise) * jnp.sqrt(jnp.abs(noise)), [input_size]
        )
        return kernel + kernel_sigma * jnp.outer(
            input_noise, output_noise
        ), bias + bias_sigma * output_noise


def apply_dense(x: Array, kernel: Array, bias: Array) -> Array:
    """Returns `x @ kernel + bias` for `x` of shape `[B, F]`, in at least float32."""
    dtype = get_compute_dtype(x, kernel)
    x, kernel, bias = (jnp.asarray(part, dtype) for part in (x, kernel, bias))
    return x @ kernel + bias[None]


def apply_layer_norm(x: Array, dtype: Any) -> Array:
    """Adds a LayerNorm over the last axis to the calling compact module."""
    with jax.numpy_dtype_promotion("standard"):  # Flax computes the statistics in float32.
        return nn.LayerNorm(dtype=dtype)(x)


def apply_activation(x: Array, layer_norm: bool, dtype: Any) -> Array:
    """Applies a ReLU, after a LayerNorm if `layer_norm`. Call it from a compact method."""
    return nn.relu(apply_layer_norm(x, dtype) if layer_norm else x)


class PatchConv(nn.Module):  # Policy files and checkpoints store this class name.
    """`nn.Conv` with a square kernel, and the backend's implementation for each platform."""

    features: int
    size: int
    stride: int = 1
    padding: int = 0
    dtype: Any = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), *[(self.padding, self.padding)] * 2, (0, 0)])
        (height, width, channels), size = x.shape[1:], self.size
        if min(height, width) < size:
            raise ValueError(
                f"A {size}x{size} convolution got a {height}x{width} image: the observation is too "
                "small for this encoder, or its axes are in another order."
            )
        shape = (size, size, channels, self.features)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
        dtype = get_compute_dtype(x, kernel) if self.dtype is None else self.dtype
        x = backend.convolve_images(x.astype(dtype), jnp.asarray(kernel, dtype), stride=self.stride)
        # The bias's gradient is a sum over every pixel of the batch, which needs float32.
        x, bias = (jnp.asarray(y, get_compute_dtype(x)) for y in (x, bias))
        return (x + bias[None, None, None]).astype(dtype)
