import jax
import numpy as np
import pytest

import jaxreplay as replay
from tests.histories import History
from tests.small import KEY, assert_frequencies, with_priorities


@pytest.mark.slow
def test_epoch_visits_every_stored_step_once_and_masks_only_its_end():
    history = History(0, 60, num_envs=3, evict="episode")
    for _ in range(8):
        count, stored = int(replay.num_minibatches(history.state, 7)), history.reference.steps
        assert count == -(-len(stored) // 7)
        index = replay.epoch_index(history.state, history.make_key(), 7, np.arange(10))
        batch = replay.get(history.state, index)
        assert batch.valid.ravel().tolist() == [i < len(stored) for i in range(70)]
        assert sorted(batch.action[batch.valid].tolist()) == sorted(x.action for x in stored)
        history.add(9, masked=True)


def test_every_order_is_equally_likely():
    state = with_priorities([1, 50, 1, 1])

    def get_order(key):
        return replay.get(state, replay.epoch_index(state, key, 4, 0)).action

    orders = jax.jit(jax.vmap(get_order))(jax.random.split(KEY, 5000))
    assert_frequencies(np.unique(orders, axis=0, return_inverse=True)[1], np.ones(24))
