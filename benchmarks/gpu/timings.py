"""The timed parts of `benchmarks.gpu.on_device`. Compilation runs in threads, before any timing."""

import argparse
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from benchmarks import report
from benchmarks.contenders import Jaxreplay, list_peers
from benchmarks.cycles import Scan, SharedState, compare_runs
from benchmarks.learning.common import run_training
from benchmarks.workloads import CLASSIC, CONTROL, LARGE, PARALLEL, STANDARD

COMPILER_OPTIONS = {
    "default": {},
    # By default a CUDA graph holds only the body of a loop. This captures the entire `scan`.
    "CUDA graph": {"xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL,CONDITIONAL,WHILE"},
    "deterministic": {"xla_gpu_deterministic_ops": True},
}
BATCHED = (
    *(
        w.replace(name=f"32 x {w.name}, 1M steps", buffers=32, capacity=2**15)
        for w in (CLASSIC, CONTROL)
    ),
    CONTROL.replace(name="32 x control, 10M steps", buffers=32, capacity=312_512),
)
TABLES = {
    "prioritised": [*STANDARD, *LARGE],
    "uniform": [w.replace(prioritized=False) for w in (*STANDARD, *LARGE)],
    "vmap": BATCHED,
}
BUDGET_SECONDS = 0.15  # Per run and row.


def shrink_workload(workload):
    return workload.replace(capacity=256, num_envs=2, batch_size=8, cycles=2)


def compile_scan(scan, modes):
    """Returns the compiled program for each mode, except those that the compiler rejects."""
    lowered, programs = scan.lower(), {}
    for mode in modes:  # Sequentially, because an MLIR module is not thread-safe.
        try:
            programs[mode] = lowered.compile(COMPILER_OPTIONS[mode])
        except jax.errors.JaxRuntimeError as error:
            print(f"FAILED to compile {scan.contender.name} in mode {mode!r}: {error}")
    return programs


def compile_runs(rows, modes):
    """Compiles `rows`, each a list of groups of contenders, in threads.

    Returns:
      For each mode in which every contender compiles, a list of runs per row.
    """
    with ThreadPoolExecutor() as pool:

        def submit_group(group):
            state = SharedState(group[0])
            scans = [Scan(contender, state) for contender in group]
            return [(scan, pool.submit(compile_scan, scan, modes)) for scan in scans]

        submitted = [[pool.submit(submit_group, group) for group in row] for row in rows]
        compiled = [
            [(scan, future.result()) for group in row for scan, future in group.result()]
            for row in submitted
        ]
    return {
        mode: [[scan.make_run(programs[mode]) for scan, programs in row] for row in compiled]
        for mode in modes
        if all(mode in programs for row in compiled for _, programs in row)
    }


def select_fastest_modes(rows):
    """Merges one workload's rows from all modes, with each contender at its lowest time."""
    seconds = {name: min(row["seconds"][name] for row in rows) for name in rows[0]["seconds"]}
    return {"workload": rows[0]["workload"], "seconds": seconds}


def time_table(title, workloads):
    """Prints a table for each mode, and one with each contender in its faster mode."""
    start, modes, tables = time.perf_counter(), ("default", "CUDA graph"), {}
    runs = compile_runs([[[Jaxreplay(w)], *list_peers(w)] for w in workloads], modes)
    print(f"Filled and compiled in {time.perf_counter() - start:.0f} s.")
    for mode, runs_by_row in runs.items():
        rows = (
            compare_runs(w.name, row_runs, budget_seconds=BUDGET_SECONDS)
            for w, row_runs in zip(workloads, runs_by_row, strict=True)
        )
        tables[mode] = report.print_table(f"{title}, {mode}", rows)
    rows = map(select_fastest_modes, zip(*tables.values(), strict=True))
    tables["faster mode"] = report.print_table(f"{title}, each in its faster mode", rows)
    print()
    for mode, rows in tables.items():
        summary = ", ".join(f"{k} {v}" for k, v in report.summarize_speedups(rows).items())
        print(f"TIMED {mode}, mean (worst) speedup: {summary}")
    return len(runs) == len(modes)


def check_determinism(workloads):
    """Times jaxreplay with deterministic operations, and checks that two runs are bit-identical."""

    def prepare_workload(w):
        scan = Scan(Jaxreplay(w), SharedState(Jaxreplay(w)))
        return scan, compile_scan(scan, ("default", "deterministic"))

    with ThreadPoolExecutor() as pool:
        prepared = list(pool.map(prepare_workload, workloads))
    has_passed = True
    for w, (scan, programs) in zip(workloads, prepared, strict=True):
        carry, results = jax.device_get((scan.state.value, scan.batch)), []
        for _ in range(2):
            copy = jax.device_put(jax.tree.map(np.copy, carry))
            result = programs["deterministic"](copy, scan.steps, scan.keys[0])
            results.append([np.asarray(x).tobytes() for x in jax.tree.leaves(result)])
        runs = [scan.make_run(program) for program in programs.values()]
        for run, mode in zip(runs, programs, strict=True):
            run.name = mode
        seconds = compare_runs(w.name, runs, rounds=3)["seconds"]
        times = ", ".join(f"{mode} {report.format_duration(x)}" for mode, x in seconds.items())
        is_identical = results[0] == results[1]
        print(f"{'PASSED' if is_identical else 'FAILED'} two identical runs of {w.name}: {times}")
        has_passed &= is_identical
    return has_passed


def time_training(seed_count, step_count):
    """Times MinAtar training over all seeds, with compilation, with each option that might gain."""
    command = (
        f"Breakout-MinAtar --devices 1 --seeds {seed_count} --steps {step_count} "
        f"--eval-every {step_count} --checkpoint-every {step_count} --eval-max-steps 1000"
    )
    # The flag replaces XLA's default list, so it names the matrix products too.
    ((name, types),) = COMPILER_OPTIONS["CUDA graph"].items()
    variants = {
        "default": ("", {}),
        "CUDA graph": ("", {"XLA_FLAGS": f"--{name}={types},CUBLAS,CUBLASLT"}),
        "bfloat16": ("--compute-dtype bfloat16", {}),
    }
    for variant, (flags, variables) in variants.items():
        environment = os.environ | variables | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        result = run_training(f"{command} {flags}", environment=environment)
        print(
            f"TIMED {variant}: {seed_count * step_count:,} steps in {result.seconds:.0f} s, "
            f"mean greedy return {result.returns[:, -1].mean():.1f}"
        )


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.timings", description=__doc__)
    parser.add_argument("part", choices=[*TABLES, "determinism", "throughput"])
    parser.add_argument("--tiny", action="store_true", help="one tiny workload, as a smoke test")
    args = parser.parse_args()
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    if args.part == "throughput":
        time_training(*((1, 640) if args.tiny else (10, 1_000_000)))
        return
    if args.part == "determinism":  # Few cycles, since a deterministic scatter can be very slow.
        workloads = [w.replace(cycles=10) for w in (CONTROL, PARALLEL)]
    else:
        workloads = [w.replace(cycles=400 if w.num_envs < 1000 else 100) for w in TABLES[args.part]]
    if args.tiny:
        workloads = [shrink_workload(workloads[0])]
    if args.part == "determinism":
        sys.exit(not check_determinism(workloads))
    sys.exit(not time_table(args.part, workloads))


if __name__ == "__main__":
    main()
