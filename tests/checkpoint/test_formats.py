"""Stored samples of every format load, and stored names do not change."""

import shutil

import jax
import numpy as np
import pytest

import jaxreplay as replay
from jaxreplay.checkpoint import store
from tests.checkpoint.common import DATA, FORMAT_1
from tests.histories import assert_identical, index_tree
from tests.small import EXAMPLE, KEY, get_all_rows, make_buffer, make_episode


def test_format_1_loads():
    """The sample holds rewards 1 to 5 of one episode, in a ring of 4, with priority = reward."""
    state = replay.add(replay.load(FORMAT_1), make_episode([6], first_obs=5))
    rows = get_all_rows(state, n_step=2)
    assert rows.reward.tolist() == [5, 6.5, 8, 6]
    assert rows.obs.tolist() == [[1, 2], [2, 3], [3, 4], [4, 5]]
    np.testing.assert_allclose(rows.probability, np.array([3, 4, 5, 5]) / 17, rtol=1e-6)
    assert (replay.stats(state).steps_added, replay.stats(state).episodes_added) == (6, 1)


def make_stacked_steps(start, stop):
    """Returns steps of two environments, whose episodes last 3 and 7 steps."""

    def make_obs(obs_id):
        return {"grid": (obs_id[..., None] >> np.arange(11)) % 2 == 1, "half": np.float16(obs_id)}

    t, length = np.arange(start, stop)[:, None] + np.zeros(2, int), np.array([[3, 7]])
    obs_id = t + t // length + np.array([[0, 100]])
    return replay.Transition(
        make_obs(obs_id), t, t * 1.0, make_obs(obs_id + 1), t % length == length - 1, t < 0
    )


@pytest.mark.slow
@pytest.mark.parametrize(("vmap_index", "step_count"), [(0, 13), (1, 25)])
def test_format_1_with_stacks_and_bools_is_migrated_and_accepts_more_steps(vmap_index, step_count):
    """The sample holds two vmapped buffers, with priorities of the reward plus 1."""
    loaded = jax.tree.map(lambda x: x[vmap_index], replay.load(DATA / "format_1_stacks"))
    expected = replay.init(
        index_tree(make_stacked_steps(0, 1), (0, 0)), 10, num_envs=2, frame_stack=4
    )
    for t in range(step_count + 12):
        step = index_tree(make_stacked_steps(t, t + 1), 0)
        expected = replay.add(expected, step, priority=step.reward + 1)
        if t >= step_count:
            loaded = replay.add(loaded, step, priority=step.reward + 1)
        if t >= step_count - 1:
            assert_identical(get_all_rows(loaded, n_step=2), get_all_rows(expected, n_step=2))
            assert_identical(*(replay.sample_episodes(x, KEY, 4, 3) for x in (loaded, expected)))
    assert replay.stats(loaded) == replay.stats(expected)


def test_format_2_loads():
    """The sample holds the first 9 of `make_stacked_steps`."""
    rows = get_all_rows(replay.load(DATA / "format_2"))
    assert rows.action.tolist() == [4, 5, 6, 7, 8] * 2
    assert rows.obs["half"][::5].tolist() == [[0, 0, 4, 5], [101, 102, 103, 104]]
    assert rows.next_obs["grid"][0, -1].tolist() == [False, True, True] + [False] * 8


def test_format_1_with_unmerged_process_databases_loads(tmp_path):
    """Process 0 held the items 1 and 2, and process 1 held 11 and 12."""
    path = shutil.copytree(DATA / "format_1_brackets", tmp_path / "hidden=[64,64]" / "buffer")
    assert replay.contents(replay.load(path)).tolist() == [1, 2, 11, 12]
    replay.save(path, make_buffer(), overwrite=True)
    assert [x.name for x in path.iterdir()] == ["jaxreplay_2"]


