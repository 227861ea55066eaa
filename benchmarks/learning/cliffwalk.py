"""Blind Cliffwalk (Schaul et al. 2016): python -m benchmarks.learning.cliffwalk

In each of n states one action advances, and the other ends the episode. Only the last correct
action is rewarded. The buffer holds the steps of all 2**n action sequences, and a Q-table learns
from one step at a time.
"""

import functools
import time

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxreplay as replay
from benchmarks.learning import common

STEP_SIZE, TOLERANCE, MAX_UPDATES = 0.25, 1e-3, 10_000_000


def list_all_steps(n):
    """Returns the 2**(n + 1) - 2 steps. In state s the right action is s % 2."""
    state = np.repeat(np.arange(n), 2 ** np.arange(n, 0, -1))  # Half as many reach each next one.
    right = np.arange(len(state)) % 2 == 1
    last = state == n - 1
    action = np.where(right, state % 2, 1 - state % 2)
    next_state = np.where(right & ~last, state + 1, 0)
    return replay.Transition(
        state, action, 1.0 * (right & last), next_state, ~right | last, 0 * last
    )


def compute_true_values(n):
    values = np.zeros((n, 2), np.float32)
    values[np.arange(n), np.arange(n) % 2] = (1 - 1 / n) ** np.arange(n)[::-1]
    return values


@functools.partial(jax.jit, static_argnums=0)
def count_updates_to_learn(n, alpha, key):
    """Returns the updates until the mean squared error of the table is under the tolerance."""
    steps = list_all_steps(n)
    buffer = replay.init(jax.tree.map(lambda x: x[0], steps), len(steps.obs), alpha=alpha)

    def is_unconverged(carry):
        count, q, _ = carry
        return (jnp.mean((q - compute_true_values(n)) ** 2) >= TOLERANCE) & (count < MAX_UPDATES)

    def update(carry):
        count, q, buffer = carry
        row = replay.sample(buffer, jax.random.fold_in(key, count), 1, gamma=1 - 1 / n)
        error = row.reward + row.discount * q[row.next_obs].max(-1) - q[row.obs, row.action]
        q = q.at[row.obs, row.action].add(STEP_SIZE * error)
        return count + 1, q, replay.update_priorities(buffer, row.index, error)

    q = 0.1 * jax.random.normal(jax.random.fold_in(key, 0), (n, 2))
    return jax.lax.while_loop(is_unconverged, update, (1, q, replay.add(buffer, steps)))[0] - 1


if __name__ == "__main__":
    args = common.make_parser(__doc__).parse_args()
    sizes, keys, start = (
        np.arange(4, 13),
        jax.random.split(jax.random.key(0), 10),
        time.perf_counter(),
    )
    figure, ax = plt.subplots(figsize=(6, 3.8), layout="constrained")
    for label, alpha in {"uniform": 0.0, "prioritised": 1.0}.items():
        counts = np.array(
            [[count_updates_to_learn(int(n), alpha, key) for key in keys] for n in sizes]
        )
        low, median, high = np.quantile(counts, [0, 0.5, 1], axis=1)
        for row in zip(sizes, median, low, high, strict=True):
            print(label, "n={}: {:,.0f} updates ({:,.0f} to {:,.0f})".format(*row))
        ax.loglog(2 ** (sizes + 1) - 2, median, "o-", label=label)
        ax.fill_between(2 ** (sizes + 1) - 2, low, high, alpha=0.2)
    print(f"{time.perf_counter() - start:.0f} s")
    ax.set(xlabel="steps in the buffer (n = 4 to 12)", ylabel="updates to learn")
    ax.set_title("Blind Cliffwalk: median and range of 10 seeds")
    ax.legend()
    common.save_figure(figure, args.plots, "cliffwalk")
