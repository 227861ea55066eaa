"""Compiles for an H100 on a machine without one. It needs the `gpu-compiler` extra."""

import functools
import os

import jax
from jax.experimental import topologies

from jaxreplay import backend

# The GPU's published figures, in the text form of XLA's `GpuTargetConfigProto`.
_DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "memory_bandwidth": 3_352_320_000_000,
    "device_memory_size": 84_929_347_584,
}
_TARGET = (
    'platform_name: "CUDA" dnn_version_info { major: 9 minor: 12 } gpu_device_info { '
    "cuda_compute_capability { major: 9 } "
    + " ".join(f"{name}: {value}" for name, value in _DEVICE.items())
    + " }"
)


@functools.cache
def get_mesh(count=1):
    """Returns a mesh of `count` H100s along the axis "x". Call it before JAX computes anything."""
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.config.update("jax_platforms", "cpu")
    # Buffers that are then created for the CPU, as abstract states are, get a GPU's trees.
    backend.TREE_LAYOUTS.clear()
    jax.devices()  # This loads the CUDA plugin.
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=_TARGET, topology=f"1x1x{count}"
    )
    return jax.sharding.Mesh(topology.devices, "x")


def assign_sharding(tree, count=1, spec=None):
    """Returns the shapes of `tree` with a sharding over H100s, replicated by default."""
    sharding = jax.NamedSharding(get_mesh(count), spec or jax.P())
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)
