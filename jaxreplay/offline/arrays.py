"""Converts buffers to and from flat arrays in the style of D4RL."""

import warnings
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxreplay import Episode, State, Transition, contents
from jaxreplay.inspection import access
from jaxreplay.offline.continuity import compare_observations, find_gaps
from jaxreplay.offline.loading import (
    build_buffer,
    is_column,
    take_rows,
    to_columns,
    to_flag_column,
    to_reward_columns,
)
from jaxreplay.types import PyTree

# Marks arrays that `to_arrays` wrote, and records which of their rows are consecutive steps.
_STEP_IDS_KEY = "jaxreplay_step_ids"
_CHECKSUM_ROW_COUNT = 256
_REQUIRED_KEYS = ("observations", "actions", "rewards", "terminals")
_OPTIONAL_KEYS = ("timeouts", "next_observations", "extras", _STEP_IDS_KEY)


def from_arrays(
    data: Mapping[str, Any] | Transition | Sequence[Episode],
    *,
    extras: PyTree = None,
    capacity: float | None = None,
    **options: Any,
) -> State:
    """Returns a buffer that holds episodes laid end to end, as in D4RL.

    With `next_observations`, an episode also ends, as truncated, wherever the next row's
    observation is not exactly this row's next observation, unless `continuity="flags"` is given.
    Data from `to_arrays`, `episodes` or `contents` keeps its episodes and its reward shape.

    Without `next_observations`, the last row of a timed-out episode has no known successor. It is
    dropped, and its observation becomes the `next_obs` of the previous step, which reads as
    truncated. A terminal row never bootstraps, so it is kept, with its `obs` as `next_obs`. The
    data's last row counts as timed out unless it is terminal.

    Args:
      data: A dict, an `.npz` or an HDF5 file with `observations`, `actions`, `rewards`,
        `terminals`, and `timeouts` or `next_observations` or both, each with N rows. All but the
        flags may be pytrees. Rewards and flags of `[N, 1]` are read as `[N]`. Or the result of
        `contents` or `episodes`.
      extras: A pytree of arrays with N rows, to store with the steps. The default is
        `data["extras"]`, if present. Other keys are ignored.
      capacity: By default large enough that no episode is split. Give more to add further steps.
      **options: Options of `init`. With `num_envs`, the episodes are distributed as by `resize`,
        which splits one that does not fit its ring.

    Examples:
      >>> data = {
      ...     "observations": [0.0, 1.0, 10.0, 11.0, 12.0],
      ...     "actions": [0, 1, 0, 1, 0],
      ...     "rewards": [1.0, 2.0, 3.0, 4.0, 5.0],
      ...     "terminals": [False, True, False, False, False],
      ...     "timeouts": [False, False, False, False, True],
      ... }
      >>> steps = replay.contents(from_arrays(data))
      >>> steps.next_obs.tolist(), steps.truncated.tolist()
      ([1.0, 1.0, 11.0, 12.0], [False, False, False, True])
    """
    is_episode_list, is_contents = _is_episode_list(data), isinstance(data, Transition)
    flags_only = is_episode_list or options.get("continuity") == "flags"
    data = _to_mapping(data, flags_only)
    steps = _parse_steps(data, extras, keep_reward_shape=is_contents or _STEP_IDS_KEY in data)
    if steps.next_obs is None:
        return _load_without_next_obs(steps, capacity, options)

    is_equal, is_identical = compare_observations(steps.obs, steps.next_obs)
    if not is_episode_list:
        _warn_of_reset_observations(is_equal[(steps.truncated & ~steps.terminated)[:-1]])
    is_mismatch = ~is_equal & ~(steps.terminated | steps.truncated)[:-1] & (not flags_only)
    if _STEP_IDS_KEY in data:
        step_ids = to_columns(_STEP_IDS_KEY, data[_STEP_IDS_KEY], len(steps.terminated))
        steps.truncated[:-1] |= is_mismatch & (np.diff(step_ids) != 1)
    elif is_contents:  # `add` joined these steps within its tolerance.
        steps.truncated[:-1] |= find_gaps(steps.obs, steps.next_obs, ~is_mismatch)
    else:
        steps.truncated[:-1] |= is_mismatch
    may_end = steps.terminated | steps.truncated | np.append(~is_identical, True)
    trust_flags = is_episode_list or bool(is_mismatch.any())
    return build_buffer(lambda x: take_rows(steps, x), may_end, capacity, options, trust_flags)


