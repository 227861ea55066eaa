"""Reading, saving, loading and resizing a million steps, beside a plain copy of the bytes."""

import dataclasses
import os
import pathlib
import shutil
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as replay
from benchmarks.contenders import Jaxreplay
from benchmarks.cycles import Run, compare_runs, make_full_state
from benchmarks.workloads import CLASSIC, CONTROL, PARALLEL


def time_bulk_operations():
    """A million steps at once"""
    # A round capacity gives ring lengths that are not powers of two, which must cost no more.
    round_capacity = dataclasses.replace(CONTROL, name="control, 1,000,000", capacity=10**6)
    one_ring = dataclasses.replace(round_capacity, name="one ring, 1,000,000", num_envs=1)
    for w in (CLASSIC, CONTROL, round_capacity, one_ring, PARALLEL):
        with tempfile.TemporaryDirectory() as directory:
            yield from _time_reading_and_saving(
                w.name, make_full_state(Jaxreplay(w)), pathlib.Path(directory)
            )


def _time_reading_and_saving(name, state, directory):
    contents, arrays = replay.contents(state), jax.tree.leaves(jax.device_get(state))

    def save():
        shutil.rmtree(directory / "checkpoint", ignore_errors=True)
        replay.save(directory / "checkpoint", state)

    def write_arrays():
        for leaf_index, x in enumerate(arrays):
            with open(directory / f"{leaf_index}.npy", "wb") as file:
                np.save(file, x)
                os.fsync(file.fileno())  # `replay.save` also flushes to disk.

    def read_arrays():
        return jax.block_until_ready([jax.device_put(np.load(x)) for x in directory.glob("*.npy")])

    jobs = {
        "contents": (lambda: replay.contents(state), lambda: jax.tree.map(np.copy, contents)),
        "episodes": (lambda: replay.episodes(state), lambda: jax.tree.map(np.copy, contents)),
        "save": (save, write_arrays),
        "load": (lambda: jax.block_until_ready(replay.load(directory / "checkpoint")), read_arrays),
    }
    for job, (operation, floor) in jobs.items():
        yield compare_runs(
            f"{job}, {name}", [Run("jaxreplay", operation, 1), Run("floor", floor, 1)], rounds=3
        )


def time_resizing():
    """Resizing and merging a million steps"""
    round_capacity = CLASSIC.replace(name="classic, 1,000,000", capacity=10**6)
    for workload in (CLASSIC, round_capacity, CONTROL, PARALLEL):
        yield from _time_resize_and_merge(workload)


def _time_resize_and_merge(w):
    state = make_full_state(Jaxreplay(w))
    half = replay.resize(state, w.capacity // 2)
    jobs = {
        "resize": lambda: replay.resize(state, w.capacity + w.capacity // 16),
        "resize to 4 times the environments": lambda: replay.resize(
            state, w.capacity, num_envs=4 * w.num_envs
        ),
        "merge two halves": lambda: replay.merge([half, half]),
    }

    def copy_state():
        return jax.block_until_ready(jax.tree.map(jnp.copy, state))

    for name, job in jobs.items():
        run = Run("jaxreplay", lambda job=job: jax.block_until_ready(job()), 1)
        yield compare_runs(f"{name}, {w.name}", [run, Run("floor", copy_state, 1)], rounds=9)
