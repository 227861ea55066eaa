import array

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay.inputs.casting import cast_to_bool, cast_value


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        ([1, 255], np.uint8, [1, 255]),
        ([1, 0], bool, [True, False]),
        (np.array([1.5, -2.0], ">f4"), np.float32, [1.5, -2.0]),
        (np.array([1, 258], ">i8"), np.int32, [1, 258]),
        ([np.inf, -np.inf, np.nan, 1e-60], np.float32, [np.inf, -np.inf, np.nan, 0]),
        ([1.5], jnp.bfloat16, [1.5]),
        ([15], jnp.uint4, [15]),
        (jnp.array([200], jnp.uint8), np.int32, [200]),
    ],
)
def test_a_value_that_fits_is_unchanged(value, dtype, expected):
    result = cast_value("x", value, dtype)
    np.testing.assert_array_equal(result, np.array(expected, dtype), strict=True)
    assert isinstance(result, jax.Array) == isinstance(value, jax.Array)


@pytest.mark.parametrize(
    ("value", "dtype", "error", "message"),
    [
        (0.75, np.int32, TypeError, "x is float64, but is stored as int32"),
        (np.float32(-0.5), bool, TypeError, "x is float32, but is stored as bool"),
        ([0, 2], bool, ValueError, "x holds 2"),
        ([0, 300], np.uint8, ValueError, "x holds 300.*wider type"),
        (np.int8(-1), jnp.uint4, ValueError, "x holds -1"),
        (1_700_000_000_001, np.int32, ValueError, "x holds 1700000000001.*x64"),
        (np.uint64(2**63), np.int32, ValueError, "x64"),
        ([np.inf, 1e300], np.float32, ValueError, r"x holds 1e\+300.*x64"),
        (70_000, np.float16, ValueError, "x holds 70000.*wider type"),
        (np.float32(1000), jnp.float8_e4m3fn, ValueError, "x holds 1000"),
    ],
)
def test_a_value_that_would_change_is_rejected(value, dtype, error, message):
    with pytest.raises(error, match=message):
        cast_value("x", value, dtype)


def test_a_traced_value_is_validated_by_its_dtype():
    def cast_traced(value, dtype):
        return jax.eval_shape(lambda x: cast_value("x", x, dtype), np.zeros(2, value)).dtype

    assert cast_traced(bool, np.uint8) == np.uint8
    with pytest.raises(TypeError, match="x is float32"):
        cast_traced(np.float32, np.int32)
    with pytest.raises(TypeError, match="JAX int32"):
        cast_traced(np.int32, np.uint8)


def test_only_masked_rows_skip_validation():
    large, unknown = [[1e300, 0], [1, 2]], [np.nan, 0.5]
    assert cast_value("x", large, np.float32, mask=[False, True])[1].tolist() == [1, 2]
    assert cast_to_bool("x", unknown, mask=[False, True])[1]
    with pytest.raises(ValueError, match="does not fit"):
        cast_value("x", large, np.float32, mask=[True, False])
    with pytest.raises(ValueError, match="x holds NaN"):
        cast_to_bool("x", unknown, mask=[True, False])


@pytest.mark.parametrize("value", [np.ones(4, np.float32), array.array("f", [1] * 4)])
def test_a_cast_does_not_alias_its_input(value):
    assert not np.shares_memory(cast_value("x", value, np.float32), np.asarray(value))


def test_flags_do_not_alias_their_input():
    value = np.ones(4, bool)
    assert not np.shares_memory(cast_to_bool("x", value), value)