def _to_mapping(data: Any, flags_only: bool) -> Mapping[str, Any]:
    """Returns `data` as a mapping with every required key.

    Args:
      data: As in `from_arrays`.
      flags_only: Whether only the flags end episodes, which makes `timeouts` required.
    """
    if _is_episode_list(data):
        return to_arrays(data)
    if isinstance(data, Transition):
        if np.ndim(data.terminated) != 1:
            raise ValueError(
                f"data.terminated has shape {np.shape(data.terminated)}, but must be [N], as "
                "contents returns it. For one step or a chunk of [T, E], use init and add."
            )
        return _to_d4rl_dict(data)
    if not isinstance(data, Mapping):
        raise TypeError(
            f"data must map names to arrays, but got {type(data).__name__}. Pass a dict, a "
            "file opened with h5py.File or np.load, or a buffer's contents or episodes (at least "
            "one). For a Minari dataset, use from_minari."
        )
    # An `.npz` file rereads an array on every access, so read each key once.
    keys = list(data)
    data = {
        name: x for name in _REQUIRED_KEYS + _OPTIONAL_KEYS if (x := data.get(name)) is not None
    }
    if missing := [name for name in _REQUIRED_KEYS if name not in data]:
        raise ValueError(
            f"data lacks {', '.join(missing)}: it has {keys}, and needs {list(_REQUIRED_KEYS)}. "
            "Rename its keys, and give each an array."
        )
    if not np.ndim(data["terminals"]):
        raise ValueError(
            "terminals is a scalar, but must be [N] or [N, 1]. Give one flag for each step."
        )
    if "timeouts" not in data and (flags_only or "next_observations" not in data):
        reason = 'continuity="flags" is given' if flags_only else "no next_observations"
        raise ValueError(
            f"data has no timeouts, and {reason}, so a timed-out episode would be joined to the "
            "next one. Add timeouts: all false, if every episode ends by terminating."
        )
    return data


def _parse_steps(data: Mapping[str, Any], extras: PyTree, keep_reward_shape: bool) -> Transition:
    """Returns the validated columns, with the last row flagged. `next_obs` is `None` if absent."""
    has_one_reward_column = is_column(data["rewards"], len(data["terminals"]))
    row_count = len(data["rewards" if has_one_reward_column else "terminals"])
    if not row_count:
        raise ValueError("data has no rows. For an empty buffer, use jaxreplay.init.")
    convert_rewards = to_columns if keep_reward_shape else to_reward_columns
    steps = Transition(
        obs=to_columns("observations", data["observations"], row_count),
        action=to_columns("actions", data["actions"], row_count),
        reward=convert_rewards("rewards", data["rewards"], row_count),
        next_obs=to_columns("next_observations", data.get("next_observations"), row_count),
        terminated=to_flag_column("terminals", data["terminals"], row_count),
        truncated=to_flag_column("timeouts", data.get("timeouts", np.zeros(row_count)), row_count),
        extras=to_columns("extras", data.get("extras") if extras is None else extras, row_count),
    )
    steps.truncated[-1] |= ~steps.terminated[-1]
    return steps


def _load_without_next_obs(
    steps: Transition, capacity: float | None, options: dict[str, Any]
) -> State:
    """Returns a buffer in which each step's `next_obs` is the `obs` of the following row."""
    is_dropped = steps.truncated & ~steps.terminated
    rows = np.flatnonzero(~is_dropped)
    if not len(rows):
        raise ValueError(
            "Every row of data is timed out, so none has a next observation. Add "
            "next_observations, or check that timeouts is true only at an episode's last row."
        )
    steps.truncated[:-1] |= is_dropped[1:] & ~steps.terminated[:-1]
    next_rows = rows + ~steps.terminated[rows]

    def read_steps(position: np.ndarray) -> Transition:
        chunk: Transition = take_rows(steps, rows[position])
        return chunk.replace(next_obs=take_rows(steps.obs, next_rows[position]))

    return build_buffer(read_steps, (steps.terminated | steps.truncated)[rows], capacity, options)


