"""Defines `State` and its static `Config`, and validates `state` arguments."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from jaxreplay import backend
from jaxreplay._utils.records import Record
from jaxreplay.buffer.layout import Bundle, Spec, Table, build_bundles

# Per device. Slots are int32, each step has up to two observations, and sums of slots must not
# overflow.
MAX_CAPACITY = 2**29


def _make_int32_spec(*shape: int) -> Spec:
    return Spec.from_tree(jax.ShapeDtypeStruct(shape, np.int32))


@dataclasses.dataclass(frozen=True)
class Config:
    """The options of `init`. In a sharded state, sizes refer to one shard.

    Attributes:
      example: The spec of one step as `add` receives it: a `Transition`, or a plain item.
      holds_items: Whether `example` is a plain item.
      ring_length: Steps per environment.
      has_segment_boundaries: Whether `resize` or `merge` may have stored non-consecutive items in
        adjacent slots. Each item then has an episode number, which identifies its segment.
      external_obs: Whether the observation rings are stored outside the state, in a `HostBuffer`'s
        files. Such a state is never returned to the user.
      tree_layout: The shape of the trees, chosen for the device on which the state was created.
        Every layout is correct on every platform.
    """

    example: Spec
    holds_items: bool
    ring_length: int
    num_envs: int | None
    prioritized: bool
    weight_norm: str
    frame_stack: int | None = None
    stack_padding: str = "zeros"
    min_mean_episode_length: float = 1
    evict: str = "step"
    continuity: str = "observations"
    has_segment_boundaries: bool = False
    external_obs: bool = False
    tree_layout: str = dataclasses.field(default_factory=backend.choose_tree_layout)

    @property
    def num_rings(self) -> int:
        return self.num_envs or 1

    @property
    def env_axes(self) -> tuple[int, ...]:
        """The leading axes of one step from each environment."""
        return () if self.num_envs is None else (self.num_envs,)

    @property
    def capacity(self) -> int:
        return self.num_rings * self.ring_length

    @property
    def num_frames(self) -> int:
        return self.frame_stack or 1

    @functools.cached_property
    def obs(self) -> Spec:
        return Spec.from_tree(None if self.holds_items else self.example.make_example().obs)

    @functools.cached_property
    def obs_bundles(self) -> tuple[Bundle, ...]:
        """The observation leaves that each array stores."""
        return build_bundles(self.obs.leaves)

    @functools.cached_property
    def table(self) -> Table:
        """The fields of each slot. Observations are stored in separate rings."""
        if self.holds_items:
            return Table(
                (
                    ("item", self.example),
                    *[("episode", _make_int32_spec())] * self.has_segment_boundaries,
                )
            )
        example = self.example.make_example()
        fields = {
            "mark": _make_int32_spec(),  # The episode's number and the two flags.
            "episode_step": _make_int32_spec(),
            # A slot, and a bit for each earlier frame of a stack: see `observations`.
            "obs_location": _make_int32_spec(1 + -(-(self.num_frames - 1) // 32)),
            "reward": Spec.from_tree(example.reward),
            "action": Spec.from_tree(example.action),
            "extras": Spec.from_tree(example.extras),
        }
        return Table(tuple(fields.items()), always_packed=("obs_location",))

    def with_tree_layout(self, device: Any) -> Config:
        """Returns this configuration with the faster trees for `device`, or the default device."""
        return dataclasses.replace(self, tree_layout=backend.choose_tree_layout(device))

    def __repr__(self) -> str:
        options = (field.name for field in dataclasses.fields(self)[2:-2])
        leaves = (f"{x.path.lstrip('.')}: {x.dtype}{list(x.shape)}" for x in self.example.leaves)
        return f"Config({', '.join([*(f'{k}={getattr(self, k)!r}' for k in options), *leaves])})"


class State(Record):
    """A replay buffer: an immutable pytree created by `init`. Its fields are opaque.

    A sharded state is split along the leading axis of every leaf, so one `PartitionSpec` applies to
    all leaves.
    """

    # Each field is read and written only by the module in its comment.
    pointers_and_counts: Array  # steps
    step_table: tuple[Array, ...]  # steps
    obs_rings: tuple[Array, ...]  # observations
    step_priorities: Array | None  # priorities
    mass_trees: tuple[Array, ...]  # priorities
    priority_scalars: Array | None  # priorities
    config: Config = dataclasses.field(metadata={"static": True})


def get_layout_leaf(state: State) -> Any:
    """Returns a small `[..., environments, n]` leaf, with the state's vmap axes and sharding."""
    return state.pointers_and_counts


