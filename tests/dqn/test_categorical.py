import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay import dqn
from jaxreplay.backend import cpu, reference


@pytest.mark.parametrize(
    ("reward", "discount", "expected"),
    [(0, 1, [0.2, 0.3, 0.5]), (5, 1, [0, 0, 1]), (0.5, 0, [0, 0.5, 0.5]), (-5, 1, [1, 0, 0])],
)
def test_mass_exactly_on_an_atom_is_preserved(reward, discount, expected):
    projected = dqn.project(np.array([-1, 0, 1]), np.array([0.2, 0.3, 0.5]), reward, discount)
    np.testing.assert_allclose(projected, expected, atol=1e-7)


def test_projection_keeps_the_mean_inside_the_support():
    rng = np.random.default_rng(0)
    atoms, probs = np.linspace(-10, 10, 51), rng.dirichlet(np.ones(51), size=(3, 4))
    reward, discount = rng.uniform(-1, 1, (3, 4)), rng.uniform(0, 0.9, (3, 4))
    projected = np.asarray(dqn.project(atoms, probs, reward, discount))
    np.testing.assert_allclose(projected.sum(-1), 1, atol=1e-5)
    np.testing.assert_allclose(projected @ atoms, reward + discount * (probs @ atoms), atol=1e-4)


def test_the_cpu_and_reference_projections_agree():
    rng = np.random.default_rng(1)
    mass = jnp.asarray(rng.dirichlet(np.ones(11), size=9).T)
    position = jnp.asarray(rng.uniform(-3, 13, (11, 9)).clip(0, 10))
    np.testing.assert_allclose(
        cpu.project_onto_atoms(mass, position),
        reference.project_onto_atoms(mass, position),
        atol=1e-6,
    )


def test_a_nan_reward_affects_only_its_row():
    projected = jax.jit(dqn.project)(
        jnp.arange(3.0), jnp.full((2, 3), 1 / 3), jnp.array([0, jnp.nan]), 1.0
    )
    assert np.isfinite(projected[0]).all() and np.isnan(projected[1]).any()


@pytest.mark.parametrize(
    ("atoms", "reward", "message"),
    [
        ([0.0, 1.0, 5.0], 0.0, "uniformly spaced"),
        ([0.0, 1.0], 0.0, r"atoms \[Z\]"),
        ([0.0, 1.0, 2.0], np.zeros((2, 1)), "reward has shape"),
    ],
)
def test_invalid_arguments_are_rejected(atoms, reward, message):
    with pytest.raises(ValueError, match=message):
        dqn.project(atoms, np.full((2, 3), 1 / 3), reward, 1.0)