def _warn_of_reset_observations(is_equal: np.ndarray) -> None:
    """Warns if, at most timeouts, the next observation equals the following row's observation."""
    if 2 * is_equal.sum() > len(is_equal):
        warnings.warn(
            f"At {is_equal.sum()} of {len(is_equal)} timeouts, next_observations holds the first "
            "observation of the next episode, so targets would bootstrap from it. If it was "
            "computed by shifting observations, remove it from data.",
            stacklevel=3,
        )


def to_arrays(source: State | Sequence[Episode]) -> dict[str, Any]:
    """Returns every stored step as NumPy arrays that `from_arrays` reads, in `contents`' order.

    The keys are `observations`, `actions`, `rewards`, `next_observations`, `terminals`, `timeouts`,
    `extras` if there are any, and `jaxreplay_step_ids`, with which `from_arrays` restores the same
    episodes. Pytrees keep their structure, and frames are not stacked. A running episode ends in a
    timeout. Eager only.

    Args:
      source: A buffer of transitions, which may be sharded, or some of its `episodes`.

    Examples:
      >>> to_arrays(state)["timeouts"].tolist()
      [False, False, False, False, True]
      >>> to_arrays([x for x in replay.episodes(state) if x.complete])["rewards"].tolist()
      [1.0, 2.0, 3.0]
    """
    steps = collect_steps(source)
    return _to_d4rl_dict(steps) | {_STEP_IDS_KEY: _compute_step_ids(steps)}


def collect_steps(source: State | Sequence[Episode]) -> Transition:
    """Returns a copy of all steps, concatenated, with a flag on the last step of every episode."""
    if isinstance(source, State):
        steps = contents(source)
        if not isinstance(steps, Transition):
            raise TypeError(
                "source must hold transitions, but it holds plain items, which have no episodes. "
                "jaxreplay.contents(state) returns them as NumPy arrays."
            )
        lengths = access.read_ring_status(source).size
    elif _is_episode_list(source):
        episode_steps = [episode.steps for episode in source]
        steps = jax.tree.map(lambda *x: np.concatenate(x), *episode_steps)
        lengths = np.array([len(x.terminated) for x in episode_steps])
    elif isinstance(source, Sequence) and not len(source):
        raise ValueError("source has no episodes to export. Pass at least one, or the buffer.")
    else:
        raise TypeError(
            f"source must be a buffer or a list of its episodes, but got {type(source).__name__}. "
            "Pass the state, or episodes from jaxreplay.episodes(state)."
        )
    last = np.cumsum(lengths)[lengths > 0] - 1
    steps.truncated[last] |= ~steps.terminated[last]
    return steps


def _compute_step_ids(steps: Transition) -> np.ndarray:
    """Returns `[N]` integers that rise by 1 within an episode, and by 2 between episodes.

    They start from a checksum of some rows, so that rows of different exports are not consecutive
    if a caller concatenates them.
    """
    ended = steps.terminated | steps.truncated
    stride, checksum = len(ended) // _CHECKSUM_ROW_COUNT + 1, 0
    for leaf in jax.tree.leaves(steps):
        checksum = zlib.crc32(leaf[::stride].tobytes(), checksum)
    step_ids = np.cumsum(np.append(False, ended)[:-1] + np.int8(1), dtype=np.int64)
    step_ids += checksum
    return step_ids


def _to_d4rl_dict(steps: Transition) -> dict[str, Any]:
    data = {
        "observations": steps.obs,
        "actions": steps.action,
        "rewards": steps.reward,
        "next_observations": steps.next_obs,
        "terminals": steps.terminated,
        "timeouts": steps.truncated,
    }
    return data if steps.extras is None else data | {"extras": steps.extras}


def _is_episode_list(source: Any) -> bool:
    return isinstance(source, Sequence) and len(source) > 0 and isinstance(source[0], Episode)
