"""Converts a state to the named arrays of a checkpoint, and back onto the requested devices."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, Sharding

from jaxreplay._utils import counters
from jaxreplay._utils.devices import get_device_sharding, resolve_device
from jaxreplay.buffer import snapshot
from jaxreplay.buffer.layout import to_stored_dtype
from jaxreplay.buffer.snapshot import Name, NamedArrays
from jaxreplay.buffer.state import (
    Config,
    State,
    get_layout_leaf,
    get_shard_count,
    get_vmap_shape,
    to_host,
    validate_state,
)
from jaxreplay.checkpoint import format, format_1
from jaxreplay.checkpoint.format import Description, get_stored_name
from jaxreplay.writing.create import make_abstract_state, validate_memory_size

if TYPE_CHECKING:
    from jaxreplay.checkpoint.arrays import Reader

_PER_SHARD = snapshot.SHARD_SETTINGS + snapshot.SHARD_COUNTERS


def to_arrays(state: State) -> dict[str, Any]:
    """Returns the arrays to save, by stored name. The large ones alias those of `state`."""
    with jax.set_mesh(None):  # The caller's mesh need not be on the state's devices.
        arrays = snapshot.get_large_arrays(state) | snapshot.compute_small_arrays(state)
    arrays |= {name: to_host(arrays[name]) for name in _PER_SHARD if name in arrays}
    return {get_stored_name(name): array for name, array in arrays.items()}


def read_state(
    description: Description,
    reader: Reader,
    like: State | None,
    device: Any = None,
    external_obs: bool = False,
    rings: Sequence[np.ndarray] | None = None,
) -> State:
    """Returns the buffer in a checkpoint of any supported format.

    Args:
      description: The checkpoint's description.
      reader: A reader of its arrays.
      like: As in `load`.
      device: As in `load`.
      external_obs: Whether to omit the observation rings from the state, if `like` is `None`.
      rings: Host arrays that receive the observation rings.
    """
    description, version = _restore_num_envs(description, reader), description["jaxreplay_format"]
    format.validate_dtypes(description)
    if like is None:
        template = _create_template(description, device, external_obs)
    else:
        template = _adapt_like(description, like, device)
    mesh_sharding = _get_mesh_sharding(template)
    sharding = mesh_sharding or _get_default_sharding(template)
    with jax.set_mesh(None):  # The caller's mesh need not be on the devices of `sharding`.
        state = _read_arrays(reader, version, template, sharding, mesh_sharding)
        for index, ring in enumerate(rings or ()):
            if version == 1:
                format_1.copy_ring(reader, template.config, index, ring)
            else:
                reader.read_into(get_stored_name(("obs", index)), ring)
    return state


def _restore_num_envs(description: Description, reader: Reader) -> Description:
    """Sets `num_envs` in a description that lacks it although the arrays hold several rings.

    Earlier versions wrote such descriptions for buffers that `init` created inside `shard_map`.
    """
    if description["options"]["num_envs"] is None:
        ring_count = reader.read_host_array(get_stored_name(("pointer", "slot"))).shape[-1]
        if ring_count > 1:
            return description | {"options": description["options"] | {"num_envs": ring_count}}
    return description


def _create_template(description: Description, device: Any, external_obs: bool) -> State:
    """Returns the *template*: a state whose leaves have the shapes and shardings to load."""
    device = resolve_device(device) or format.find_saved_device(description)
    config = dataclasses.replace(format.parse_config(description), external_obs=external_obs)
    config = config.with_tree_layout(device)
    validate_memory_size(config, device)
    axes = tuple(description["vmap_axes"])
    template: State = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(axes + leaf.shape, leaf.dtype),
        make_abstract_state(config),
    )
    return _with_device(template, device)


def _adapt_like(description: Description, like: State, device: Any) -> State:
    """Validates `like`, and returns the template that it and `device` specify."""
    target_device = resolve_device(device) or format.find_saved_device(description)
    validate_state(like)
    like = _with_segment_boundaries(like, description["options"].get("has_seams", False))
    format.validate_like(description, like)
    is_sharded = get_shard_count(like) > 1
    if is_sharded and device is not None:
        raise ValueError(f"like is sharded, but device={device!r} is a single device. Omit device.")
    if device is None and (is_sharded or getattr(get_layout_leaf(like), "sharding", None)):
        return like
    return _with_device(like, target_device)


def _with_device(template: State, device: Any) -> State:
    if device is None:
        return template
    sharding = get_device_sharding(device)
    result: State = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), template
    )
    return result


def _with_segment_boundaries(like: State, has_boundaries: bool) -> State:
    """Returns `like` with the checkpoint's `has_segment_boundaries`, which adds a table column.

    Only `resize` and `merge` set that option, so `init` cannot create a matching `like`.
    """
    if like.config.has_segment_boundaries == has_boundaries:
        return like
    new_config = dataclasses.replace(like.config, has_segment_boundaries=has_boundaries)
    old_leaves = jax.tree.leaves(make_abstract_state(like.config))
    new_leaves, structure = jax.tree.flatten(make_abstract_state(new_config))
    leaves = [
        jax.ShapeDtypeStruct(
            (*leaf.shape[:-1], leaf.shape[-1] + new.shape[-1] - old.shape[-1]),
            leaf.dtype,
            sharding=getattr(leaf, "sharding", None),
        )
        for leaf, old, new in zip(jax.tree.leaves(like), old_leaves, new_leaves, strict=True)
    ]
    result: State = jax.tree.unflatten(structure, leaves)
    return result


def _get_mesh_sharding(template: State) -> NamedSharding | None:
    """Returns how `template` is sharded along its vmap axes and its environments, if it is."""
    sharding = getattr(get_layout_leaf(template), "sharding", None)
    shape = (*get_vmap_shape(template), get_shard_count(template))
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, jax.sharding.Mesh):
        sharding = sharding.update(spec=jax.P(*sharding.spec[: len(shape)]))
        if sharding.shard_shape(shape)[-1] == 1:
            return sharding
    if get_shard_count(template) > 1:
        raise ValueError(
            f"like has {get_shard_count(template)} shards, but its leaves have no matching "
            "sharding. Create it with init(..., sharding=...), or give its ShapeDtypeStructs "
            "that sharding."
        )
    return None


def _get_default_sharding(template: State) -> Sharding:
    """Returns the single-device sharding of `template`, or JAX's default if it has none."""
    sharding = getattr(get_layout_leaf(template), "sharding", None)
    if not isinstance(sharding, Sharding) or isinstance(sharding, NamedSharding):
        return jnp.zeros(()).sharding
    return sharding


