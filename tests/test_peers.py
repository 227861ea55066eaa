"""The benchmarks' hand-written peer must do the same job as jaxreplay, or the ratios are unfair."""

import jax
import numpy as np
import pytest

from benchmarks import report
from benchmarks.contenders import list_hand_written_settings
from benchmarks.hand_written import HandWritten
from benchmarks.workloads import ALPHA, BETA, CONTROL, GAMMA, generate_rollout

RING_LENGTH, NUM_ENVS, BATCH_SIZE = 8, 3, 2000
WORKLOAD = CONTROL.replace(
    capacity=RING_LENGTH * NUM_ENVS, num_envs=NUM_ENVS, batch_size=BATCH_SIZE
)
KEY = jax.random.key(0)


def fill_buffer(peer, length):
    """Returns a state, and the `[length, E]` steps added to it. Each action is its step's id."""
    rng, shape = np.random.default_rng(0), (length, NUM_ENVS)
    steps = generate_rollout(WORKLOAD, length).replace(
        action=np.arange(length * NUM_ENVS, dtype=np.int32).reshape(shape),
        terminated=rng.random(shape) < 0.15,
        truncated=rng.random(shape) < 0.15,
    )
    state, add = jax.jit(peer.init)(jax.tree.map(lambda x: x[0, 0], steps)), jax.jit(peer.add)
    # A chunk is scattered, and a single step is written as a slice.
    for start, stop in [(0, 3), *((t, t + 1) for t in range(3, length))]:
        state = add(state, jax.tree.map(lambda x, rows=slice(start, stop): x[rows], steps))
    return state, steps


def list_window_times(steps, step_id, max_length):
    start, env = divmod(step_id, NUM_ENVS)
    times = []
    for time in range(start, min(start + max_length, len(steps.reward))):
        times.append(time)
        if steps.terminated[time, env] or steps.truncated[time, env]:
            break
    return times, env


@pytest.mark.slow_except("True-5")
@pytest.mark.parametrize("length", [5, 13])
@pytest.mark.parametrize("prioritized", [False, True])
def test_rows_are_the_n_step_transitions_of_all_stored_steps(prioritized, length):
    peer = HandWritten(WORKLOAD.replace(prioritized=prioritized))
    state, steps = fill_buffer(peer, length)
    batch, _ = jax.device_get(jax.jit(peer.sample)(state, KEY))
    obs, action, reward, next_obs, discount, weight = batch
    step_ids, rows, counts = np.unique(action, return_index=True, return_counts=True)
    np.testing.assert_array_equal(step_ids, steps.action[-RING_LENGTH:].ravel())
    np.testing.assert_allclose(counts, BATCH_SIZE / len(step_ids), rtol=0.4)
    np.testing.assert_allclose(weight, 1)
    for step_id, row in zip(step_ids, rows, strict=True):
        times, env = list_window_times(steps, step_id, WORKLOAD.n_step)
        expected_return = steps.reward[times, env] @ GAMMA ** np.arange(len(times))
        expected_discount = 0 if steps.terminated[times[-1], env] else GAMMA ** len(times)
        assert reward[row] == pytest.approx(expected_return, abs=1e-5)
        assert discount[row] == pytest.approx(expected_discount)
        np.testing.assert_array_equal(obs[row], steps.obs[times[0], env])
        np.testing.assert_array_equal(next_obs[row], steps.next_obs[times[-1], env])


def test_sequences_are_masked_after_the_episode_end_and_the_newest_step():
    peer = HandWritten(WORKLOAD.replace(prioritized=False, batch_size=100, sequence=4))
    state, steps = fill_buffer(peer, 13)
    (obs, action, _, _, mask, _), _ = jax.device_get(jax.jit(peer.sample)(state, KEY))
    for row, step_id in enumerate(action[:, 0]):
        times, env = list_window_times(steps, step_id, 4)
        np.testing.assert_array_equal(obs[row, mask[row]], steps.obs[times, env])


@pytest.mark.slow
def test_every_setting_samples_by_priority_and_returns_importance_weights():
    peers = [x for device in ("cpu", "gpu") for x in list_hand_written_settings(WORKLOAD, device)]
    state, steps = fill_buffer(peers[0], RING_LENGTH)
    step_ids, priority = steps.action.ravel(), np.linspace(0.5, 9, WORKLOAD.capacity, dtype="f4")
    state = jax.jit(peers[0].update)(state, step_ids, priority)
    # These overwrite the oldest steps, and receive the maximum priority.
    state = jax.jit(peers[0].add)(state, jax.tree.map(lambda x: x[:1], steps))
    mass = np.where(step_ids < NUM_ENVS, 9, priority) ** ALPHA
    for peer in {peer.setting: peer for peer in peers}.values():
        (_, action, *_, weight), _ = jax.device_get(jax.jit(peer.sample)(state, KEY))
        np.testing.assert_allclose(np.bincount(action), BATCH_SIZE * mass / mass.sum(), atol=2)
        np.testing.assert_allclose(weight, (mass[action] / mass.min()) ** -BETA, rtol=1e-5)


def test_the_headline_ratio_is_against_the_fastest_peer_of_each_row():
    rows = [
        {"seconds": {"jaxreplay": 2, "hand-written": 1, "flashbax": 16, "floor": 0.1}},
        {"seconds": {"jaxreplay": 1, "hand-written": 50, "flashbax": 2, "floor": 0.1}},
    ]
    summary = report.summarize_speedups(rows)
    assert (summary["fastest peer"], summary["flashbax"]) == ("1.00x (0.50x)", "4.00x (2.00x)")
