"""The checkpoint format: the stored names, and the JSON description of a buffer.

docs/checkpoints.md specifies both. Every stored name is a string literal in this module, so
renaming a field in the code changes only the left-hand side of a table. To change a stored name or
its meaning, increment `FORMAT` and add a migration.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.buffer.layout import Spec
from jaxreplay.buffer.snapshot import Name
from jaxreplay.buffer.state import Config, State, get_device, get_shard_count, get_vmap_shape
from jaxreplay.types import PyTree, Transition

type Description = dict[str, Any]

FORMAT = 2

# From each field of `Config` to its stored name.
_OPTION_NAMES = {
    "holds_items": "holds_items",
    "ring_length": "ring",
    "num_envs": "num_envs",
    "prioritized": "prioritized",
    "weight_norm": "weight_norm",
    "frame_stack": "frame_stack",
    "stack_padding": "stack_padding",
    "min_mean_episode_length": "min_mean_episode_length",
    "evict": "evict",
    "continuity": "continuity",
    "has_segment_boundaries": "has_seams",
}

# From each snapshot group that is a pytree to its stored prefix, which a leaf's index follows.
_ARRAY_PREFIXES = {
    "obs": "obs",
    "action": "action",
    "reward": "reward",
    "extras": "extras",
    "item": "item",
}
# From every other snapshot name to its stored name.
_ARRAY_NAMES: dict[Name, str] = {
    ("terminated", 0): "terminated",
    ("truncated", 0): "truncated",
    ("episode", 0): "episode",
    ("episode_step", 0): "episode_step_0",
    ("obs_location", 0): "obs_location",
    ("selection", "priority"): "priority_0",
    ("selection", "alpha"): "alpha",
    ("selection", "default_priority"): "default_priority",
    ("pointer", "slot"): "head_slot",
    ("pointer", "number"): "head_number",
    ("pointer", "number_high"): "head_era",
    ("pointer", "size"): "head_size",
    ("pointer", "newest_episode"): "head_newest_episode",
    ("pointer", "oldest_episode"): "head_oldest_episode",
    ("pointer", "cut_episodes"): "head_cut_episodes",
    ("pointer", "running_length"): "head_running_length",
    ("count", "steps_added"): "count_steps_added",
    ("count", "steps_evicted_early"): "count_steps_evicted_early",
    ("count", "steps_trimmed"): "count_steps_trimmed",
    ("count", "episodes_added"): "count_episodes_added",
    ("count", "episodes_broken"): "count_episodes_broken",
    ("count", "episodes_ended"): "count_episodes_ended",
    ("count", "resets_after_truncation"): "count_resets_after_truncation",
    ("count", "suspect_resets"): "count_suspect_resets",
    ("count", "suspect_filler"): "count_suspect_filler",
    ("count", "priorities_stale"): "count_priorities_stale",
    ("count", "priorities_rejected"): "count_priorities_rejected",
}

_SEQUENCE_TYPES = {"list": list, "tuple": tuple}


def get_stored_name(name: Name) -> str:
    """Returns the name that a snapshot's array has in a checkpoint."""
    group, member = name
    return f"{_ARRAY_PREFIXES[group]}_{member}" if group in _ARRAY_PREFIXES else _ARRAY_NAMES[name]


def describe_state(state: State) -> Description:
    """Returns the description of a buffer. It does not depend on how the buffer is sharded."""
    config, device = state.config, get_device(state)
    options = {stored: getattr(config, field) for field, stored in _OPTION_NAMES.items()}
    if get_shard_count(state) > 1:  # A shard without `num_envs` counts as one environment.
        options["num_envs"] = config.num_rings * get_shard_count(state)
    description: Description = {
        "jaxreplay_format": FORMAT,
        "options": options,
        "vmap_axes": list(get_vmap_shape(state)),
        "leaves": [[x.path, list(x.shape), x.dtype.name] for x in config.example.leaves],
        "structure": _encode_structure(config.example.make_example()),
    }
    if device not in (None, jax.local_devices()[0]):
        index = jax.local_devices(backend=device.platform).index(device)
        description["device"] = [device.platform, index]
    return description


def parse_config(description: Description) -> Config:
    """Returns the configuration of the described buffer, unsharded."""
    structure = jax.tree.structure(_decode_structure(description["structure"]))
    leaves = [
        jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for _, shape, dtype in description["leaves"]
    ]
    options = description["options"]
    return Config(
        Spec.from_tree(jax.tree.unflatten(structure, leaves)),
        **{field: options[stored] for field, stored in _OPTION_NAMES.items() if stored in options},
    )


def find_saved_device(description: Description) -> Any:
    """Returns the device in `description`, or `None` if it has none that this process has."""
    try:
        platform, index = description["device"]
        return jax.local_devices(backend=platform)[index]
    except LookupError, RuntimeError:
        return None


def validate_dtypes(description: Description) -> None:
    """Raises if JAX would narrow one of the stored dtypes."""
    for path, _, dtype in description["leaves"]:
        if jax.dtypes.canonicalize_dtype(dtype) != jnp.dtype(dtype):
            raise ValueError(
                f"The checkpoint stores example{path} as {dtype}, which JAX would narrow to 32 "
                'bits. Call jax.config.update("jax_enable_x64", True) before load().'
            )


def validate_like(description: Description, like: State) -> None:
    """Raises unless `like` has the described configuration. The error lists each difference."""
    saved, given = _list_properties(description), _list_properties(describe_state(like))
    differences = [
        f"{name} is {saved.get(name, 'absent')} in the checkpoint "
        f"but {given.get(name, 'absent')} in like"
        for name in saved | given
        if saved.get(name) != given.get(name)
    ]
    if differences:
        raise ValueError(
            f"like has another configuration: {'; '.join(differences)}. Create it with the saved "
            "buffer's arguments, or omit it."
        )


def _list_properties(description: Description) -> dict[str, Any]:
    """Returns what `like` must have in common with a checkpoint, under names that users know."""
    options = {name: x for name, x in description["options"].items() if name != "has_seams"}
    options["capacity"] = options.pop("ring") * (options["num_envs"] or 1)
    leaves = {f"example{path}": f"{dtype}{shape}" for path, shape, dtype in description["leaves"]}
    return options | leaves | {"vmap axes": description["vmap_axes"]}


def _encode_structure(tree: PyTree) -> Any:
    """Returns a pytree's containers as JSON. Of an unsupported one, only the type name is kept."""
    node_type = type(tree)
    if tree is None or node_type is jax.ShapeDtypeStruct:
        return None if tree is None else "leaf"
    if node_type is Transition:
        children = (getattr(tree, field.name) for field in dataclasses.fields(tree))
        return {"transition": [_encode_structure(child) for child in children]}
    if node_type is dict and all(type(key) in (str, int) for key in tree):
        return {"dict": [[key, _encode_structure(value)] for key, value in tree.items()]}
    if node_type in _SEQUENCE_TYPES.values():
        return {node_type.__name__: [_encode_structure(child) for child in tree]}
    return {"other": node_type.__qualname__}


def _decode_structure(node: Any) -> PyTree:
    if node is None or node == "leaf":
        return node
    ((tag, children),) = node.items()
    if tag == "other":
        raise ValueError(
            f"The checkpoint holds a {children}, which load() cannot reconstruct. Pass like, a "
            "buffer from the same init call. jax.eval_shape creates one without allocating memory."
        )
    if tag == "dict":
        return {key: _decode_structure(value) for key, value in children}
    values = [_decode_structure(child) for child in children]
    return Transition(*values) if tag == "transition" else _SEQUENCE_TYPES[tag](values)
