"""Train steps that together call every traceable function, to be run under each transformation."""

import functools

import jax
import jax.numpy as jnp

import jaxreplay as replay

GOALS = replay.Goals(
    achieved=lambda obs: obs,
    relabel=lambda obs, goal: jax.tree.map(jnp.maximum, obs, goal),
    reward=lambda step: step.reward + 1,
)


def run_episodic_step(state, steps, key, axis_name=None):
    """Returns the new state, and everything that was read from it."""
    axis = {"axis_name": axis_name}
    acting_obs = replay.recent_obs(state, jax.tree.map(lambda x: x[0], steps.obs))
    steps = steps.replace(
        action=steps.action + jnp.int32(jax.tree.leaves(acting_obs)[0].sum() < -1e9)
    )
    state = replay.add(state, steps, mask=steps.action % 5 > 0, priority=steps.action, **axis)
    state = replay.end_episodes(state, steps.action[0] % 7 == 0)
    outputs = replay.sample_each(
        state,
        key,
        batch=functools.partial(replay.sample, batch_size=4, n_step=(1, 3), **axis),
        sequences=functools.partial(
            replay.sample_sequences, batch_size=2, length=3, burn_in=1, **axis
        ),
        episodes=functools.partial(replay.sample_episodes, batch_size=2, max_length=3, **axis),
        goals=functools.partial(replay.sample_hindsight, batch_size=2, goals=GOALS, **axis),
        epoch=lambda state, key: replay.get(
            state, replay.next_index(state, replay.epoch_index(state, key, 3, 0, **axis))
        ),
    )
    batch, sequences = outputs["batch"], outputs["sequences"]
    outputs |= {
        "metrics": replay.metrics(state),
        "summary": replay.summarize(batch),
        "obs": acting_obs,
    }
    state = replay.update_extras(state, batch.index, batch.last_extras)
    priority = replay.sequence_priority(sequences.steps.action, sequences.loss_mask)
    return replay.update_priorities(state, sequences.index, priority, **axis), outputs


def run_mixture_step(states, steps, key, axis_name=None):
    """Takes two buffers of transitions, and one buffer of plain items that stores their actions."""
    axis = {"axis_name": axis_name}
    *states, items = (
        replay.add(*pair, **axis) for pair in zip(states, (steps, steps, steps.action), strict=True)
    )
    batch = replay.sample_mixture(states, key, 4, (1, 2), n_step=2, **axis)
    item_batch = replay.sample_items(items, key, 4, **axis)
    items = replay.update_priorities(items, item_batch.index, 2.0, **axis)
    states = replay.update_mixture(states, batch.index, 3.0, **axis)
    return (*states, items), (
        batch,
        item_batch,
        replay.sample_sequences(items, key, 2, 2, full=True, **axis),
        replay.get_items(items, replay.index_at(items, jnp.arange(2))),
    )
