"""The contract of every sampler under every rule: each row has the documented distribution.

A row's outcome is the tuple of everything that is random about it. Each row is tested by itself
over many keys, so the test also fails if the rows are ordered or if two random choices correlate.
"""

import collections
import functools
import itertools

import jax
import numpy as np
import pytest
import scipy.stats

import jaxreplay as replay
from tests.sampling import ragged
from tests.sampling.ragged import AGE, ENV, EPISODE, IS_COMPLETE, POSITION, PRIORITY
from tests.small import KEY

KEY_COUNT, BATCH_SIZES = 8000, (3, 8, 20)
N_STEP, RELABEL_RATIO, SHARES = (1, 3), 0.6, (0.85, 0.15)
BURN_IN, LENGTH = 1, 3

# A relabelled `obs` is minus the goal, and so minus one more than the position of the goal's step.
GOALS = replay.Goals(lambda obs: obs, lambda obs, goal: -goal, lambda step: step.reward)

RULES = {
    "prioritized": (replay.Prioritized(), PRIORITY),
    "uniform": (replay.Uniform(), np.ones(len(POSITION))),
    "recent": (replay.Recent(8), 1.0 * (AGE < 8)),
    "user-defined": (ragged.draw_from_table, ragged.TABLE_MASS),
}


def get_remaining_steps(position):
    """Returns the positions from `position` to the last stored step of its episode."""
    return POSITION[(EPISODE[position] == EPISODE) & (position <= POSITION)]


def get_window_lengths(position):
    """Returns the equally likely values of `batch.n_step`."""
    return [min(n, len(get_remaining_steps(position))) for n in range(N_STEP[0], N_STEP[1] + 1)]


def find_sequence_starts(group):
    """Returns which steps have a complete sequence within their `group`."""
    first, last = POSITION - BURN_IN, POSITION + LENGTH - 1
    is_stored = (first >= 0) & (last < len(POSITION))
    return is_stored & (group.take(first, mode="clip") == group.take(last, mode="clip"))


def get_positions(state, rows):
    return replay.get(state, rows.index).action


class Sampler:
    """Calls one sampler, and states the distribution of its outcomes."""

    make_state = staticmethod(ragged.make_state)

    def sample(self, state, key, batch_size, **options):
        """Returns the rows, and their outcome as a tuple that starts with the drawn position."""
        rows = replay.draw(state, key, batch_size, **options)
        return rows, (get_positions(state, rows),)

    def restrict_mass(self, mass, rule):
        """Returns the rule's mass on the steps that this sampler can return."""
        return mass

    def list_choices(self, position):
        """Returns the other parts of an outcome, each with its probability given `position`."""
        return [((), 1.0)]

    def get_share(self, outcome):
        return 1.0


class Transitions(Sampler):
    def sample(self, state, key, batch_size, **options):
        rows = replay.sample(state, key, batch_size, n_step=N_STEP, **options)
        return rows, (rows.action, rows.n_step)

    def list_choices(self, position):
        lengths = get_window_lengths(position)
        return [((length,), 1 / len(lengths)) for length in lengths]


class Hindsight(Transitions):
    def sample(self, state, key, batch_size, **options):
        rows = replay.sample_hindsight(
            state, key, batch_size, GOALS, ratio=RELABEL_RATIO, n_step=N_STEP, **options
        )
        return rows, (rows.action, rows.n_step, rows.obs.astype(int))

    def list_choices(self, position):
        future = get_remaining_steps(position)
        goals = [(position, 1 - RELABEL_RATIO)]
        goals += [(-1 - goal, RELABEL_RATIO / len(future)) for goal in future]
        return [
            ((*window, goal), window_probability * goal_probability)
            for window, window_probability in super().list_choices(position)
            for goal, goal_probability in goals
        ]


class Mixture(Transitions):
    def sample(self, state, key, batch_size, **options):
        rows = replay.sample_mixture(
            (state, state), key, batch_size, SHARES, n_step=N_STEP, **options
        )
        return rows, (rows.action, rows.n_step, rows.index.source)

    def list_choices(self, position):
        return [
            ((*window, source), window_probability * share)
            for window, window_probability in super().list_choices(position)
            for source, share in enumerate(SHARES)
        ]

    def get_share(self, outcome):
        return np.take(SHARES, outcome[-1])


class Sequences(Sampler):
    def __init__(self, full=False, cross_episodes=False):
        self.full, self.cross_episodes = full, cross_episodes

    def sample(self, state, key, batch_size, **options):
        options |= {"burn_in": BURN_IN, "full": self.full, "cross_episodes": self.cross_episodes}
        rows = replay.sample_sequences(state, key, batch_size, LENGTH, **options)
        return rows, (rows.steps.action[:, BURN_IN], rows.loss_mask.sum(axis=1))

    def restrict_mass(self, mass, rule):
        group = ENV if self.cross_episodes else EPISODE
        return mass * find_sequence_starts(group) if self.full else mass

    def list_choices(self, position):
        return [((LENGTH if self.full else min(LENGTH, len(get_remaining_steps(position))),), 1.0)]


