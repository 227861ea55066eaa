"""Compares random histories, which wrap around the ring several times, with the reference."""

import itertools

import jax
import numpy as np
import pytest

import jaxreplay as replay
from tests.histories import History, assert_identical, assert_same, index_tree, make_observation
from tests.reference import is_equal, stack_trees
from tests.small import set_cpu_tuning


@pytest.fixture(scope="module", params=["tuned", "reference"])
def implementation(request):
    # The reference backend is for accelerators, so how LLVM optimises it for a CPU does not matter.
    jax.config.update("jax_disable_most_optimizations", request.param == "reference")
    with set_cpu_tuning(request.param == "tuned"):
        yield


# Rings of 1 and 2 steps are shorter than the stack and than `n_step`.
OPTIONS = {
    "ring": (1, 2, 11),
    "num_envs": (None, 3),
    "draws": ("uniform", "batch", "buffer"),
    "frames": (None, "zeros", "repeat"),
    "min_mean_episode_length": (1, 20),
    "evict": ("step", "episode"),
    "continuity": ("observations", "flags"),
}
VARIANTS = [
    (1, None, "uniform", None, 1, "step", "observations"),
    (1, 3, "batch", "zeros", 20, "episode", "flags"),
    (1, 3, "buffer", "repeat", 1, "episode", "observations"),
    (2, 3, "uniform", "zeros", 1, "episode", "observations"),
    (2, None, "batch", "repeat", 20, "step", "observations"),
    (2, None, "buffer", None, 20, "episode", "flags"),
    (11, 3, "uniform", "repeat", 20, "step", "flags"),
    (11, 3, "batch", None, 1, "step", "flags"),
    (11, None, "buffer", "zeros", 20, "step", "observations"),
    (11, 3, "batch", "zeros", 20, "episode", "observations"),
]


def test_variants_cover_every_pair_of_options():
    for (i, first_values), (j, second_values) in itertools.combinations(
        enumerate(OPTIONS.values()), 2
    ):
        assert {(row[i], row[j]) for row in VARIANTS} == set(
            itertools.product(first_values, second_values)
        )


def make_history(variant):
    ring, num_envs, draws, frames, mean_length, evict, continuity = variant
    return History(
        VARIANTS.index(variant),
        ring * (num_envs or 1),
        num_envs=num_envs,
        prioritized=draws != "uniform",
        weight_norm="buffer" if draws == "buffer" else "batch",
        frame_stack=frames and 3,
        stack_padding=frames or "zeros",
        min_mean_episode_length=mean_length,
        evict=evict,
        continuity=continuity,
    )


def assert_trees_equal_rebuilt_ones(state):
    assert_identical(state, replay.set_alpha(state, 0.6))


def check_sequences(history, cross_episodes):
    reference, state = history.reference, history.state
    sequences = replay.sample_sequences(
        state, history.make_key(), 3, 3, burn_in=2, cross_episodes=cross_episodes, beta=0.7
    )
    drawn = history.get_steps(sequences.steps.action[:, 2])
    assert sequences.valid.tolist() == [bool(reference.steps)] * 3
    if not reference.steps:
        assert not any(np.any(x) for x in jax.tree.leaves(sequences))
        return
    assert_same(sequences.weight, np.array(reference.compute_weights(drawn, 0.7)))
    assert_same(
        sequences.probability, np.array([reference.compute_probability(step) for step in drawn])
    )
    assert_identical(sequences.index, index_tree(sequences.step_index, np.s_[:, 2]))
    by_index = replay.get(
        state, jax.tree.map(np.ravel, index_tree(sequences.step_index, np.s_[:, 1:3]))
    )
    assert_identical(by_index.action, np.ravel(index_tree(sequences.steps.action, np.s_[:, 1:3])))
    for i, step in enumerate(drawn):
        run = index_tree(sequences, i)
        expected = [reference.get_step_at_offset(step, n, cross_episodes) for n in range(-2, 3)]
        history.check_run(run.steps, run.mask, expected)
        assert run.loss_mask.tolist() == [False, False, *run.mask[2:]]
        assert run.is_first.tolist() == [bool(x and x.number == 0) for x in expected]
        assert run.start == run.mask.tolist().index(True)


