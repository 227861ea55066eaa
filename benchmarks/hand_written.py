"""The buffer that GPU users write for themselves: flat arrays, `cumsum` and `searchsorted`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

import jaxreplay as replay
from benchmarks.workloads import ALPHA, BETA, GAMMA

PREFIX_SUMS = {
    "cumsum": jnp.cumsum,
    "associative_scan": lambda masses: jax.lax.associative_scan(jnp.add, masses),
}


class State(NamedTuple):
    steps: replay.Transition  # Leaves `[time * env, ...]`.
    step_count: jax.Array  # Vector steps added so far.
    masses: jax.Array | None  # `priority**alpha` for each slot, or None if sampling is uniform.
    max_mass: jax.Array | None  # The mass of a new step.


def gather_rows(tree, slots):
    options = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    return jax.tree.map(lambda x: x.at[slots].get(**options), tree)


class HandWritten:
    """Returns the same n-step batches and weights as jaxreplay, also after a truncation.

    It does not detect stale indices, reject NaN priorities or order duplicate updates, and its
    float32 prefix sum loses small priorities.

    Args:
      workload: The sizes.
      search: The `method` of `jnp.searchsorted`.
      prefix_sum: A key of `PREFIX_SUMS`.
    """

    name = "hand-written"

    def __init__(self, workload, search="scan", prefix_sum="cumsum"):
        self.workload, self.search, self.prefix_sum = workload, search, prefix_sum
        self.setting = f"{prefix_sum}, {search}" if workload.prioritized else ""
        self.slot_count = workload.ring_length * workload.num_envs

    def init(self, example):
        steps = jax.tree.map(lambda x: jnp.zeros((self.slot_count, *x.shape), x.dtype), example)
        if not self.workload.prioritized:
            return State(steps, jnp.int32(0), None, None)
        return State(steps, jnp.int32(0), jnp.zeros(self.slot_count), jnp.float32(1))

    def add(self, state, steps):
        w, length = self.workload, len(steps.reward)
        first_slot, row_count = state.step_count % w.ring_length * w.num_envs, length * w.num_envs

        def scatter_rows(array, rows):
            slots = (first_slot + jnp.arange(row_count)) % self.slot_count
            return array.at[slots].set(rows, unique_indices=True, mode="promise_in_bounds")

        def write_rows(array, rows):
            rows = rows.reshape(row_count, *array.shape[1:])
            if length != w.chunk or w.ring_length % length:  # The write can wrap around.
                return scatter_rows(array, rows)
            return jax.lax.dynamic_update_slice_in_dim(
                array, rows, first_slot, 0, allow_negative_indices=False
            )

        if w.prioritized:
            # XLA's CPU backend duplicates a slice update into the prefix sum, and copies `masses`.
            state = state._replace(masses=scatter_rows(state.masses, state.max_mass))
        stored = jax.tree.map(write_rows, state.steps, steps)
        return state._replace(steps=stored, step_count=state.step_count + length)

    def _sample_slots(self, state, key):
        """Returns `[B]` slots and their importance weights."""
        w = self.workload
        size = jnp.minimum(state.step_count, w.ring_length) * w.num_envs
        if not w.prioritized:  # `randint` would generate twice as many random bits.
            slots = jax.random.bits(key, (w.batch_size,)) % size.astype(jnp.uint32)
            return slots.astype(jnp.int32), jnp.ones(w.batch_size)
        sums = PREFIX_SUMS[self.prefix_sum](state.masses)
        strata = jnp.arange(w.batch_size) + jax.random.uniform(key, (w.batch_size,))
        slots = jnp.searchsorted(
            sums, strata * sums[-1] / w.batch_size, "right", method=self.search
        )
        slots = jnp.minimum(slots, size - 1)
        weight = gather_rows(state.masses, slots) ** -BETA
        return slots, weight / weight.max()

    def sample(self, state, key):
        w, stored = self.workload, state.steps
        slots, weight = self._sample_slots(state, key)
        if w.sequence:
            offsets = jnp.arange(w.sequence)[None]
            window = gather_rows(stored, self._offset_slots(slots[:, None], offsets))
            ended = window.terminated | window.truncated
            mask = jnp.cumsum(ended, axis=1) == ended
            mask &= offsets <= self._count_newer_steps(state, slots)[:, None]
            batch = (window.obs, window.action, window.reward, window.terminated, mask, weight)
            return batch, (slots, window.reward[:, 0], weight)
        # The window stops at the end of an episode, and at the newest step.
        newer_count, last_slots = self._count_newer_steps(state, slots), slots
        reward, discount, is_open = 0.0, 1.0, True
        for offset in range(w.n_step):
            step_slots = self._offset_slots(slots, offset) if offset else slots
            step = gather_rows(stored.replace(obs=None, next_obs=None, action=None), step_slots)
            reward += jnp.where(is_open, discount * step.reward, 0.0)
            discount *= jnp.where(is_open, GAMMA * ~step.terminated, 1.0)
            last_slots = jnp.where(is_open, step_slots, last_slots)
            is_open &= ~(step.terminated | step.truncated) & (offset < newer_count)
        obs, action = gather_rows((stored.obs, stored.action), slots)
        batch = (obs, action, reward, gather_rows(stored.next_obs, last_slots), discount, weight)
        return batch, (slots, reward, weight)

    def _offset_slots(self, slots, offset):
        return jax.lax.rem(slots + offset * self.workload.num_envs, self.slot_count)

    def _count_newer_steps(self, state, slots):
        w = self.workload
        return (state.step_count - 1 - jax.lax.div(slots, w.num_envs)) % w.ring_length

    def update(self, state, index, priority):
        mass = priority**ALPHA
        masses = state.masses.at[index].set(mass, mode="promise_in_bounds")
        return state._replace(masses=masses, max_mass=jnp.maximum(state.max_mass, mass.max()))
