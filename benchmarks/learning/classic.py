"""Classic control with default settings: python -m benchmarks.learning.classic"""

import matplotlib.pyplot as plt

from benchmarks.learning import common
from jaxreplay.plot import learning_curves

TASKS = {  # The goal, and the commands.
    "CartPole-v1": (475, ["CartPole-v1 --steps 50000"]),
    "Acrobot-v1": (-100, ["Acrobot-v1", "gymnasium:Acrobot-v1"]),
    "MountainCar-v0": (-110, ["MountainCar-v0"]),
}

if __name__ == "__main__":
    args = common.make_parser(__doc__).parse_args()
    figure, axes = plt.subplots(1, 3, figsize=(12, 3.4), layout="constrained")
    for ax, (task, (goal, commands)) in zip(axes, TASKS.items(), strict=True):
        for command in commands:
            result = common.run_training(f"{command} --seeds 5")
            reached = [result.steps[returns >= goal] for returns in result.returns]
            first = [int(steps[0]) if len(steps) else None for steps in reached]
            final = common.format_mean_and_range(result.returns[:, -1])
            print(
                f"{command}: first at {goal} by step {first}; final {final}; {result.seconds:.0f} s"
            )
            label = "Gymnasium" if command.startswith("gymnasium:") else "gymnax"
            learning_curves(result.steps, result.returns, label=label, ax=ax)
        ax.axhline(goal, color="grey", linestyle=":")
        ax.set_title(f"{task}: mean and range of 5 seeds")
        ax.locator_params(axis="x", nbins=5)
    common.save_figure(figure, args.plots, "classic")
