"""A state that is created on one device stays there."""

import jax
import numpy as np
import pytest

import jaxreplay as replay
from tests.small import DEVICES, EXAMPLE, KEY


def get_devices(tree):
    return {x.device for x in jax.tree.leaves(tree)}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["argument", "default_device"])
def test_a_state_stays_on_its_device_through_calls_and_checkpoints(method, tmp_path):
    first, device, other = DEVICES[:3]
    if method == "argument":
        state = replay.init(EXAMPLE, 8, device=device)
    else:
        with jax.default_device(device):
            state = replay.init(EXAMPLE, 8)
    state = replay.add(state, EXAMPLE)
    batch = replay.sample(state, KEY, 2)
    state = replay.update_priorities(state, batch.index, np.ones(2), donate=True)
    assert get_devices((state, batch, replay.clear(state), replay.size(state))) == {device}

    replay.save(tmp_path / "saved", state)
    for like in (None, state, jax.eval_shape(lambda: replay.init(EXAMPLE, 8))):
        assert get_devices(replay.add(replay.load(tmp_path / "saved", like), EXAMPLE)) == {device}
    assert get_devices(replay.load(tmp_path / "saved", device=other)) == {other}
    assert get_devices(replay.load(tmp_path / "saved", replay.init(EXAMPLE, 8))) == {first}


def test_a_state_without_a_device_follows_its_arguments():
    device = DEVICES[1]
    state = replay.add(replay.init(EXAMPLE, 8), jax.device_put(EXAMPLE, device))
    assert get_devices(state) == {device}


def test_an_invalid_device_is_rejected():
    with pytest.raises(ValueError, match=r"jax\.local_devices"):
        replay.init(EXAMPLE, 8, device=1)
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:2], "x"), jax.P("x"))
    with pytest.raises(ValueError, match="only one of them"):
        replay.init(EXAMPLE, 8, num_envs=2, sharding=sharding, device="cpu")
