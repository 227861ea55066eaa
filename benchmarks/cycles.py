"""Times a contender's cycles on a full buffer, in a `scan` or in a Python loop."""

import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Callable

import jax
import numpy as np
import psutil

from benchmarks.contenders import (
    Cpprb,
    Flashbax,
    Jaxreplay,
    compute_priority,
    list_flashbax_settings,
)
from benchmarks.hand_written import HandWritten
from benchmarks.workloads import generate_rollout

ROUND_COUNT, MIN_ROUND_COUNT = 15, 5


@dataclasses.dataclass
class Run:
    name: str
    execute: Callable[[], object]  # Executes `cycles` cycles, and blocks until they finish.
    cycles: int
    nbytes: int | None = None
    compile_seconds: float | None = None
    setting: str = ""  # Distinguishes runs that have the same name.


def time_alternately(runs, rounds=ROUND_COUNT, budget_seconds=1.0):
    """Alternates the runs after one warm-up each, and returns their median seconds per cycle.

    A run that would take more than `budget_seconds` over all `rounds` skips rounds at even
    intervals, down to `MIN_ROUND_COUNT`.
    """
    for run in runs:
        run.execute()
    durations = [[] for _ in runs]
    for progress in np.arange(1, rounds + 1) / rounds:
        for run, samples in zip(runs, durations, strict=True):
            is_within_budget = sum(samples) < budget_seconds * progress
            if is_within_budget or len(samples) < MIN_ROUND_COUNT * progress:
                start = time.perf_counter()
                run.execute()
                samples.append(time.perf_counter() - start)
    return [statistics.median(x) / run.cycles for run, x in zip(runs, durations, strict=True)]


def compare_runs(workload, runs, rounds=ROUND_COUNT, budget_seconds=1.0):
    """Times the runs, and returns a table row. Of runs with the same name, the fastest counts."""
    fastest = {}
    for run, seconds in zip(runs, time_alternately(runs, rounds, budget_seconds), strict=True):
        if run.name not in fastest or seconds < fastest[run.name][1]:
            fastest[run.name] = run, seconds
    runs = [run for run, _ in fastest.values()]
    return {
        "workload": workload,
        "seconds": {name: seconds for name, (_, seconds) in fastest.items()},
        "bytes": {run.name: run.nbytes for run in runs if run.nbytes},
        "compile": {run.name: run.compile_seconds for run in runs if run.compile_seconds},
        "settings": {run.name: run.setting for run in runs if run.setting},
    }


