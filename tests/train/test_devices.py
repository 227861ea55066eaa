"""Training over several devices and processes."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxreplay as replay
from tests.train.rollouts import SMALL_RUN_FLAGS, read_metrics

pytest.importorskip("gymnax")
from jaxreplay.train import checkpoints

pytestmark = pytest.mark.slow

needs_devices = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs 4 devices")
COMMAND = f"train CartPole-v1 {SMALL_RUN_FLAGS} --checkpoint-every 512"


@needs_devices
def test_environments_must_divide_among_the_devices(run_expecting_error):
    assert "--num-envs 6 does not divide among 4 devices" in run_expecting_error(
        f"{COMMAND} --num-envs 6"
    )


@needs_devices
def test_a_run_moves_from_four_devices_to_two_with_its_experience(run_command):
    run_command(f"{COMMAND} --capacity 2048 --steps 512 --out a")
    before = replay.contents(replay.load("a/checkpoints/512/buffer"))
    run_command("train CartPole-v1 --resume --steps 1024 --devices 2 --out a")
    buffer = replay.load("a/checkpoints/1024/buffer")
    obs = np.reshape(replay.contents(buffer).obs, (4, 256, 4))
    np.testing.assert_array_equal(obs[:, :128], np.reshape(before.obs, (4, 128, 4)))
    assert len(np.unique(obs[:, 0], axis=0)) == 4
    assert replay.stats(buffer).episodes_interrupted == 0
    assert read_metrics("a")[-1]["updates"] == str((1024 - 64) // 16)


@pytest.fixture
def launch_processes(tmp_path):
    """Starts a command as two processes on loopback, each with one CPU device."""
    started = []

    def launch_processes(command):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
        argv = f"-m jaxreplay {command} --coordinator 127.0.0.1:{port} --num-processes 2".split()
        for process_id in "01":
            command = [sys.executable, *argv, "--process-id", process_id]
            started.append(subprocess.Popen(command, env=env, cwd=tmp_path))
        return started[-2:]

    yield launch_processes
    for process in started:
        process.kill()
        process.wait()


@needs_devices
def test_two_processes_lose_nothing_saved_when_one_is_killed(launch_processes, run_command):
    root, command = Path("a/checkpoints"), f"{COMMAND} --steps 1024 --steps-per-update 32"
    first, second = launch_processes(f"{command} --out a")
    deadline = time.monotonic() + 300
    while not checkpoints.find_latest_step(root):
        assert first.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)
    for process in (second, first):  # The survivor would wait for a heartbeat, and then abort.
        process.kill()
        process.wait()
    saved = checkpoints.find_latest_step(root)
    kept = [row for row in read_metrics("a") if row["updates"] and int(row["step"]) <= saved]
    assert 0 < saved < 1024

    assert [process.wait(300) for process in launch_processes(f"{command} --out a --resume")] == [
        0,
        0,
    ]
    run_command(f"{command} --out unbroken --devices 2")
    assert read_metrics("a")[: len(kept)] == kept
    assert read_metrics("a") == read_metrics("unbroken")
    resumed, unbroken = (replay.load(f"{out}/checkpoints/1024/buffer") for out in ("a", "unbroken"))
    jax.tree.map(np.testing.assert_array_equal, replay.contents(resumed), replay.contents(unbroken))
