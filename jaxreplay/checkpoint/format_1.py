"""Migrates checkpoints of format 1.

In format 1, every step shared its `obs` with the preceding `next_obs` of its episode. So steps had
no `obs_location`, each ring had a write pointer for observations, and the observation rings for
stacks of three or more frames were slightly shorter. Bools and narrow floats were stored in their
own dtypes, and observation leaves were not bundled.
"""

import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._utils.devices import get_device_sharding
from jaxreplay.buffer import observations
from jaxreplay.buffer.snapshot import Name, NamedArrays
from jaxreplay.buffer.state import Config
from jaxreplay.checkpoint.format import get_stored_name

if TYPE_CHECKING:
    from jaxreplay.checkpoint.arrays import Reader

OBS_POINTER = "head_obs_slot"
MISSING: tuple[Name, ...] = (
    ("obs_location", 0),
    ("pointer", "cut_episodes"),
    ("count", "suspect_filler"),
)


def read_ring(reader: Reader, config: Config, index: int, like: Any, sharding: Any) -> jax.Array:
    """Returns observation bundle `index` in the current format, with the shape of `like`."""
    bundle, row_axis = config.obs_bundles[index], like.ndim - 2
    source_rows = _compute_source_rows(reader, config)
    names = [get_stored_name(("obs", leaf_index)) for leaf_index in bundle.leaf_indices]
    if len(names) == 1:
        return reader.array(
            names[0], like, sharding, row_axis, source_rows, observations.encode_rows
        )
    shapes = (jax.ShapeDtypeStruct((*like.shape[:-1], n), bundle.leaf.dtype) for n in bundle.sizes)
    leaves = [
        reader.array(name, shape, sharding, row_axis, source_rows)
        for name, shape in zip(names, shapes, strict=True)
    ]
    join = jax.jit(
        lambda leaves: observations.encode_rows(bundle.join(leaves)), out_shardings=sharding
    )
    ring: jax.Array = join(leaves)
    return ring


def copy_ring(reader: Reader, config: Config, index: int, ring: np.ndarray) -> None:
    """Like `read_ring`, but fills the host array `ring`."""
    first_leaf, *other_leaves = config.obs_bundles[index].leaf_indices
    if other_leaves:
        host_sharding = get_device_sharding(jax.local_devices(backend="cpu")[0])
        ring[...] = read_ring(reader, config, index, ring, host_sharding)
    else:
        source_rows = _compute_source_rows(reader, config)
        reader.read_into(
            get_stored_name(("obs", first_leaf)), ring, source_rows, observations.encode_rows
        )


def add_missing_arrays(config: Config, arrays: NamedArrays, obs_pointer: jax.Array) -> NamedArrays:
    """Returns the small arrays of one buffer or shard, with the `MISSING` ones computed."""
    size, ring_length = arrays["pointer", "size"], config.ring_length
    arrays = arrays | {
        ("pointer", "cut_episodes"): jnp.zeros_like(size),
        ("count", "suspect_filler"): jnp.zeros_like(arrays["count", "steps_added"]),
    }
    if config.holds_items:
        return arrays
    episode, episode_step = (
        arrays[name, 0].reshape(-1, ring_length) for name in ("episode", "episode_step")
    )
    slot = jnp.arange(ring_length, dtype=jnp.int32)[None]
    age = (arrays["pointer", "slot"][:, None] - 1 - slot) % ring_length
    episodes_since = (arrays["pointer", "newest_episode"][:, None] - episode) & (2**30 - 1)
    pointer, old_length = obs_pointer[:, None], _compute_obs_ring_length(config)
    obs_slot = (pointer - 2 - age - episodes_since) % old_length
    obs_slot += jnp.where(obs_slot < pointer, 0, observations.get_ring_length(config) - old_length)
    is_start_evicted = ((age == size[:, None] - 1) & (episode_step > 0)).any(axis=1)
    return arrays | {
        ("obs_location", 0): observations.make_shared_locations(config, obs_slot.ravel()),
        ("pointer", "cut_episodes"): is_start_evicted.astype(jnp.int32),
    }


def _compute_obs_ring_length(config: Config) -> int:
    final_obs_count = math.ceil(config.ring_length / config.min_mean_episode_length)
    return config.ring_length + final_obs_count + config.num_frames


def _compute_source_rows(reader: Reader, config: Config) -> np.ndarray | None:
    """Returns the stored row for each row of the loaded rings, or `None` for the identity."""
    old_length, new_length = _compute_obs_ring_length(config), observations.get_ring_length(config)
    if old_length == new_length:
        return None
    # The new slots are inserted at the write pointer, where no step refers to them.
    slot, pointer = np.arange(new_length), reader.read_host_array(OBS_POINTER)[..., None]
    source = np.where(slot < pointer, slot, np.maximum(slot - (new_length - old_length), pointer))
    rows: np.ndarray = source + old_length * np.arange(pointer.shape[-2])[:, None]
    return rows.reshape(*pointer.shape[:-2], -1)