def get_shard_count(state: State) -> int:
    count: int = get_layout_leaf(state).shape[-2] // state.config.num_rings
    return count


def get_vmap_shape(state: State) -> tuple[int, ...]:
    return tuple(get_layout_leaf(state).shape[:-2])


def get_device(state: State) -> Any:
    """Returns the state's single device, or `None` if it has a mesh or no sharding."""
    sharding = getattr(get_layout_leaf(state), "sharding", None)
    if sharding is None or isinstance(sharding, jax.NamedSharding) or sharding.num_devices > 1:
        return None
    return next(iter(sharding.device_set))


def copy_to_state_device(tree: Any, state: State) -> Any:
    """Returns a copy of JAX or NumPy arrays, committed to a device only if `state` is."""
    leaf = get_layout_leaf(state)
    sharding = leaf.sharding if getattr(leaf, "committed", False) else None
    # On a CPU, `device_put` aliases NumPy memory regardless of its options.
    return jax.tree.map(lambda x: jnp.copy(jax.device_put(x, sharding)), tree)


def is_traced(state: State) -> bool:
    return isinstance(get_layout_leaf(state), jax.core.Tracer)


def is_donated(state: State) -> bool:
    leaf = get_layout_leaf(state)
    return isinstance(leaf, Array) and not is_traced(state) and leaf.is_deleted()


def nbytes(state: State) -> int:
    """Returns the bytes in a state's arrays, without reading them.

    Examples:
      >>> state = replay.init_items(np.zeros(1000, np.uint8), 1000, prioritized=False)
      >>> replay.nbytes(state) // 1000
      1000
    """
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(state))


def capacity(state: State) -> int:
    """Returns the maximum number of stored steps, over all environments.

    Examples:
      >>> replay.capacity(replay.init(example, 100, num_envs=8))
      104
    """
    validate_state(state)
    return state.config.capacity * get_shard_count(state)


def validate_state(state: State) -> None:
    if not isinstance(state, State):
        raise TypeError(
            f"state must be a buffer created by jaxreplay.init, but got {type(state).__name__}. "
            "Pass the buffer as the first argument."
        )


def validate_single_buffer(state: State, content_kind: str | None = None) -> None:
    """Raises unless `state` is one buffer or shard, of `content_kind` "steps" or "items"."""
    validate_state(state)
    if get_vmap_shape(state):
        raise ValueError(
            f"state is a batch of buffers of shape {get_vmap_shape(state)}, but a single buffer "
            "is expected. Call the function under jax.vmap, or select buffer i with "
            "jax.tree.map(lambda x: x[i], state)."
        )
    if get_shard_count(state) > 1:
        raise ValueError(
            f"state has {get_shard_count(state)} shards, but a single shard is expected. Call the "
            "function inside jax.shard_map, with the state's PartitionSpec in in_specs."
        )
    validate_content_kind(state, content_kind)


def validate_content_kind(state: State, content_kind: str | None) -> None:
    if content_kind == "steps" and state.config.holds_items:
        raise TypeError(
            "Expected a buffer of transitions, but state holds plain items. Read them with "
            "sample_items, get_items, sample_sequences or contents, or create the buffer with init."
        )
    if content_kind == "items" and not state.config.holds_items:
        raise TypeError(
            "Expected a buffer of plain items, but state holds transitions. Read them with "
            "sample or get, or create the buffer with init_items."
        )


def validate_concrete(state: State, caller: str) -> None:
    """Raises unless `state` is one buffer, possibly sharded, with readable values."""
    validate_state(state)
    if is_traced(state) or get_vmap_shape(state):
        raise ValueError(
            f"{caller} reads one concrete buffer, but state is traced or vmapped. Call it outside "
            "jit, scan and vmap, and select buffer i of a batch with "
            "jax.tree.map(lambda x: x[i], state). In traced code, use metrics, size and get."
        )
    if isinstance(get_layout_leaf(state), jax.ShapeDtypeStruct):
        raise ValueError(
            f"{caller} reads a buffer's values, but state has only shapes, as from "
            "jax.eval_shape. Pass a buffer that init or load returned."
        )
    validate_not_donated(state)


def validate_not_donated(state: State) -> None:
    if is_donated(state):
        raise ValueError(
            "state was donated to an earlier call. Continue with the state that the call "
            "returned, or omit donate=True to keep the input state valid."
        )


def to_host(x: Any) -> np.ndarray:
    """Returns an array in NumPy. If it spans several processes, all of them must call this."""
    if isinstance(x, Array) and not x.is_fully_addressable:
        x = multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)
