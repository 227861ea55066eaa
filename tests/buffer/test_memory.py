import pytest

from jaxreplay._utils.devices import _get_host_memory_size


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/\n", {"memory.max": "4096\n"}),
        ("0::/job/step\n", {"job/memory.max": "4096\n", "job/step/memory.max": "max\n"}),
        ("5:cpu:/a\n4:memory:/docker/b\n", {"memory/memory.limit_in_bytes": "4096\n"}),
    ],
    ids=["container", "job", "version 1"],
)
def test_memory_size_respects_the_control_group_limit(groups, files, tmp_path):
    assert _get_host_memory_size(tmp_path) > 4096
    named = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{x}": files[x] for x in files}
    for name, text in named.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert _get_host_memory_size(tmp_path) == 4096
