"""Convolutional encoders: each maps a batch of images or grids to features `[B, F]`."""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxreplay.dqn.inputs import copy_inputs
from jaxreplay.dqn.layers import Encoder, PatchConv, apply_activation, apply_layer_norm


class MinAtarCNN(Encoder):
    """One 3x3 convolution and one dense layer (Young and Tian 2019), for small grids.

    It takes `[B, H, W, C]`, or stacks `[B, k, H, W, C]`.

    Attributes:
      channels: The convolution's output channels.
      features: The width of the dense layer.
      layer_norm: Whether the dense layer is normalized before its ReLU.
      scale: The divisor of the input.
      pooled: If positive, the channels of a second convolution, whose global max pooling gives
        the dense layer translation-invariant features.
      dtype: The dtype of the computation and the output, as in Flax. Parameters stay float32.

    Examples:
      >>> grids = jnp.zeros((2, 10, 10, 4), bool)
      >>> MinAtarCNN().init_with_output(jax.random.key(0), grids)[0].shape
      (2, 128)
    """

    channels: int = 16
    features: int = 128
    layer_norm: bool = False
    scale: float = 1.0
    pooled: int = 0

    @nn.compact
    @copy_inputs
    def __call__(self, obs: Array) -> Array:
        if jnp.ndim(obs) not in (4, 5):
            raise ValueError(
                f"MinAtarCNN takes [B, H, W, C] or [B, k, H, W, C], but obs has shape "
                f"{jnp.shape(obs)}."
            )
        x = _merge_frames_into_channels(jnp.asarray(obs, jnp.float32)) / self.scale
        conv = functools.partial(PatchConv, size=3, dtype=self.dtype)
        dense = functools.partial(nn.Dense, self.features, dtype=self.dtype)
        x = nn.relu(conv(self.channels, padding=int(self.pooled > 0))(x))
        interior = x[:, 1:-1, 1:-1] if self.pooled else x
        features = dense()(interior.reshape(len(x), -1))
        if self.pooled:
            maxima = nn.relu(conv(self.pooled)(x).max(axis=(1, 2)))
            # In one shared layer, the many grid features would dominate the few maxima.
            features += dense()(apply_layer_norm(maxima, self.dtype))
        return apply_activation(features, self.layer_norm, self.dtype)


class NatureCNN(Encoder):
    """The network of Mnih et al. 2015, for images of at least 36x36 pixels.

    Images may be grey or in colour, and stacked or not. The shorter of an image's first and last
    axes is its channel axis.

    Attributes:
      features: The width of the dense layer.
      layer_norm: Whether each layer is normalized before its ReLU.
      scale: The divisor of the input. If None, the input must be uint8, and is divided by 255.
      dtype: The dtype of the computation and the output, as in Flax. Parameters stay float32.

    Examples:
      >>> stacks = jnp.zeros((2, 4, 64, 64, 3), jnp.uint8)
      >>> jax.eval_shape(NatureCNN().init_with_output, jax.random.key(0), stacks)[0].shape
      (2, 512)
    """

    features: int = 512
    layer_norm: bool = False
    scale: float | None = None

    @nn.compact
    @copy_inputs
    def __call__(self, obs: Array) -> Array:
        x = _preprocess_images("NatureCNN", obs, self.scale)
        for channels, size, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            x = PatchConv(channels, size, stride, dtype=self.dtype)(x)
            x = apply_activation(x, self.layer_norm, self.dtype)
        x = nn.Dense(self.features, dtype=self.dtype)(x.reshape(len(x), -1))
        return apply_activation(x, self.layer_norm, self.dtype)


class ImpalaCNN(Encoder):
    """The residual network of Espeholt et al. 2018. It takes `NatureCNN`'s layouts, in any size.

    Attributes:
      channels: The channels of each stage: a convolution, a stride-2 pooling, two residual blocks.
      features: The width of the dense layer.
      layer_norm: Whether each residual block's input, and the dense layer, is normalized.
      scale: The divisor of the input. If None, the input must be uint8, and is divided by 255.
      dtype: The dtype of the computation and the output, as in Flax. Parameters stay float32.

    Examples:
      >>> images = jnp.zeros((2, 64, 64, 3), jnp.uint8)
      >>> jax.eval_shape(ImpalaCNN().init_with_output, jax.random.key(0), images)[0].shape
      (2, 256)
    """

    channels: Sequence[int] = (16, 32, 32)
    features: int = 256
    layer_norm: bool = False
    scale: float | None = None

    @nn.compact
    @copy_inputs
    def __call__(self, obs: Array) -> Array:
        x = _preprocess_images("ImpalaCNN", obs, self.scale)
        conv = functools.partial(PatchConv, size=3, padding=1, dtype=self.dtype)
        for channels in self.channels:
            x = nn.max_pool(conv(channels)(x), (3, 3), (2, 2), "SAME")
            for _ in range(2):
                hidden = conv(channels)(apply_activation(x, self.layer_norm, self.dtype))
                x += conv(channels)(nn.relu(hidden))
        x = nn.Dense(self.features, dtype=self.dtype)(nn.relu(x).reshape(len(x), -1))
        return apply_activation(x, self.layer_norm, self.dtype)


def has_channels_first(shape: tuple[int, ...]) -> bool:
    """Returns whether images end in `[C, H, W]`. The shorter outer axis is the channel axis."""
    return shape[-3] <= shape[-1]


def _preprocess_images(encoder: str, obs: Array, scale: float | None) -> Array:
    """Returns images in any supported layout as scaled floats, `[B, H, W, C]`."""
    if jnp.ndim(obs) not in (3, 4, 5):
        raise ValueError(
            f"{encoder} takes a batch of images or of stacks of them, such as [B, H, W, C] or "
            f"[B, k, H, W], but obs has shape {jnp.shape(obs)}."
        )
    if scale is None and obs.dtype != jnp.uint8:
        raise TypeError(
            f"{encoder} takes uint8 pixels and divides them by 255, but obs is {obs.dtype}. Pass "
            "the frames unscaled, or set scale."
        )
    x = obs[..., None] if obs.ndim == 3 else obs
    x = jnp.moveaxis(x, -3, -1) if has_channels_first(x.shape) else x
    return _merge_frames_into_channels(x).astype(jnp.float32) / (255 if scale is None else scale)


def _merge_frames_into_channels(x: Array) -> Array:
    """Reshapes stacks `[B, k, H, W, C]` to `[B, H, W, k * C]`."""
    return jnp.moveaxis(x, 1, -2).reshape(len(x), *x.shape[2:4], -1) if x.ndim == 5 else x
