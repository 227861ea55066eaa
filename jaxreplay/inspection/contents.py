"""Copies the stored steps, priorities or episodes of a buffer to the host."""

from collections.abc import Sequence
from typing import overload

import jax
import numpy as np

from jaxreplay._utils import formatting
from jaxreplay._utils.records import Record
from jaxreplay.buffer.state import State, validate_concrete, validate_content_kind
from jaxreplay.inspection import access
from jaxreplay.types import PyTree, Transition


def contents(state: State) -> Transition | PyTree:
    """Returns every stored step, or item, as NumPy arrays with a leading axis `[size]`.

    They are ordered by environment and then oldest first, and frames are not stacked. Eager only.

    Examples:
      >>> replay.contents(state).next_obs.tolist()
      [1.0, 2.0, 3.0, 11.0, 12.0]
    """
    validate_concrete(state, "contents")
    return access.read_fields(state, "step")[0]


def priorities(state: State) -> np.ndarray:
    """Returns the stored steps' priorities, before `alpha`, in the order of `contents`.

    Eager only.

    Examples:
      >>> replay.priorities(state).tolist()
      [1.0, 1.0, 1.0, 1.0, 1.0]
    """
    validate_concrete(state, "priorities")
    values: np.ndarray = access.read_fields(state, "priority")[0]
    return values


class Episode(Record):
    """The stored steps of one episode.

    Attributes:
      steps: The steps, with a leading axis `[length]` and single frames.
      env: The index of the environment that stores it.
      complete: Whether it has ended, and its first step is stored.
    """

    steps: Transition
    env: int
    complete: bool

    @property
    def length(self) -> int:
        """The number of stored steps."""
        return len(self.steps.terminated)


class EpisodeList(Sequence[Episode]):
    """A snapshot of a buffer's episodes. They are views of one copy of its steps."""

    def __init__(self, steps: Transition, table: access.EpisodeTable) -> None:
        self._steps, self._table = steps, table

    def __len__(self) -> int:
        return len(self._table.env)

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> list[Episode]: ...
    def __getitem__(self, index: int | slice) -> Episode | list[Episode]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        if not -len(self) <= index < len(self):
            raise IndexError(f"Episode index {index} is out of range for {len(self)} episodes.")
        env, start, length, first_step, terminated, truncated = (x[index] for x in self._table)
        steps = jax.tree.map(lambda x: x[start : start + length], self._steps)
        return Episode(steps, int(env), bool((terminated or truncated) and first_step == 0))

    def _describe_table(self) -> tuple[str, list[formatting.Row]]:
        lengths, title = self._table.length, formatting.format_count(f"{len(self):,}", "episode")
        if len(self):
            title += (
                f" of {lengths.min():,} to {lengths.max():,} steps, {lengths.mean():.1f} on average"
            )
        return title, formatting.format_leaf_rows(self._steps)

    def __repr__(self) -> str:
        return formatting.format_text_table(*self._describe_table())

    def _repr_html_(self) -> str:
        return formatting.format_html_table(*self._describe_table())


def episodes(state: State) -> EpisodeList:
    """Returns the stored episodes, in the order of `contents`. Eager only.

    Examples:
      >>> [(episode.length, episode.complete) for episode in replay.episodes(state)]
      [(3, True), (2, False)]
    """
    validate_concrete(state, "episodes")
    validate_content_kind(state, "steps")
    return EpisodeList(access.read_fields(state, "step")[0], access.read_episode_table(state))
