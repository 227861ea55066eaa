"""Creates empty buffers."""

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jaxreplay._utils import arguments, formatting, records
from jaxreplay._utils.devices import (
    as_device,
    get_device_sharding,
    get_memory_size,
    is_tracing,
    resolve_device,
)
from jaxreplay.buffer import observations, priorities, steps
from jaxreplay.buffer.layout import Spec
from jaxreplay.buffer.state import MAX_CAPACITY, Config, State, nbytes
from jaxreplay.inputs import casting
from jaxreplay.types import PyTree, Transition

ALPHA = 0.6


def init(
    example: Transition,
    capacity: float,
    *,
    num_envs: int | None = None,
    prioritized: bool = True,
    alpha: ArrayLike = ALPHA,
    weight_norm: Literal["batch", "buffer"] = "batch",
    frame_stack: int | None = None,
    stack_padding: Literal["zeros", "repeat"] = "zeros",
    min_mean_episode_length: float = 1,
    evict: Literal["step", "episode"] = "step",
    continuity: Literal["observations", "flags"] = "observations",
    sharding: NamedSharding | None = None,
    device: Any = None,
) -> State:
    """Returns an empty buffer of transitions.

    Args:
      example: One step, without leading axes: arrays, Python scalars or `ShapeDtypeStruct`s.
        The flags are stored as bool, an integer reward as float32, and all else as
        `jnp.asarray` would type it.
      capacity: Steps over all environments, rounded up to a multiple of `num_envs`.
      num_envs: The length of the environment axis in `add`, or `None` for no such axis. Each
        environment has a separate ring.
      prioritized: If false, draws are uniform and no tree is allocated.
      alpha: A step is drawn in proportion to `priority**alpha`. It may be traced.
      weight_norm: Whether weights are divided by the largest in the batch or in the buffer.
      frame_stack: If k, single frames are added and stacks of k are sampled.
      stack_padding: The padding of a stack before its episode's first frame.
      min_mean_episode_length: An episode of k steps has k + 1 observations, and slots are allocated
        for this mean length. If episodes are shorter, the oldest steps are evicted early.
      evict: Whether to evict only the oldest step, or its entire episode.
      continuity: With "observations", a step whose `obs` is not the previous `next_obs` starts a
        new episode. With "flags", only `terminated` and `truncated` end one.
      sharding: Splits the environments over devices, as in `NamedSharding(mesh, P("x"))`.
      device: The device to commit the buffer to, such as `jax.devices("cpu")[0]` for host
        memory, or a platform's name. `jax.default_device` around this call does the same.

    Examples:
      >>> example = replay.Transition(np.zeros(4), 0, 0.0, np.zeros(4), False, False)
      >>> state = replay.init(example, 1e3, num_envs=8)
      >>> replay.capacity(state), int(replay.size(state))
      (1000, 0)
    """
    return _create_state(
        _infer_transition_spec(example),
        capacity,
        num_envs,
        alpha,
        weight_norm,
        sharding,
        device,
        holds_items=False,
        prioritized=arguments.validate_flag("prioritized", prioritized),
        frame_stack=None
        if frame_stack is None
        else arguments.validate_integer("frame_stack", frame_stack),
        stack_padding=arguments.validate_choice(
            "stack_padding", stack_padding, ("zeros", "repeat")
        ),
        min_mean_episode_length=float(
            arguments.validate_range("min_mean_episode_length", min_mean_episode_length, 1)
        ),
        evict=arguments.validate_choice("evict", evict, ("step", "episode")),
        continuity=arguments.validate_choice("continuity", continuity, ("observations", "flags")),
    )


def init_items(
    example: PyTree,
    capacity: float,
    *,
    num_envs: int | None = None,
    prioritized: bool = True,
    alpha: ArrayLike = ALPHA,
    weight_norm: Literal["batch", "buffer"] = "batch",
    sharding: NamedSharding | None = None,
    device: Any = None,
) -> State:
    """Returns an empty buffer of plain items: any pytree like `example`, with no episodes.

    The other arguments are those of `init`. Fill it with `add`, and read it with `sample_items`.

    Examples:
      >>> state = replay.init_items({"board": np.zeros((3, 3), np.int8), "value": 0.0}, 100)
      >>> state = replay.add(state, {"board": np.ones((7, 3, 3), np.int8), "value": np.ones(7)})
      >>> int(replay.size(state))
      7
    """
    spec = casting.infer_spec("example", example)
    if not spec.leaves:
        raise ValueError(f"example must hold at least one array, but got {example!r}.")
    options = {
        "holds_items": True,
        "prioritized": arguments.validate_flag("prioritized", prioritized),
    }
    return _create_state(spec, capacity, num_envs, alpha, weight_norm, sharding, device, **options)


def init_without_rings(
    example: Transition, capacity: float, device: Any, options: dict[str, Any]
) -> State:
    """Like `init`, for external observations, which it does not allocate."""
    # Under `jit`, the rings that are dropped are never allocated.
    create_state = jax.jit(
        lambda: observations.without_rings(init(example, capacity, device=device, **options)),
        out_shardings=device and get_device_sharding(device),
    )
    validate_memory_size(create_state.eval_shape().config, device)
    state: State = create_state()
    return state


