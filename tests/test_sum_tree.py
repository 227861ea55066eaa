import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay.sum_tree import Tree
from tests.small import assert_frequencies

# The fan-out and the stored levels of a CPU's tree, and of a GPU's at three ranges of capacity.
SHAPES = {"deep": (8, 99), "leaves only": (32, 1), "two levels": (32, 2), "three levels": (4, 3)}


@pytest.fixture(params=SHAPES)
def shape(request):
    return SHAPES[request.param]


def make_noise(count):
    return np.random.default_rng(0).integers(2**32, size=count, dtype=np.uint32)


@pytest.mark.slow_except(
    "deep-700-40-True",
    "deep-5000-900-False",
    "leaves only-700-1-False",
    "two levels-700-40-True",
    "three levels-5000-900-False",
)
@pytest.mark.parametrize(
    ("leaf_count", "count", "minimum"),
    [(1, 2, False), (9, 1, True), (700, 1, False), (700, 40, True), (5000, 900, False)],
)
def test_changed_tree_equals_one_built_from_its_leaves(shape, leaf_count, count, minimum):
    tree, rng = Tree(leaf_count, *shape, minimum), np.random.default_rng(0)
    nodes, leaves = tree.create_nodes(), np.full(leaf_count, tree.identity, np.float32)
    change = jax.jit(tree.update_leaves)
    for _ in range(30):
        leaf = rng.integers(-1, leaf_count, count, dtype=np.int32)
        value = np.float32(10 ** rng.uniform(-6, 6, leaf_count))[leaf]
        nodes = change(nodes, leaf, value)
        leaves[leaf[leaf >= 0]] = value[leaf >= 0]
    np.testing.assert_array_equal(nodes, jax.jit(tree.build_nodes)(leaves))
    expected = leaves.min() if minimum else leaves.sum(dtype=float)
    np.testing.assert_allclose(jax.jit(tree.get_root)(nodes), expected, rtol=1e-6)


@pytest.mark.slow_except("deep", "two levels")
def test_empty_leaves_are_not_found_even_at_the_ends_of_the_total(shape):
    tree, leaves = Tree(1000, *shape), np.zeros(1000, np.float32)
    leaves[[5, 70, 640]] = 0.1, 0.7, 0.3
    position = np.float32([0, 0.5, np.nextafter(np.float32(1), 0), 1, 1.001])
    found = jax.jit(tree.find_leaves)(jax.jit(tree.build_nodes)(leaves), position, make_noise(5))
    assert found.tolist() == [5, 70, 640, 640, 640]


@pytest.mark.slow_except("deep", "two levels")
def test_leaves_finer_than_a_float32_position_are_all_found(shape):
    """One position, the last before 1, covers thousands of leaves when one leaf holds the rest."""
    tree, leaves = Tree(2**16, *shape), np.zeros(2**16, np.float32)
    leaves[0], leaves[-4096:] = 2.0**23, np.tile([1, 3], 2048) / 8192
    position = jnp.full(200_000, 1 - 2.0**-24, jnp.float32)
    found = jax.jit(tree.find_leaves)(
        jax.jit(tree.build_nodes)(leaves), position, make_noise(200_000)
    )
    assert_frequencies(found - (2**16 - 4096), leaves[-4096:])


