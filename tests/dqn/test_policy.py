import dataclasses
import gzip
import json
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization

from jaxreplay import dqn
from jaxreplay.dqn.policy_file import STORED_CLASSES
from tests.dqn.batches import Identity, assert_close, assert_equal

OBS = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)
SAMPLES = Path(__file__).parents[1] / "data" / "policies"
# Computed by the release that wrote the samples.
FORMAT_2_OUTPUTS = json.loads((SAMPLES / "format_2_q_values.json").read_text())


class Affine(NamedTuple):
    scale: jax.Array
    shift: jax.Array


class Structured(nn.Module):
    """Has a partitioned parameter, and one that is a container of two arrays."""

    container: type = tuple

    @nn.compact
    def __call__(self, obs):
        scale, shift = self.param(
            "affine", lambda key: self.container(jax.random.normal(key, (2, 1, 3)))
        )
        init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
        return nn.Dense(3, kernel_init=init)(obs * scale + shift)


class StructuredNNX(nnx.Module):
    def __init__(self):
        self.affine = nnx.Param((jnp.float32([[1, -2, 3]]), jnp.float32([[0, 1, 0]])))

    def __call__(self, obs):
        scale, shift = self.affine.get_value()
        return obs * scale + shift


def make_policy(net):
    return dqn.Policy(net, jax.jit(net.init)(jax.random.key(0), OBS))


@pytest.mark.slow_except("rainbow")
@pytest.mark.parametrize(
    "net",
    [
        dqn.DQN(4, dqn.MLP((8,), (1.0, 2.0, 3.0)), num_atoms=5, v_min=0.0, v_max=1.0, noisy=True),
        dqn.DQN(4, dqn.Recurrent(dqn.MLP((8,)), 4), dueling=False, head_hidden=(5,)),
        dqn.DQN((2, 3), dqn.MLP((), encoders=(dqn.MLP((4,)),)), head=dqn.Rescaled(dqn.Quantile(3))),
        dqn.DQN(4, dqn.MLP((8,), dtype=jnp.bfloat16)),
    ],
    ids=["rainbow", "recurrent", "branches", "bfloat16"],
)
def test_a_loaded_policy_acts_as_the_saved_one(net, tmp_path):
    policy = make_policy(net)
    dqn.save_policy(tmp_path / "policy", policy)
    loaded = dqn.load_policy(tmp_path / "policy")
    assert loaded.net == net
    act = jax.jit(dqn.Policy.act)
    assert_equal(act(loaded, OBS, net.initial_carry(16)), act(policy, OBS, net.initial_carry(16)))


@pytest.mark.slow
def test_the_file_holds_the_online_parameters_only(tmp_path):
    agent = dqn.Agent(dqn.DQN(2, dqn.MLP((64, 64))))
    state = agent.init(jax.random.key(0), OBS)
    dqn.save_policy(tmp_path / "policy", agent.policy(state))
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(state.params))
    assert size < (tmp_path / "policy").stat().st_size < 1.1 * size


def test_a_network_with_user_defined_code_must_be_passed(tmp_path):
    policy = make_policy(dqn.DQN(3, Identity(), legal_actions=lambda obs: obs > 0))
    dqn.save_policy(tmp_path / "policy", policy)
    with pytest.raises(ValueError, match="Identity, which is user-defined"):
        dqn.load_policy(tmp_path / "policy")
    assert_equal(dqn.load_policy(tmp_path / "policy", policy.net).act(OBS), policy.act(OBS))


def test_a_file_is_neither_overwritten_nor_misread(tmp_path):
    path, policy = tmp_path / "policy", make_policy(dqn.DQN(3, dqn.MLP((8,))))
    dqn.save_policy(path, policy)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        dqn.save_policy(path, policy)
    data = path.read_bytes()
    newer = serialization.msgpack_serialize({"format": "jaxreplay.policy", "version": 4})
    for contents, message in ((data[:-9], "truncated"), (b"7", "not a policy"), (newer, "Upgrade")):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=message):
            dqn.load_policy(path)


def test_a_file_of_format_1_still_loads():
    # One linear layer whose kernel is [[1, 0], [0, 1], [1, -1]], on inputs divided by 2.
    policy = dqn.load_policy(SAMPLES / "format_1.msgpack")
    assert_close(
        policy.net.apply(policy.params, np.array([[2, 4, 6]])).q_values, np.array([[4, -1]])
    )


def test_every_flipped_bit_is_detected(tmp_path):
    path, weights = tmp_path / "policy", {"kernel": np.ones((1, 1), np.float32)}
    dqn.save_policy(path, dqn.Policy(Identity(), {"params": weights}))
    data = path.read_bytes()
    for bit in range(8 * len(data)):
        path.write_bytes((int.from_bytes(data) ^ 1 << bit).to_bytes(len(data)))
        with pytest.raises(ValueError, match="is corrupt"):
            dqn.load_policy(path, Identity())


def test_a_corrupt_file_without_a_checksum_is_reported_as_corrupt(tmp_path):
    data = (SAMPLES / "format_2_mlp.msgpack").read_bytes()
    for name in (b"version", b"notes", b"dueling", b"MLP", b"float32", b'{"module'):
        (tmp_path / "policy").write_bytes(data.replace(name, b"x" + name[1:], 1))
        with pytest.raises(ValueError, match="is corrupt"):
            dqn.load_policy(tmp_path / "policy")


@pytest.mark.parametrize(
    ("net", "restores_structure"),
    [
        (Structured(tuple), True),
        (Structured(list), True),
        (Structured(Affine._make), False),
        (dqn.Network(StructuredNNX()), True),
    ],
    ids=["tuple", "list", "named tuple", "nnx"],
)
def test_structured_parameters_load_and_act(net, restores_structure, tmp_path):
    loaded = policy = make_policy(net)
    for _ in range(2):  # A loaded policy can be saved again.
        dqn.save_policy(tmp_path / "policy", loaded, overwrite=True)
        loaded = dqn.load_policy(tmp_path / "policy", net)
    assert_equal(jax.jit(loaded.act)(OBS), jax.jit(policy.act)(OBS))
    if restores_structure:
        assert_equal(loaded.params, policy.params)


def test_every_option_of_a_built_in_class_is_stored():
    for cls, stored_fields in STORED_CLASSES.values():
        fields = {field.name for field in dataclasses.fields(cls)} - {"parent", "name"}
        assert set(stored_fields.split()) == fields


@pytest.mark.slow_except("mlp", "minatar")
@pytest.mark.parametrize("name", FORMAT_2_OUTPUTS)
def test_a_file_of_format_2_gives_the_outputs_that_it_was_saved_with(name, tmp_path):
    path, expected = SAMPLES / f"format_2_{name}.msgpack", FORMAT_2_OUTPUTS[name]
    if name == "nature":
        data = gzip.decompress(path.with_suffix(".msgpack.gz").read_bytes())
        (path := tmp_path / "policy").write_bytes(data)
    obs = np.resize(np.arange(5, dtype=np.float32), expected["obs_shape"])
    policy = dqn.load_policy(path, Structured() if name == "structured" else None)
    assert policy.notes == name
    if name == "structured":
        assert_equal(jax.jit(policy.act)(obs)[0], np.argmax(expected["q_values"], axis=1))
    else:
        output = jax.jit(policy.net.apply)(policy.params, obs, policy.net.initial_carry(2))
        assert_close(output.q_values, np.array(expected["q_values"]), 1e-4)
