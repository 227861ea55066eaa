"""Resolves the options, the devices and the memory requirement of the new buffer."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from inspect import signature
from typing import Any

import jax
from jax.sharding import NamedSharding

from jaxreplay._utils import devices, formatting
from jaxreplay._utils.devices import get_memory_size
from jaxreplay.buffer.state import Config, State, get_layout_leaf, get_shard_count, nbytes
from jaxreplay.inspection import access
from jaxreplay.writing import create


@dataclasses.dataclass(frozen=True)
class Target:
    """The description of the new buffer.

    Attributes:
      config: The configuration of one shard.
      alpha: The priority exponent.
      sharding: How the environments are split over a mesh, or `None` for one device.
      device: The device that an unsharded buffer is committed to, if any.
    """

    config: Config
    alpha: Any
    sharding: NamedSharding | None
    device: Any

    @property
    def num_shards(self) -> int:
        return _count_shards(self.sharding)

    def replace_config(self, **changes: Any) -> Target:
        return dataclasses.replace(self, config=dataclasses.replace(self.config, **changes))

    def allocate_shard(self, device: Any) -> State:
        with jax.default_device(device):
            return create.allocate_state(self.config, self.alpha)

    def select_build_devices(self, sources: Sequence[State]) -> dict[int, list[Any]]:
        """Returns the devices on which to build each local shard, or raises if memory is too low.

        Args:
          sources: The shards of the input buffers, each on one device.
        """
        devices, shard_bytes = (
            self._get_shard_devices(),
            nbytes(create.make_abstract_state(self.config)),
        )
        for device in itertools.chain(*devices.values()):
            create.validate_memory_size(self.config, device)
            resident_bytes, transfer_bytes = _count_source_bytes(sources, device)
            required_bytes = shard_bytes + resident_bytes + transfer_bytes
            if required_bytes <= get_memory_size(device):
                continue
            # An input in host memory can be larger than the accelerator that receives a part of
            # it. Then build the result on the first input's device, and transfer only the result.
            fallback = get_layout_leaf(sources[0]).device
            if (
                self.sharding is None
                and shard_bytes + resident_bytes <= get_memory_size(device)
                and shard_bytes + sum(_count_source_bytes(sources, fallback))
                <= get_memory_size(fallback)
            ):
                return {0: [fallback]}
            raise ValueError(
                f"The new buffer needs {formatting.format_bytes(shard_bytes)} on {device}, and "
                f"{formatting.format_bytes(required_bytes)} together with the input buffers, but "
                f"the device has {formatting.format_bytes(get_memory_size(device))}. Lower the "
                "capacity, or pass device or sharding to build it elsewhere."
            )
        return devices

    def _get_shard_devices(self) -> dict[int, list[Any]]:
        """Returns this process's devices, by the index of the shard that they hold."""
        if self.sharding is None:
            return {0: [self.device or jax.local_devices()[0]]}
        devices: dict[int, list[Any]] = {}
        slices = self.sharding.addressable_devices_indices_map((self.num_shards,))
        for device, index in slices.items():
            if index:
                devices.setdefault(index[0].start or 0, []).append(device)
        return devices

    def assemble_shards(self, shards: Sequence[State]) -> State:
        """Returns the new buffer, given one shard for each device of `select_build_devices`."""
        sharding = self.sharding
        if sharding is None:
            return shards[0] if self.device is None else jax.device_put(shards[0], self.device)

        def assemble_leaf(*arrays: jax.Array) -> jax.Array:
            shape = (self.num_shards * len(arrays[0]), *arrays[0].shape[1:])
            return jax.make_array_from_single_device_arrays(shape, sharding, list(arrays))

        state: State = jax.tree.map(assemble_leaf, *shards)
        return state


def resolve_target(
    states: Sequence[State], capacity: float, overrides: Mapping[str, Any]
) -> Target:
    """Returns the target that has the options of `states[0]`, updated with `overrides`."""
    old_config, old_shard_count = states[0].config, get_shard_count(states[0])
    init: Any = create.init_items if old_config.holds_items else create.init
    names = [x.name for x in signature(init).parameters.values() if x.kind is x.KEYWORD_ONLY]
    for name in overrides:
        if name not in names:
            raise TypeError(
                f"{name} is not an option of {init.__name__}, which created this buffer. Its "
                f"options are {', '.join(names)}."
            )
    sharding, device = overrides.get("sharding"), overrides.get("device")
    if "sharding" not in overrides and device is None:
        sharding = _get_sharding(states[0])

    options = {name: getattr(old_config, name) for name in names if hasattr(old_config, name)}
    if old_shard_count > 1:
        options["num_envs"] = old_config.num_rings * old_shard_count
    if prioritized := [x for x in states if x.config.prioritized]:
        options["alpha"] = access.read_priority_settings(prioritized[0]).alpha.max()
    options |= {**overrides, "sharding": sharding}
    # Tracing `init` validates the options and allocates nothing.
    config = jax.eval_shape(
        lambda: init(old_config.example.make_example(), capacity, **options)
    ).config
    if _count_shards(sharding) == old_shard_count and "num_envs" not in overrides:
        # Shards that were created inside `shard_map` may have no environment axis.
        config = dataclasses.replace(config, num_envs=old_config.num_envs)
    device = _resolve_device(states[0], device) if sharding is None else None
    config = config if device is None else config.with_tree_layout(device)
    return Target(config, options.get("alpha", create.ALPHA), sharding, device)


def _count_shards(sharding: NamedSharding | None) -> int:
    return 1 if sharding is None else create.count_shards(sharding)


def _get_sharding(state: State) -> NamedSharding | None:
    """Returns the sharding of a state's environments, or `None` if it is not stored on a mesh."""
    sharding = getattr(get_layout_leaf(state), "sharding", None)
    if isinstance(sharding, NamedSharding):
        sharding = sharding.update(spec=jax.P(*sharding.spec[:1] or [None]))
        if create.count_shards(sharding) == get_shard_count(state):
            return sharding
    if get_shard_count(state) > 1:
        raise ValueError(
            f"state has {get_shard_count(state)} shards, but its arrays have no matching "
            "NamedSharding. Pass sharding=NamedSharding(mesh, P('x')), or sharding=None for one "
            "device."
        )
    return None


def _resolve_device(first_state: State, device: Any) -> Any:
    """Returns the device to commit an unsharded result to, or `None` to leave it uncommitted."""
    leaf = get_layout_leaf(first_state)
    if device is None and isinstance(leaf, jax.Array):
        current_device = leaf.addressable_data(0).device
        if leaf.committed or current_device != jax.local_devices()[0]:
            return current_device
    return devices.resolve_device(device)


def _count_source_bytes(sources: Sequence[State], device: Any) -> tuple[int, int]:
    """Returns the bytes of the sources on `device`, and of the largest one on another device.

    Sources on other devices are transferred one at a time.
    """
    distinct = {id(x): x for x in sources}.values()  # As in `merge([state, state])`.
    resident = [nbytes(x) for x in distinct if get_layout_leaf(x).device == device]
    remote = [nbytes(x) for x in distinct if get_layout_leaf(x).device != device]
    return sum(resident), max(remote, default=0)
