"""Fusion barriers: they change no value, only what XLA may compute together."""

import functools
from collections.abc import Callable

import jax
from jax import Array, lax
from jax.experimental.xla_metadata import xla_metadata_call

from jaxreplay.backend import internals

_without_inlining = functools.partial(xla_metadata_call, inlineable="false")


def with_read_barrier[**P, T](fn: Callable[P, T]) -> Callable[P, T]:
    """Makes `fn` finish all its reads before any of its results is used. This prevents copies.

    XLA copies a whole array unless it can prove that each read precedes an in-place write, and
    fusion destroys such proofs by moving a read into its consumer. The reference form is an
    optimization barrier on the results. A tuned CPU gets a call that may not be inlined. Either
    way, unused results are still dropped. Arguments are pytrees of arrays.
    """
    return _wrap_isolated(fn, is_barrier=True)


def with_cpu_kernel[**P, T](fn: Callable[P, T]) -> Callable[P, T]:
    """Makes a tuned CPU compute `fn` separately, in one kernel if it is small. This is for speed.

    Other platforms ignore it.
    """
    return _wrap_isolated(fn, is_barrier=False)


def _wrap_isolated[**P, T](fn: Callable[P, T], is_barrier: bool) -> Callable[P, T]:
    jitted = jax.jit(fn)

    @functools.wraps(fn)
    def call_isolated(*args: P.args, **kwargs: P.kwargs) -> T:
        call = functools.partial(jitted, *args, **kwargs)
        if internals.cpu_tuning and not internals.merged_calls:
            results: T = lax.platform_dependent(cpu=_without_inlining(call), default=call)
        else:
            results = call()
        return internals.mark_call_results(results, is_barrier)

    return call_isolated


def _apply_no_barrier(x: Array) -> Array:
    return x


_apply_call_barrier = _without_inlining(_apply_no_barrier)


def materialize_on_cpu(x: Array) -> Array:
    """Returns `x`, which a tuned CPU computes in full before any use, and its gradient likewise.

    Fused with a reshape or a transpose, arithmetic is no longer vectorised there.
    """
    return internals.apply_identity(x, _apply_call_barrier, _apply_no_barrier)


def materialize_on_accelerator(x: Array) -> Array:
    """Returns `x`, which any platform but a tuned CPU computes in full before any use.

    That may cost a launch. Without it, a GPU kernel that sums many `x` holds the unrolled work for
    each of them, and compiles slowly. One that copies rows recomputes `x` for every element.
    """
    return internals.apply_identity(x, _apply_no_barrier, lax.optimization_barrier)
