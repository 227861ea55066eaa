"""All that depends on JAX's internals: custom primitives, and the marking of calls in MLIR.

The primitives only defer a choice until the platform is known. MLIR is read or edited only to merge
a call into one CPU kernel, and only on a jaxlib in `TESTED_JAXLIBS`.
"""

import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jaxlib
from jax import Array, lax

# Merging relies on an undocumented attribute, with which an unknown XLA might abort.
TESTED_JAXLIBS = ("0.11.2", "0.12.2")


def read_tuning_flags() -> tuple[bool, bool]:
    """Returns `cpu_tuning` and `merged_calls` for this jaxlib and `JAXREPLAY_CPU_TUNING`."""
    setting = os.environ.get("JAXREPLAY_CPU_TUNING") or "on"
    if setting not in ("on", "unmerged", "off"):
        raise ValueError(f"JAXREPLAY_CPU_TUNING must be on, unmerged or off, but is {setting!r}.")
    return setting != "off", setting == "on" and jaxlib.__version__ in TESTED_JAXLIBS


# Both are read when a function is traced and when it is lowered.
cpu_tuning, merged_calls = read_tuning_flags()


def _is_tuned_cpu(context: Any) -> bool:
    """Returns whether a program is being lowered for a CPU alone, with its tuning on."""
    platforms = context.platforms or context.module_context.platforms
    return cpu_tuning and tuple(platforms) == ("cpu",)


def select_at_lowering[F: Callable[..., Any]](reference: F, cpu: Callable[[], F]) -> F:
    """Returns a function that lowers to `cpu()` on a tuned CPU, and to `reference` elsewhere.

    Both take pytrees of arrays and static keywords, and return one array. Only the version that is
    lowered is traced in full. `checkify` does not look inside, so it does not report the rows that
    a gather or a scatter skips on purpose.
    """

    @functools.wraps(reference)
    def call_selected(*args: Any, **options: Any) -> Array:
        leaves, structure = jax.tree.flatten(args)
        static = tuple(options.items())
        versions = tuple(_jit_on_leaves(fn, structure, static) for fn in (reference, cpu()))
        result: Array = _selection_p.bind(*leaves, versions=versions)
        return result

    return call_selected  # type: ignore[return-value]


@functools.cache
def _jit_on_leaves(fn: Callable[..., Array], structure: Any, options: Any) -> Callable[..., Array]:
    return jax.jit(lambda *leaves: fn(*structure.unflatten(leaves), **dict(options)), inline=True)


@functools.cache
def _jit_vmapped(fn: Callable[..., Array], axes: tuple[int | None, ...]) -> Callable[..., Array]:
    return jax.jit(jax.vmap(fn, axes), inline=True)


def _batch_selection(args: Sequence[Array], axes: Any, versions: Any) -> tuple[Array, int]:
    if axes[0] is not None:
        # Given indices that all buffers share, XLA may transpose their storage, which copies it.
        size = args[0].shape[axes[0]]
        pairs = zip(args, axes, strict=True)
        args = [lax.broadcast(x, (size,)) if axis is None else x for x, axis in pairs]
        axes = [axis or 0 for axis in axes]
    versions = tuple(_jit_vmapped(fn, tuple(axes)) for fn in versions)
    return _selection_p.bind(*args, versions=versions), 0


def _compute_selection_jvp(args: Sequence[Array], tangents: Sequence[Any], versions: Any) -> Any:
    return jax.jvp(versions[0], tuple(args), tuple(map(ad.instantiate_zeros, tangents)))


def _lower_selection(context: Any, *args: Any, versions: Any) -> Any:
    return mlir.lower_fun(versions[_is_tuned_cpu(context)], multiple_results=False)(context, *args)


def apply_identity(
    x: Array, on_cpu: Callable[[Array], Array], elsewhere: Callable[[Array], Array]
) -> Array:
    """Returns `x` by way of one of two identity functions. Its gradient takes the same way."""
    result: Array = _identity_p.bind(x, versions=(elsewhere, on_cpu))
    return result


def mark_call_results[T](results: T, is_barrier: bool) -> T:
    """Returns the results of a jitted call, marked so that lowering can find that call.

    With `merged_calls`, a tuned CPU then merges the call or keeps it from being inlined. If
    `is_barrier`, any other platform gets an optimization barrier on the results that are used.
    """
    leaves, structure = jax.tree.flatten(results)
    marked: T = jax.tree.unflatten(structure, _call_results_p.bind(*leaves, is_barrier=is_barrier))
    return marked


