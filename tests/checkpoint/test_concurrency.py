"""Saves and loads that overlap, are interrupted or are killed.

Most tests inject an event before each file-system call of a save in turn. They store one array,
whose value identifies the save, because a buffer's twenty arrays would only make them slower.
"""

import contextlib
import itertools
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jaxreplay as replay
from jaxreplay.checkpoint import atomic, store

DIRECTORY_CALLS = ("mkdir", "rename", "rmdir", "listdir", "scandir")


def save_value(path, value, overwrite=True):
    description = {"jaxreplay_format": 2, "value": value}
    store.write_checkpoint(path, description, {"x": np.array([value])}, overwrite)


def load_value(path, before_read=lambda: None):
    def read_value(description, reader):
        before_read()
        assert reader.read_host_array("x").tolist() == [description["value"]]
        return description["value"]

    return store.read_checkpoint(path, read_value)


def list_names(path):
    return sorted(entry.name for entry in path.iterdir())


@contextlib.contextmanager
def intercept_calls(callback, names=DIRECTORY_CALLS):
    """Runs `callback` before each call of the `os` functions `names`, except for its own calls."""
    is_running = threading.Lock()

    def wrap_function(function):
        def call_function(*args, **kwargs):
            if is_running.acquire(blocking=False):
                try:
                    callback()
                finally:
                    is_running.release()
            return function(*args, **kwargs)

        return call_function

    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            patch.setattr(os, name, wrap_function(getattr(os, name)))
        yield


def inject_at_each_call(tmp_path, prepare, run, inject):
    """Yields a new path for each call that `run(path)` makes, with `inject(path)` before it."""
    for index in itertools.count():
        path, calls = tmp_path / str(index), itertools.count()
        prepare(path)

        def inject_once(path=path, calls=calls, index=index):
            if next(calls) == index:
                inject(path)

        with intercept_calls(inject_once):
            run(path)
        if next(calls) <= index:
            assert index > 0
            return
        yield path


@pytest.mark.slow
def test_save_from_a_signal_handler_supersedes_the_save_that_it_interrupts(tmp_path):
    has_started = []

    def save_nested(path):
        has_started.append(any(path.glob("*/*/description")) or (path / "jaxreplay_2").exists())
        save_value(path, 3)

    for path in inject_at_each_call(
        tmp_path, lambda path: save_value(path, 1), lambda path: save_value(path, 2), save_nested
    ):
        assert load_value(path) in ({3} if has_started[-1] else {2, 3})
        assert len(list_names(path)) == 1
    assert any(has_started)


def test_exactly_one_overlapping_save_succeeds_without_overwrite(tmp_path):
    succeeded = []

    def try_save(path, value):
        with contextlib.suppress(FileExistsError):
            save_value(path, value, overwrite=False)
            succeeded.append(value)

    for path in inject_at_each_call(
        tmp_path, lambda _: succeeded.clear(), lambda x: try_save(x, 1), lambda x: try_save(x, 2)
    ):
        assert succeeded == [load_value(path)]
        assert list_names(path) == ["jaxreplay_1"]


@pytest.mark.slow
def test_keyboard_interrupt_leaves_the_old_or_the_new_checkpoint(tmp_path):
    def save_until_interrupted(path):
        with contextlib.suppress(KeyboardInterrupt):
            save_value(path, 2)

    def raise_interrupt(_):
        raise KeyboardInterrupt

    values = []
    for path in inject_at_each_call(
        tmp_path, lambda path: save_value(path, 1), save_until_interrupted, raise_interrupt
    ):
        values.append(load_value(path))
        save_value(path, 3)
        assert load_value(path) == 3 and len(list_names(path)) == 1
    assert values == sorted(values) and set(values) == {1, 2}


@pytest.mark.parametrize(
    "user_files",
    [
        pytest.param([], id="clean"),
        pytest.param(["jaxreplay_1/notes.txt"], id="user-file", marks=pytest.mark.slow),
    ],
)
def test_kill_leaves_the_old_or_the_new_checkpoint_and_the_next_save_cleans_up(
    tmp_path, user_files
):
    """A copy of the directory is what a kill would leave, since the copy's locks are not held."""
    path, copies = tmp_path / "buffer", []
    save_value(path, 1)
    for name in user_files:
        (path / name).touch()
    with intercept_calls(
        lambda: copies.append(shutil.copytree(path, tmp_path / str(len(copies)))),
        ("mkdir", "rename", "rmdir"),
    ):
        save_value(path, 2)
    values = [load_value(copy) for copy in copies]
    assert values == sorted(values) and set(values) == {1, 2}
    for copy in copies:
        save_value(copy, 3)
        assert load_value(copy) == 3 and len(list_names(copy)) == 1 + len(user_files)
        assert list(copy.glob("jaxreplay_1/*")) == [copy / name for name in user_files]


def test_load_succeeds_when_a_save_completes_at_any_point(tmp_path):
    for index in itertools.count():
        save_value(tmp_path, 1)
        calls = itertools.count()

        def save_once(calls=calls, index=index):
            if next(calls) == index:
                save_value(tmp_path, 2)

        with intercept_calls(save_once, ("scandir", "listdir", "stat", "lstat")):
            assert load_value(tmp_path) in (1, 2)
        if next(calls) <= index:
            break
    assert index > 3


