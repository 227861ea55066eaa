"""Pong's memory with a buffer of a million frames: python -m benchmarks.learning.pong

It trains for 20,000 steps with default settings, evaluates, and saves a checkpoint of 7.4 GB to a
temporary directory. That is far too short to learn the game.
"""

import contextlib
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import matplotlib.pyplot as plt
import psutil

from benchmarks.learning import common

if __name__ == "__main__":
    args = common.make_parser(__doc__).parse_args()
    start, seconds, gigabytes = time.perf_counter(), [], []
    with ThreadPoolExecutor() as pool:
        run = pool.submit(common.run_training, "ALE/Pong-v5 --steps 20000")
        while not run.done():
            with contextlib.suppress(psutil.NoSuchProcess):
                gigabytes.append(
                    sum(p.memory_info().rss for p in psutil.Process().children()) / 1e9
                )
                seconds.append(time.perf_counter() - start)
            time.sleep(0.5)
    result, unit = run.result(), 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit / 1e9
    updates = result.metrics["updates"][0, -1]
    print(f"peak {peak:.2f} GB; {updates:.0f} updates; {result.seconds:.0f} s")
    figure, ax = plt.subplots(figsize=(6, 3), layout="constrained")
    ax.plot(seconds, gigabytes)
    ax.set(xlabel="seconds", ylabel="resident memory, GB", ylim=(0, max(9, peak)))
    ax.set_title("Pong, 20,000 steps, a buffer of a million frames")
    common.save_figure(figure, args.plots, "pong")
