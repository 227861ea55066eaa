"""The same cycle on jaxreplay and on each peer, each written as its best case.

A JAX contender has `init`, `add` for `[T, E]` steps, `sample` and `update`. `sample` returns the
learner's batch and `(index, reward, weight)`. New priorities depend on the sampled weights,
because XLA otherwise copies flashbax's tree at every step.
"""

import contextlib
import io

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as replay
from benchmarks.hand_written import PREFIX_SUMS, HandWritten
from benchmarks.workloads import ALPHA, BETA, GAMMA


def compute_priority(reward, weight):
    return abs(reward) + weight


class Jaxreplay:
    name, setting = "jaxreplay", ""

    def __init__(self, workload, **options):
        self.workload, self.options = workload, options

    def init(self, example):
        w = self.workload
        return replay.init(
            example,
            w.capacity,
            num_envs=w.num_envs,
            prioritized=w.prioritized,
            alpha=ALPHA,
            frame_stack=w.frame_stack,
            **self.options,
        )

    def add(self, state, steps):
        return replay.add(state, steps, donate=True)

    def sample(self, state, key):
        w = self.workload
        if w.sequence:
            b = replay.sample_sequences(state, key, w.batch_size, w.sequence, beta=BETA)
            s = b.steps
            batch = (s.obs, s.action, s.reward, s.terminated, b.mask, b.weight)
            return batch, (b.index, s.reward[:, 0], b.weight)
        b = replay.sample(state, key, w.batch_size, n_step=w.n_step, gamma=GAMMA, beta=BETA)
        batch = (b.obs, b.action, b.reward, b.next_obs, b.discount, b.weight)
        return batch, (b.index, b.reward, b.weight)

    def update(self, state, index, priority):
        return replay.update_priorities(state, index, priority, donate=True)


class Flashbax:
    """Stores each observation once, and computes the n-step return from a sampled sequence.

    It keeps no final observations, so it treats truncation as termination.
    """

    name = "flashbax"

    def __init__(self, workload, device="cpu"):
        from flashbax.buffers import prioritised_trajectory_buffer, trajectory_buffer

        self.device = device
        self.setting = f'device="{device}"' if workload.prioritized else ""
        self.workload = w = workload
        length = w.sequence or w.n_step + 1
        sizes = {
            "add_batch_size": w.num_envs,
            "sample_batch_size": w.batch_size,
            "sample_sequence_length": length,
            "period": 1,
            "min_length_time_axis": length,
            "max_length_time_axis": w.ring_length,
        }
        if not w.prioritized:
            self.buffer = trajectory_buffer.make_trajectory_buffer(**sizes)
            return
        with contextlib.redirect_stdout(io.StringIO()):
            self.buffer = prioritised_trajectory_buffer.make_prioritised_trajectory_buffer(
                **sizes, priority_exponent=ALPHA
            )

    @staticmethod
    def _select_fields(steps):
        ended = steps.terminated | steps.truncated
        return {"obs": steps.obs, "action": steps.action, "reward": steps.reward, "ended": ended}

    def init(self, example):
        return jax.jit(self.buffer.init)(self._select_fields(example))

    def add(self, state, steps):
        rows = jax.tree.map(lambda x: x.swapaxes(0, 1), self._select_fields(steps))
        if not self.workload.prioritized:
            return self.buffer.add(state, rows)
        # `device` is passed on each call, since the factory replaces "gpu" with "cpu" on a machine
        # without one, where "gpu" can still be faster. It always is for the untimed initial fill.
        is_timed = len(steps.reward) == self.workload.chunk
        return self.buffer.add(state, rows, device=self.device if is_timed else "gpu")

    def sample(self, state, key):
        w = self.workload
        sampled = self.buffer.sample(state, key)
        steps, index, weight = sampled.experience, None, jnp.ones(w.batch_size)
        if w.prioritized:
            index, weight = sampled.indices, sampled.probabilities**-BETA
            weight /= weight.max()
        if w.sequence:
            return (steps, weight), (index, steps["reward"][:, 0], weight)
        reward, discount = 0.0, 1.0
        for j in range(w.n_step):
            reward += discount * steps["reward"][:, j]
            discount *= GAMMA * ~steps["ended"][:, j]
        obs, next_obs = (jax.tree.map(lambda x, j=j: x[:, j], steps["obs"]) for j in (0, -1))
        batch = (obs, steps["action"][:, 0], reward, next_obs, discount, weight)
        return batch, (index, reward, weight)

    def update(self, state, index, priority):
        return self.buffer.set_priorities(state, index, priority, device=self.device)


