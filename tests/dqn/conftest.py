import jax
import pytest


@pytest.fixture(autouse=True)
def use_highest_matmul_precision():
    """A GPU's default, TF32, has 10 mantissa bits: too few to compare with NumPy."""
    with jax.default_matmul_precision("highest"):
        yield
