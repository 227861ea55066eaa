"""The order in which the drivers step, sample and update."""

import contextlib
import dataclasses
import operator
import re

import jax
import numpy as np
import pytest

import jaxreplay as replay

pytest.importorskip("gymnax")
from jaxreplay.train import GymnaxAdapter, drivers
from jaxreplay.train.layout import Layout
from jaxreplay.train.learner import Learner
from jaxreplay.train.runs import list_runs
from jaxreplay.train.settings import Settings

SETTINGS = Settings(
    "CartPole-v1", num_envs=4, capacity=64, hidden=(), batch_size=4, n_step=1, dueling=False
)


@pytest.fixture(scope="module")
def env():
    return GymnaxAdapter("CartPole-v1")


def make_driver(**changes):
    settings = dataclasses.replace(SETTINGS, **changes)
    return drivers.make_driver(settings, list_runs(settings), Layout(settings.seeds, 1))


def advance_to(driver, state, start, limit):
    """Returns the state at `limit`, and the length of each chunk."""
    lengths = []
    while start < limit:
        state, stop = driver.advance(state, start, limit)
        lengths.append(stop - start)
        start = stop
    assert start == limit
    return state, lengths


@pytest.mark.parametrize("gradient_steps", [1, 100])
@pytest.mark.parametrize("warmup_steps", [0, 9, 40])
@pytest.mark.parametrize(
    ("num_envs", "steps_per_update"), [(4, 4), (8, 2), (2, 6), (6, 4), (1, 99)]
)
def test_static_schedule_matches_a_naive_loop(
    num_envs, steps_per_update, warmup_steps, gradient_steps, env
):
    """Each program is replaced by one that lists the vector steps and updates that it would run."""
    settings = dataclasses.replace(
        SETTINGS,
        num_envs=num_envs,
        steps_per_update=steps_per_update,
        warmup_steps=warmup_steps,
        gradient_steps=gradient_steps,
    )
    driver = drivers.CompiledDriver(Learner(settings, env, Layout(1, 1)), list_runs(settings), env)

    def compile_periods(update_count, length=1, period_count=1):
        def run_periods(events, start):
            for first in range(start, start + length * period_count, length):
                events += [("step", first + i) for i in range(length)]
                first_update = driver.learner.count_updates_before(first)
                events += [("update", first_update + i) for i in range(update_count)]
            return events

        signatures.add((update_count, length, period_count))
        return run_periods

    signatures, expected, update_index = set(), [], 0
    driver.get_scan, driver._uses_dynamic_loops = compile_periods, False
    driver._run_update = lambda events, index: operator.iadd(events, [("update", int(index))])
    for vector_step in range(250):
        expected.append(("step", vector_step))
        for step in range(vector_step * num_envs + 1, (vector_step + 1) * num_envs + 1):
            if step > warmup_steps and (step - warmup_steps) % steps_per_update == 0:
                expected += [("update", update_index + i) for i in range(gradient_steps)]
                update_index += gradient_steps

    actual, _ = advance_to(driver, [], 0, 151)
    actual, _ = advance_to(driver, actual, 151, 250)
    assert actual == expected
    scans = signatures - {(0, 1, 1)}
    is_scannable = steps_per_update in (4, 2, 6) and num_envs != 6
    assert len(scans) == (is_scannable and (num_envs, gradient_steps) != (8, 100))
    for update_count, length, period_count in scans:  # Ctrl-C waits for one scan.
        assert update_count * period_count <= 256 and length * period_count <= 64


@pytest.mark.parametrize(
    "changes", [{"hidden": (4,), "recurrent": 4}, {"env": "Breakout-MinAtar", "hidden": (4,)}]
)
def test_bfloat16_applies_to_the_encoder_and_not_to_the_state(changes):
    driver = make_driver(compute_dtype="bfloat16", **changes)
    state = driver.describe_state()
    assert {x.dtype.name for x in jax.tree.leaves(state.shared.agent)} == {"float32", "int32"}
    obs, net = state.actors.view.obs, driver.learner.net
    args = (state.shared.agent.params, obs, state.actors.carry, state.actors.view.is_first)
    jaxpr = jax.make_jaxpr(net.apply)(*args)
    assert re.search(r"bf16\[[\d,]*\] = (dot_general|conv)", str(jaxpr))
    assert {x.dtype.name for x in jaxpr.out_avals} == {"float32"}


@pytest.mark.slow
def test_scan_matches_the_dynamic_loop():
    driver = make_driver(steps_per_update=8, gradient_steps=2, warmup_steps=10, seeds=2)
    driver._uses_dynamic_loops = True
    expected, _ = advance_to(driver, driver.init(), 0, 80)
    driver._uses_dynamic_loops = False
    actual, lengths = advance_to(driver, driver.init(), 0, 80)
    assert lengths == [3, 64, 13]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-6), actual, expected)


@pytest.mark.slow
def test_host_updates_overlap_the_environment_step(tmp_path, monkeypatch):
    pytest.importorskip("gymnasium")
    events, betas = [], []

    def record_calls(owner, name):
        method = getattr(owner, name)

        def record_call(*args, **options):
            events.append(name)
            betas.extend([options["beta"]] if name == "sample" else [])
            return method(*args, **options)

        monkeypatch.setattr(owner, name, record_call)

    driver = make_driver(
        env="gymnasium:CartPole-v1",
        storage="host",
        steps_per_update=4,
        gradient_steps=5,
        warmup_steps=0,
        decay_steps=16,
    )
    with contextlib.closing(driver), driver.open_state(None, tmp_path, 0, tmp_path) as state:
        record_calls(driver.envs[0], "step")
        for name in ("add", "sample", "update_priorities"):
            record_calls(replay.HostBuffer, name)
        state, _ = advance_to(driver, state, 0, 1)
        assert events[:3] == ["step", "add", "sample"] and events.count("update_priorities") == 5
        events.clear()
        state, _ = advance_to(driver, state, 1, 2)
    write = ["update_priorities"]
    assert events == [*["sample"] * 4, *write, "sample", "step", *write * 4, "add"]
    assert int(state.shared.agent.updates) == 10
    np.testing.assert_allclose(betas, [0.55] * 5 + [0.7] * 5)
