"""Converts buffers to and from Minari datasets. Only `to_minari` imports Minari, when called."""

import contextlib
import itertools
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay import Episode, State, Transition
from jaxreplay._utils.filesystem import DirectoryLockedError, lock_directory
from jaxreplay.offline.arrays import collect_steps
from jaxreplay.offline.continuity import compare_observations, find_gaps
from jaxreplay.offline.loading import (
    build_buffer,
    take_rows,
    to_columns,
    to_flag_column,
    to_reward_columns,
)
from jaxreplay.types import PyTree

# The entry of an episode's `infos` that holds the fields which Minari's format lacks.
_INFOS_KEY = "jaxreplay"

type _EpisodeReader = Callable[[Any], PyTree]


def from_minari(
    dataset: Iterable[Any],
    *,
    observations: Callable[[Any], PyTree] | None = None,
    extras: Callable[[Any], PyTree] | None = None,
    capacity: float | None = None,
    **options: Any,
) -> State:
    """Returns a buffer that holds every step of a Minari dataset.

    If an episode's last step has neither flag, it reads as truncated.

    Args:
      dataset: From `minari.load_dataset` or `filter_episodes`, or any iterable of its episodes.
      observations: Maps an episode of T steps to the T + 1 observations to store, for example to
        omit text or to downscale images. The default is `episode.observations`.
      extras: Maps an episode to a pytree of arrays with T rows, to store with its steps. The
        default is the extras that `to_minari` wrote, if any.
      capacity: By default large enough that no episode is split. Give more to add further steps.
      **options: Options of `init`. With `num_envs`, the episodes are distributed as by `resize`,
        which splits one that does not fit its ring.

    Examples:
      >>> from minari import EpisodeData
      >>> episode = EpisodeData(0, [0.0, 1.0, 2.0], [1, 0], [0.5, 1.0], [0, 1], [0, 0], {})
      >>> replay.contents(from_minari([episode])).next_obs.tolist()
      [1.0, 2.0]
    """
    steps, lengths = _concatenate_episodes(dataset, observations, extras)
    obs, steps = steps.obs, steps.replace(obs=None)
    # Each earlier episode has one more observation than it has steps.
    obs_rows = np.arange(sum(lengths)) + np.repeat(np.arange(len(lengths)), lengths)

    def read_steps(position: np.ndarray) -> Transition:
        rows = obs_rows[position]
        chunk: Transition = take_rows(steps, position)
        return chunk.replace(obs=take_rows(obs, rows), next_obs=take_rows(obs, rows + 1))

    return build_buffer(read_steps, steps.terminated | steps.truncated, capacity, options)


def _concatenate_episodes(
    dataset: Iterable[Any], read_obs: _EpisodeReader | None, read_extras: _EpisodeReader | None
) -> tuple[Transition, list[int]]:
    """Returns the concatenated results of `_parse_episode`, and the length of each episode."""
    episodes = []
    for episode in dataset:
        if not hasattr(episode, "terminations"):
            raise TypeError(
                f"dataset must yield Minari episodes, but this {type(dataset).__name__} yields "
                f"{type(episode).__name__}. Pass minari.load_dataset(name); for a dict of arrays, "
                "use from_arrays."
            )
        if len(episode.rewards):
            episodes.append(_parse_episode(episode, read_obs, read_extras))
    if not episodes:
        raise ValueError("dataset has no steps. For an empty buffer, use jaxreplay.init.")
    steps = jax.tree.map(lambda *x: np.concatenate(x), *episodes)
    return steps, [len(x.terminated) for x in episodes]


def _parse_episode(
    episode: Any, read_obs: _EpisodeReader | None, read_extras: _EpisodeReader | None
) -> Transition:
    """Returns the validated columns of T steps, with all T + 1 observations in `obs`."""
    label, length = f"Episode {episode.id}'s", len(episode.rewards)
    obs = episode.observations if read_obs is None else read_obs(episode)
    try:
        obs = to_columns(f"{label} observations", obs, length + 1)
    except TypeError as error:
        raise TypeError(f"{error} The argument observations= selects what is stored.") from None
    terminated = to_flag_column(f"{label} terminations", episode.terminations, length)
    truncated = to_flag_column(f"{label} truncations", episode.truncations, length)
    truncated[-1] |= ~terminated[-1]
    infos = getattr(episode, "infos", None) or {}
    fields = _decode_infos(infos[_INFOS_KEY]) if _INFOS_KEY in infos else {}
    if "rewards" in fields:
        reward = to_columns(f"{label} rewards", fields["rewards"], length)
    else:
        reward = to_reward_columns(f"{label} rewards", episode.rewards, length)
    extras = fields.get("extras") if read_extras is None else read_extras(episode)
    return Transition(
        obs=obs,
        action=to_columns(f"{label} actions", episode.actions, length),
        reward=reward,
        next_obs=None,
        terminated=terminated,
        truncated=truncated,
        extras=to_columns(f"{label} extras", extras, length),
    )


