"""Of several overlapping writes to one new path, exactly one succeeds, and its data is kept."""

import concurrent.futures
import errno
import os
import threading

import jax
import numpy as np
import pytest

from jaxreplay import dqn, offline
from jaxreplay._utils import filesystem
from tests.small import make_buffer, make_episode


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_exactly_one_concurrent_save_policy_succeeds(tmp_path, monkeypatch, has_hard_links):
    path, net = tmp_path / "policy.msgpack", dqn.DQN(2, dqn.MLP((8,)))
    shapes = jax.eval_shape(net.init, jax.random.key(0), np.ones((1, 3), np.float32))
    params = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    barrier, write_bytes = threading.Barrier(2, timeout=60), type(path).write_bytes

    def write_after_both_checks(self, data):
        barrier.wait()
        return write_bytes(self, data)

    def reject_link(*args, **kwargs):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(type(path), "write_bytes", write_after_both_checks)
    if not has_hard_links:
        monkeypatch.setattr(os, "link", reject_link)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        saves = {
            notes: pool.submit(dqn.save_policy, path, dqn.Policy(net, params, notes=notes))
            for notes in ("first", "second")
        }
    errors = {notes: save.exception() for notes, save in saves.items()}
    assert errors.pop(dqn.load_policy(path).notes) is None
    (error,) = errors.values()
    assert isinstance(error, FileExistsError) and "overwrite=True" in str(error)
    assert list(tmp_path.iterdir()) == [path]


def test_file_created_during_an_exclusive_write_is_kept(tmp_path):
    path = tmp_path / "video.gif"
    with (
        pytest.raises(FileExistsError),
        filesystem.replace_file_atomically(path, overwrite=False) as temporary_path,
    ):
        temporary_path.write_bytes(b"late")
        path.write_bytes(b"early")
    assert path.read_bytes() == b"early" and list(tmp_path.iterdir()) == [path]


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_overlapping_to_minari_keeps_the_successful_export(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    state, create = (
        make_buffer(make_episode([1, 2], "terminated")),
        minari.create_dataset_from_buffers,
    )
    outcomes = []

    def export_dataset():
        try:
            offline.to_minari(state, "race/data-v0")
            outcomes.append("created")
        except ValueError:
            outcomes.append("rejected")

    def create_after_other_export(*args, **kwargs):
        monkeypatch.setattr(minari, "create_dataset_from_buffers", create)
        export_dataset()
        return create(*args, **kwargs)

    monkeypatch.setattr(minari, "create_dataset_from_buffers", create_after_other_export)
    export_dataset()
    assert sorted(outcomes) == ["created", "rejected"]
    assert minari.load_dataset("race/data-v0").total_steps == 2
