import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay._utils import randomness
from tests.small import KEY


def test_streams_do_not_overlap_whatever_their_shapes():
    @jax.jit
    def generate_streams(key):
        shapes = [(1,), (8,), (3, 5), (64,)]
        return [
            [randomness.generate_bits(key, purpose, shape).ravel() for shape in shapes]
            for purpose in randomness._STREAMS
        ]

    values = [
        np.unique(np.concatenate(streams)) for streams in jax.device_get(generate_streams(KEY))
    ]
    assert len(np.unique(np.concatenate(values))) == sum(map(len, values))


@pytest.mark.parametrize("count", [2, 5, 100, 257, 2048])
def test_slices_of_a_permutation_behave_like_random_subsets(count):
    """A rotation or a small stride would give the mean of a slice a far larger variance."""
    permutations = np.asarray(randomness.permute_last_axis(KEY, (3000, count)))
    assert (np.sort(permutations) == np.arange(count)).all()
    index = np.arange(count)
    for values in (index, index % 2, index <= count // 8):
        for size in {1, max(1, count // 16), count // 2}:
            error = values[permutations[:, -size:]].mean(axis=1) - values.mean()
            expected_variance = values.var() / size * (count - size) / (count - 1)
            assert abs(error.mean()) < 4.5 * np.sqrt(expected_variance / len(error))
            assert 0.85 < np.mean(error**2) / expected_variance < 1.15


def test_random_integers_are_exact_for_large_bounds():
    words = np.random.default_rng(0).integers(2**32, size=(2, 1000), dtype=np.uint32)
    bound = 2**29 - 3
    expected = [(int(high) << 32 | int(low)) * bound >> 64 for high, low in words.T]
    assert randomness.to_bounded_integer(jnp.asarray(words), bound).tolist() == expected
