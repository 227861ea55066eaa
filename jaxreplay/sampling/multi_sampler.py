"""Runs several named samplers on one buffer, and summarises a batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay import backend
from jaxreplay._utils.randomness import derive_key
from jaxreplay._utils.records import Record
from jaxreplay.buffer.state import State, is_traced, validate_state
from jaxreplay.inputs.dispatch import make_jit_decorator
from jaxreplay.types import Batch, Index


def sample_each(
    state: State, key: Array, /, **samplers: Callable[[State, Array], Any]
) -> dict[str, Any]:
    """Returns the result of each named sampler, a callable `(state, key)`.

    A sampler's key depends only on `key` and its name, so adding one does not affect the others.

    Examples:
      >>> drawn = replay.sample_each(
      ...     state,
      ...     key,
      ...     critic=lambda state, key: replay.sample(state, key, 32, n_step=3),
      ...     model=lambda state, key: replay.sample_sequences(state, key, 4, 10),
      ... )
      >>> drawn["critic"].reward.shape, drawn["model"].steps.reward.shape
      ((32,), (4, 10))
    """
    validate_state(state)
    for name, sampler in samplers.items():
        if not callable(sampler):
            raise TypeError(
                f"Sampler {name!r} must be a callable (state, key), but got "
                f"{type(sampler).__name__}. Use functools.partial(sample, batch_size=...)."
            )

    def run_samplers(state: State, key: Array) -> dict[str, Any]:
        keys = _derive_keys(key, tuple(samplers))
        return {name: sampler(state, keys[name]) for name, sampler in samplers.items()}

    # Under `jit`, a write that depends on one result must follow the reads of all samplers.
    return (backend.with_read_barrier(run_samplers) if is_traced(state) else run_samplers)(
        state, key
    )


@make_jit_decorator(1)
def _derive_keys(key: Array, names: tuple[str, ...]) -> dict[str, Array]:
    return {name: derive_key(key, name) for name in names}


class Summary(Record):
    """The diversity of a batch's valid rows.

    Attributes:
      distinct_steps: The number of distinct steps.
      distinct_episodes: The number of distinct episodes that contain them.
      mean_n_step: The mean window length.
      effective_sample_size: `sum(weight)**2 / sum(weight**2)`.
    """

    distinct_steps: Array
    distinct_episodes: Array
    mean_n_step: Array
    effective_sample_size: Array


def summarize(batch: Batch) -> Summary:
    """Returns scalar statistics over all rows of a batch from one buffer.

    Examples:
      >>> summary = replay.summarize(replay.sample(state, key, 50))
      >>> int(summary.distinct_steps), int(summary.distinct_episodes)
      (5, 2)
    """
    if not isinstance(batch, Batch):
        raise TypeError(
            f"batch must be a Batch from sample or get, but got {type(batch).__name__}."
        )
    return _summarize_batch(batch)


@make_jit_decorator()
def _summarize_batch(batch: Batch) -> Summary:
    valid = batch.valid.ravel()

    def count_distinct(index: Any) -> Array:
        columns = [~valid, *(x.ravel() for x in jax.tree.leaves(index))]
        invalid, *columns = jax.lax.sort(columns, num_keys=len(columns))
        repeats = jnp.stack([x[1:] == x[:-1] for x in columns]).all(axis=0) & ~invalid[1:]
        return valid.sum(dtype=jnp.int32) - repeats.sum(dtype=jnp.int32)

    def is_index(node: Any) -> bool:
        return isinstance(node, Index)

    def to_episode_start(node: Any) -> Any:
        return node.replace(number=node.number - batch.episode_step) if is_index(node) else node

    episode_starts = jax.tree.map(to_episode_start, batch.index, is_leaf=is_index)
    weight = batch.weight / jnp.maximum(batch.weight.max(initial=0), np.finfo(np.float32).tiny)
    return Summary(
        distinct_steps=count_distinct(batch.index),
        distinct_episodes=count_distinct(episode_starts),
        mean_n_step=batch.n_step.sum(dtype=jnp.float32) / jnp.maximum(valid.sum(), 1),
        effective_sample_size=weight.sum() ** 2 / jnp.maximum((weight**2).sum(), 1),
    )
