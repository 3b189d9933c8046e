import pytest

from kvrouterd.pools.cgroup import memory_limit_bytes


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        ("0::/\n", {"": "4096\n"}, 4096),
        (
            "0::/system.slice/node.service\n",
            {"system.slice": "8192\n", "system.slice/node.service": "max\n"},
            8192,
        ),
        ("1:cpu:/other\n0::/pod/node\n", {"pod": "8192\n", "pod/node": "4096\n", "other": "1\n"}, 4096),
        ("0::/pod\n", {"pod": "max\n"}, None),
        ("4:memory:/pod\n", {}, None),
    ],
    ids=["container", "parent", "lowest", "unlimited", "cgroup v1"],
)
def test_the_memory_limit_is_the_lowest_above_the_process(tmp_path, membership, limits, expected):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(membership)
    for name, text in limits.items():
        (folder := tmp_path / "sys/fs/cgroup" / name).mkdir(parents=True, exist_ok=True)
        (folder / "memory.max").write_text(text)
    assert memory_limit_bytes(tmp_path) == expected
