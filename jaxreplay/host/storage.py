"""The protocol for observations that are stored outside the state, and the code that uses it.

The compiled code still assigns the slots. A storage only holds the encoded rows: one
`[slot_count, width]` ring for each entry of `observations.ring_shapes(config)`.
"""

from collections.abc import Sequence
from typing import Any, Protocol, Self

import jax
import numpy as np

from jaxreplay.buffer import observations, steps
from jaxreplay.buffer.observations import Slots
from jaxreplay.buffer.state import Config, State, copy_to_state_device
from jaxreplay.inputs.dispatch import count_bytes
from jaxreplay.sampling.fields import read_obs

_COPY_BLOCK_BYTES = 2**24


class ObservationStorage(Protocol):
    """Encoded observation rows, by slot. Only the worker thread calls these methods."""

    @property
    def rings(self) -> Sequence[np.ndarray]:
        """Array-like views of the rings, which checkpoints read and assign in blocks of rows."""

    def write_rows(self, slots: np.ndarray, rows: Sequence[np.ndarray]) -> None:
        """Stores each ring's `[N, width]` rows in `[N]` distinct slots. Retried if it raises."""

    def read_rows(self, slots: np.ndarray) -> list[np.ndarray]:
        """Returns a copy of each ring's `[*slots.shape, width]` rows, with zeros for slot -1."""

    def create_empty(self) -> Self:
        """Returns another storage with the same settings, for `load` to fill."""


def write_observations(
    storage: ObservationStorage, config: Config, slots: np.ndarray, leaves: Sequence[np.ndarray]
) -> None:
    """Encodes and stores the observations for `[N]` slots, skipping those whose slot is -1."""
    if not len(kept := np.flatnonzero(slots >= 0)):
        return
    rows: list[Any] = observations.encode_observations(config, leaves, slots.shape)
    storage.write_rows(slots[kept], rows if len(kept) == len(slots) else [x[kept] for x in rows])


def fill_observations(storage: ObservationStorage, config: Config, batch: Any) -> Any:
    """Returns `batch` with each `Slots` placeholder replaced by its observations."""

    def fill_leaf(x: Any) -> Any:
        return (
            observations.decode_observations(config, storage.read_rows(x.slot))
            if type(x) is Slots
            else x
        )

    return jax.tree.map(fill_leaf, batch, is_leaf=lambda x: type(x) is Slots)


def copy_rings(storage: ObservationStorage, source: State) -> None:
    """Copies the rings of an ordinary state into `storage`, one block at a time."""
    for target, ring in zip(storage.rings, observations.get_storage(source).values(), strict=True):
        row_count = max(_COPY_BLOCK_BYTES * len(ring) // max(count_bytes(ring), 1), 1)
        for start in range(0, len(ring), row_count):
            target[start : start + row_count] = ring[start : start + row_count]


def restore_newest_observations(storage: ObservationStorage, state: State) -> State:
    """Returns `state` with each environment's newest `next_obs` read from `storage`.

    That is the one observation that the state keeps, for `add` to compare with the next `obs`.
    """
    rows = storage.read_rows(np.asarray(_get_newest_slots(state).slot))
    return observations.without_rings(state, copy_to_state_device(rows, state))


@jax.jit
def _get_newest_slots(state: State) -> Slots:
    slots: Slots = read_obs(state, steps.get_newest_address(state), is_next_obs=True, stacked=False)
    return slots