def _lower_call_results(context: Any, *values: Any, is_barrier: bool) -> Sequence[Any]:
    if not _is_tuned_cpu(context):
        add_barrier = mlir.lower_fun(lambda *arrays: lax.optimization_barrier(arrays))
        return add_barrier(context, *values) if is_barrier else values  # type: ignore[no-any-return]
    if merged_calls:
        for value in values:
            # A function's argument is owned by a block, which has no `opview`.
            _mark_call(getattr(value.owner, "opview", None), context.module_context)
    return values


def _drop_unused_results(used: list[bool], *args: Any) -> tuple[list[bool], Any]:
    equation = args[-1]  # From jax 0.12 on, the live inputs precede it.
    invars, outvars = (
        [x for x, is_used in zip(variables, used, strict=True) if is_used]
        for variables in (equation.invars, equation.outvars)
    )
    return used, equation.replace(invars=invars, outvars=outvars) if outvars else None


def get_trace_state() -> Any:
    """Returns a value that identifies the calling thread's current trace, for comparison."""
    return get_opaque_trace_state()


def is_literal(variable: Any) -> bool:
    """Returns whether an operand or a result in a jaxpr is a constant."""
    return isinstance(variable, Literal)


try:
    from jax.extend.core import Literal, Primitive, get_opaque_trace_state
    from jax.extend.mlir import ir
    from jax.extend.mlir.dialects import func, stablehlo
    from jax.interpreters import ad, batching, mlir, partial_eval

    _selection_p = Primitive("backend_operation")
    _selection_p.def_impl(lambda *args, versions: versions[0](*args))
    _selection_p.def_abstract_eval(
        lambda *args, versions: jax.make_jaxpr(versions[0])(*args).out_avals[0]
    )
    batching.primitive_batchers[_selection_p] = _batch_selection
    ad.primitive_jvps[_selection_p] = _compute_selection_jvp
    mlir.register_lowering(_selection_p, _lower_selection, cacheable=False)

    _identity_p = Primitive("backend_identity")
    _identity_p.def_impl(lambda x, **_: x)
    _identity_p.def_abstract_eval(lambda x, **_: x)
    batching.defvectorized(_identity_p)
    ad.deflinear2(_identity_p, lambda cotangent, _, **kw: [_identity_p.bind(cotangent, **kw)])
    mlir.register_lowering(_identity_p, _lower_selection)

    _call_results_p = Primitive("call_results")
    _call_results_p.multiple_results = True
    _call_results_p.def_impl(lambda *xs, **_: xs)
    _call_results_p.def_abstract_eval(lambda *xs, **_: xs)
    batching.primitive_batchers[_call_results_p] = lambda xs, axes, **kw: (
        _call_results_p.bind(*xs, **kw),
        axes,
    )
    ad.primitive_jvps[_call_results_p] = lambda xs, tangents, **kw: (
        _call_results_p.bind(*xs, **kw),
        list(tangents),
    )
    if jaxlib.__version__ in TESTED_JAXLIBS:  # The rule only saves work, and its signature varies.
        partial_eval.dce_rules[_call_results_p] = _drop_unused_results
    # A cached rule is lowered in a function of its own, from where it cannot see the call.
    mlir.register_lowering(_call_results_p, _lower_call_results, cacheable=False)
except (ImportError, AttributeError, TypeError) as error:
    raise ImportError(
        f"jaxreplay cannot define its primitives with jax {jax.__version__} ({error}). Upgrade "
        f"jaxreplay, or install jax {' or '.join(TESTED_JAXLIBS)}."
    ) from error

# XLA's CPU backend compiles and launches each fusion separately, and wakes its thread pool for any
# gather from a large array, however small the result. A *merged* call is one function on the
# calling thread. XLA merges its own small loops in the same way, but before jax 0.12 it fails on a
# call that it cannot handle, so only operations that are known to work are merged.

_MAX_MERGED_BYTES = 2**18  # Larger results gain from threads,
_MAX_GATHERED_ROWS = 4095  # and so do more cache misses.
_MAX_REDUCED_SIZE = 4095  # XLA hands a longer reduction to a library, which a kernel cannot call.
_MAX_SLICES = 64  # Unmerged slices of one size share a kernel, and so compile much faster.

_ATTRIBUTES, _MERGED_PREFIX = "mhlo.frontend_attributes", "merged_"
_BITS = {"i1": 8, "bf16": 16} | {f"{x}{n}": n for x in ("i", "ui", "f") for n in (8, 16, 32, 64)}
# These can pass storage on without reading it.
_FORWARDING_OPS = {"call", "case", "reshape", "return", "while"}
_COMPUTING_OPS = {
    *("abs", "add", "clamp", "compare", "divide", "is_finite", "maximum", "minimum", "multiply"),
    *("negate", "power", "reduce", "remainder", "select", "sign", "subtract"),
    *("and", "not", "or", "xor", "shift_left", "shift_right_arithmetic", "shift_right_logical"),
    *("bitcast_convert", "broadcast_in_dim", "concatenate", "constant", "convert", "iota", "pad"),
    *("dynamic_slice", "dynamic_update_slice", "gather", "reverse", "slice", "transpose"),
}