class Cpprb:
    """Runs in a Python loop, on NumPy arrays.

    Its `Nstep` option accepts only one environment's steps at a time. As its best case, it
    receives each vector step as precomputed n-step rows.
    """

    name = "cpprb"

    def __init__(self, workload):
        import cpprb

        self.workload = w = workload
        shape = w.obs.shape + ((w.frame_stack,) if w.frame_stack else ())
        obs = {"shape": shape, "dtype": w.obs.dtype}
        fields = {"obs": obs, "act": {"dtype": np.int32}, "rew": {}, "done": {}}
        if w.frame_stack:
            options = {"next_of": "obs", "stack_compress": "obs"}
        else:
            fields["next_obs"], options = obs, {}
        self.buffer = cpprb.PrioritizedReplayBuffer(w.capacity, fields, alpha=ALPHA, **options)

    def prepare_rows(self, steps):
        """Returns the arguments of each `add`, so that converting them is not timed."""
        obs, next_obs = steps.obs, steps.next_obs
        if k := self.workload.frame_stack:
            # `stack_compress` shares frames between neighbouring rows, so the environments'
            # steps are passed as one stream.
            frames = obs.reshape(-1, *obs.shape[2:])
            stacks = np.stack([np.roll(frames, -j, axis=0) for j in range(k)], axis=-1)
            obs, next_obs = (np.roll(stacks, -j, axis=0).reshape(*obs.shape, k) for j in (0, 1))
        columns = (obs, steps.action, steps.reward, next_obs, steps.terminated.astype(np.float32))
        names = ("obs", "act", "rew", "next_obs", "done")
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]

    def cycle(self, row):
        self.buffer.add(**row)
        batch = self.buffer.sample(self.workload.batch_size, beta=BETA)
        priority = compute_priority(batch["rew"][:, 0], batch["weights"])
        self.buffer.update_priorities(batch["indexes"], priority)


class Floor:
    """Moves the cycle's observations with no logic: no tree, no episodes, no other field."""

    name, setting = "floor", ""

    def __init__(self, workload):
        self.workload = workload.replace(prioritized=False)

    def init(self, example):
        leaves = jax.tree.leaves(example.obs)
        return [jnp.ones((self.workload.capacity, x.size), x.dtype) for x in leaves], jnp.int32(0)

    def add(self, state, steps):
        storage, write_pointer = state
        slots = (write_pointer + jnp.arange(steps.reward.size)) % self.workload.capacity
        pairs = zip(storage, jax.tree.leaves(steps.next_obs), strict=True)
        return [x.at[slots].set(rows.reshape(len(slots), -1)) for x, rows in pairs], slots[-1] + 1

    def sample(self, state, key):
        w, storage = self.workload, state[0]
        frames = np.arange(w.sequence or w.frame_stack or 1)
        last = w.capacity - w.n_step - len(frames)
        first = (jax.random.uniform(key, (w.batch_size, 1)) * last).astype(jnp.int32)
        starts = (0,) if w.sequence else (0, w.n_step)
        return [x[first + frames[None] + j] for x in storage for j in starts], (None, None, None)


def list_flashbax_settings(workload):
    """Returns flashbax with each `device=` setting that can be its fastest."""
    if not workload.prioritized:
        return [Flashbax(workload)]
    if jax.default_backend() != "cpu":
        # "cpu" launches kernels for each row in turn. Even at 33 rows it takes ten times as long.
        return [Flashbax(workload, "gpu")]
    return [Flashbax(workload, device) for device in ("cpu", "gpu")]


def list_hand_written_settings(workload, platform=None):
    """Returns the hand-written buffer with each setting that can be its fastest on `platform`."""
    if not (workload.prioritized and workload.samples):
        return [HandWritten(workload)]
    if (platform or jax.default_backend()) == "cpu":
        # With "scan_unrolled" and 2**20 steps, jax 0.11.2 compiles for more than 20 minutes.
        return [HandWritten(workload, "scan", name) for name in PREFIX_SUMS]
    # "compare_all" is one reduction over `capacity * batch_size` comparisons.
    comparison_count = workload.capacity * workload.batch_size * (workload.buffers or 1)
    searches = ("scan_unrolled", "compare_all") if comparison_count <= 2**28 else ("scan_unrolled",)
    return [HandWritten(workload, search) for search in searches]


def list_peers(workload):
    """Returns one list of settings for each JAX peer. The settings of a peer can share a state."""
    return [list_hand_written_settings(workload), list_flashbax_settings(workload)]