@pytest.mark.slow_except("deep-5-3", "deep-64-8", "two levels-100-7")
@pytest.mark.parametrize(
    ("length", "count"), [(1, 1), (8, 1), (5, 3), (64, 1), (64, 8), (100, 7), (1300, 2)]
)
def test_leaves_are_found_within_ranges_however_heavy_the_others_are(shape, length, count):
    tree, rng, size = Tree(length * count, *shape), np.random.default_rng(0), 20_000
    find, build = jax.jit(tree.find_leaves_within, static_argnums=2), jax.jit(tree.build_nodes)
    position = np.float32((np.arange(size) + 0.5) / size)
    for trial in range(25):
        ends = np.sort(rng.integers(length + 1, size=(2, count)), axis=0)
        ends[:, 0] = ends[:, 0] if trial else (0, length)
        starts, stops = np.int32(ends + length * np.arange(count)[None])
        inside = np.zeros(tree.leaf_count, bool)
        for start, stop in zip(starts, stops, strict=True):
            inside[start:stop] = True
        leaves = np.float32(np.where(inside, rng.integers(1, 4, len(inside)), 1e20))
        found, total = find(build(leaves), (starts, stops), length, position, make_noise(size))
        assert total == leaves[inside].sum()
        if inside.any():
            # Evenly spaced positions give each leaf its share, to within one.
            drawn = np.bincount(found, minlength=len(inside))
            np.testing.assert_allclose(drawn, size * leaves * inside / total, atol=1.01)
            assert not drawn[~inside].any()


@pytest.mark.slow_except("deep")
def test_leaves_finer_than_a_float32_position_are_all_found_within_ranges(shape):
    tree, leaves = Tree(2**16, *shape), np.zeros(2**16, np.float32)
    leaves[1], leaves[-4096:] = 2.0**23, np.tile([1, 3], 2048) / 8192
    position, ranges = jnp.full(200_000, 1 - 2.0**-24), np.int32([[1, 5000], [9, 2**16]])
    find = jax.jit(tree.find_leaves_within, static_argnums=2)
    found, _ = find(
        jax.jit(tree.build_nodes)(leaves), tuple(ranges), 2**16, position, make_noise(200_000)
    )
    assert_frequencies(found - (2**16 - 4096), leaves[-4096:])


@pytest.mark.slow_except("deep", "two levels")
def test_empty_tree_gives_the_first_leaf(shape):
    tree = Tree(1000, *shape)
    assert not jax.jit(tree.find_leaves)(
        tree.create_nodes(), np.float32([0, 0.3, 0.5, 0.9, 1]), make_noise(5)
    ).any()


@pytest.mark.slow_except("deep", "two levels")
def test_empty_leaves_are_not_found_at_any_boundary_among_masses_of_all_magnitudes(shape):
    tree, rng = Tree(3000, *shape), np.random.default_rng(0)
    find = jax.jit(lambda leaves, *draws: tree.find_leaves(tree.build_nodes(leaves), *draws))
    for low, high in [(-12, 20), (-12, -11), (0, 1), (19, 20)] * 5:
        leaves = np.float32(10 ** rng.uniform(low, high, 3000) * (rng.random(3000) < rng.random()))
        boundaries = np.float32(np.cumsum(leaves, dtype=float) / leaves.sum(dtype=float))
        position = np.concatenate([np.nextafter(boundaries, x) for x in (0, boundaries, 2)])
        assert leaves[find(leaves, position, make_noise(9000))].all()


@pytest.mark.slow_except("deep-1e-12", "deep-1e+17", "two levels-1e+17")
@pytest.mark.parametrize("scale", [1e-12, 1e17])
def test_leaves_are_found_in_proportion_at_any_scale(shape, scale):
    tree, rng = Tree(3000, *shape), np.random.default_rng(0)
    leaves = np.float32(scale * rng.integers(0, 4, 3000) * 10 ** rng.uniform(0, 2, 3000))
    found = jax.jit(tree.find_leaves)(
        jax.jit(tree.build_nodes)(leaves), rng.random(200_000, "f4"), make_noise(200_000)
    )
    assert_frequencies(found, leaves)


@pytest.mark.parametrize("leaf_count", [2**16, 2**16 + 1, 10**7, 2**24, 2**24 + 1, 2**29])
def test_read_of_a_wide_tree_passes_over_a_bounded_number_of_nodes(leaf_count):
    tree = Tree.from_layout("wide", leaf_count)
    largest, *_ = jax.eval_shape(tree._compute_upper_levels, jax.eval_shape(tree.create_nodes))
    assert largest.values.size <= min(max(leaf_count / 31, 2**16), 2**19)