def _infer_transition_spec(example: Transition) -> Spec:
    if not isinstance(example, Transition):
        raise TypeError(
            f"example must be a jaxreplay.Transition, but got {type(example).__name__}. To store "
            "another pytree, use init_items."
        )
    step = casting.infer_spec("example", example).make_example()
    for name in ("terminated", "truncated"):
        if getattr(flag := getattr(step, name), "shape", None) != ():
            raise ValueError(
                f"example.{name} must be a scalar, but got {formatting.format_leaf(flag)}. The "
                "example is one step of one environment, without leading axes; pass num_envs for "
                "those."
            )
    if not jax.tree.leaves(step.reward):
        raise ValueError(
            f"example.reward must hold at least one number, but got {example.reward!r}. Pass 0.0."
        )
    obs, next_obs = (jax.tree.map(np.shape, x) for x in (step.obs, step.next_obs))
    if obs != next_obs:
        raise ValueError(
            f"example.next_obs has shapes {next_obs}, but example.obs has {obs}. They share their "
            "storage, so give them the same structure and shapes."
        )
    flag = jax.ShapeDtypeStruct((), bool)
    reward = jax.tree.map(
        lambda x: x if jnp.issubdtype(x.dtype, jnp.inexact) else x.update(dtype=np.float32),
        step.reward,
    )
    return Spec.from_tree(
        step.replace(reward=reward, next_obs=step.obs, terminated=flag, truncated=flag)
    )


def _create_state(
    example: Spec,
    capacity: float,
    num_envs: int | None,
    alpha: ArrayLike,
    weight_norm: str,
    sharding: NamedSharding | None,
    device: Any,
    **options: Any,
) -> State:
    num_envs = None if num_envs is None else arguments.validate_integer("num_envs", num_envs)
    config = Config(
        example,
        ring_length=-(-arguments.validate_integer("capacity", capacity) // (num_envs or 1)),
        num_envs=num_envs,
        weight_norm=arguments.validate_choice("weight_norm", weight_norm, ("batch", "buffer")),
        **options,
    )
    alpha = arguments.validate_range("alpha", alpha, 0)
    if sharding is None:
        device = resolve_device(device)
        config = config.with_tree_layout(device)
        validate_memory_size(config, device)
        state: State = (allocate_state if device is None else _make_device_allocator(device))(
            config, alpha
        )
        return state
    if device is not None:
        raise ValueError(
            "device puts a buffer on one device, and sharding splits it over several. Pass only "
            "one of them."
        )
    shard_count, device = count_shards(sharding), next(iter(sharding.addressable_devices))
    config = shard_config(config, shard_count).with_tree_layout(device)
    validate_memory_size(config, device)
    allocate_shards = jax.shard_map(
        functools.partial(allocate_state, config),
        mesh=sharding.mesh,
        in_specs=jax.P(),
        out_specs=sharding.spec,
    )
    state = jax.jit(allocate_shards, out_shardings=sharding)(alpha)
    return state


def count_shards(sharding: NamedSharding) -> int:
    if not isinstance(sharding, NamedSharding) or len(sharding.spec) != 1:
        raise ValueError(
            "sharding must split one axis, the environments', as in NamedSharding(mesh, P('x')), "
            f"but got {sharding!r}."
        )
    return sharding.num_devices // sharding.shard_shape((sharding.num_devices,))[0]


def shard_config(config: Config, shard_count: int) -> Config:
    """Returns the configuration of one of `shard_count` equal parts of a buffer."""
    if config.num_rings % shard_count:
        raise ValueError(
            f"num_envs={config.num_envs} does not divide among {shard_count} devices. Use a "
            f"multiple of {shard_count} environments, or another number of devices."
        )
    return dataclasses.replace(config, num_envs=config.num_envs and config.num_envs // shard_count)


def validate_memory_size(config: Config, device: Any = None) -> None:
    """Raises if a buffer or shard is too large for int32 indices or the device's memory."""
    num_obs = config.num_rings * observations.get_ring_length(config)
    required_bytes = nbytes(make_abstract_state(config))
    device = as_device("device", device or jax.default_device.value or jax.local_devices()[0])
    # Traced code allocates nothing here, and may be meant for another machine.
    available_bytes = np.inf if is_tracing() else get_memory_size(device)
    if config.capacity > MAX_CAPACITY or num_obs >= 2**31:
        problem = f"indices address at most {MAX_CAPACITY:,} steps on a device"
    elif required_bytes > available_bytes:
        problem = f"{device} has {formatting.format_bytes(available_bytes)}"
    else:
        return
    raise ValueError(
        f"A capacity of {config.capacity:,} needs {required_bytes:,} bytes "
        f"({formatting.format_bytes(required_bytes)}), but {problem}. Lower the capacity, or pass "
        "sharding to use more devices. Smaller dtypes, frame_stack and min_mean_episode_length "
        "save memory too, and a HostBuffer can keep observations in host memory or on disk."
    )


def make_abstract_state(config: Config) -> State:
    """Returns a state of `ShapeDtypeStruct`s."""
    state: State = allocate_state.eval_shape(config, 0.0)
    return state


@functools.cache
def _make_device_allocator(device: Any) -> Any:
    return jax.jit(allocate_state, static_argnums=0, out_shardings=get_device_sharding(device))


@functools.partial(jax.jit, static_argnums=0)
def allocate_state(config: Config, alpha: ArrayLike) -> State:
    """Returns an empty buffer, or one shard, of a checked configuration."""
    records.register_with_flax()
    fields = (
        steps.create_fields(config)
        | observations.create_fields(config)
        | priorities.create_fields(config, alpha)
    )
    return State(**fields, config=config)
