import jax
import numpy as np
import pytest

from tests.train.rollouts import read_metrics

pytestmark = pytest.mark.slow

pytest.importorskip("gymnax")


def test_default_flags_solve_cartpole(run_command):
    run_command("train CartPole-v1 --seeds 5 --devices 1")
    rows = read_metrics("runs/CartPole-v1-1")
    assert len({row["seed"] for row in rows if float(row["eval_return"]) >= 475}) >= 4


def test_default_flags_solve_mountain_car(run_command):
    run_command("train MountainCar-v0 --steps 60000 --seeds 3 --devices 1 --out a")
    assert {row["seed"] for row in read_metrics("a") if float(row["eval_return"]) > -130} == set(
        "012"
    )


def test_values_are_right_because_truncation_bootstraps():
    from benchmarks.learning import truncation

    np.testing.assert_allclose(truncation.learn_values("truncated", 1), [[9, 10]], atol=0.05)


def test_recurrent_agent_solves_memory_chain(run_command):
    run_command("train MemoryChain-bsuite --steps 16000 --devices 1 --out a")
    assert read_metrics("a")[-1]["eval_return"] == "1.0"


def test_prioritised_replay_learns_blind_cliffwalk_three_times_sooner():
    from benchmarks.learning.cliffwalk import count_updates_to_learn

    keys = jax.random.split(jax.random.key(0), 10)
    uniform, prioritised = (
        np.median([count_updates_to_learn(10, a, k) for k in keys]) for a in (0.0, 1.0)
    )
    assert uniform >= 3 * prioritised
