"""The policy file: one MessagePack map with a network's options, its variables and a checksum."""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

from jaxreplay._utils.filesystem import to_local_path, write_file_atomically
from jaxreplay.dqn.bridge import as_linen
from jaxreplay.dqn.convolutional import ImpalaCNN, MinAtarCNN, NatureCNN
from jaxreplay.dqn.encoders import MLP, Recurrent
from jaxreplay.dqn.heads import Categorical, Head, HLGauss, Quantile, Rescaled, Scalar
from jaxreplay.dqn.network import DQN
from jaxreplay.dqn.policy import Policy
from jaxreplay.types import PyTree

FORMAT, VERSION = "jaxreplay.policy", 3

# Files store these class and field names. They also store Flax's layer names, which come from
# class names (`PatchConv_0`), attributes (`encoder`, `encoders_0`, `torso`, `cell`) and `name=`
# arguments (`actions`, `value_hidden_0`). The samples in tests/data/policies pin all of them.
STORED_CLASSES: dict[str, tuple[type, str]] = {
    "DQN": (
        DQN,
        "num_actions encoder dueling double_q num_atoms v_min v_max noisy legal_actions "
        "head_hidden head",
    ),
    "MLP": (MLP, "features scale categories layer_norm encoders dtype"),
    "MinAtarCNN": (MinAtarCNN, "channels features layer_norm scale pooled dtype"),
    "NatureCNN": (NatureCNN, "features layer_norm scale dtype"),
    "ImpalaCNN": (ImpalaCNN, "channels features layer_norm scale dtype"),
    "Recurrent": (Recurrent, "torso features dtype"),
    "Scalar": (Scalar, ""),
    "Categorical": (Categorical, "size v_min v_max"),
    "Quantile": (Quantile, "size kappa"),
    "HLGauss": (HLGauss, "size v_min v_max sigma"),
    "Rescaled": (Rescaled, "head epsilon"),
}

_FORMAT_1_AND_2_KEYS = {"format", "version", "network", "notes", "params"}
_CHECKSUM_SIZE = 4


class _UserDefinedError(ValueError):
    """A part of a policy is user-defined code, which a file does not store."""


def save_policy(path: str | os.PathLike[str], policy: Policy, *, overwrite: bool = False) -> None:
    """Writes a policy to one file, atomically.

    Examples:
      >>> path, net = getfixture("tmp_path") / "policy.msgpack", DQN(2, MLP((8,)))
      >>> save_policy(path, Policy(net, net.init(jax.random.key(0), jnp.ones((1, 3)))))
      >>> load_policy(path).net == net
      True
    """
    path = to_local_path(path)
    exists_error = FileExistsError(f"{path} exists. Choose another path, or pass overwrite=True.")
    if path.exists() and not overwrite:
        raise exists_error
    try:
        structure = None if policy.is_state_dict else json.dumps(_encode_structure(policy.params))
    except _UserDefinedError:
        structure = None
    contents = {
        "format": FORMAT,
        "version": VERSION,
        "network": json.dumps(_encode_network(policy.net)),
        "notes": policy.notes,
        "params": serialization.to_state_dict(jax.device_get(policy.params)),
        "structure": structure,
        "checksum": bytes(_CHECKSUM_SIZE),
    }
    # `in_place` preserves the key order, so the checksum's value is the end of the file.
    body = serialization.msgpack_serialize(contents, in_place=True)[:-_CHECKSUM_SIZE]
    try:
        write_file_atomically(path, body + _compute_checksum(body), overwrite=overwrite)
    except FileExistsError:
        if not os.path.lexists(path):  # A parent of `path` is a file.
            raise
        raise exists_error from None


def load_policy(path: str | os.PathLike[str], net: Any = None) -> Policy:
    """Reads a file that `save_policy` wrote. Raises `ValueError` if it is corrupt.

    Args:
      path: The file. It contains no code.
      net: The network, required if any part of it is user-defined.

    Examples:
      >>> path, net = getfixture("tmp_path") / "policy.msgpack", DQN(2, MLP((8,)))
      >>> params = net.init(jax.random.key(0), jnp.ones((1, 3)))
      >>> save_policy(path, Policy(net, params, notes="three inputs"))
      >>> load_policy(path).notes
      'three inputs'
    """
    contents = _read_contents(to_local_path(path))
    try:
        net = _decode_network(json.loads(contents["network"])) if net is None else as_linen(net)
        params = jax.tree.map(jnp.asarray, contents["params"])
        if structure := contents.get("structure"):
            return Policy(net, _decode_structure(json.loads(structure), params), contents["notes"])
        # Built-in networks have only nested dicts of arrays, which equal their state dict.
        is_state_dict = '{"custom": ' in contents["network"]
    except _UserDefinedError:
        raise
    except (ValueError, TypeError, KeyError) as error:  # Formats 1 and 2 have no checksum.
        raise ValueError(f"{path} is corrupt: {error!r}. Restore or save it again.") from error
    return Policy(net, params, contents["notes"], is_state_dict)