def _decode_infos(tree: Any) -> PyTree:
    """Returns the fields that `_encode_infos` stored under `_INFOS_KEY`."""
    if isinstance(tree, tuple):
        return tuple(map(_decode_infos, tree))
    if not isinstance(tree, Mapping):
        return tree[1:]
    # Minari writes a tuple as a group with these keys, and within `infos` reads it back as a dict.
    tuple_keys = [f"_index_{i}" for i in range(len(tree))]
    if set(tree) == set(tuple_keys):
        return tuple(_decode_infos(tree[key]) for key in tuple_keys)
    return {key: _decode_infos(value) for key, value in tree.items()}


def _encode_infos(fields: dict[str, PyTree]) -> dict[str, Any]:
    """Returns `infos` that hold `fields`. A leading row of zeros corresponds to the reset."""
    padded = jax.tree.map(lambda x: np.concatenate([np.zeros_like(x[:1]), x]), fields)
    return {_INFOS_KEY: padded} if fields else {}


def to_minari(source: State | Sequence[Episode], dataset_id: str, **options: Any) -> Any:
    """Writes every stored step to a new local Minari dataset, and returns that `MinariDataset`.

    A running episode is written as truncated. Images are stored losslessly. Extras, and rewards
    that are pytrees or have shape `[1]`, are written to `infos["jaxreplay"]`, from which
    `from_minari` restores them; Minari's `rewards` are then the sum of all elements. Eager only.

    Args:
      source: A buffer of transitions, which may be sharded, or some of its `episodes`.
      dataset_id: An unused name, such as "cartpole/random-v0".
      **options: For `minari.create_dataset_from_buffers`, such as `env` or `author`. A space that
        is neither given nor taken from `env` consists of `Box`es with the bounds of their dtypes.

    Examples:
      >>> getfixture("monkeypatch").setenv("MINARI_DATASETS_PATH", str(getfixture("tmp_path")))
      >>> dataset = to_minari(state, "example-v0")
      >>> [episode.observations.tolist() for episode in dataset]
      [[0.0, 1.0, 2.0, 3.0], [10.0, 11.0, 12.0]]
    """
    try:
        import minari
    except ImportError as error:
        raise ImportError("to_minari needs Minari: pip install 'jaxreplay[minari]'.") from error
    steps = collect_steps(source)
    if not len(steps.terminated):
        raise ValueError("source has no steps to export. Add steps to the buffer first.")
    names = ("obs", "action", "reward", "next_obs", "extras")
    steps = steps.replace(**{name: _to_minari_types(name, getattr(steps, name)) for name in names})
    options = {"jpeg_encoding": False} | options | _resolve_spaces(steps, options)
    # Minari stores one observation between two steps, so an episode must end where the two differ.
    # Within an episode, only a buffer with `continuity="flags"` has such gaps.
    is_equal = compare_observations(steps.obs, steps.next_obs).is_equal
    steps.truncated[:-1] |= find_gaps(steps.obs, steps.next_obs, is_equal) & ~steps.terminated[:-1]
    stops = np.flatnonzero(steps.terminated | steps.truncated) + 1
    # A generator, so that only one episode at a time is copied.
    episodes: Any = (
        minari.data_collector.EpisodeBuffer(**_encode_episode(take_rows(steps, slice(*bounds))))
        for bounds in itertools.pairwise([0, *stops])
    )
    with _lock_new_dataset(dataset_id):
        return minari.create_dataset_from_buffers(dataset_id, episodes, **options)


