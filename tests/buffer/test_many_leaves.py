"""An observation with many leaves is stored in a few arrays, and behaves like any other."""

from pathlib import Path

import jax
import numpy as np
import pytest

import jaxreplay as replay
from tests.histories import assert_identical, index_tree
from tests.small import get_all_rows

DTYPES = ("float32", "bool", "float16", "uint8")


def make_observation(names):
    """Leaves of several sizes, in which every element encodes its leaf and step."""
    return {
        f"{dtype} {size}": ((names[:, None] * 5 + np.arange(size) + size) % 7).astype(dtype)
        for dtype in DTYPES
        for size in (1, 2, 3, 4, 9)
    }


NAMES = np.arange(7)
STEPS = replay.Transition(
    make_observation(NAMES), NAMES, NAMES * 1.0, make_observation(NAMES + 1), NAMES < 0, NAMES < 0
)


def make_filled_buffer(steps=STEPS):
    return replay.add(replay.init(index_tree(steps, 0), 4, frame_stack=3), steps)


def assert_holds_the_last_four(rows):
    stacks = jax.tree.map(
        lambda x: np.stack([x[2:6], x[3:7], x[4:8]], 1), make_observation(np.arange(8))
    )
    assert_identical(rows.next_obs, stacks)


@pytest.mark.slow
def test_leaves_round_trip_through_a_few_arrays_and_a_checkpoint(tmp_path):
    state = make_filled_buffer()
    assert len(jax.tree.leaves(state)) < len(STEPS.obs)
    replay.save(tmp_path / "buffer", state)
    assert_holds_the_last_four(get_all_rows(replay.load(tmp_path / "buffer")))


@pytest.mark.slow
@pytest.mark.parametrize("on_disk", [False, True])
def test_format_1_with_an_array_for_each_leaf_is_migrated(on_disk, tmp_path):
    path = Path(__file__).parents[1] / "data" / "format_1_leaves"  # Saved by 0.1.0.
    if not on_disk:
        return assert_holds_the_last_four(get_all_rows(replay.load(path)))
    with replay.HostBuffer(index_tree(STEPS, 0), 4, frame_stack=3, directory=tmp_path) as buffer:
        buffer.load(path)
        buffer.add(index_tree(STEPS, slice(3, None)).replace(action=NAMES[3:] + 10))
        batch = buffer.sample(4)
    assert_identical(index_tree(batch.obs, np.s_[:, -1]), make_observation(batch.action - 10))


def test_each_leaf_has_a_separate_tolerance():
    # A change of 2e-6 is rounding in a leaf that reaches 1, but not in a tiny leaf of the same
    # bundle.
    obs = {"a": np.float32([0, 1]), "b": np.float32([0]), "c": np.ones(3), "d": np.ones(4)}
    step = replay.Transition(obs, 0, 0.0, obs, False, False)
    for name, interruptions in (("a", 0), ("b", 1)):
        perturbed = step.replace(obs=obs | {name: obs[name] + np.float32(2e-6) * (obs[name] == 0)})
        state = replay.add(replay.add(replay.init(step, 4), step), perturbed)
        assert replay.contents(state).truncated.sum() == interruptions
