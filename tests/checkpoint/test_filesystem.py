import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxreplay._utils import filesystem
from jaxreplay._utils.filesystem import DirectoryLockedError, lock_directory


def test_lock_is_exclusive_and_removes_only_the_empty_directories_it_created(tmp_path):
    directory = tmp_path / "a" / "b" / "c"
    with lock_directory(directory, ".lock"):
        for _ in range(2):  # A rejected attempt must not remove the holder's lock file.
            with pytest.raises(DirectoryLockedError), lock_directory(directory, ".lock"):
                pass
        (tmp_path / "a" / "notes").write_text("user data")
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "a", tmp_path / "a" / "notes"]
    directory.mkdir(parents=True)
    with lock_directory(directory, ".lock"):
        pass
    assert list(directory.iterdir()) == []


@pytest.mark.parametrize("name", ["file", "file/child"])
def test_locking_a_file_raises(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError), lock_directory(tmp_path / name, ".lock"):
        pass


def test_contending_threads_never_hold_the_lock_together(tmp_path):
    directory = tmp_path / "a" / "b"

    def count_acquisitions(_):
        count = 0
        for _ in range(100):
            try:
                with lock_directory(directory, ".lock"):
                    (directory / "holder").touch(exist_ok=False)
                    (directory / "holder").unlink()
                    count += 1
            except DirectoryLockedError:
                pass
        return count

    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(count_acquisitions, range(3))) > 0


def test_failed_replacement_keeps_the_file(tmp_path):
    path = tmp_path / "file"
    filesystem.write_file_atomically(path, b"old")
    with pytest.raises(KeyboardInterrupt), filesystem.replace_file_atomically(path) as temporary:
        temporary.write_bytes(b"new")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_write_flushes_the_file_and_every_new_ancestor(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor)))
    path = tmp_path / "a" / "b" / "file"
    filesystem.write_file_atomically(path, b"data")
    assert stat.S_ISREG(synced[0].st_mode)
    assert {x.stat().st_ino for x in (path, *path.parents[:3])} <= {x.st_ino for x in synced}
