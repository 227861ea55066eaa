"""The sizes that are timed, and the transitions that every contender receives."""

import dataclasses

import jax
import numpy as np

import jaxreplay as replay

GAMMA, ALPHA, BETA = 0.99, 0.6, 0.4


@dataclasses.dataclass(frozen=True, eq=False)
class Workload:
    """One cycle adds `chunk` steps per environment, samples a batch and updates its priorities."""

    name: str
    capacity: int
    num_envs: int
    batch_size: int
    obs: object  # A pytree of `ShapeDtypeStruct`s.
    n_step: int
    cycles: int  # The maximum per timed run: enough to amortise the dispatch.
    prioritized: bool = True
    chunk: int = 1
    samples: bool = True  # False times `add` alone.
    writes: bool = True  # False times `sample` alone.
    sequence: int | None = None  # Samples sequences of this length instead of n-step windows.
    frame_stack: int | None = None
    buffers: int | None = None  # Runs this many buffers under `vmap`.

    @property
    def ring_length(self):
        return self.capacity // self.num_envs

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)


def make_float_spec(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


CLASSIC = Workload("classic", 2**20, 1, 32, make_float_spec(4), 1, 2000)
CONTROL = Workload("control", 2**20, 16, 256, make_float_spec(17), 3, 500)
PARALLEL = Workload("parallel", 2**20, 1024, 4096, make_float_spec(64), 3, 48)
PIXELS = Workload("pixels", 2**17, 8, 32, jax.ShapeDtypeStruct((84, 84), np.uint8), 3, 250)
STANDARD = (CLASSIC, CONTROL, PARALLEL, PIXELS)

# The smallest multiple of `num_envs` that holds 10 million steps.
FAST_TD3 = Workload("FastTD3", 4883 * 2048, 2048, 32_768, make_float_spec(48), 3, 4)
LARGE = (CONTROL.replace(name="control, 10M steps", capacity=10**7), FAST_TD3)


def make_random_workload(seed):
    """Returns sizes drawn from `seed`. Seeds 0 to 15 have guided tuning."""
    rng = np.random.default_rng(seed)
    num_envs = (3, 100, 1, 37)[seed % 4]
    obs = make_float_spec(int(rng.integers(2, 100)))
    if seed % 3 != 2:
        obs = {"state": obs, "map": jax.ShapeDtypeStruct((int(rng.integers(3, 20)), 7), np.uint8)}
    capacity = int(10 ** rng.uniform(3.7, 6)) // num_envs * num_envs
    batch_size, n_step = int(10 ** rng.uniform(1.2, 3)), int(rng.integers(1, 6))
    structure = "dict" if isinstance(obs, dict) else "array"
    name = f"{capacity:,} steps, E={num_envs}, B={batch_size}, n={n_step}, {structure}"
    return Workload(name, capacity, num_envs, batch_size, obs, n_step, 200)


def generate_rollout(workload, length, seed=0):
    """Returns NumPy steps `[length, E]` in episodes of random length, 50 steps on average.

    The last step truncates every episode, so the rollout can be added repeatedly.
    """
    rng = np.random.default_rng(seed)
    shape = (length, workload.num_envs)

    def generate_leaf(leaf):
        if leaf.dtype == bool:
            return rng.random(shape + leaf.shape) < 0.1
        if leaf.dtype == np.uint8:
            return rng.integers(256, size=shape + leaf.shape, dtype=np.uint8)
        return rng.standard_normal(shape + leaf.shape, dtype=leaf.dtype)

    terminated = rng.random(shape) < 0.015
    truncated = rng.random(shape) < 0.005
    truncated[-1] = True
    is_first = np.roll(terminated | truncated, 1, axis=0)

    def derive_obs(next_obs):
        obs = np.roll(next_obs, 1, axis=0)
        obs[is_first] = rng.permutation(next_obs[is_first])
        return obs

    next_obs = jax.tree.map(generate_leaf, workload.obs)
    return replay.Transition(
        obs=jax.tree.map(derive_obs, next_obs),
        action=rng.integers(4, size=shape, dtype=np.int32),
        reward=rng.standard_normal(shape, dtype=np.float32),
        next_obs=next_obs,
        terminated=terminated,
        truncated=truncated,
    )
