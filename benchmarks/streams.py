"""Adding to one environment at a time, and observations of bools."""

import itertools

import jax
import numpy as np

import jaxreplay as replay
from benchmarks.contenders import Cpprb, Jaxreplay, list_peers
from benchmarks.cycles import Run, compare_runs, make_runs, make_scan_run
from benchmarks.workloads import CONTROL, PIXELS, generate_rollout

CALLS = 40


def _make_add_run(num_envs, chunk):
    example = jax.tree.map(lambda x: x[0], chunk)
    state_cell = [replay.init(example, 25_600, num_envs=num_envs, min_mean_episode_length=20)]
    envs = itertools.cycle(range(num_envs))

    def execute(calls=CALLS):
        for _ in range(calls):
            state_cell[0] = replay.add(state_cell[0], chunk, env=next(envs), donate=True)
        jax.block_until_ready(state_cell[0])

    execute(600)  # Every page has then been written once.
    return Run("jaxreplay", execute, CALLS)


def _make_cpprb_add_run(steps):
    peer = Cpprb(PIXELS.replace(capacity=25_600))
    (row,) = peer.prepare_rows(jax.tree.map(lambda x: x[None], steps))

    def execute(calls=CALLS):
        for _ in range(calls):
            peer.buffer.add(**row)

    execute(600)
    return Run("cpprb", execute, CALLS)


def time_single_environment_add():
    """Adding 50 Atari frames to one environment, from NumPy in a Python loop"""
    chunk = jax.tree.map(
        lambda x: np.array(x[:, 0]), generate_rollout(PIXELS.replace(num_envs=1), 50)
    )
    peer = _make_cpprb_add_run(chunk)
    for num_envs in (1, 16, 256):
        yield compare_runs(f"num_envs={num_envs}", [_make_add_run(num_envs, chunk), peer])


def time_bool_observations():
    """MinAtar's 10x10x4 observations: the prioritised cycle in `scan`"""
    for dtype, name in ((bool, "bool, packed"), (np.uint8, "uint8, not packed")):
        grid = jax.ShapeDtypeStruct((10, 10, 4), dtype)
        w = CONTROL.replace(capacity=500_000, num_envs=32, batch_size=128, obs=grid, cycles=200)
        groups = [[Jaxreplay(w, min_mean_episode_length=10)], *list_peers(w)]
        yield compare_runs(name, make_runs(make_scan_run, groups))
