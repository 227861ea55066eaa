"""Compares `HostBuffer` with its peers, in Python loops, in threads and on disk."""

import concurrent.futures
import functools
import math
import tempfile
import threading
import time
import unittest.mock

import jax
import numpy as np
import psutil

import jaxreplay as replay
from benchmarks.contenders import Cpprb, Flashbax, compute_priority, list_hand_written_settings
from benchmarks.cycles import (
    Run,
    compare_runs,
    make_loop_run,
    make_runs,
    select_fastest_flashbax,
    time_alternately,
)
from benchmarks.report import PEERS
from benchmarks.workloads import ALPHA, BETA, CLASSIC, GAMMA, PIXELS, STANDARD, generate_rollout

ACTOR_COUNT = 4
# A handle compiles one program for a cycle only once it has made a few hundred dispatches.
WARM_UP_DISPATCHES = 250


def create_full_handle(workload, **options):
    """Returns a handle that has wrapped around, so that every page of it has been written."""
    w = workload
    ring = w.capacity // w.num_envs
    length = min(ring, max(64, 2**13 // w.num_envs))
    steps = generate_rollout(w, length, seed=1)
    example = jax.tree.map(lambda x: x[0, 0], steps)
    options |= {"num_envs": w.num_envs, "alpha": ALPHA, "frame_stack": w.frame_stack}
    buffer = replay.HostBuffer(example, w.capacity, **options)
    for _ in range(ring // length + 1):
        buffer.add(steps)
    return buffer


def sample_and_update(buffer, workload):
    batch = buffer.sample(workload.batch_size, n_step=workload.n_step, gamma=GAMMA, beta=BETA)
    buffer.update_priorities(batch.index, compute_priority(batch.reward, batch.weight))


def warm_up_run(run, prefetch):
    for _ in range(math.ceil(WARM_UP_DISPATCHES * max(prefetch, 1) / run.cycles)):
        run.execute()
    return run


def create_handle_run(workload, name="jaxreplay", prefetch=0, **options):
    w, buffer = workload, create_full_handle(workload, prefetch=prefetch, **options)
    steps = generate_rollout(w, w.cycles)
    rows = [jax.tree.map(lambda x, t=t: x[t], steps) for t in range(w.cycles)]

    def run_cycles():
        for row in rows:
            buffer.add(row)
            sample_and_update(buffer, w)
        buffer.size()  # Waits for the deferred writes.

    return warm_up_run(Run(name, run_cycles, w.cycles), prefetch)


def create_full_cpprb(workload, steps, **options):
    """Returns cpprb, filled with many steps a call, and the arguments that add each of `steps`."""
    import cpprb

    create_buffer = functools.partial(cpprb.PrioritizedReplayBuffer, **options)
    with unittest.mock.patch.object(cpprb, "PrioritizedReplayBuffer", create_buffer):
        contender = Cpprb(workload)
    rows = contender.prepare_rows(steps)
    chunk = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
    for _ in range(workload.capacity // len(chunk["act"]) + 1):
        contender.buffer.add(**chunk)
    return contender, rows


def _create_cpprb_run(workload, **options):
    contender, rows = create_full_cpprb(
        workload, generate_rollout(workload, workload.cycles), **options
    )

    def run_cycles():
        for row in rows:
            contender.cycle(row)

    return Run(contender.name, run_cycles, workload.cycles)


@functools.cache
def _measure_loops(workload):
    w = workload.replace(cycles=workload.cycles // 4)
    # First, since it drops compiled code.
    flashbax = Flashbax(w, select_fastest_flashbax(workload).device)
    runs = [
        create_handle_run(w, 0),
        create_handle_run(w, 8, prefetch=8),
        *make_runs(make_loop_run, [list_hand_written_settings(w), [flashbax]]),
        _create_cpprb_run(w),
    ]
    return compare_runs(w.name, runs)["seconds"]


def _generate_loop_rows(prefetch):
    for w in STANDARD:
        times = _measure_loops(w)
        peers = {name: times[name] for name in PEERS}
        yield {"workload": w.name, "seconds": {"jaxreplay": times[prefetch]} | peers}


def measure_handle():
    """Prioritised cycle through a `HostBuffer`"""
    return _generate_loop_rows(0)


def measure_prefetch():
    """The same with `prefetch=8`"""
    return _generate_loop_rows(8)


def _create_thread_run(name, add_row, run_learner_step, rows, finish=lambda: None):
    """Each actor adds its own rows while a learner takes one batch for each `ACTOR_COUNT` steps.

    The work is fixed and no thread waits for another, except inside the buffer.
    """

    def run_actor(env):
        for row in rows[env]:
            add_row(env, row)

    def run_cycles():
        with concurrent.futures.ThreadPoolExecutor(ACTOR_COUNT) as pool:
            actors = [pool.submit(run_actor, env) for env in range(ACTOR_COUNT)]
            for _ in rows[0]:
                run_learner_step()
            for actor in actors:
                actor.result()
        finish()

    return Run(name, run_cycles, ACTOR_COUNT * len(rows[0]))


def _create_handle_thread_run(workload, steps, name, prefetch):
    w, buffer = workload, create_full_handle(workload, prefetch=prefetch)
    rows = [
        [jax.tree.map(lambda x, at=(t, env): x[at], steps) for t in range(w.cycles)]
        for env in range(ACTOR_COUNT)
    ]

    def add_row(env, row):
        buffer.add(row, env=env)

    run = _create_thread_run(
        name, add_row, functools.partial(sample_and_update, buffer, w), rows, buffer.size
    )
    return warm_up_run(run, 2 * prefetch)


def _create_cpprb_thread_run(workload, steps):
    contender, vectors = create_full_cpprb(workload, steps)
    buffer, lock = contender.buffer, threading.Lock()
    rows = [[{k: x[env] for k, x in row.items()} for row in vectors] for env in range(ACTOR_COUNT)]

    def add_row(env, row):
        with lock:
            buffer.add(**row)

    def run_learner_step():
        with lock:
            batch = buffer.sample(workload.batch_size, beta=BETA)
        priority = compute_priority(batch["rew"][:, 0], batch["weights"])
        with lock:
            buffer.update_priorities(batch["indexes"], priority)

    return _create_thread_run("cpprb", add_row, run_learner_step, rows)


def measure_threads():
    """Time per added step, with 4 actor threads, a learner and `prefetch=8`"""
    for w in (CLASSIC, PIXELS):
        w = w.replace(num_envs=ACTOR_COUNT, cycles=1000, capacity=2**17)
        steps = generate_rollout(w, w.cycles)
        runs = [
            _create_handle_thread_run(w, steps, *x) for x in (("jaxreplay", 8), ("prefetch=0", 0))
        ]
        yield compare_runs(w.name, [*runs, _create_cpprb_thread_run(w, steps)], rounds=5)


def measure_disk():
    """Prioritised cycle with stacks of 4 frames on disk"""
    w = PIXELS.replace(frame_stack=4, cycles=100)
    with tempfile.TemporaryDirectory() as directory:
        runs = [
            create_handle_run(w, name, k, directory=f"{directory}/{k}", min_mean_episode_length=20)
            for name, k in (("jaxreplay", 0), ("prefetch=8", 8))
        ]
        runs.append(_create_cpprb_run(w, mmap_prefix=f"{directory}/cpprb"))
        yield compare_runs("`directory=` and `mmap_prefix`", runs)


def measure_million_frames():
    """Fills a buffer of a million frames on disk, runs cycles, and returns the time and memory.

    The memory is the whole process's, less what is mapped from files, so run this by itself.
    """
    w = PIXELS.replace(capacity=1_000_000, frame_stack=4, cycles=100)
    process, peak, finished = psutil.Process(), [0], threading.Event()

    def track_peak_memory():
        while not finished.wait(0.02):
            memory = process.memory_info()
            peak[0] = max(peak[0], memory.rss - memory.shared)

    threading.Thread(target=track_peak_memory, daemon=True).start()
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        run = create_handle_run(w, directory=directory, min_mean_episode_length=20)
        filled = time.perf_counter() - start
        (seconds,) = time_alternately([run])
    finished.set()
    return f"{filled:.0f} s to fill, {seconds * 1e6:.0f} µs a cycle, {peak[0] / 1e6:.0f} MB at most"


if __name__ == "__main__":
    print(measure_million_frames())
