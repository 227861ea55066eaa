"""The sharding of runs and environments over devices and processes."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxreplay._utils.devices import get_memory_size
from jaxreplay.train.errors import UsageError
from jaxreplay.types import PyTree


class Layout:
    """Every device holds all runs, and a shard of each run's environments.

    Arrays have a leading run axis only if there are several runs, because `vmap` over one run is
    slower than none.

    Attributes:
      constant: The `PartitionSpec` of a value that all runs and devices share. It has no run axis.
      per_run: The spec of a value that is replicated over the devices.
      per_env: The spec of a value that is sharded by environment.
    """

    def __init__(self, num_runs: int, devices_per_process: int | None = None) -> None:
        count = jax.local_device_count() if devices_per_process is None else devices_per_process
        if not 1 <= count <= jax.local_device_count():
            raise UsageError(
                f"--devices must be between 1 and {jax.local_device_count()}, the number that JAX "
                f"sees, not {count}. On a CPU, JAX_NUM_CPU_DEVICES sets that number."
            )
        devices = [d for p in range(jax.process_count()) for d in jax.local_devices(p)[:count]]
        self.mesh = Mesh(np.array(devices), "envs")
        self.num_runs, self.num_devices = num_runs, len(devices)
        self.axis_name = "envs" if len(devices) > 1 else None
        self._run_axis = (None,) * (num_runs > 1)
        self.constant, self.per_run, self.per_env = (
            P(),
            P(*self._run_axis),
            P(*self._run_axis, "envs"),
        )

    def jit(
        self, fn: Callable[..., Any], in_specs: tuple[Any, ...], out_specs: Any, donate: bool = True
    ) -> Any:
        """Maps a function of one run on one device over all runs and devices, and jits it.

        With `donate`, the first argument is donated.
        """
        if self.num_runs > 1:
            fn = jax.vmap(fn, tuple(None if spec is self.constant else 0 for spec in in_specs))
        if self.axis_name is not None:
            # Loops inside environments do not satisfy `check_vma`.
            fn = jax.shard_map(
                fn, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
            )
        shardings = self.make_shardings(out_specs)
        return jax.jit(fn, donate_argnums=(0,) * donate, out_shardings=shardings)

    def make_shardings(self, specs: PyTree) -> PyTree:
        """Returns a tree of specs as shardings."""
        return jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), specs)

    def validate_memory(self, like: PyTree, batch_bytes: int) -> None:
        """Raises unless a device can hold its shard of the state and of every run's batch.

        Args:
          like: The state's shapes and shardings.
          batch_bytes: The size of one run's batch, summed over all devices.
        """
        leaves, device = jax.tree.leaves(like), jax.local_devices()[0]
        state_bytes = sum(
            math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves
        )
        memory = get_memory_size(device)
        if state_bytes > memory:
            raise UsageError(
                f"Buffers and networks need {state_bytes:,} bytes on each device, but {device} has "
                f"{memory:,}. Lower --capacity, --seeds or --hidden, or see --storage."
            )
        if (batch := batch_bytes * self.num_runs // self.num_devices) > memory - state_bytes:
            raise UsageError(
                f"An update needs at least {batch:,} bytes on each device, but {device} has "
                f"{memory - state_bytes:,} left. Lower --batch-size, --n-step, "
                "--sequence-length, --burn-in or --hidden."
            )

    def sum_over_devices(self, tree: PyTree) -> PyTree:
        """Sums over the devices, inside a function given to `Layout.jit`."""
        return tree if self.axis_name is None else lax.psum(tree, self.axis_name)

    def stack_runs(self, runs: list[PyTree]) -> PyTree:
        """Stacks one tree for each run along the run axis, on the host."""
        return jax.tree.map(lambda *x: np.stack(x) if self._run_axis else np.asarray(x[0]), *runs)

    def unstack_runs(self, tree: PyTree) -> list[PyTree]:
        """Splits a `per_run` tree into one tree for each run, on the host."""
        tree = jax.tree.map(np.asarray, tree)
        if not self._run_axis:
            return [tree]
        return [jax.tree.map(lambda x, i=i: x[i], tree) for i in range(self.num_runs)]

    def from_local(self, runs: list[PyTree]) -> PyTree:
        """Returns `per_env` arrays from each run's values for this process's environments."""
        tree, sharding = self.stack_runs(runs), self.make_shardings(self.per_env)
        if jax.process_count() == 1:
            return tree
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), tree)

    def to_local(self, x: Array) -> list[PyTree]:
        """Returns each run's values for this process's environments, of a `per_env` array."""
        axis = len(self._run_axis)
        shards = sorted(x.addressable_shards, key=lambda shard: shard.index[axis].start or 0)
        return self.unstack_runs(np.concatenate([np.asarray(shard.data) for shard in shards], axis))
