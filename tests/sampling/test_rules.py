"""Draw rules, eligibility, and the equivalence of each sampler to `draw` and its reader."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as replay
from tests import programs
from tests.histories import assert_identical, assert_same
from tests.sampling import ragged
from tests.sampling.ragged import AGE
from tests.small import KEY, assert_frequencies, make_buffer, make_episode, stack_environments


@pytest.fixture
def state():
    return ragged.make_state()


def assert_drawn_by(drawn, position, mass):
    probability = mass / mass.sum()
    assert drawn.valid.all()
    assert_frequencies(position, probability)
    np.testing.assert_allclose(drawn.probability, probability[position], rtol=1e-5)
    np.testing.assert_allclose(
        drawn.weight, probability[position].min() / probability[position], rtol=1e-5
    )


@pytest.mark.parametrize("rule", [None, replay.Uniform(), ragged.draw_from_table])
def test_sample_is_a_draw_by_the_rule_followed_by_get(state, rule):
    batch = replay.sample(state, KEY, 6, rule=rule, beta=1.0, n_step=2)
    drawn = replay.draw(state, KEY, 6, rule=rule, beta=1.0)
    assert_identical(replay.get(state, drawn, n_step=2), batch)


@pytest.mark.slow
def test_the_other_samplers_are_a_draw_followed_by_their_reader(state):
    rule, goals = replay.Recent(5), programs.GOALS
    drawn = replay.draw(state, KEY, 6, rule=rule)
    sequences = replay.sample_sequences(state, KEY, 6, 3, burn_in=1, rule=rule)
    assert_identical(replay.get_sequences(state, drawn, 3, burn_in=1), sequences)
    relabelled = replay.sample_hindsight(state, KEY, 6, goals, rule=rule)
    assert_identical(replay.get_hindsight(state, drawn, KEY, goals), relabelled)
    items = replay.add(replay.init_items(0, 9), np.arange(7))
    drawn = replay.draw(items, KEY, 6, rule=rule)
    assert_identical(replay.get_items(items, drawn), replay.sample_items(items, KEY, 6, rule=rule))


@pytest.mark.slow
def test_the_steps_of_recent_may_be_traced(state):
    @jax.jit
    @chex.assert_max_traces(1)
    def sample_recent(steps):
        return replay.sample(state, KEY, 200, rule=replay.Recent(steps)).action

    assert [AGE[sample_recent(steps)].max() for steps in (1, 4, 99)] == [0, 3, 11]


def test_steps_are_indexed_by_age_in_unequal_rings(state):
    assert jax.jit(lambda x: replay.size(x, per_env=True))(state).tolist() == [12, 7, 2]
    index = replay.index_by_age(state, np.arange(-1, 4)[:, None], np.array([-1, 0, 2]))
    batch = replay.get(state, index)
    assert np.where(batch.valid, batch.action, -1).tolist() == [
        [-1, -1, -1], [-1, 11, 9], [-1, 18, 16], [-1, 20, -1], [-1, -1, -1],
    ]  # fmt: skip


@pytest.mark.slow
def test_full_sequences_are_found_across_many_blocks_of_slots():
    ends = np.arange(5000) % 1000 % 37 == 36
    steps = make_episode(np.zeros(5000)).replace(terminated=ends)
    state = make_buffer(steps, capacity=4501, prioritized=False)
    sequences = replay.sample_sequences(state, KEY, 20_000, 36, full=True)
    assert sequences.mask.all() and (np.diff(sequences.steps.action) == 1).all()
    has_full_sequence = [499 <= t <= 5000 - 36 and not ends[t : t + 35].any() for t in range(5000)]
    assert_drawn_by(
        sequences, np.asarray(sequences.steps.action[:, 0]), 1.0 * np.array(has_full_sequence)
    )


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"evict": "episode"}, {"min_mean_episode_length": 9}])
def test_full_sequences_and_episodes_by_priority_in_rings_that_fill_and_wrap(options):
    rng, state = np.random.default_rng(0), make_buffer(capacity=3 * 21, num_envs=3, **options)
    steps = stack_environments(*[make_episode(np.ones(6))] * 3)
    for time in range(14):
        step_id = 18 * time + np.arange(18).reshape(6, 3)
        chunk = steps.replace(action=step_id, terminated=rng.random((6, 3)) < 0.2)
        mask = rng.random((6, 3)) < np.array([[1, 0.7, 0.2]])
        state = replay.add(state, chunk, mask=mask, priority=rng.integers(1, 4, (6, 3)))
        stored_ids, mass = replay.contents(state).action, replay.priorities(state).astype(float)
        sizes = np.asarray(replay.size(state, per_env=True))
        has_full_sequence = np.concatenate(
            [(np.arange(n) >= 1) & (np.arange(n) < n - 3) for n in sizes]
        )
        is_complete = np.concatenate([[x.complete] * x.length for x in replay.episodes(state)])
        sequences = replay.sample_sequences(
            state, KEY, 4000, 4, burn_in=1, full=True, cross_episodes=True, beta=1.0
        )
        episodes = replay.sample_episodes(state, KEY, 4000, 1, rule=replay.Prioritized(), beta=1.0)
        for drawn, is_eligible in ((sequences, has_full_sequence), (episodes, is_complete)):
            if is_eligible.any():
                step_id = np.asarray(replay.get(state, drawn.index).action)
                position = (step_id[:, None] == stored_ids[None]).argmax(axis=1)
                assert_drawn_by(drawn, position, mass * is_eligible)
            else:
                assert not any(np.any(x) for x in jax.tree.leaves(drawn))


@pytest.mark.slow
def test_without_a_full_sequence_every_row_is_invalid(state):
    short_buffer = make_buffer(make_episode([1, 2]))
    within = replay.sample_sequences(state, KEY, 2, 7, full=True)
    across = replay.sample_sequences(short_buffer, KEY, 2, 3, full=True, cross_episodes=True)
    assert not any(np.any(x) for x in jax.tree.leaves((within, across)))
    with pytest.raises(
        ValueError, match=r"needs 13 consecutive steps.*capacity per environment is 12"
    ):
        replay.sample_sequences(state, KEY, 2, 13, full=True)


def test_get_episodes_reads_the_episodes_that_were_sampled(state):
    drawn = replay.sample_episodes(state, KEY, 6, 6, rule=replay.Prioritized())
    assert_same(replay.get_episodes(state, drawn.index, 6).steps, drawn.steps)


@pytest.mark.slow
def test_a_mixture_reads_sequences_and_skips_a_buffer_without_a_full_one(state):
    short_buffer = make_buffer(make_episode([1, 2]))
    sequences = replay.sample_mixture((short_buffer, state), KEY, 8, (1, 1), length=3)
    is_second = np.asarray(sequences.index.source) == 1
    assert is_second.sum() == 4
    expected = replay.get_sequences(state, sequences.index.of(1), 3)
    assert_identical(expected.steps.action[is_second], sequences.steps.action[is_second])
    assert_identical(expected.step_index, sequences.step_index.of(1))
    sequences = replay.sample_mixture((short_buffer, state), KEY, 8, (1, 1), length=3, full=True)
    assert sequences.mask.all() and sequences.index.source.tolist() == [1] * 8


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (replay.Uniform, TypeError, r"must be jaxreplay.Uniform\(\)"),
        (replay.Recent(0), ValueError, "at least 1"),
        (lambda state, key, shape: jnp.zeros(shape, int), TypeError, "must return an Index"),
    ],
)
def test_a_bad_rule_is_rejected(state, rule, error, message):
    with pytest.raises(error, match=message):
        replay.draw(state, KEY, 2, rule=rule)
