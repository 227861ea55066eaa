import jax
import numpy as np
import pytest

import jaxreplay as replay
from tests.histories import History, index_tree
from tests.small import EXAMPLE, KEY, assert_frequencies, make_buffer, with_priorities


@pytest.mark.slow
def test_mixed_rows_and_their_updates_agree_with_each_reference():
    histories = History(0, 7, prioritized=False), History(1, 12, num_envs=2, evict="episode")
    for _ in range(6):
        for history in histories:
            history.add(5, masked=True)
        states = [history.state for history in histories]
        batch = replay.sample_mixture(
            states, history.make_key(), 8, (1, 3), n_step=2, gamma=0.5, beta=0.7
        )
        batch = index_tree(batch, np.argsort(batch.index.source))
        assert batch.index.source.tolist() == [0] * 2 + [1] * 6
        priority = history.draw_priorities(8)
        states = replay.update_mixture(states, batch.index, priority, donate=True)
        raw_weights = []
        for history, state, rows, share in zip(
            histories, states, np.s_[:2, 2:], (0.25, 0.75), strict=True
        ):
            part, reference = index_tree(batch, rows), history.reference
            steps = history.get_steps(part.action)
            part = part.replace(probability=part.probability / share)
            history.check_rows(part, steps, [2] * len(steps), 0.5, part.weight)
            raw_weights += [
                (len(reference.steps) * reference.compute_probability(x)) ** -0.7 for x in steps
            ]
            history.state = state
            reference.update(steps, priority[rows])
            np.testing.assert_allclose(
                replay.priorities(state), [x.priority for x in reference.steps]
            )
        np.testing.assert_allclose(
            batch.weight, np.array(raw_weights) / max(raw_weights), rtol=1e-5
        )


def test_shares_that_do_not_divide_the_batch_are_unbiased():
    states = with_priorities([1, 3]), make_buffer(), with_priorities([1, 1])
    batch = jax.jit(lambda shares: replay.sample_mixture(states, KEY, (9000, 3), shares))(
        np.array([0.1, 0.5, 0.4])
    )
    assert batch.valid.all()
    assert_frequencies(2 * batch.index.source + batch.action, [0.05, 0.15, 0, 0, 0.4, 0.4])


def test_minibatches_of_a_mixture_contain_both_sources_and_stay_stratified():
    states = with_priorities([1, 3]), with_priorities([1, 1])
    batch = replay.sample_mixture(states, KEY, 20 * 256, (1, 1))
    source, action = np.asarray(batch.index.source), np.asarray(batch.action)
    assert np.abs(source.reshape(20, 256).mean(axis=1) - 0.5).max() < 0.125  # Four sigma.
    assert np.abs(np.bincount(2 * source + action) - [640, 1920, 1280, 1280]).max() <= 1


@pytest.mark.slow
def test_share_of_an_empty_buffer_is_redistributed():
    batch = replay.sample_mixture((make_buffer(), with_priorities([1])), KEY, 4, (1, 0))
    assert (batch.index.source.tolist(), batch.probability.tolist()) == ([1] * 4, [1] * 4)
    empty_batch = replay.sample_mixture((make_buffer(), make_buffer()), KEY, 4, (1, 0))
    assert not any(np.any(x) for x in jax.tree.leaves(empty_batch))


@pytest.mark.slow
def test_weights_are_normalised_over_the_buffers_with_weight_norm_buffer():
    states = (
        with_priorities([1, 99999], weight_norm="buffer"),
        with_priorities([1], prioritized=False),
    )
    batch = replay.sample_mixture(states, KEY, 2, (1, 1), beta=1)
    np.testing.assert_allclose(np.sort(batch.weight), [1 / 99999, 2e-5], rtol=1e-5)


@pytest.mark.parametrize(
    ("other", "shares", "message"),
    [
        (EXAMPLE, (1,), "one number for each"),
        (EXAMPLE, (1, -1), "at least 0"),
        (EXAMPLE, (0, 0), "not all be 0"),
        (EXAMPLE.replace(action=0.0), (1, 1), "different transitions"),
    ],
)
def test_bad_mixture_is_rejected(other, shares, message):
    with pytest.raises(ValueError, match=message):
        replay.sample_mixture((make_buffer(), replay.init(other, 4)), KEY, 4, shares)
