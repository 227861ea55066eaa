import subprocess
import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from jax.sharding import AxisType
from matplotlib.colors import to_rgb

import jaxreplay as replay
from jaxreplay import dqn, plot

PIXEL = np.zeros((1, 2), np.uint8)
EXAMPLE = replay.Transition(PIXEL, 0, 0.0, PIXEL, False, False)


@pytest.fixture(autouse=True)
def _render_and_close_figures():
    yield
    for number in plt.get_fignums():
        plt.figure(number).draw_without_rendering()
    plt.close("all")


def make_steps(count, num_envs, terminated=(), truncated=()):
    """Returns steps whose first pixel is `20 * env + t`, and second 255. Ends are `(t, env)`."""
    value = np.arange(count)[:, None] + 20 * np.arange(num_envs)
    obs, next_obs = (
        np.stack([value + offset, np.full_like(value, 255)], -1)[:, :, None] for offset in (0, 1)
    )
    flags = np.zeros((2, count, num_envs), bool)
    for flag, ends in zip(flags, (terminated, truncated), strict=True):
        for end in ends:
            flag[end] = True
    return replay.Transition(obs, 0 * value, 0.0 * value, next_obs, *flags)


@pytest.fixture(scope="module")
def state():
    """Two rings of 6. The first has wrapped after 8 steps; the second holds 4."""
    steps = make_steps(8, 2, terminated=[(3, 0)], truncated=[(1, 1)])
    state = replay.init(EXAMPLE, 12, num_envs=2, alpha=1.0, frame_stack=2)
    mask = np.arange(8)[:, None] < np.array([[8, 4]])
    return replay.add(state, steps, priority=steps.obs[..., 0, 0] + 1, mask=mask)


@pytest.fixture(scope="module")
def items():
    """A full ring of 6,000 whose priority is 10 for the newest third, and else 1."""
    priority = np.where(np.arange(7_000) < 5_000, 1.0, 10.0)
    return replay.add(replay.init_items(0, 6_000, alpha=1.0), np.arange(7_000), priority=priority)


def get_line_points(ax):
    return {line.get_label(): line.get_xydata().tolist() for line in ax.lines}


def get_texts(ax):
    return [text.get_text() for text in ax.texts]


def get_first_pixels(ax):
    return [round(255 * image.get_array()[0, 0, 0]) for image in ax.images]


def test_rings_show_each_slot_with_episode_ends_and_write_pointers(state):
    ax = plot.rings(state)
    assert ax.images[0].get_array().tolist() == [[2, 3, 2, 3, 0, 1], [0, 1, 0, 1, None, None]]
    assert get_line_points(ax)["terminated"] == [[3, 0]]
    assert get_line_points(ax)["truncated"] == [[1, 1]]
    assert get_line_points(ax)["write pointer"] == [[1.5, 0], [3.5, 1]]


def test_a_slice_of_the_rings_keeps_its_coordinates(state):
    ax = plot.rings(state, envs=slice(1, 2), slots=slice(1, 4))
    assert ax.images[0].get_array().tolist() == [[1, 0, 1]]
    assert (get_line_points(ax)["truncated"], get_line_points(ax)["write pointer"]) == (
        [[1, 1]],
        [],
    )
    assert ax.get_xlim() == (0.5, 3.5)


def test_a_long_ring_of_items_shows_mean_ages(items):
    ages = plot.rings(items).images[0].get_array()
    assert ages.shape == (1, 600)
    assert (ages[0, 99], ages[0, 100]) == (4.5, 5_994.5)


def test_priorities_are_drawn_at_their_age(state):
    dots = plot.priorities(state).collections[0].get_offsets().tolist()
    expected = [[age, 8 - age] for age in range(6)] + [[age, 24 - age] for age in range(4)]
    assert sorted(dots) == sorted(expected)


def test_many_priorities_are_shaded_and_averaged(items):
    ax = plot.priorities(items)
    count = ax.collections[0].get_array()
    assert count.sum(axis=1)[count.any(axis=1)].tolist() == [4_000, 2_000]
    assert (get_line_points(ax)["mean"][0], get_line_points(ax)["mean"][-1]) == (
        [29.5, 10],
        [5_969.5, 1],
    )


