"""The comparisons with peers. Each function yields one table's rows; its docstring is the title."""

import functools

from benchmarks.contenders import Floor, Jaxreplay, list_peers
from benchmarks.cycles import compare_runs, make_cpprb_run, make_loop_run, make_runs, make_scan_run
from benchmarks.workloads import CLASSIC, CONTROL, LARGE, PIXELS, STANDARD, make_random_workload


@functools.cache
def compare_in_scan(workload, with_floor=True, with_cpprb=False):
    """Times every setting of every peer in full, since noise could decide a short trial."""
    w = workload
    groups = [[Jaxreplay(w)], *list_peers(w), *[[Floor(w)]] * with_floor]
    runs = make_runs(make_scan_run, groups)
    return compare_runs(w.name, runs + ([make_cpprb_run(w)] if with_cpprb else []))


def time_prioritised(with_cpprb):
    """Prioritised cycle in `scan`"""
    return (compare_in_scan(w, with_cpprb=with_cpprb) for w in STANDARD)


def time_compilation(with_cpprb):
    """Compiling the prioritised cycle in `scan`"""
    for row in time_prioritised(with_cpprb):
        yield {"workload": row["workload"], "seconds": row["compile"]}


def time_uniform():
    """Uniform cycle in `scan`"""
    return (compare_in_scan(w.replace(prioritized=False)) for w in STANDARD)


def time_large_buffers():
    """Cycles in `scan` on 10 million steps"""
    for w in LARGE:  # Without the floor, FastTD3's three buffers take 10 GB.
        yield compare_in_scan(w.replace(name=f"{w.name}, prioritised"), with_floor=False)
        yield compare_in_scan(
            w.replace(name=f"{w.name}, uniform", prioritized=False), with_floor=False
        )


def time_python_loop(with_cpprb):
    """Prioritised cycle in a Python loop"""
    for w in STANDARD:
        w = w.replace(cycles=w.cycles // 4)
        runs = make_runs(make_loop_run, [[Jaxreplay(w)], *list_peers(w)])
        yield compare_runs(w.name, runs + ([make_cpprb_run(w)] if with_cpprb else []))
        del runs  # Frees the buffers before the next row allocates its own.


def time_vmap():
    """32 buffers of 2**15 steps under `vmap`"""
    for w in (CLASSIC, CONTROL):
        yield compare_in_scan(w.replace(buffers=32, capacity=2**15, cycles=w.cycles // 20))


def time_chunks():
    """Adding a `[128, E]` chunk"""
    for w in STANDARD:
        yield compare_in_scan(w.replace(chunk=128, samples=False, cycles=max(w.cycles // 25, 8)))


def time_sequences():
    """Prioritised cycle with sequences of 40"""
    for w in STANDARD:
        yield compare_in_scan(w.replace(sequence=40, cycles=max(w.cycles // 20, 3)))


def time_frame_stacks(with_cpprb):
    """Stacks of 4 frames"""
    w = PIXELS.replace(frame_stack=4, cycles=50)
    peers = [make_cpprb_run(w)] if with_cpprb else []
    yield compare_runs("full cycle", [make_scan_run(Jaxreplay(w)), make_scan_run(Floor(w)), *peers])
    w = w.replace(writes=False)
    yield compare_runs("sampling alone", [make_scan_run(Jaxreplay(w)), make_scan_run(Floor(w))])


def time_random_sizes(first_seed, row_count):
    """Prioritised cycle in `scan`, at sizes drawn at random"""
    for seed in range(first_seed, first_seed + row_count):
        yield compare_in_scan(make_random_workload(seed), with_floor=False)