def _to_minari_types(name: str, tree: PyTree) -> PyTree:
    """Converts a pytree to tuples, dicts with string keys and NumPy dtypes; `None` if empty."""
    if isinstance(tree, np.ndarray):
        if issubclass(tree.dtype.type, np.number | np.bool_):
            return tree
        # Every value of an extension dtype, such as bfloat16, is exact in 32 bits.
        return tree.astype(np.float32 if jnp.issubdtype(tree.dtype, jnp.floating) else np.int32)
    children = {
        jax.tree_util.keystr(path, simple=True): _to_minari_types(
            name + jax.tree_util.keystr(path), child
        )
        for path, child in jax.tree.leaves_with_path(tree, is_leaf=lambda x: x is not tree)
        if jax.tree.leaves(child)
    }
    for key in children:
        if "/" in key or key in ("", "."):
            raise ValueError(
                f"{name} has the key {key!r}, which HDF5 would interpret as a path. Rename it, or "
                "export with to_arrays."
            )
    return (tuple(children.values()) if type(tree) in (tuple, list) else children) or None


def _encode_episode(episode: Transition) -> dict[str, Any]:
    """Returns the arguments of Minari's `EpisodeBuffer`."""
    reward = episode.reward
    info_fields = {} if episode.extras is None else {"extras": episode.extras}
    # Minari's `rewards` cannot be a pytree, and `from_minari` reads `[T, 1]` there as `[T]`.
    if not isinstance(reward, np.ndarray) or reward.shape[1:] == (1,):
        info_fields["rewards"] = reward
        reward = sum(x.reshape(len(x), -1).sum(axis=1) for x in jax.tree.leaves(reward))
    return {
        "observations": jax.tree.map(
            lambda x, y: np.concatenate([x, y[-1:]]), episode.obs, episode.next_obs
        ),
        "actions": episode.action,
        "rewards": reward,
        "terminations": episode.terminated,
        "truncations": episode.truncated,
        "infos": _encode_infos(info_fields),
    }


@contextlib.contextmanager
def _lock_new_dataset(dataset_id: str) -> Iterator[None]:
    """Locks `dataset_id`, and deletes its directory if that is new and the block raises.

    Minari leaves a partial directory, which blocks the ID. Without the lock, a failed export could
    delete the dataset of a concurrent one.
    """
    from minari.dataset.minari_dataset import parse_dataset_id
    from minari.storage import get_dataset_path

    parse_dataset_id(dataset_id)  # Rejects an ID such as "a/../b", which aliases another directory.
    directory = get_dataset_path(dataset_id)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock_directory(directory.parent, f".{directory.name}.lock"))
        except DirectoryLockedError:
            raise ValueError(
                f"Another to_minari call is writing {dataset_id}. Choose another dataset_id."
            ) from None
        is_new = not directory.exists()
        try:
            yield
        except BaseException:
            if is_new:
                shutil.rmtree(directory, ignore_errors=True)
            raise


def _resolve_spaces(steps: Transition, options: dict[str, Any]) -> dict[str, Any]:
    """Returns both spaces: from `options`, else from its `env`, else inferred from `steps`."""
    import gymnasium as gym

    spaces, env = {}, options.get("env")
    with contextlib.ExitStack() as stack:
        if isinstance(env, str | gym.envs.registration.EnvSpec):
            env = stack.enter_context(gym.make(env))
        for name, values in (("observation_space", steps.obs), ("action_space", steps.action)):
            if values is None:
                raise ValueError(
                    f"Minari needs an {name}, but the buffer stores no arrays for it. Export with "
                    "to_arrays."
                )
            space = options.get(name, getattr(env, name, None))
            spaces[name] = _infer_space(values) if space is None else space
            expected = _get_space_shapes(spaces[name])
            actual = jax.tree.map(lambda x: x.shape[1:], values)
            if expected != actual:
                raise ValueError(
                    f"The {name} has shapes {expected}, but the buffer stores {actual}. Pass an "
                    f"{name} that describes the stored values, with single frames."
                )
    return spaces


def _get_space_shapes(space: Any) -> PyTree:
    subspaces = getattr(space, "spaces", None)
    if isinstance(subspaces, dict):
        return {key: _get_space_shapes(x) for key, x in subspaces.items()}
    return space.shape if subspaces is None else tuple(map(_get_space_shapes, subspaces))


def _infer_space(values: PyTree) -> Any:
    """Returns a space with one `Box` for each column, bounded only by the column's dtype."""
    from gymnasium import spaces

    if isinstance(values, dict):
        return spaces.Dict({key: _infer_space(x) for key, x in values.items()})
    if isinstance(values, tuple):
        return spaces.Tuple(map(_infer_space, values))
    low, high = (0, 1) if values.dtype == bool else (-np.inf, np.inf)
    if values.dtype.kind in "iu":
        low, high = np.iinfo(values.dtype).min, np.iinfo(values.dtype).max
    return spaces.Box(low, high, values.shape[1:], values.dtype)