def get_highlighted_spans(ax):
    """Returns, for each level, where the highlighted box begins and ends."""
    spans = []
    for boxes in ax.collections:
        for path, color in zip(boxes.get_paths(), boxes.get_facecolor(), strict=True):
            if tuple(color[:3]) == to_rgb("tab:red") and color[3] > 0.3:
                spans.append(path.get_extents().intervalx)
    return np.array(spans)


# By slot, the masses are 7 8 3 4 5 6 and 21 22 23 24 0 0: 123 in all.
@pytest.mark.parametrize(
    ("draw", "title", "span"),
    [(0, "slot 0 of ring 0", (0, 7)), (0.5, "slot 1 of ring 1", (54, 76)),
     (1, "slot 3 of ring 1", (99, 123))],
)  # fmt: skip
def test_the_path_ends_at_the_leaf_that_covers_the_draw(state, draw, title, span):
    ax = plot.sum_tree(state, draw)
    assert title in ax.get_title()
    spans = get_highlighted_spans(ax) * 123
    np.testing.assert_allclose(spans[[0, -1]], [(0, 123), span], atol=1e-4)
    assert (np.diff(spans[:, 0]) > -1e-4).all() and (np.diff(spans[:, 1]) < 1e-4).all()


def test_a_large_tree_shows_the_siblings_along_a_sampled_steps_path(items):
    ax = plot.sum_tree(items, replay.index_at(items, 5_999))
    assert ax.get_title() == "The draw reaches slot 999 of ring 0, with probability 0.000417"
    assert (get_texts(ax)[0], get_texts(ax)[-1]) == ("24,000", "10")


@pytest.mark.parametrize(
    ("number", "pixels", "labels", "end"),
    [(0, [2, 3, 4], [2, 3, 4], "terminated"), (1, [4, 5, 6, 7, 8], range(5), "running"),
     (-2, [20, 21, 22], range(3), "truncated")],
)  # fmt: skip
def test_an_episode_shows_its_stored_frames_and_its_final_one(state, number, pixels, labels, end):
    ax = plot.episode(state, number)
    assert get_first_pixels(ax) == pixels
    assert get_texts(ax) == list(map(str, labels))
    assert ax.get_title().endswith(end)


