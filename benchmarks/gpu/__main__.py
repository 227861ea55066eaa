"""Compiles one cycle of each contender for an H100, and prints its counts. It needs no GPU."""

import argparse
import functools
import operator
import statistics
import time

import jax

from benchmarks import report
from benchmarks.contenders import Flashbax, Jaxreplay, list_hand_written_settings
from benchmarks.cycles import run_cycle
from benchmarks.gpu import h100, hlo
from benchmarks.workloads import (
    CLASSIC,
    CONTROL,
    LARGE,
    STANDARD,
    generate_rollout,
    make_random_workload,
)

METRICS = {"launches": "{:.0f}", "kB accessed": "{:,.0f}", "seconds to compile": "{:.2f}"}


def measure_cycle(contender):
    """Returns the `METRICS` of one donated cycle. The time includes tracing and lowering."""
    w, step = contender.workload, functools.partial(run_cycle, contender)
    steps = generate_rollout(w, w.chunk)
    state = jax.eval_shape(lambda: contender.init(jax.tree.map(lambda x: x[0, 0], steps)))
    args = state, steps, jax.eval_shape(jax.random.key, 0)
    if w.buffers:
        step = jax.vmap(step)
        args = jax.tree.map(lambda x: jax.ShapeDtypeStruct((w.buffers, *x.shape), x.dtype), args)
    args = h100.assign_sharding(args)
    jax.clear_caches()
    start = time.perf_counter()
    compiled = jax.jit(step, donate_argnums=0).lower(*args).compile()
    seconds = time.perf_counter() - start
    counts = hlo.count_operations(compiled.as_text())
    return counts.launches, counts.bytes / 1e3, seconds


def print_counts(title, workloads):
    """Prints each metric for all contenders, then the best peer's value over jaxreplay's."""
    print(f"\n### {title}")
    report.print_header(METRICS)
    ratios = []
    for w in workloads:
        settings = map(measure_cycle, list_hand_written_settings(w, "gpu"))
        hand_written = min(settings, key=operator.itemgetter(0))
        results = measure_cycle(Jaxreplay(w)), hand_written, measure_cycle(Flashbax(w, "gpu"))
        columns = list(zip(*results, strict=True))
        ratios.append([min(peers) / actual for actual, *peers in columns])
        cells = (
            f"{' / '.join(map(template.format, values))} ({ratio:.2f}x)"
            for template, values, ratio in zip(METRICS.values(), columns, ratios[-1], strict=True)
        )
        report.print_line([w.name, *cells])
    means = (f"{statistics.geometric_mean(x):.2f}x" for x in zip(*ratios, strict=True))
    report.print_line(["geometric mean", *means])


def list_sections(seeds):
    """Returns the title and the workloads of each section."""
    workloads = [*STANDARD, *LARGE, *map(make_random_workload, seeds)]
    batched = [w.replace(buffers=12, capacity=50_000) for w in (CLASSIC, CONTROL)]
    return {
        "prioritised": ("Prioritised", workloads),
        "uniform": ("Uniform", [w.replace(prioritized=False) for w in workloads]),
        "sequences": ("Sequences of 40", [w.replace(sequence=40) for w in STANDARD]),
        "vmap": ("12 buffers of 50,000 steps under `vmap`", batched),
    }


def main():
    names = list(list_sections(()))
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="sections")
    parser.add_argument("--seed", type=int, default=0, help="first seed of the random sizes")
    parser.add_argument("--random", type=int, default=6, help="number of random sizes")
    args = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)
    h100.get_mesh()
    print(
        f"jax {jax.__version__}. Each cell is jaxreplay / hand-written / flashbax, then the better "
        "peer's value over jaxreplay's. Launches and bytes are counts, not times."
    )
    measure_cycle(Flashbax(CLASSIC.replace(prioritized=False)))  # Initialises the compiler.
    sections = list_sections(range(args.seed, args.seed + args.random))
    for name in args.only:
        print_counts(*sections[name])


if __name__ == "__main__":
    main()