def _mark_call(call: Any, module: Any) -> None:
    """Merges an unmarked call if it is small, and otherwise keeps it from being inlined."""
    if not isinstance(call, func.CallOp):
        return
    if call.callee.value.startswith(_MERGED_PREFIX) or "inlineable" in _get_attributes(call):
        return
    if _can_merge(call, module):
        _merge_call(call, module)
    else:
        _set_attributes(call, inlineable="false")


def _get_attributes(call: Any) -> dict[str, Any]:
    attributes = call.attributes[_ATTRIBUTES] if _ATTRIBUTES in call.attributes else ()
    return {x.name: x.attr for x in attributes}


def _set_attributes(call: Any, **values: str) -> None:
    new = {name: ir.StringAttr.get(value) for name, value in values.items()}
    call.attributes[_ATTRIBUTES] = ir.DictAttr.get(_get_attributes(call) | new)


def _merge_call(call: Any, module: Any) -> None:
    """Points `call` at a function that does the same in one kernel."""
    name = call.callee.value
    callee = module.symbol_table[name]
    inputs, results = callee.type.inputs, callee.type.results

    def emit_kernel(*args: Any) -> list[Any]:
        # A kernel must use every argument and return a tuple, whatever XLA simplifies away in it.
        return [*_emit_call(callee, args).results, *args]

    def emit_launch(*args: Any) -> list[Any]:
        kernel = _emit_function(module, name, inputs, [*results, *inputs], emit_kernel)
        # Without the barrier XLA would move a constant into it, and leave that argument unused.
        launch = _emit_call(kernel, stablehlo.OptimizationBarrierOp(args).results if args else ())
        _set_attributes(launch, inlineable="false", xla_cpu_small_call="true")
        return list(launch.results)[: len(results)]

    outer = _emit_function(module, _MERGED_PREFIX + name, inputs, results, emit_launch)
    call.attributes["callee"] = ir.FlatSymbolRefAttr.get(outer.name.value)


def _emit_function(
    module: Any, name: str, inputs: Sequence[Any], results: Sequence[Any], body: Callable[..., Any]
) -> Any:
    """Adds a function to the module, under `name` or, if that is taken, one that starts with it."""
    dialect: Any = func  # Its type stubs lack these constructors.
    with ir.InsertionPoint(module.module.body):
        function = dialect.FuncOp(name, (inputs, results), visibility="private")
    module.symbol_table.insert(function)
    with ir.InsertionPoint(function.add_entry_block()):
        dialect.ReturnOp(body(*function.arguments))
    return function


def _emit_call(function: Any, args: Sequence[Any]) -> Any:
    dialect: Any = func
    return dialect.CallOp(function, list(args))


def _can_merge(call: Any, module: Any) -> bool:
    # Where XLA partitions a program automatically, it may insert collectives anywhere.
    axes = module.axis_context
    if hasattr(axes, "manual_axes"):
        is_local = set(axes.manual_axes) == set(axes.mesh.axis_names)
    else:
        is_local = axes.num_devices == 1 and not module.lowering_parameters.for_export
    operations = list(_iterate_operations(call, module.symbol_table))
    slice_count = sum(op.name == "stablehlo.dynamic_slice" for op in operations)
    return is_local and slice_count <= _MAX_SLICES and all(map(_is_small, operations))


def _iterate_operations(op: Any, symbols: Any) -> Iterator[Any]:
    """Yields every operation that runs within `op`, except in calls that are already merged."""
    if isinstance(op, func.CallOp):
        if op.callee.value.startswith(_MERGED_PREFIX):
            return
        op = symbols[op.callee.value]
    for region in op.regions:
        for block in region:
            for inner in block:
                yield inner.operation
                yield from _iterate_operations(inner, symbols)


def _is_small(op: Any) -> bool:
    name = op.name.partition(".")[2]
    if name not in _COMPUTING_OPS:
        return name in _FORWARDING_OPS
    if name == "gather" and math.prod(op.operands[1].type.shape[:-1]) > _MAX_GATHERED_ROWS:
        return False
    if name == "reduce" and len(op.results) == 1:
        reduced = op.operands[0].type
        is_integer = str(reduced.element_type) in ("i1", "i32")
        if not is_integer and math.prod(reduced.shape) > _MAX_REDUCED_SIZE:
            return False
    array = op.results[0].type
    bits = _BITS.get(str(array.element_type))
    return bits is not None and math.prod(array.shape) * bits <= 8 * _MAX_MERGED_BYTES
