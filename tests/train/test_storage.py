"""The command with its buffer in host memory or on disk."""

from pathlib import Path

import jax
import numpy as np
import pytest

import jaxreplay as replay
from tests.train.rollouts import read_metrics

pytestmark = pytest.mark.slow

pytest.importorskip("gymnax")
pytest.importorskip("ale_py")

PONG = (
    "train ALE/Pong-v5 --num-envs 2 --capacity 128 --warmup-steps 48 --batch-size 2 --hidden 8 "
    f"--encoder mlp --num-atoms 1 --eval-max-steps 1 --devices {min(2, jax.device_count())} --out a"
)


def test_an_atari_run_on_disk_resumes_in_host_memory(run_command, monkeypatch):
    existed_at_close = []

    def close(buffer, close=replay.HostBuffer.close):
        existed_at_close.append(Path("a/observations").is_dir())
        close(buffer)

    monkeypatch.setattr(replay.HostBuffer, "close", close)
    run_command(f"{PONG} --steps 64 --storage disk --prefetch 2")
    first = replay.load("a/checkpoints/64/buffer")
    run_command(f"{PONG} --steps 96 --storage host --resume")
    assert existed_at_close == [True, False] and not Path("a/observations").exists()
    rows = [
        (row["updates"], row["steps_stored"], float(row["loss"]) > 0) for row in read_metrics("a")
    ]
    assert rows == [("4", "64", True), ("12", "96", True)]

    last = replay.load("a/checkpoints/96/buffer")
    before, after = (replay.contents(x).obs.reshape(2, -1, 84, 84) for x in (first, last))
    assert before.any(axis=(2, 3)).all() and len(set(replay.priorities(last))) > 1
    np.testing.assert_array_equal(after[:, :32], before)
    assert replay.stats(last).episodes_interrupted == 2  # By the resume alone.
    assert f"bytes       {replay.nbytes(last):,}" in run_command("inspect a")


def test_a_sweep_of_one_value_reaches_a_buffer_in_host_memory(run_command):
    command = (
        "train gymnasium:CartPole-v1 --num-envs 2 --capacity 128 --warmup-steps 32 --batch-size 4 "
        "--hidden 8 --num-atoms 1 --eval-max-steps 1 --steps 64 --devices 1 --storage host"
    )
    run_command(f"{command} --sweep n-step=2 --out swept")
    run_command(f"{command} --n-step 2 --out unswept")
    (swept,), (unswept,) = read_metrics("swept"), read_metrics("unswept")
    np.testing.assert_allclose(
        float(swept["mean_target"]), float(unswept["mean_target"]), rtol=1e-5
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("CartPole-v1 --storage host", "is for gymnasium: and ALE/"),
        ("gymnasium:CartPole-v1 --storage disk --seeds 2", "Remove --seeds"),
        ("gymnasium:CartPole-v1 --prefetch 2", "--storage host or disk only"),
        ("gymnasium:CartPole-v1 --storage-directory b", "--storage disk only"),
    ],
)
def test_invalid_storage_flags_are_rejected(run_expecting_error, flags, message):
    assert message in run_expecting_error(f"train {flags} --out a")
    assert not Path("a").exists()