def _read_contents(path: Path) -> dict[str, Any]:
    """Returns the file's map, after validating its checksum, format and version."""
    data = path.read_bytes()
    try:
        contents = serialization.msgpack_restore(data)
    except Exception as error:  # Corrupt bytes reach msgpack, NumPy and Flax.
        raise ValueError(f"{path} is corrupt or truncated, or is not a policy file.") from error
    is_verified = data[-_CHECKSUM_SIZE:] == _compute_checksum(data[:-_CHECKSUM_SIZE])
    if isinstance(contents, dict) and "checksum" in contents and not is_verified:
        raise ValueError(f"{path} is corrupt: its checksum differs. Restore or save it again.")
    if not isinstance(contents, dict) or str(contents.get("format")) != FORMAT:
        raise ValueError(f"{path} is not a policy file: expected the output of dqn.save_policy.")
    version = contents.get("version")
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"{path} has format {version}, and this jaxreplay reads up to {VERSION}. "
            "Upgrade jaxreplay."
        )
    if not is_verified and (version not in (1, 2) or contents.keys() != _FORMAT_1_AND_2_KEYS):
        raise ValueError(f"{path} is corrupt: it has invalid keys. Restore or save it again.")
    return contents


def _compute_checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_SIZE, "little")


def _encode_network(value: Any) -> Any:
    """Returns a module, a head or one of their options as JSON data."""
    for name, (cls, fields) in STORED_CLASSES.items():
        if type(value) is cls:
            options = {field: _encode_network(getattr(value, field)) for field in fields.split()}
            return {"module": name} | options
    if isinstance(value, np.dtype):
        return value.name
    if callable(value) or isinstance(value, Head):
        return {"custom": getattr(value, "__name__", type(value).__name__)}
    if isinstance(value, list | tuple):
        return [_encode_network(item) for item in value]
    return np.asarray(value).tolist()


def _decode_network(value: Any) -> Any:
    if not isinstance(value, dict):
        return tuple(map(_decode_network, value)) if isinstance(value, list) else value
    if "custom" in value:
        raise _UserDefinedError(
            f"The policy's network uses {value['custom']}, which is user-defined. Construct the "
            "network and pass it: load_policy(path, net)."
        )
    cls, _ = STORED_CLASSES[value["module"]]
    return cls(**{name: _decode_network(x) for name, x in value.items() if name != "module"})


def _encode_structure(node: PyTree) -> Any:
    """Returns the container types, which a state dict drops, as JSON data. A leaf is None."""
    if isinstance(node, Mapping) and all(isinstance(key, str) for key in node):
        return {"dict": {key: _encode_structure(child) for key, child in node.items()}}
    if type(node) in (tuple, list):
        return {type(node).__name__: [_encode_structure(child) for child in node]}
    if type(node) is nn.Partitioned:
        return {"partitioned": [_encode_structure(node.value), node.names]}
    if node is None or jax.tree_util.all_leaves([node]):
        return None
    raise _UserDefinedError(f"The variables contain a {type(node).__name__}.")


def _decode_structure(structure: Any, state: Any) -> PyTree:
    """Returns the pytree whose state dict is `state`."""
    match structure:
        case {"dict": children}:
            return {key: _decode_structure(child, state[key]) for key, child in children.items()}
        case {"list": children}:
            return [_decode_structure(child, state[str(i)]) for i, child in enumerate(children)]
        case {"tuple": children}:
            return tuple(_decode_structure({"list": children}, state))
        case {"partitioned": [child, names]}:
            names = tuple(tuple(name) if isinstance(name, list) else name for name in names)
            return nn.Partitioned(_decode_structure(child, state["value"]), names)
    return state
