"""How many threads share a copy."""

import math

import pytest

from kvrouterd_client._copy import threads

MIB = 1 << 20


@pytest.mark.parametrize(
    ("cores", "quota", "size_mib", "alone", "beside_node"),
    [
        (1, math.inf, 64, 1, 1),
        (2, math.inf, 64, 2, 1),
        (4, math.inf, 64, 4, 3),
        (64, math.inf, 64, 8, 8),
        (64, math.inf, 13, 3, 3),
        (64, math.inf, 7, 1, 1),
        (64, 2.5, 64, 2, 1),
        (64, 0.5, 64, 1, 1),
    ],
)
def test_copies_stay_within_affinity_and_quota(monkeypatch, cores, quota, size_mib, alone, beside_node):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores))
    monkeypatch.setattr(threads, "quota_cores", lambda: quota)
    assert [threads.threads_for(size_mib * MIB, is_busy) for is_busy in (False, True)] == [alone, beside_node]


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        (None, {}, math.inf),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/a/b:c", {"a/cpu.max": "150000 50000", "a/b:c/cpu.max": "800000 100000"}, 3),
        ("0::/not/mounted", {"cpu.max": "400000 100000"}, 4),
        (
            "3:cpu,cpuacct:/pod\n2:cpuset:/",
            {"cpu/cpu.cfs_quota_us": "200", "cpu/cpu.cfs_period_us": "100"},
            2,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_the_quota_is_the_lowest_of_the_cgroup_and_its_parents(tmp_path, groups, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert threads.quota_cores(tmp_path) == cores