def check_episodes(history):
    drawn = replay.sample_episodes(history.state, history.make_key(), 2, 3)
    complete = [x for x in history.reference.episodes if x.ended and x.steps[0].stored]
    for i, first in enumerate(history.get_steps(drawn.steps.action[:, 0])):
        row = index_tree(drawn, i)
        assert row.valid == bool(complete)
        assert not complete or first.episode in complete
        steps = first.episode.steps if complete else []
        assert row.length == len(steps)
        history.check_run(row.steps, row.mask, [*steps, None, None, None][:3])


def check_lookups(history, old_batch):
    reference, state = history.reference, history.state
    steps = [step if step and step.stored else None for step in history.get_steps(old_batch.action)]
    history.check_rows(replay.get(state, old_batch.index), steps, [1] * 6, 0.99, [1.0] * 6)
    position = history.rng.integers(-1, len(reference.steps) + 1, 6)
    n = history.rng.integers(-2, 3, 6)
    steps = [
        reference.get_step_at_offset(reference.steps[i], j)
        if 0 <= i < len(reference.steps)
        else None
        for i, j in zip(position, n, strict=True)
    ]
    later = replay.get(state, replay.next_index(state, replay.index_at(state, position), n))
    history.check_rows(later, steps, [1] * 6, 0.99, [1.0] * 6)


def check_recent_obs(history):
    """`recent_obs` equals the `obs` that the buffer returns after that step is added."""
    reference = history.reference
    frames = stack_trees([make_observation(name) for name in history.current])
    recent = replay.recent_obs(history.state, frames if history.env_axes else index_tree(frames, 0))
    history.add()
    expected = stack_trees([reference.get_transition(ring[-1]).obs for ring in reference.rings])
    assert is_equal(recent, expected if history.env_axes else index_tree(expected, 0))


@pytest.mark.slow_except(
    "tuned-11-3-batch-None-1-step-flags", "reference-11-3-batch-None-1-step-flags"
)
@pytest.mark.parametrize("variant", VARIANTS, ids=lambda row: "-".join(map(str, row)))
def test_every_view_agrees_with_the_reference(variant, implementation):
    history = make_history(variant)
    batches = [history.sample()]
    for _ in range(40):
        match history.rng.integers(6):
            case 0 | 1:
                history.add(history.rng.choice([4, 4, 14]), masked=True)
            case 2:
                history.end_episodes()
            case 3:
                history.update(batches[history.rng.integers(-min(3, len(batches)), 0)])
            case _:
                check_recent_obs(history)
        history.check_listing()
        batches.append(history.sample())
        check_sequences(history, cross_episodes=VARIANTS.index(variant) % 2 == 1)
        check_episodes(history)
        check_lookups(history, batches[-2])
    assert history.reference.counts["steps_added"] > 3 * history.reference.capacity
    assert_trees_equal_rebuilt_ones(history.state)


@pytest.mark.slow
@pytest.mark.parametrize("evict", ["step", "episode"])
def test_unmasked_chunks_and_masked_steps_agree_with_the_reference_on_a_deep_tree(
    evict, implementation
):
    history = History(0, 150, num_envs=2, min_mean_episode_length=4, frame_stack=2, evict=evict)
    for iteration in range(25):
        if iteration == 10:
            before = history.sample(n_step=5)
            history.clear()
            history.update(before)
        history.add(40)
        history.add(masked=True)
        history.add_to_one()
        history.update(history.sample(n_step=5))
        history.check_listing()
    counts = history.reference.counts
    assert counts["steps_evicted_early"] and counts["suspect_resets"]
    assert_trees_equal_rebuilt_ones(history.state)
    assert_same(
        replay.priorities(history.state), np.array([x.priority for x in history.reference.steps])
    )