def _read_arrays(
    reader: Reader,
    version: int,
    template: State,
    sharding: Sharding,
    mesh_sharding: NamedSharding | None,
) -> State:
    config, row_axis = template.config, len(get_vmap_shape(template))
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), template)
    small_shapes, large_shapes = (
        snapshot.compute_small_arrays.eval_shape(shapes),
        snapshot.get_large_arrays(shapes),
    )

    def read_array(name: Name, like: jax.ShapeDtypeStruct) -> jax.Array:
        if name in _PER_SHARD:
            saved = reader.read_host_array(get_stored_name(name))
            values = _convert_shard_count(name, saved, like.shape)
            return jax.make_array_from_callback(like.shape, sharding, values.__getitem__)
        if name[0] == "obs" and config.external_obs:
            return jnp.zeros(like.shape, like.dtype, device=sharding)
        if version == 1 and name[0] == "obs":
            return format_1.read_ring(reader, config, int(name[1]), like, sharding)
        convert = to_stored_dtype if version == 1 and name in large_shapes else None
        return reader.array(get_stored_name(name), like, sharding, row_axis, convert=convert)

    obs_pointer = None
    if version == 1:
        pointer_shape = small_shapes["pointer", "slot"]
        obs_pointer = reader.array(format_1.OBS_POINTER, pointer_shape, sharding, row_axis)
        small_shapes = {x: like for x, like in small_shapes.items() if x not in format_1.MISSING}
    small_arrays = {name: read_array(name, like) for name, like in small_shapes.items()}
    assemble = _build_assembler(config, row_axis, mesh_sharding)
    state = jax.block_until_ready(assemble(small_arrays, obs_pointer))
    del small_arrays  # Frees their memory before the large arrays are read.
    large_arrays = {name: read_array(name, like) for name, like in large_shapes.items()}
    return snapshot.with_large_arrays(state, large_arrays)


def _convert_shard_count(name: Name, saved: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Converts a per-shard setting or counter to `shape`, which may have another shard count.

    Every shard gets the maximum of a setting. The first shard gets the sum of a counter.
    """
    if saved.shape == shape:
        return saved
    if name in snapshot.SHARD_SETTINGS:
        return np.broadcast_to(saved.max(axis=-1, keepdims=True), shape)
    counter = np.zeros(shape, np.uint32)
    for vmap_index in np.ndindex(shape[:-2]):
        counter[vmap_index][0] = counters.split_into_halves(counters.sum_exactly(saved[vmap_index]))
    return counter


@functools.lru_cache(maxsize=8)
def _build_assembler(config: Config, vmap_axis_count: int, sharding: NamedSharding | None) -> Any:
    """Returns `snapshot.from_small_arrays`, jitted for these vmap axes and this sharding."""

    def assemble_shard(arrays: NamedArrays, obs_pointer: jax.Array | None) -> State:
        if obs_pointer is not None:
            arrays = format_1.add_missing_arrays(config, arrays, obs_pointer)
        return snapshot.from_small_arrays(config, arrays)

    assemble: Any = assemble_shard
    for _ in range(vmap_axis_count):
        assemble = jax.vmap(assemble)
    if sharding:
        spec = sharding.spec
        assemble = jax.shard_map(assemble, mesh=sharding.mesh, in_specs=spec, out_specs=spec)
    return jax.jit(assemble, out_shardings=sharding)