def test_load_is_not_starved_by_faster_saves(tmp_path):
    values = iter([2, 3])
    save_value(tmp_path, 1)
    assert load_value(tmp_path, before_read=lambda: save_value(tmp_path, next(values))) == 2
    assert load_value(tmp_path) == 3
    save_value(tmp_path, 4)
    assert list_names(tmp_path) == ["jaxreplay_4"]


def test_undisturbed_load_writes_nothing(tmp_path):
    save_value(tmp_path, 1)
    with intercept_calls(lambda: pytest.fail("load created a directory"), ("mkdir",)):
        assert load_value(tmp_path) == 1


def test_new_generation_and_its_ancestors_are_flushed_before_the_old_one_is_removed(
    tmp_path, monkeypatch
):
    path, synced = tmp_path / "run" / "buffer", set()
    save_value(path, 1)

    def record_sync(descriptor):
        if list(path.glob("jaxreplay_[12]/arrays/manifest.ocdbt"))[1:]:
            synced.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", record_sync)
    save_value(path, 2)
    assert synced >= {directory.stat().st_ino for directory in (path, path.parent, tmp_path)}


def test_atomic_directory_write_rejects_a_second_writer_and_removes_stale_workspaces(tmp_path):
    target, writers = tmp_path / "learner", atomic.WriterGroup([])
    (tmp_path / "jaxreplay_0a1b2c3d.unfinished" / "d").mkdir(parents=True)
    with atomic.write_directory_atomically(target, writers) as temporary_directory:
        (temporary_directory / "data").touch()
        with pytest.raises(BlockingIOError), atomic.write_directory_atomically(target, writers):
            pass
        assert not target.exists()
    assert sorted(tmp_path.rglob("*")) == [target, target / "data"]


def test_threads_save_and_load_buffers_concurrently(tmp_path):
    states = [replay.add(replay.init_items(0, 2), np.array([value, value])) for value in range(2)]
    replay.save(tmp_path, states[0], overwrite=True)

    def save_and_load(state):
        for _ in range(3):
            replay.save(tmp_path, state, overwrite=True)
            assert replay.contents(replay.load(tmp_path)).tolist() in ([0, 0], [1, 1])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(save_and_load, states))


SAVE_FOREVER = """
import sys
import numpy as np
from jaxreplay.checkpoint import store

value = int(sys.argv[2])
while True:
    description = {"jaxreplay_format": 2, "value": value}
    store.write_checkpoint(sys.argv[1], description, {"x": np.array([value])}, True)
"""


@pytest.mark.slow
def test_processes_save_concurrently_and_are_killed(tmp_path):
    save_value(tmp_path, 0)
    with contextlib.ExitStack() as stack:
        processes, values, deadline = [], [], time.monotonic() + 120
        for value in "12":
            command = [sys.executable, "-c", SAVE_FOREVER, tmp_path, value]
            processes.append(stack.enter_context(subprocess.Popen(command)))
            stack.callback(processes[-1].kill)
        while min(values.count(1), values.count(2)) < 50:
            values.append(load_value(tmp_path))
            assert [x.poll() for x in processes] == [None, None] and time.monotonic() < deadline
    assert load_value(tmp_path) in (1, 2)
    save_value(tmp_path, 3)
    assert load_value(tmp_path) == 3 and len(list_names(tmp_path)) == 1


SAVE_FROM_TWO_PROCESSES = """
import sys
import jax
import numpy as np
from jaxreplay.checkpoint import store

path, address, process_id = sys.argv[1], sys.argv[2], int(sys.argv[3])
jax.distributed.initialize(
    address, 2, process_id, cluster_detection_method="deactivate", coordinator_bind_address=address
)
sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))

def save_rows(path, value):
    x = jax.make_array_from_process_local_data(sharding, np.int32([value + process_id]))
    store.write_checkpoint(path, {"jaxreplay_format": 2}, {"x": x}, True)

save_rows(path + "/shared", 10)
save_rows(path + "/shared", 20)
try:
    save_rows(path + ("/shared", "/other")[process_id], 30)
except OSError as error:
    print(error)
"""


@pytest.mark.slow
def test_distributed_save_commits_only_if_every_process_wrote_its_shard(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    with contextlib.ExitStack() as stack:
        processes = []
        for process_id in "01":
            command = [sys.executable, "-c", SAVE_FROM_TWO_PROCESSES, tmp_path, address, process_id]
            process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        leader_output, other_output = (x.communicate(timeout=300)[0] for x in processes)
    assert "failed in process 1" in leader_output and "shared file system" in other_output
    assert list_names(tmp_path) == ["shared"] and list_names(tmp_path / "shared") == ["jaxreplay_2"]
    rows = store.read_checkpoint(tmp_path / "shared", lambda _, reader: reader.read_host_array("x"))
    assert rows.tolist() == [20, 21]
