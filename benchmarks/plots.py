"""Times each plot of a buffer of 2**20 Atari-sized frames, 7.5 GB: `python -m benchmarks.plots`.

Each time is that of a first call, with its compilation, and of rendering the figure to a PNG.
"""

import io
import time

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxreplay as replay
from jaxreplay import plot

CAPACITY, NUM_ENVS, CHUNK = 2**20, 16, 128


def make_full_buffer():
    rng, shape = np.random.default_rng(0), (CHUNK, NUM_ENVS)
    frames = jax.device_put(rng.integers(256, size=(*shape, 84, 84), dtype=np.uint8))
    example = replay.Transition(frames[0, 0], 0, 0.0, frames[0, 0], False, False)
    options = {"frame_stack": 4, "min_mean_episode_length": 100, "continuity": "flags"}
    state = replay.init(example, CAPACITY, num_envs=NUM_ENVS, **options)
    for _ in range(CAPACITY // (CHUNK * NUM_ENVS)):
        zeros, ends = np.zeros(shape, int), rng.random(shape) < 1 / 500
        steps = replay.Transition(frames, zeros, zeros, frames, ends, zeros)
        state = replay.add(state, steps, priority=rng.lognormal(size=shape), donate=True)
    return jax.block_until_ready(state)


if __name__ == "__main__":
    state = make_full_buffer()
    for plot_function in (plot.rings, plot.priorities, plot.sum_tree, plot.episode):
        jax.clear_caches()
        start, cpu_start = time.perf_counter(), time.process_time()
        plot_function(state).figure.savefig(io.BytesIO())
        wall, cpu = time.perf_counter() - start, time.process_time() - cpu_start
        print(f"{plot_function.__name__:12} {wall:.2f} s, {cpu:.2f} s of CPU")
        plt.close()