@pytest.fixture(scope="module", params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def sharded_state(request):
    """Four rings of 3 steps on two devices. The first step of the last ring is terminal."""
    mesh = jax.make_mesh((2,), ("x",), (request.param,))
    state = replay.init(EXAMPLE, 16, num_envs=4, sharding=jax.NamedSharding(mesh, jax.P("x")))
    specs = (jax.P("x"), jax.P(None, "x"))
    steps = jax.tree.map(lambda x: x.astype(np.uint8), make_steps(3, 4, terminated=[(0, 3)]))
    steps = jax.device_put(steps, jax.NamedSharding(mesh, specs[1]))
    add = jax.shard_map(replay.add, mesh=mesh, in_specs=specs, out_specs=specs[0])
    return jax.jit(add)(state, steps)


@pytest.mark.slow
@pytest.mark.parametrize("set_mesh", [False, True])
def test_a_sharded_buffer_is_plotted_as_one(sharded_state, set_mesh):
    sharding = jax.tree.leaves(sharded_state)[0].sharding
    images = jax.device_put(np.uint8([0, 1, 2, 255]).reshape(4, 1, 1), sharding)
    with jax.set_mesh(sharding.mesh if set_mesh else None):
        assert get_line_points(plot.rings(sharded_state))["terminated"] == [[0, 3]]
        assert plot.priorities(sharded_state).get_title() == "Priorities of 12 steps"
        assert get_first_pixels(plot.episode(sharded_state)) == [61, 62, 63]
        assert "slot 2 of ring 3" in plot.sum_tree(sharded_state, 1, shard=1).get_title()
        assert get_first_pixels(plot.frames(images)) == [0, 1, 2, 255]


def test_frames_share_one_scale_and_long_sequences_are_subsampled():
    ax = plot.frames(np.arange(256.0).reshape(256, 1, 1), limit=4)
    assert get_first_pixels(ax) == [0, 85, 170, 255]


def test_three_channels_are_rgb_unless_they_are_object_planes():
    image = np.array([[[[0, 0, 0], [0, 1, 0], [1, 1, 1]]]])
    assert plot.frames(image).images[0].get_array().tolist() == image[0].tolist()
    planes = plot.frames(image.astype(bool)).images[0].get_array()[0]
    np.testing.assert_allclose(planes, [to_rgb(x) for x in ("k", "tab:orange", "tab:green")])


def test_distributions_mark_greedy_and_illegal_actions_and_keep_names_as_text():
    probs = np.array([np.full((3, 2), 0.5), [[0.75, 0.25], [0.25, 0.75], [0.0, 1.0]]])
    q_values = np.array([[2.0, 2.0, 2.0], [1.0, 3.0, -np.inf]])
    output = dqn.Output(q_values, probs=probs, atoms=np.array([0.0, 4.0]))
    ax = plot.distributions(output, 1, names=[r"$\oops$", "b", "c"])
    assert [x.get_text() for x in ax.get_yticklabels()] == [r"$\oops$: 1", "b: 3", "c: illegal"]
    bars = [patch.get_data() for patch in ax.patches]
    np.testing.assert_allclose([x.values - x.baseline for x in bars], 0.9 * probs[1], atol=1e-9)
    assert [x.get_facecolor()[:3] == to_rgb("tab:red") for x in ax.patches] == [False, True, False]


def test_an_empty_buffer_is_drawn_on_the_given_axes():
    empty = replay.init(EXAMPLE, 12, num_envs=2, frame_stack=2)
    rings, *others = plt.subplots(4)[1]
    assert plot.rings(empty, ax=rings).images[0].get_array().mask.all()
    for draw, ax in zip((plot.priorities, plot.sum_tree, plot.episode), others, strict=True):
        assert draw(empty, ax=ax) is ax
        assert get_texts(ax) == ["nothing is stored"]


def test_a_uniform_buffer_has_equal_priorities_and_no_tree():
    uniform = replay.add(replay.init_items(0, 4, prioritized=False), np.arange(2))
    assert plot.priorities(uniform).collections[0].get_offsets().tolist() == [[1, 1], [0, 1]]
    with pytest.raises(ValueError, match="no sum-tree"):
        plot.sum_tree(uniform)
    with pytest.raises(TypeError, match="no episodes"):
        plot.episode(uniform)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jax.jit(plot.rings)(x), ValueError, "traced or vmapped"),
        (lambda x: plot.rings(jax.eval_shape(lambda: x)), ValueError, "has only shapes"),
        (lambda x: plot.rings(x, slots=slice(6, 9)), ValueError, r"range within \[0, 6\)"),
        (lambda x: plot.rings(x, envs=[0]), TypeError, "must be a slice"),
        (lambda x: plot.priorities(x, ax=plt.subplots(2)[1]), TypeError, "one Matplotlib Axes"),
        (lambda x: plot.sum_tree(x, 2), ValueError, r"draw must be in \[0, 1\]"),
        (lambda x: plot.sum_tree(x, replay.index_at(x, 10)), ValueError, "no stored step"),
        (lambda x: plot.sum_tree(x, replay.index_at(x, [0])), ValueError, "Pick one"),
        (lambda x: plot.episode(x, 4), IndexError, "only 4"),
        (lambda x: plot.episode(x, 0, image=np.ravel), ValueError, r"uint8\[2\]. Pass image="),
        (lambda x: plot.frames(PIXEL), ValueError, r"frame\[None\]"),
        (lambda x: plot.distributions(dqn.Output(np.zeros((1, 2)))), ValueError, "num_atoms"),
    ],
)
def test_bad_arguments_name_the_fix(state, call, error, message):
    with pytest.raises(error, match=message):
        call(state)


@pytest.mark.slow
def test_only_the_plots_load_matplotlib_and_they_load_no_flax():
    code = (
        "import sys, jaxreplay.offline; assert not {'matplotlib', 'minari'} & set(sys.modules); "
        "import jaxreplay.plot; assert 'flax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
