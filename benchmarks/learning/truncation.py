"""Values that are right only if truncation bootstraps: python -m benchmarks.learning.truncation

The first step has reward 0 and leads to an absorbing state with reward 1. With gamma 0.9 the two
states' values are 9 and 10. A time limit, which the agent cannot observe, ends episodes at 5 steps.
"""

import tempfile
import time
from pathlib import Path

import gymnax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from gymnax.environments import environment, spaces

from benchmarks.learning import common
from jaxreplay import dqn
from jaxreplay.train.cli import main

LIMIT = 5
TRUE_VALUES = (9.0, 10.0)


class Annuity(environment.Environment):
    def __init__(self, limit_is_terminal):
        self.limit_is_terminal = limit_is_terminal

    @property
    def default_params(self):
        return environment.EnvParams(max_steps_in_episode=LIMIT)

    def reset_env(self, key, params):
        return jnp.int32(0), environment.EnvState(time=0)

    def step_env(self, key, state, action, params):
        terminated = self.limit_is_terminal & (state.time + 1 >= LIMIT)
        return jnp.int32(1), state.replace(time=state.time + 1), state.time > 0, terminated, {}

    def action_space(self, params):
        return spaces.Discrete(1)

    def observation_space(self, params):
        return spaces.Discrete(2)


gymnax.register("Annuity-truncated", lambda: Annuity(False))
gymnax.register("Annuity-terminated", lambda: Annuity(True))  # The mistake, for comparison.


def learn_values(ending, seeds):
    """Returns the two states' values, `[seeds, 2]`, as `jaxreplay train` learns them."""
    flags = f"--gamma 0.9 --steps 3e4 --decay-steps 3e4 --hidden 16 --seeds {seeds} --devices 1"
    with tempfile.TemporaryDirectory() as out:
        main(
            ["train", f"Annuity-{ending}", *flags.split(), "--learning-rate", "0.01", "--out", out]
        )
        policies = [dqn.load_policy(path) for path in sorted(Path(out).glob("policies/*"))]
    return np.array([p.net.apply(p.params, np.arange(2)).q_values[:, 0] for p in policies])


if __name__ == "__main__":
    args = common.make_parser(__doc__).parse_args()
    figure, ax = plt.subplots(figsize=(6, 3.4), layout="constrained")
    for shift, ending in ((-0.2, "truncated"), (0.2, "terminated")):
        start = time.perf_counter()
        values = learn_values(ending, seeds=5)
        low, mean, high = values.min(0), values.mean(0), values.max(0)
        print(f"{ending}: {mean} (from {low} to {high}); {time.perf_counter() - start:.0f} s")
        errors = np.abs([mean - low, high - mean])
        ax.bar(np.arange(2) + shift, mean, 0.4, yerr=errors, label=f"time limit as {ending}")
    ax.hlines(TRUE_VALUES, [-0.45, 0.55], [0.45, 1.45], "black", ":", label="true value")
    ax.set(xticks=[0, 1], xticklabels=["first state", "second state"], ylabel="learned value")
    ax.set(ylim=(0, 14), title="Mean and range of 5 seeds")
    ax.legend(loc="upper left")
    common.save_figure(figure, args.plots, "truncation")
