"""Memory limits are found in made-up copies of /proc and /sys/fs/cgroup."""

import pytest

from fastfagcn import host_memory

NO_LIMIT_V1 = "9223372036854771712"
V2, V1 = "cgroup2 cgroup2 rw,nsdelegate", "cgroup cgroup rw,cpu,memory"


@pytest.fixture
def memory_with(tmp_path, monkeypatch):
    def find(groups, mounts, files):
        lines = [
            rf"30 20 0:5 {root} {tmp_path}/c\040g/{folder} rw shared:4 - {kind}"
            for root, folder, kind in mounts
        ]
        (tmp_path / "mountinfo").write_text("\n".join(["20 1 8:1 / / rw - ext4  rw", *lines]))
        (tmp_path / "cgroup").write_text(groups)
        for name, text in files.items():
            (tmp_path / "c g" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "c g" / name).write_text(f"{text}\n")
        monkeypatch.setattr(host_memory, "_PROCESS", tmp_path)
        return host_memory.machine_memory()

    return find


LIMITED = {
    "a container": ("0::/", [("/", "", V2)], {"memory.max": 1000}),
    "a systemd unit": (
        "0::/a.slice/b:c.service",
        [("/", "", V2)],
        {"a.slice/b:c.service/memory.max": 1000, "a.slice/memory.max": 2000, "other/memory.max": 5},
    ),
    "a step of a Slurm job": (
        "0::/job/step/task",
        [("/", "", V2)],
        {"job/memory.max": 1000, "job/step/memory.max": "max", "job/step/task/memory.max": 3000},
    ),
    "version 1 beside version 2": (
        "5:pids:/other\n4:cpu,memory:/job/step\n0::/",
        [("/", "pids", "cgroup cgroup rw,pids"), ("/", "v1", V1), ("/", "v2", V2)],
        {
            "v1/job/memory.limit_in_bytes": 1000,
            "v1/job/step/memory.limit_in_bytes": NO_LIMIT_V1,
            "v1/other/memory.limit_in_bytes": 5,
        },
    ),
    "a mount of a part of the tree": (
        "4:memory:/docker/abc/job",
        [("/docker/abc", "", V1)],
        {"job/memory.limit_in_bytes": 1000},
    ),
    "a hidden ancestor": (
        "4:memory:/",
        [("/pod/abc", "", V1)],
        {"memory.limit_in_bytes": NO_LIMIT_V1, "memory.stat": "cache 5\nhierarchical_memory_limit 1000"},
    ),
}


@pytest.mark.parametrize("name", LIMITED)
def test_the_least_limit_above_the_process_counts(memory_with, name, monkeypatch):
    assert memory_with(*LIMITED[name]) == 1000
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert host_memory.host_memory() == 250


def test_without_a_limit_the_machines_memory_counts(memory_with, tmp_path, monkeypatch):
    unlimited = memory_with("0::/job", [("/", "", V2)], {"job/memory.max": "max"})
    monkeypatch.setattr(host_memory, "_PROCESS", tmp_path / "no such folder")
    assert host_memory.machine_memory() == unlimited > 1 << 28
