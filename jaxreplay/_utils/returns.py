"""Computes n-step returns, for the samplers and the DQN's sequence loss."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._utils.arrays import expand_mask, mask_tree
from jaxreplay.types import PyTree


def compute_n_step_return(rewards: PyTree, mask: Array, gamma: Any) -> tuple[PyTree, Array, Array]:
    """Returns the discounted sum of each window's rewards, its length, and `gamma**length`.

    Args:
      rewards: Leaves `[..., n, *reward_shape]`. Each is summed in float32 or wider.
      mask: `[..., n]` true for the window's steps, which are a prefix of the axis.
      gamma: The discount per step, a scalar.
    """
    axis, length = mask.ndim - 1, mask.sum(axis=-1, dtype=jnp.int32)

    def promote_reward(x: Array) -> Array:
        return x if jnp.issubdtype(x.dtype, jnp.inexact) and x.itemsize >= 4 else jnp.float32(x)

    rewards = jax.tree.map(promote_reward, rewards)
    dtype = max(
        (jnp.finfo(x.dtype).dtype for x in jax.tree.leaves(rewards)), key=lambda x: x.itemsize
    )
    # With integer exponents, the gradient at `gamma=0` is finite.
    exponents = lax.iota(jnp.int32, mask.shape[-1] + 1)
    powers = lax.pow(jnp.broadcast_to(jnp.asarray(gamma, dtype), exponents.shape), exponents)

    def sum_discounted(x: Array) -> Array:
        weights = expand_mask(lax.expand_dims(powers[:-1].astype(x.dtype), range(axis)), x)
        return mask_tree(mask, weights * x).sum(axis=axis)

    discount = powers.at[length].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return jax.tree.map(sum_discounted, rewards), length, discount
