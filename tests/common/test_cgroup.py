import os

import pytest

from lorakeet.common.cgroup import Cgroup, Throttling

V2_MOUNT = "30 25 0:26 {root} {fs} rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1_MOUNTS = """\
29 25 0:25 / {fs}/unified rw - cgroup2 cgroup2 rw
30 25 0:26 {root} {fs}/cpuset rw - cgroup cgroup rw,cpuset
31 25 0:27 {root} {fs}/cpu,cpuacct rw master:9 - cgroup cgroup rw,cpu,cpuacct
32 25 0:28 {root} {fs}/memory rw - cgroup cgroup rw,memory"""


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    """Lays out the files of a process on a node of 80 cores."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(80))

    def cgroup(memberships, mounts, files, root="/"):
        (tmp_path / "cgroup").write_text(memberships)
        (tmp_path / "mountinfo").write_text(mounts.format(root=root, fs=tmp_path / "fs"))
        for name, text in files.items():
            (tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "fs" / name).write_text(f"{text}\n")
        return Cgroup(tmp_path)

    return cgroup


def test_v2_takes_the_tightest_of_a_cgroup_and_its_ancestors(cgroup):
    files = {
        "pods/pod/server/cpu.max": "max 100000",
        "pods/pod/server/cpu.stat": "usage_usec 1\nnr_periods 0",
        "pods/pod/server/memory.max": "max",
        "pods/pod/cpu.max": "125000 50000",
        "pods/pod/cpu.stat": "usage_usec 9\nnr_periods 40\nnr_throttled 10\nthrottled_usec 1500000",
        "pods/pod/memory.max": 4096,
        "pods/cpu.max": "1600000 100000",
        "pods/memory.max": 8192,
    }
    found = cgroup("0::/pods/pod/server", V2_MOUNT, files)
    assert (found.cores(), found.throttling(), found.memory_limit_bytes()) == (
        2.5,
        Throttling(40, 10, 1.5),
        4096,
    )


def test_v1_is_read_where_the_mount_begins_at_the_container(cgroup):
    files = {
        "cpu,cpuacct/cpu.cfs_quota_us": 1600000,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
        "cpu,cpuacct/cpu.stat": "nr_periods 7\nnr_throttled 2\nthrottled_time 250000000",
        "memory/memory.limit_in_bytes": 1 << 30,
    }
    memberships = "4:memory:/pods/a:b\n3:cpu,cpuacct:/pods/a:b\n2:cpuset:/pods/a:b\n0::/"
    found = cgroup(memberships, V1_MOUNTS, files, root="/pods/a:b")
    assert (found.cores(), found.throttling(), found.memory_limit_bytes()) == (
        16,
        Throttling(7, 2, 0.25),
        1 << 30,
    )


def test_v1_with_no_limit_leaves_the_affinity_mask(cgroup):
    files = {"cpu,cpuacct/cpu.cfs_quota_us": -1, "memory/memory.limit_in_bytes": 9223372036854771712}
    found = cgroup("4:memory:/\n3:cpu,cpuacct:/", V1_MOUNTS, files)
    assert (found.cores(), found.throttling(), found.memory_limit_bytes()) == (80, Throttling(), None)


def test_a_quota_above_the_affinity_mask_does_not_count(cgroup):
    assert cgroup("0::/", V2_MOUNT, {"cpu.max": "9600000 100000"}).cores() == 80


def test_a_machine_without_cgroups_has_its_cores(tmp_path):
    assert Cgroup(tmp_path).cores() == len(os.sched_getaffinity(0))
