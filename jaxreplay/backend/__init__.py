"""The operations whose best form depends on the platform. All tuning for a platform is here.

`reference` defines each operation in ordinary JAX, and is what accelerators run.
`cpu` has the same functions, tuned for XLA's CPU backend. The choice is made when a program is
lowered, so one traced function serves every platform.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxreplay.backend import cpu, internals, reference
from jaxreplay.backend.barriers import (
    materialize_on_accelerator,
    materialize_on_cpu,
    with_cpu_kernel,
    with_read_barrier,
)
from jaxreplay.backend.internals import get_trace_state, is_literal
from jaxreplay.backend.reference import copy_spans, reduce_together, take_in_bounds

__all__ = [
    "call_with_fast_path",
    "call_with_joined_results",
    "choose_tree_layout",
    "choose_tree_shape",
    "compute_prefix_scan",
    "convolve_images",
    "copy_spans",
    "gather_rows",
    "get_trace_state",
    "is_literal",
    "map_in_batches",
    "materialize_on_accelerator",
    "materialize_on_cpu",
    "prefetch_rows",
    "project_onto_atoms",
    "reduce_together",
    "run_short_loop",
    "scatter_rows",
    "split_columns",
    "supports_cheap_branching",
    "take_in_bounds",
    "update_in_place",
    "with_cpu_kernel",
    "with_read_barrier",
]


TREE_LAYOUTS = {"cpu": "deep"}  # By platform. Any other has wide trees.


def supports_cheap_branching(device: Any) -> bool:
    """Returns whether a device runs a loop of unknown length without waiting for the host."""
    return internals.cpu_tuning and bool(device.platform == "cpu")


def choose_tree_layout(device: Any = None) -> str:
    """Returns the faster layout of a sum-tree for a device, by default JAX's default device."""
    device = device or jax.default_device.value or jax.default_backend()
    platform = device if isinstance(device, str) else device.platform
    return TREE_LAYOUTS.get(platform, "wide") if internals.cpu_tuning else "wide"


def choose_tree_shape(layout: str, leaf_count: int) -> tuple[int, int]:
    """Returns a sum-tree's fan-out, and the most levels that it stores.

    A CPU pays for each node that it reads, so a deep tree has short rows and stores every level.
    A GPU pays for each kernel: two for every stored level at every write, against one for every
    other level at a read. So a wide tree stores few levels, but enough that a read reduces at most
    2**16 leaves or 2**19 inner nodes.
    """
    if layout == "deep":
        return 8, leaf_count
    return 32, 1 + (leaf_count > 2**16) + (leaf_count > 2**24)


def _select_at_lowering[F: Callable[..., Any]](operation: F) -> F:
    """Pairs a reference operation that returns one array with its namesake in `cpu`."""
    return internals.select_at_lowering(operation, lambda: getattr(cpu, operation.__name__))


def _select_after_tracing[F: Callable[..., Any]](operation: F, static_count: int = 0) -> F:
    """Returns a function that traces `operation` and its namesake in `cpu`, and lowers one.

    The first `static_count` arguments and all keywords are static. The others are pytrees.
    """

    @functools.wraps(operation)
    def call_selected(*args: Any, **options: Any) -> Any:
        tuned = getattr(cpu, operation.__name__)
        if not internals.cpu_tuning or tuned is operation:
            return operation(*args, **options)
        on_cpu, elsewhere = (
            functools.partial(fn, *args[:static_count], **options) for fn in (tuned, operation)
        )
        return lax.platform_dependent(*args[static_count:], cpu=on_cpu, default=elsewhere)

    return call_selected  # type: ignore[return-value]


gather_rows = _select_at_lowering(reference.gather_rows)
prefetch_rows = _select_at_lowering(reference.prefetch_rows)
scatter_rows = _select_at_lowering(reference.scatter_rows)
compute_prefix_scan = _select_at_lowering(reference.compute_prefix_scan)
split_columns = _select_after_tracing(reference.split_columns)
update_in_place = _select_after_tracing(reference.update_in_place, static_count=2)
call_with_joined_results = _select_after_tracing(reference.call_with_joined_results, static_count=1)
run_short_loop = _select_after_tracing(reference.run_short_loop, static_count=1)
call_with_fast_path = _select_after_tracing(reference.call_with_fast_path, static_count=2)
map_in_batches = _select_after_tracing(reference.map_in_batches, static_count=1)
convolve_images = _select_after_tracing(reference.convolve_images)
project_onto_atoms = _select_after_tracing(reference.project_onto_atoms)
