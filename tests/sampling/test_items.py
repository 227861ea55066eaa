import collections

import jax
import numpy as np
import pytest

import jaxreplay as replay
from tests.small import KEY, assert_frequencies


def make_item(item_id):
    item_id = np.asarray(item_id)
    return {"item_id": item_id, "board": (item_id[..., None] + np.arange(3)).astype(np.int8)}


@pytest.mark.slow
def test_items_agree_with_a_deque_for_each_environment():
    rng, state = (
        np.random.default_rng(0),
        replay.init_items(make_item(0), 10, num_envs=2, alpha=1.0),
    )
    rings = [collections.deque(maxlen=5) for _ in range(2)]
    priority = rng.uniform(0.5, 2, 120).astype(np.float32)
    for item_ids in np.arange(120).reshape(10, 6, 2):
        earlier = replay.sample_items(state, KEY, 4)
        mask = rng.random((6, 2)) < 0.6
        state = replay.add(state, make_item(item_ids), mask=mask, priority=priority[item_ids])
        for env, ring in enumerate(rings):
            ring.extend(item_ids[mask[:, env], env])
        stored = [*rings[0], *rings[1]]
        is_stored = np.isin(earlier.item["item_id"], stored) & earlier.valid
        assert replay.get_items(state, earlier.index).valid.tolist() == is_stored.tolist()
        state = replay.update_priorities(state, earlier.index, 3.0)
        priority[earlier.item["item_id"][is_stored]] = 3
        jax.tree.map(np.testing.assert_array_equal, replay.contents(state), make_item(stored))
        drawn = replay.sample_items(state, KEY, (1000, 2), beta=1)
        mass = priority[drawn.item["item_id"]]
        np.testing.assert_array_equal(
            drawn.item["board"], make_item(drawn.item["item_id"])["board"]
        )
        np.testing.assert_allclose(drawn.probability, mass / priority[stored].sum(), rtol=1e-5)
        np.testing.assert_allclose(drawn.weight, mass.min(axis=1, keepdims=True) / mass, rtol=1e-5)
    assert_frequencies(drawn.item["item_id"], priority * np.isin(np.arange(120), stored))
    assert replay.stats(state).episodes_stored == 0


def test_items_have_no_per_item_memory_overhead():
    state = replay.init_items(make_item(0), 10_000, prioritized=False)
    assert 0 <= replay.nbytes(state) - 10_000 * (4 + 3) < 200


def test_items_are_not_read_as_transitions():
    with pytest.raises(TypeError, match="sample_items"):
        replay.sample(replay.init_items(0, 4), KEY, 2)
