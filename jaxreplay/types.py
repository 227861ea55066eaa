"""The input and output types of a buffer: frozen dataclasses that are pytrees.

Axes: `B` batch, `L` sequence length.
"""

from typing import Any

from jax import Array

from jaxreplay._utils.records import Record

PyTree = Any
AxisName = str | tuple[str, ...] | None
BatchSize = int | tuple[int, ...]


class Transition(Record):
    """One step of an environment, or several along leading axes.

    Attributes:
      obs: The observation, any pytree.
      action: The action taken, any pytree.
      reward: A scalar, a vector, or any pytree of them.
      next_obs: The observation that the step produced, before any reset.
      terminated: Whether the episode reached a terminal state, whose value is 0.
      truncated: Whether the episode ended early, so that `next_obs` still has a value.
      extras: Additional data to store with the step, any pytree.
    """

    obs: PyTree
    action: PyTree
    reward: Any
    next_obs: PyTree
    terminated: Any
    truncated: Any
    extras: PyTree = None


class Index(Record):
    """Identifies stored steps, and becomes stale when they are evicted. Its fields are opaque.

    Slice, reshape or concatenate it with `jax.tree.map`, like the rest of a batch.
    """

    ring: Array  # The environment, and the high bits of `number`. 0 is invalid.
    number: Array  # The low 32 bits of the step's sequence number in its environment.

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the steps that it identifies."""
        return self.ring.shape

    __iter__ = None  # JAX clamps indices, so iterating through `__getitem__` would never end.

    def __getitem__(self, key: Any) -> Index:
        return Index(self.ring[key], self.number[key])


class Draw(Record):
    """Drawn steps, not yet read. Every reader accepts one instead of an index.

    Attributes:
      index: The steps' indices.
      probability: Each step's sampling probability.
      weight: Its importance weight, at most 1.
      valid: False where there was nothing to draw. Such a row is all zeros.
    """

    index: Index
    probability: Array
    weight: Array
    valid: Array


class Batch(Record):
    """Windows of m <= `n_step` steps, one per row. An invalid row is all zeros.

    Attributes:
      obs: Of the window's first step.
      action: Of the first step.
      reward: The sum of `gamma**j * reward[j]` over the window.
      next_obs: Of the last step.
      terminated: Of the last step.
      truncated: Of the last step; also true where its episode was interrupted.
      extras: Of the first step.
      last_extras: Of the last step.
      episode_step: The first step's position in its episode, from 0.
      discount: 0 if terminated, else `gamma**m`: the target is `reward + discount * V(next_obs)`.
      n_step: m.
      priority: The first step's priority, before `alpha`; 1 in a uniform buffer.
      probability: Its sampling probability.
      weight: Its importance weight, at most 1.
      index: Its index, for `update_priorities` and `get`.
      valid: False where there was nothing to draw or get.
    """

    obs: PyTree
    action: PyTree
    reward: PyTree
    next_obs: PyTree
    terminated: Array
    truncated: Array
    extras: PyTree
    last_extras: PyTree
    episode_step: Array
    discount: Array
    n_step: Array
    priority: Array
    probability: Array
    weight: Array
    index: Index
    valid: Array


class Sequences(Record):
    """Runs of consecutive steps, with `L = burn_in + length`. Masked entries are zero.

    Attributes:
      steps: `[B, L]` steps, with frames stacked, or plain items. The drawn one is at `burn_in`.
      mask: `[B, L]` where there is a step.
      loss_mask: `[B, L]` the same without the burn-in.
      is_first: `[B, L]` where an episode begins.
      start: `[B]` the first unmasked position.
      index: `[B]` the drawn step.
      step_index: `[B, L]` every position's step; invalid where masked.
      probability: `[B]` the drawn step's sampling probability.
      weight: `[B]` its importance weight.
      valid: `[B]` false where there was nothing to draw.
    """

    steps: Any
    mask: Array
    loss_mask: Array
    is_first: Array
    start: Array
    index: Index
    step_index: Index
    probability: Array
    weight: Array
    valid: Array


class Episodes(Record):
    """Complete episodes, one per row, truncated or zero-padded to `L` steps.

    Attributes:
      steps: `[B, L]` their first steps, with frames stacked.
      mask: `[B, L]` where there is a step.
      length: `[B]` their true lengths, which may exceed `L`.
      step_index: `[B, L]` every position's step; invalid where masked.
      index: `[B]` the drawn step, which is the first one if episodes are drawn uniformly.
      probability: `[B]` its sampling probability.
      weight: `[B]` its importance weight.
      valid: `[B]` false where there was nothing to draw.
    """

    steps: Transition
    mask: Array
    length: Array
    step_index: Index
    index: Index
    probability: Array
    weight: Array
    valid: Array


class Items(Record):
    """Rows from a buffer of plain items. An invalid row is all zeros.

    Attributes:
      item: `[B]` items, as they were added.
      priority: Before `alpha`; 1 in a uniform buffer.
      probability: The item's sampling probability.
      weight: Its importance weight, at most 1.
      index: Its index, for `update_priorities` and `get_items`.
      valid: False where there was nothing to draw or get.
    """

    item: PyTree
    priority: Array
    probability: Array
    weight: Array
    index: Index
    valid: Array