class Episodes(Sampler):
    def sample(self, state, key, batch_size, **options):
        rows = replay.sample_episodes(state, key, batch_size, 1, **options)
        return rows, (get_positions(state, rows), rows.steps.action[:, 0])

    def restrict_mass(self, mass, rule):
        is_first = np.diff(EPISODE, prepend=-1) > 0
        return mass * IS_COMPLETE * (is_first if isinstance(rule, replay.Uniform) else 1)

    def list_choices(self, position):
        return [((np.argmax(EPISODE[position] == EPISODE),), 1.0)]


class Items(Sampler):
    make_state = staticmethod(ragged.make_item_state)

    def sample(self, state, key, batch_size, **options):
        rows = replay.sample_items(state, key, batch_size, **options)
        return rows, (rows.item,)


SAMPLERS = {
    "draw": Sampler(),
    "transitions": Transitions(),
    "hindsight": Hindsight(),
    "mixture": Mixture(),
    "sequences": Sequences(),
    "full sequences": Sequences(full=True),
    "full sequences across episodes": Sequences(full=True, cross_episodes=True),
    "episodes": Episodes(),
    "items": Items(),
}

# Each combination is one compilation, so the batch sizes rotate. Every sampler and every rule is
# still tested at every size.
CASES = [
    (*names, batch_size)
    for names, batch_size in zip(itertools.product(SAMPLERS, RULES), itertools.cycle(BATCH_SIZES))
]


def assert_rows_follow(outcomes, distribution):
    """Asserts that `[keys, rows, parts]` outcomes follow `distribution`, pooled and in each row."""
    support = np.array(list(distribution))
    probability = np.array(list(distribution.values()))
    digits = 64 ** np.arange(support.shape[1])
    order = np.argsort(support @ digits)
    codes, probability = (support @ digits)[order], probability[order]
    assert np.isin(outcomes @ digits, codes).all()
    categories = np.searchsorted(codes, outcomes @ digits)
    for sample in (categories.ravel(), *categories.T):
        counts = np.bincount(sample, minlength=len(codes))
        assert scipy.stats.chisquare(counts, probability * len(sample)).pvalue > 1e-6


@pytest.mark.slow_except(
    "transitions-prioritized-8",
    "hindsight-uniform-3",
    "mixture-uniform-8",
    "full sequences-recent-8",
    "episodes-uniform-20",
    "items-user-defined-20",
)
@pytest.mark.parametrize(("sampler_name", "rule_name", "batch_size"), CASES)
def test_each_row_has_the_documented_distribution(sampler_name, rule_name, batch_size):
    sampler, (rule, mass) = SAMPLERS[sampler_name], RULES[rule_name]

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(None, 0))
    def sample(state, key):
        rows, outcome = sampler.sample(state, key, batch_size, rule=rule, beta=1.0)
        return outcome, rows.valid, rows.probability, rows.weight

    results = sample(sampler.make_state(), jax.random.split(KEY, KEY_COUNT))
    outcome, valid, probability, weight = jax.device_get(results)
    mass = sampler.restrict_mass(mass, rule)
    step_probability = mass / mass.sum()
    distribution = collections.defaultdict(float)
    for position in np.flatnonzero(mass):
        for choices, choice_probability in sampler.list_choices(position):
            distribution[position, *choices] += step_probability[position] * choice_probability

    assert valid.all()
    assert_rows_follow(np.stack(outcome, axis=-1), distribution)
    expected = step_probability[outcome[0]]
    np.testing.assert_allclose(probability, expected * sampler.get_share(outcome), rtol=1e-5)
    np.testing.assert_allclose(weight, expected.min(axis=1, keepdims=True) / expected, rtol=1e-5)


@pytest.mark.parametrize(
    "call",
    [
        *(functools.partial(sampler.sample, batch_size=1e11) for sampler in SAMPLERS.values()),
        lambda state, key: replay.sample(state, key, (1e6, 1e5)),
        lambda state, key: replay.sample(state, key, 4e8, n_step=12),
        lambda state, key: replay.sample_sequences(state, key, 4, 1e11),
        lambda state, key: replay.sample_sequences(state, key, 4, 2, burn_in=1e11),
        lambda state, key: replay.sample_episodes(state, key, 4, 1e11),
        lambda state, key: replay.read_next(state, replay.Cursor.at_oldest(state), 1e11),
        lambda state, key: replay.epoch_index(state, key, 1e11, 0),
        lambda state, key: replay.num_minibatches(state, 1e11),
    ],
)
def test_oversized_batch_is_rejected(call):
    with pytest.raises(ValueError, match="one call returns at most"):
        call(ragged.make_state(), KEY)
