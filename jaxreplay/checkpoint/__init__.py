"""Saves and loads buffers. TensorStore is imported by the first call, not with the package."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxreplay.buffer.state import State, is_traced, validate_not_donated, validate_state
from jaxreplay.checkpoint import conversion
from jaxreplay.checkpoint.format import describe_state


def save(path: str | os.PathLike[str], state: State, *, overwrite: bool = False) -> None:
    """Writes a buffer, which may be vmapped or sharded, to the directory `path`.

    The save is atomic: if it fails or is killed, the previous checkpoint at `path` is intact.
    Other threads and processes may save to and load from `path` at the same time. If the buffer
    spans several processes, all of them must call this.

    Args:
      path: A local directory that does not exist yet, unless `overwrite` is true.
      state: A buffer.
      overwrite: Whether to replace a checkpoint at `path`. No other file is ever replaced.

    Examples:
      >>> replay.save(directory / "buffer", state)
      >>> int(replay.size(replay.load(directory / "buffer")))
      5
    """
    from jaxreplay.checkpoint import store

    validate_state(state)
    if is_traced(state):
        raise ValueError(
            "save needs a concrete buffer, but state is traced. Call it outside jit, scan and vmap."
        )
    validate_not_donated(state)
    store.write_checkpoint(path, describe_state(state), conversion.to_arrays(state), overwrite)


def load(path: str | os.PathLike[str], like: State | None = None, *, device: Any = None) -> State:
    """Reads a buffer that `save` wrote. It behaves exactly as the saved one would have.

    Args:
      path: The checkpoint's directory.
      like: A buffer of the same configuration, whose leaves may be `ShapeDtypeStruct`s. It
        supplies any containers other than dicts, lists and tuples, and the device or the
        sharding, which may have another number of devices than the saved one.
      device: The single device to load onto, as in `init`. If neither this nor `like` specifies
        one, the buffer returns to the device that it was saved from, or to the default device if
        this process lacks that one.

    Examples:
      >>> replay.save(directory / "buffer", state)
      >>> like = jax.eval_shape(lambda: replay.init(example, 100))
      >>> replay.stats(replay.load(directory / "buffer", like)).episodes_added
      2
    """
    from jaxreplay.checkpoint import store

    return store.read_checkpoint(
        path, functools.partial(conversion.read_state, like=like, device=device)
    )


def load_with_external_obs(
    path: str | os.PathLike[str], like: State | None, rings: Sequence[np.ndarray] | None
) -> State:
    """Returns a saved buffer with external observations, as an on-disk `HostBuffer` holds it.

    The observations are copied into `rings` block by block, or skipped if `rings` is `None`. The
    state's copy of each environment's newest observation is left as zeros.
    """
    from jaxreplay.checkpoint import store

    return store.read_checkpoint(
        path, functools.partial(conversion.read_state, like=like, external_obs=True, rings=rings)
    )