def test_format_1_saved_to_a_path_with_a_backslash_loads(tmp_path):
    path = shutil.copytree(DATA / "format_1_backslash" / "named", tmp_path / "a\\b")
    shutil.copytree(DATA / "format_1_backslash" / "strayed", tmp_path / "a" / "b")
    items = store.read_checkpoint(path, lambda _, reader: reader.read_host_array("item_0"))
    assert items.tolist() == [7, 8, 9, 0]


def read_raw_checkpoint(path):
    """Returns the description, and each stored array's dtype, shape and bytes."""

    def read_all(description, reader):
        stored = {name: reader.read_host_array(name) for name in reader.list_names()}
        return description, {name: (x.dtype, x.shape, x.tobytes()) for name, x in stored.items()}

    return store.read_checkpoint(path, read_all)


@pytest.mark.parametrize("sample", ["format_2_options", "format_2_items"])
def test_saving_a_loaded_sample_reproduces_its_names_and_values(tmp_path, sample):
    """Together, the samples have every stored name, and a non-default value of every option."""
    replay.save(tmp_path / "buffer", replay.load(DATA / sample))
    assert read_raw_checkpoint(tmp_path / "buffer") == read_raw_checkpoint(DATA / sample)


@pytest.mark.slow
def test_format_2_with_non_default_options_loads():
    """Two environments added steps 0 to 13, in episodes of 3 and 5 steps, with priority step + 1.

    Then 3 priority updates were stale, 2 were not finite, one set step 8 of the first environment
    to 20, and `end_episodes` interrupted both episodes.
    """
    example = EXAMPLE.replace(extras={"wide": np.zeros(2, np.int8)})
    like = replay.init(
        example,
        16,
        num_envs=2,
        weight_norm="buffer",
        frame_stack=2,
        stack_padding="repeat",
        min_mean_episode_length=2,
        evict="episode",
        continuity="flags",
    )
    state = replay.load(DATA / "format_2_options")
    assert jax.tree.structure(state) == jax.tree.structure(like)
    rows, step = get_all_rows(state), np.array([*range(6, 14), *range(10, 14)])
    assert rows.action.tolist() == step.tolist() and rows.reward.tolist() == (step / 2).tolist()
    assert rows.extras["wide"][:, 1].tolist() == (step + 1).tolist()
    assert rows.obs[:4].tolist() == [[8, 8], [8, 9], [9, 10], [12, 12]]
    assert np.flatnonzero(rows.discount == 0).tolist() == [2, 5]
    mass = np.sqrt(np.where(step == 8, 20, step + 1))
    np.testing.assert_allclose(rows.probability, mass / mass.sum(), rtol=1e-6)
    with pytest.warns(UserWarning, match="2 priorities"):
        stats = replay.stats(state)
    assert (stats.steps_added, stats.episodes_added, stats.episodes_stored) == (28, 8, 4)
    assert (stats.episodes_interrupted, stats.priorities_stale) == (2, 3)


@pytest.mark.slow
def test_format_2_with_resized_items_loads_onto_its_saved_device():
    """Two environments with items 1 to 3 and 11 to 13 were resized to one, on CPU device 1."""
    state = replay.load(DATA / "format_2_items")
    assert jax.tree.leaves(state)[0].devices() == {jax.devices("cpu")[1]}
    assert replay.contents(state)[0].tolist() == [1, 2, 3, 11, 12, 13]
    like = jax.eval_shape(
        lambda: replay.init_items([0, (0.0, None)], 6, num_envs=1, prioritized=False)
    )
    assert_identical(replay.load(DATA / "format_2_items", like), state)
    sequences = replay.sample_sequences(state, KEY, 8, 3, full=True)
    assert set(sequences.steps[0][:, 0].tolist()) <= {1, 11}  # None crosses the segment boundary.


def test_checkpoint_does_not_depend_on_the_trees(tmp_path):
    state = make_buffer(make_episode([1, 2]))
    replay.save(tmp_path / "with", state)
    replay.save(tmp_path / "without", state.replace(mass_trees=()))
    assert read_raw_checkpoint(tmp_path / "with") == read_raw_checkpoint(tmp_path / "without")
