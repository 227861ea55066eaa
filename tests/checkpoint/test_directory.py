"""Paths, overwriting, and the errors for a checkpoint that cannot be written or read."""

import errno
import json
import pathlib
import shutil
import signal
import subprocess
import sys

import pytest

import jaxreplay as replay
from jaxreplay.checkpoint import arrays
from tests.checkpoint.common import FORMAT_1, save_and_load
from tests.histories import assert_identical
from tests.small import make_buffer, make_episode


@pytest.mark.parametrize("name", ["hidden=[64,64]", "a\\b", "*? %41#|", "a.__lock", "\udcff", "~a"])
def test_any_file_name_works_and_no_sibling_is_created(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    state = make_buffer(make_episode([1, 2]))
    replay.save(f"{name}/buffer", make_buffer())
    assert_identical(save_and_load(state, pathlib.Path(name)), state)
    assert [x.name for x in tmp_path.iterdir()] == [name]
    assert [x.name for x in (tmp_path / name / "buffer").iterdir()] == ["jaxreplay_2"]


def test_parent_references_are_resolved_after_symlinks(tmp_path, monkeypatch):
    (tmp_path / "a" / "b").mkdir(parents=True)
    (tmp_path / "link").symlink_to("a/b")
    monkeypatch.chdir(tmp_path / "a" / "b")
    state = make_buffer(make_episode([1, 2]))
    replay.save("../buffer", state)
    for path in ("../buffer", tmp_path / "link/../buffer"):
        assert_identical(replay.load(path), state)


@pytest.mark.parametrize("url", ["made-up://bucket/run", pathlib.Path("file:///run")])
def test_url_is_rejected(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for call in (lambda: replay.save(url, make_buffer()), lambda: replay.load(url)):
        with pytest.raises(ValueError, match="is a URL"):
            call()
    assert not list(tmp_path.iterdir())


def test_overwrite_removes_only_files_that_a_save_wrote(tmp_path):
    path, state = tmp_path / "buffer", make_buffer(make_episode([1, 2]))
    shutil.copytree(FORMAT_1, path / "jaxreplay_1000")
    user_files = ["jaxreplay_2024/results.csv", "model.orbax-checkpoint-tmp/x", "jaxreplay_7"]
    user_files += ["jaxreplay_3.orbax-checkpoint-tmp/default", "jaxreplay_1/notes.txt"]
    for name in user_files:
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_text("user data")
    with pytest.raises(FileExistsError, match="not a jaxreplay checkpoint"):
        replay.save(path, state, overwrite=True)

    def list_files():
        return {x.relative_to(path).as_posix() for x in path.rglob("*")}

    before = list_files()
    shutil.copytree(FORMAT_1, path, dirs_exist_ok=True)
    (path / "jaxreplay_2.orbax-checkpoint-tmp" / "arrays.orbax-checkpoint-tmp").mkdir(parents=True)
    assert replay.size(replay.load(path)) == 4
    assert_identical(save_and_load(state, tmp_path), state)
    assert {name for name in list_files() if not name.startswith("jaxreplay_2025")} == before


def test_save_with_a_missing_chunk_is_discarded(tmp_path, monkeypatch):
    state = make_buffer(make_episode([1, 2]))
    replay.save(tmp_path / "buffer", state)

    def skip_observations(store, named, is_leader, write=arrays._write_local_shards):
        write(store, {name: x for name, x in named.items() if name != "obs_0"}, is_leader)

    monkeypatch.setattr(arrays, "_write_local_shards", skip_observations)
    with pytest.raises(OSError, match="Chunks of obs_0 are missing"):
        replay.save(tmp_path / "buffer", make_buffer(), overwrite=True)
    assert_identical(replay.load(tmp_path / "buffer"), state)


def test_modified_description_is_detected(tmp_path):
    replay.save(tmp_path / "buffer", make_buffer())
    (file,) = tmp_path.glob("buffer/*/description/metadata")
    file.write_text(file.read_text().replace('"step"', '"episode"'))
    with pytest.raises(ValueError, match=r"truncated.*its description"):
        replay.load(tmp_path / "buffer")


def test_existing_path_is_not_overwritten_by_default(tmp_path):
    replay.save(tmp_path / "buffer", make_buffer())
    with pytest.raises(FileExistsError, match="overwrite=True"):
        replay.save(tmp_path / "buffer", make_buffer())
    with pytest.raises(FileExistsError, match="not a jaxreplay checkpoint"):
        replay.save(tmp_path, make_buffer(), overwrite=True)


def test_missing_foreign_newer_and_truncated_checkpoints_raise_distinct_errors(tmp_path):
    with pytest.raises(FileNotFoundError, match="the path is missing"):
        replay.load(tmp_path / "nothing")
    newer, truncated = (
        shutil.copytree(FORMAT_1, tmp_path / name) for name in ("newer", "truncated")
    )
    with pytest.raises(ValueError, match="not a jaxreplay checkpoint"):
        replay.load(tmp_path)
    (description,) = newer.glob("*/description/metadata")
    description.write_text(
        json.dumps(json.loads(description.read_text()) | {"jaxreplay_format": 3})
    )
    with pytest.raises(ValueError, match=r"format 3, which is newer.*Upgrade"):
        replay.load(newer)
    for data in truncated.glob("*/arrays/*/d/*"):
        data.write_bytes(data.read_bytes()[:-9])
    for data in truncated.glob("*/arrays/d/*"):
        data.write_bytes(data.read_bytes()[:-9])
    with pytest.raises(ValueError, match="or truncated: its"):
        replay.load(truncated)


SAVE_WITH_FILE_SIZE_LIMIT = """
import resource, signal, sys
import numpy as np
import jaxreplay as replay

state = replay.init_items(np.zeros(1000, np.uint8), 4000)
state = replay.add(state, np.random.default_rng(0).integers(256, size=(4000, 1000)))
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
replay.save(sys.argv[1], state, overwrite=True)
"""


@pytest.mark.slow_except("killed")
@pytest.mark.parametrize(
    ("handler", "status", "workspace_count"),
    [("SIG_DFL", -signal.SIGXFSZ, 1), ("SIG_IGN", 1, 0)],
    ids=["killed", "disk-full"],
)
def test_failed_or_killed_save_leaves_the_previous_checkpoint_intact(
    tmp_path, handler, status, workspace_count
):
    """Exceeding RLIMIT_FSIZE kills the process or, if SIGXFSZ is ignored, fails a write."""
    state, path = make_buffer(make_episode([1, 2])), tmp_path / "buffer"
    replay.save(path, state)
    command = [sys.executable, "-c", SAVE_WITH_FILE_SIZE_LIMIT, path, handler]
    result = subprocess.run(command, capture_output=True, timeout=120)
    assert result.returncode == status
    assert workspace_count or f"OSError: [Errno {errno.EFBIG}]".encode() in result.stderr
    assert len(list(path.iterdir())) == 1 + workspace_count
    assert_identical(replay.load(path), state)
    assert replay.size(save_and_load(make_buffer(), tmp_path)) == 0
    assert len(list(path.iterdir())) == 1
