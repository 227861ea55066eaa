"""Observations on disk: the directory, a full disk, kills, and checkpoints that fail."""

import errno
import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pytest
import tensorstore

import jaxreplay as replay
from jaxreplay.host import disk, storage
from tests.histories import assert_identical
from tests.host.counting import assert_rows_consistent, make_buffer, make_step

ROOT = Path(__file__).parent.parent.parent


def test_a_directory_in_use_is_rejected_and_other_files_are_unchanged(tmp_path):
    (tmp_path / "obs_0").write_text("user data")
    with make_buffer(3, directory=tmp_path) as buffer:
        with pytest.raises(BlockingIOError, match="in use by another HostBuffer"):
            make_buffer(directory=tmp_path)
        assert_rows_consistent(buffer.sample(8))
    make_buffer(directory=tmp_path)  # Garbage collection releases the lock.
    make_buffer(directory=tmp_path / "new" / "directory").close()
    with pytest.raises(NotADirectoryError, match="is a file"):
        make_buffer(directory=tmp_path / "obs_0")
    assert {x.name: x.read_text() for x in tmp_path.iterdir()} == {"obs_0": "user data"}


@pytest.mark.parametrize("is_predicted", [True, False])
def test_a_full_disk_is_reported_by_the_constructor(tmp_path, monkeypatch, is_predicted):
    def raise_no_space(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if is_predicted:
        usage = disk.shutil.disk_usage(tmp_path)._replace(free=1000)
        monkeypatch.setattr(disk.shutil, "disk_usage", lambda path: usage)
    else:
        monkeypatch.setattr(os, "posix_fallocate", raise_no_space, raising=False)
    with pytest.raises(OSError, match=r"No space left.*need 32.* Free disk space") as failure:
        make_buffer(directory=tmp_path / "frames")
    assert failure.value.errno == errno.ENOSPC and not any(tmp_path.iterdir())


@pytest.mark.slow
def test_a_kill_in_a_save_leaves_the_last_checkpoint_and_unlocks_the_directory(tmp_path):
    script = """if True:
        import os, signal, sys
        from tests.host.counting import make_buffer
        buffer = make_buffer(directory=sys.argv[1])
        buffer.load(sys.argv[1] + "/saved")
        buffer._engine._storage.rings[0][:] = -1  # As if later steps had overwritten every slot.
        def kill_before_rename(event, args):
            if event == "os.rename" and "saved" in str(args[1]):
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(kill_before_rename)
        buffer.save(sys.argv[1] + "/saved", overwrite=True)
    """
    with make_buffer(5, directory=tmp_path) as buffer:
        buffer.save(tmp_path / "saved")
        saved = buffer.state
    killed = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT)
    assert killed.returncode == -signal.SIGKILL
    with make_buffer(directory=tmp_path) as buffer:
        buffer.load(tmp_path / "saved")
        assert_identical(buffer.state, saved)


def test_a_load_that_fails_late_changes_nothing(tmp_path, monkeypatch):
    def raise_io_error(*args):  # The observations have been copied by then.
        raise OSError("Input/output error")

    make_buffer().save(tmp_path / "empty")
    buffer = make_buffer(5, directory=tmp_path)
    before = buffer.state
    monkeypatch.setattr(storage, "restore_newest_observations", raise_io_error)
    with pytest.raises(OSError, match="Input/output"):
        buffer.load(tmp_path / "empty")
    assert_identical(buffer.state, before)


def test_a_checkpoint_of_the_first_format_loads_onto_disk(tmp_path):
    path = ROOT / "tests" / "data" / "format_1"
    state = replay.load(path)
    with replay.HostBuffer.from_state(replay.clear(state), directory=tmp_path) as buffer:
        buffer.load(path)
        assert_identical(buffer.state, state)


@pytest.mark.slow
def test_neither_a_save_nor_a_load_holds_the_observations_in_memory(tmp_path, monkeypatch):
    frame, existing = np.zeros(2**16, np.uint8), {id(x): x for x in jax.live_arrays()}
    example = make_step(0, 0).replace(obs=frame, next_obs=frame)
    buffer = replay.HostBuffer(example, 1024, directory=tmp_path)  # 128 MiB of frames.
    array_sizes = []

    def record_and_open(*args, open_store=tensorstore.open, **options):
        array_sizes.extend(x.nbytes for x in jax.live_arrays() if id(x) not in existing)
        return open_store(*args, **options)

    monkeypatch.setattr(tensorstore, "open", record_and_open)
    tracemalloc.start()
    try:
        buffer.save(tmp_path / "saved")
        buffer.load(tmp_path / "saved")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**26 and max(array_sizes) <= frame.nbytes


def test_hindsight_and_plain_items_are_rejected_on_disk(tmp_path):
    with pytest.raises(ValueError, match="stored on disk"):
        make_buffer(directory=tmp_path).sample_hindsight(8, replay.Goals(abs, max, abs))
    with pytest.raises(TypeError, match="plain items"):
        replay.HostBuffer.from_state(replay.init_items(0, 1), directory=tmp_path)
