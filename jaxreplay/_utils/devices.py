"""Devices: resolves `device` arguments, and finds how much memory a device has."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.sharding import Sharding


def resolve_device(device: Any) -> Any:
    """Validates a `device` argument. Returns `None` if the state is to be uncommitted."""
    if device is None:
        # Arrays created under `jax.default_device` are uncommitted, so JAX can transfer them after
        # the context exits. Commit the state to that device.
        default = None if is_tracing() else jax.default_device.value
        device = default and as_device("jax.default_device", default)
        return None if device == jax.local_devices()[0] else device
    return as_device("device", device)


def as_device(name: str, device: Any) -> Any:
    """Returns a device of this process, given it or the name of its platform."""
    resolved = device
    if isinstance(device, str):
        with contextlib.suppress(RuntimeError):
            resolved = jax.local_devices(backend=device)[0]
    if not isinstance(resolved, jax.Device) or resolved.process_index != jax.process_index():
        raise ValueError(
            f"{name} must be a device of this process, or a platform that it has, but got "
            f'{device!r}. Pass "cpu", or one of jax.local_devices().'
        )
    return resolved


def is_tracing() -> bool:
    return isinstance(jnp.zeros(()), jax.core.Tracer)


@functools.cache
def get_device_sharding(device: Any) -> Sharding:
    """Returns the sharding of arrays that are committed to `device`."""
    with jax.ensure_compile_time_eval():
        sharding: Sharding = jax.device_put(np.int32(0), device).sharding
    return sharding


@contextlib.contextmanager
def without_mesh() -> Iterator[None]:
    """Suspends the caller's `jax.set_mesh`, in a block or as a decorator.

    Eager functions run programs on one shard at a time. Under a mesh, `jit` rejects arguments that
    are committed to only some of the mesh's devices.
    """
    with jax.set_mesh(None):
        yield


def get_memory_size(device: Any) -> int:
    """Returns a device's memory in bytes. For a CPU device, returns the host's limit."""
    return int((device.memory_stats() or {}).get("bytes_limit") or _get_host_memory_size())


def _get_host_memory_size(root: Path = Path("/")) -> int:
    """Returns the machine's memory, or the lowest limit of this process's control groups."""
    limits, groups = [psutil.virtual_memory().total], root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # Linux's control groups of version 1 name their controllers, and those of version 2 do not.
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        group_path = Path(group.lstrip("/"))
        for directory in (group_path, *group_path.parents):
            with contextlib.suppress(OSError, ValueError):  # It is absent, or says "max".
                limits.append(int((root / "sys/fs/cgroup" / mount / directory / name).read_text()))
    return int(min(limits))
