"""MinAtar with default settings, 3 seeds of 1M steps: python -m benchmarks.learning.minatar"""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.learning import common
from jaxreplay.plot import learning_curves

SEEDS = (1, 2, 3)  # The preset was chosen with seed 100.
GAMES = ("Breakout", "Asterix", "Freeway", "SpaceInvaders")


def report_game(game, results, ax):
    steps = results[0].steps
    for column, label in (("eval_return", "greedy"), ("train_return", "training")):
        returns = np.concatenate([result.metrics[column] for result in results])
        print(f"{game}, {label}: {common.format_mean_and_range(returns[:, -1])}")
        learning_curves(steps, returns, label=label, ax=ax)
    print(
        f"{game}, seconds: {common.format_mean_and_range([result.seconds for result in results])}"
    )
    ax.legend()
    ax.set_title(f"{game}: mean and range of 3 seeds")


if __name__ == "__main__":
    flags = common.make_parser(__doc__)
    flags.add_argument("--jobs", type=int, default=1, help="seeds to train concurrently")
    flags.add_argument("--out", type=Path, default="runs/minatar", help="existing runs resume")
    args = flags.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # So that they share a GPU.
    figure, axes = plt.subplots(2, 2, figsize=(9, 6), layout="constrained")
    with ThreadPoolExecutor(args.jobs) as pool:
        runs = {
            game: [
                pool.submit(
                    common.run_training, f"{game}-MinAtar --seed {n}", args.out / f"{game}-{n}"
                )
                for n in SEEDS
            ]
            for game in GAMES
        }
        for (game, futures), ax in zip(runs.items(), axes.flat, strict=True):
            report_game(game, [run.result() for run in futures], ax)
    common.save_figure(figure, args.plots, "minatar")