def count_bytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def make_full_state(contender):
    """Returns a state that has wrapped around, so that each of its pages has been written."""
    w = contender.workload
    if isinstance(contender, Flashbax):
        contender = Flashbax(w, "gpu")  # Gives the same state, in less time.
    length = min(w.ring_length, max(64, w.chunk, 2**13 // w.num_envs, w.ring_length // 128))
    steps = generate_rollout(w, length, seed=1)
    state = contender.init(jax.tree.map(lambda x: x[0, 0], steps))
    add, steps = jax.jit(contender.add, donate_argnums=0), jax.device_put(steps)
    for _ in range(w.ring_length // length + 1):
        state = add(state, steps)
    if w.buffers:
        state = jax.jit(jax.vmap(lambda x: x, None, axis_size=w.buffers))(state)
    return state


def choose_cycle_count(contender):
    """Returns the cycles per timed run, which are fewer for a peer whose cycle takes milliseconds.

    The length of a `scan` is static, so it is estimated from the sizes. `race` then limits the
    number of runs from their measured time.
    """
    w, is_cpu = contender.workload, jax.default_backend() == "cpu"
    if w.prioritized and w.samples and is_cpu and isinstance(contender, HandWritten):
        return min(w.cycles, max(2, 2**23 // (w.capacity * (w.buffers or 1))))
    if w.prioritized and is_cpu and isinstance(contender, Flashbax) and contender.device == "gpu":
        return w.cycles if w.capacity <= 2**21 else 2  # That setting passes over the entire tree.
    if w.prioritized and not is_cpu and isinstance(contender, Flashbax):
        return min(w.cycles, 40)
    return w.cycles


@functools.lru_cache(maxsize=2)
def _generate_steps(workload, cycle_count):
    """Returns steps `[cycle_count, chunk, E]`, or `[cycle_count, buffers, chunk, E]`."""
    w = workload

    def generate_for_buffer(seed):
        steps = generate_rollout(w, cycle_count * w.chunk, seed)
        return jax.tree.map(lambda x: x.reshape(cycle_count, w.chunk, *x.shape[1:]), steps)

    if not w.buffers:
        return generate_for_buffer(0)
    return jax.tree.map(lambda *xs: np.stack(xs, 1), *map(generate_for_buffer, range(w.buffers)))


def _generate_keys(workload, cycle_count):
    """Returns new keys for each run, because resampling the same steps would hit the CPU cache."""
    shape = (cycle_count, workload.buffers) if workload.buffers else (cycle_count,)
    bits = np.random.default_rng(0).integers(2**32, size=(ROUND_COUNT + 1, *shape, 2), dtype="u4")
    return [jax.random.wrap_key_data(x) for x in jax.device_put(list(bits))]


def run_cycle(contender, state, steps, key):
    """Returns the state after one cycle, and the sampled batch."""
    w = contender.workload
    state = contender.add(state, steps) if w.writes else state
    if not w.samples:
        return state, None
    batch, (index, reward, weight) = contender.sample(state, key)
    if w.prioritized and w.writes:
        state = contender.update(state, index, compute_priority(reward, weight))
    return state, batch


class SharedState:
    """A full state that several runs donate in turn, so that a peer's settings need only one."""

    def __init__(self, contender):
        self.value = make_full_state(contender)


class Scan:
    """A contender's cycles in one donated `scan`, whose carry holds the batch so it is gathered."""

    def __init__(self, contender, state):
        w, self.contender, self.state = contender.workload, contender, state
        step = functools.partial(run_cycle, contender)
        self.step = jax.vmap(step) if w.buffers else step
        self.cycle_count = choose_cycle_count(contender)
        self.steps = jax.device_put(_generate_steps(w, self.cycle_count))
        self.keys = _generate_keys(w, self.cycle_count)
        inputs = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), (self.steps, self.keys[0])
        )
        batch = jax.eval_shape(self.step, state.value, *inputs)[1]
        self.batch = jax.device_put(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), batch))

    def lower(self):
        def scan_cycles(carry, *inputs):
            return jax.lax.scan(lambda carry, x: (self.step(carry[0], *x), None), carry, inputs)[0]

        carry = self.state.value, self.batch
        return jax.jit(scan_cycles, donate_argnums=0).lower(carry, self.steps, self.keys[0])

    def make_run(self, compiled, compile_seconds=None):
        keys, contender = itertools.cycle(self.keys), self.contender

        def execute():
            carry = compiled((self.state.value, self.batch), self.steps, next(keys))
            self.state.value, self.batch = jax.block_until_ready(carry)

        nbytes, setting = count_bytes(self.state.value), contender.setting
        return Run(contender.name, execute, self.cycle_count, nbytes, compile_seconds, setting)


def make_scan_run(contender, state=None):
    """Returns a run of cycles in a `scan`. It clears JAX's caches, to time a cold compilation."""
    scan = Scan(contender, state or SharedState(contender))
    jax.clear_caches()
    start = time.perf_counter()
    compiled = scan.lower().compile()
    return scan.make_run(compiled, time.perf_counter() - start)


def make_loop_run(contender, state=None):
    """Returns a run that makes three calls per cycle from Python, with NumPy inputs."""
    w, state = contender.workload, state or SharedState(contender)
    add, sample, update = contender.add, contender.sample, contender.update
    if not isinstance(contender, Jaxreplay):
        add, update = (jax.jit(fn, donate_argnums=0) for fn in (add, update))
        sample = jax.jit(sample)
    cycle_count = choose_cycle_count(contender)
    steps = _generate_steps(w, cycle_count)
    rows = [jax.tree.map(lambda x, t=t: x[t], steps) for t in range(cycle_count)]
    keys = itertools.cycle([list(x) for x in _generate_keys(w, cycle_count)])

    def execute():
        value = state.value
        for row, key in zip(rows, next(keys), strict=True):
            value = add(value, row)
            batch, (index, reward, weight) = sample(value, key)
            value = update(value, index, compute_priority(np.asarray(reward), np.asarray(weight)))
        state.value = jax.block_until_ready((value, batch))[0]

    nbytes = count_bytes(state.value)
    return Run(contender.name, execute, cycle_count, nbytes, setting=contender.setting)


def make_runs(make_run, contender_groups):
    """Applies `make_scan_run` or `make_loop_run` to each contender. A group shares one state."""
    runs = []
    for group in contender_groups:
        state = SharedState(group[0])
        runs += [make_run(contender, state) for contender in group]
    return runs


@functools.cache
def select_fastest_flashbax(workload):
    """Returns flashbax with the setting that is fastest in a short `scan`."""
    if len(candidates := list_flashbax_settings(workload)) == 1:
        return candidates[0]
    # With fewer cycles than this, the dispatch overhead would decide.
    shortened = workload.replace(cycles=max(workload.cycles // 4, 2))
    runs = make_runs(make_scan_run, [list_flashbax_settings(shortened)])
    return candidates[np.argmin(time_alternately(runs, rounds=7))]


def make_cpprb_run(workload):
    """Returns cpprb's run. Its memory is the growth of the process during allocation and fill."""
    w, process = workload, psutil.Process()
    initial_rss = process.memory_info().rss
    contender = Cpprb(w)
    nbytes = process.memory_info().rss - initial_rss
    rows = contender.prepare_rows(generate_rollout(w, w.cycles))
    chunk = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
    initial_rss = process.memory_info().rss
    for _ in range(w.ring_length // w.cycles + 1):
        contender.buffer.add(**chunk)
    nbytes += process.memory_info().rss - initial_rss

    def execute():
        for row in rows:
            contender.cycle(row)

    return Run(contender.name, execute, w.cycles, nbytes)
