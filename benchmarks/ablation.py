"""Disables each CPU optimization in turn, and prints the slowdown.

python -m benchmarks.ablation
"""

import argparse
import functools
from unittest import mock

import jax
import numpy as np

import jaxreplay as replay
from benchmarks.contenders import Jaxreplay
from benchmarks.cycles import make_scan_run, time_alternately
from benchmarks.features import Variant
from benchmarks.networks import make_update_run, sample_batches
from benchmarks.workloads import CLASSIC, CONTROL, PARALLEL, PIXELS, make_float_spec
from jaxreplay import dqn
from jaxreplay.backend import barriers, cpu, internals, reference


def make_cycle_job(workload, make=Jaxreplay):
    return lambda: make_scan_run(make(workload))


def make_update_job(net, obs, batch_size, count):
    """Returns a way to time `Agent.update` in a scan over stored batches."""

    def make_run():
        agent = dqn.Agent(net)
        inputs = sample_batches(agent, obs, (count, batch_size))
        jax.clear_caches()
        return make_update_run("updates", agent.update, *inputs)

    return make_run


C51 = {"num_atoms": 51, "v_min": 0.0, "v_max": 10.0}
SAMPLE_COMPLETE = functools.partial(replay.sample_sequences, length=16, full=True)
JOBS = {
    "classic": make_cycle_job(CLASSIC.replace(cycles=1000)),
    "control": make_cycle_job(CONTROL.replace(cycles=200)),
    "parallel": make_cycle_job(PARALLEL.replace(cycles=12)),
    "uniform parallel": make_cycle_job(PARALLEL.replace(cycles=12, prioritized=False)),
    "uniform control": make_cycle_job(CONTROL.replace(cycles=200, prioritized=False)),
    "pixels": make_cycle_job(PIXELS.replace(capacity=30_000, cycles=100)),
    "chunk": make_cycle_job(CONTROL.replace(chunk=128, samples=False, cycles=20)),
    "complete sequences": make_cycle_job(
        CONTROL.replace(cycles=2), lambda w: Variant(w, "complete", SAMPLE_COMPLETE)
    ),
    "CartPole learner": make_update_job(
        dqn.DQN(2, dqn.MLP((64, 64)), **C51), make_float_spec(4), 64, 100
    ),
    "MinAtar learner": make_update_job(
        dqn.DQN(6, dqn.MinAtarCNN(), **C51), jax.ShapeDtypeStruct((10, 10, 4), np.uint8), 128, 5
    ),
}


def use_reference(name):
    return lambda: mock.patch.object(cpu, name, getattr(reference, name))


def use_reference_gather():
    """Keeps the prefetch, which is a separate optimization."""

    def gather(array, rows, **_):
        return reference.gather_rows(
            array, cpu.prefetch_rows(array, rows) if array.ndim == 2 else rows
        )

    return mock.patch.object(cpu, "gather_rows", gather)


def skip_call_marks(of_barriers):
    """Ignores either every `with_read_barrier` or every `with_cpu_kernel`."""
    mark_results = internals.mark_call_results

    def mark_others(results, is_barrier):
        return results if is_barrier == of_barriers else mark_results(results, is_barrier)

    return mock.patch.object(internals, "mark_call_results", mark_others)


LEARNERS = ("CartPole learner", "MinAtar learner")
# How to remove each optimization, and where it might matter.
OPTIMIZATIONS = {
    "with_read_barrier": (lambda: skip_call_marks(of_barriers=True), ("classic", "control")),
    "update_in_place": (use_reference("update_in_place"), ("classic", "control")),
    "with_cpu_kernel": (lambda: skip_call_marks(of_barriers=False), ("classic", "control")),
    "merged calls": (
        lambda: mock.patch.object(internals, "merged_calls", False),
        ("classic", "control"),
    ),
    "gather_rows": (use_reference_gather, ("control", "parallel")),
    "prefetch_rows": (use_reference("prefetch_rows"), ("classic", "control", "uniform control")),
    "compute_prefix_scan": (use_reference("compute_prefix_scan"), ("chunk", "uniform control")),
    "scatter_rows": (use_reference("scatter_rows"), ("pixels", "chunk")),
    "run_short_loop": (use_reference("run_short_loop"), ("classic", "control")),
    "call_with_fast_path": (
        use_reference("call_with_fast_path"),
        ("uniform control", "uniform parallel"),
    ),
    "map_in_batches": (use_reference("map_in_batches"), ("complete sequences",)),
    "materialize_on_cpu": (
        lambda: mock.patch.object(barriers, "_apply_call_barrier", lambda x: x),
        LEARNERS,
    ),
    "convolve_images": (use_reference("convolve_images"), LEARNERS[1:]),
    "project_onto_atoms": (use_reference("project_onto_atoms"), LEARNERS),
    "all": (lambda: mock.patch.object(internals, "cpu_tuning", False), ("control", LEARNERS[0])),
}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.ablation", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=OPTIMIZATIONS, default=OPTIMIZATIONS, help="optimizations"
    )
    tuned = functools.cache(lambda job: JOBS[job]())
    print(f"| without | times as long on jax {jax.__version__} |\n| --- | --- |")
    for name in parser.parse_args().only:
        (removed, jobs), cells = OPTIMIZATIONS[name], []
        for job in jobs:
            baseline = tuned(job)
            with removed():
                without = JOBS[job]()
            with_all, slower = time_alternately([baseline, without], rounds=7)
            cells.append(f"{job} {slower / with_all:.2f}")
        print(f"| {name} | {', '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
