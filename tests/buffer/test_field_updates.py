import numpy as np
import pytest

import jaxreplay as replay
from tests.histories import History
from tests.reference import stack_trees


@pytest.mark.slow
def test_rewritten_extras_agree_with_the_reference():
    """Batches are old enough to have stale rows, and large enough to have duplicates."""
    history = History(0, 12, num_envs=2)
    for _ in range(20):
        batch = history.sample(batch_size=10)
        history.add(3, masked=True)
        new = [
            {"half": np.int16(n), "state": np.full(9, n, np.float32)}
            for n in history.rng.integers(1000, size=10)
        ]
        history.state = replay.update_extras(
            history.state, batch.index, stack_trees(new), donate=True
        )
        for step, extras in zip(history.get_steps(batch.action), new, strict=True):
            if step and step.stored:
                step.extras = extras
        history.check_listing()


def test_leaf_given_as_none_is_kept_and_a_wrong_shape_is_rejected():
    step = replay.Transition(0.0, 0, 0.0, 1.0, False, False, {"keep": 1.0, "value": np.ones(2)})
    state = replay.add(replay.init(step, 4), step)
    index = replay.index_at(state, np.array([0]))
    with pytest.raises(ValueError, match=r"extras\['value'\] has shape \(2,\).*\(1, 2\)"):
        replay.update_extras(state, index, {"keep": None, "value": np.zeros(2)}, donate=True)
    state = replay.update_extras(state, index, {"keep": None, "value": [[3, 4]]})
    state = replay.update_extras(state, index, {"value": [[5, 6]]})
    with pytest.raises(ValueError, match=r"unexpected extras\['valeu'\]"):
        replay.update_extras(state, index, {"valeu": np.zeros((1, 2))})
    extras = replay.contents(state).extras
    assert (extras["keep"].tolist(), extras["value"].tolist()) == ([1], [[5, 6]])
