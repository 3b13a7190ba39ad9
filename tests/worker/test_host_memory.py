import sys

import psutil
import pytest

from evictd_core.footprint import HostMemory
from evictd_worker.host_memory import HostMemoryReader, read_host_memory

MiB = 2**20
MACHINE = HostMemory(total=8192 * MiB, free=6144 * MiB)
V1_UNLIMITED = 2**63 - 4096
V1_MOUNT = "40 36 0:36 {} /sys/fs/cgroup/memory rw,relatime shared:9 - cgroup cgroup rw,memory\n"
V2_MOUNT = "46 36 0:42 / {} rw,relatime - cgroup2 cgroup2 rw\n"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def machine(root, cgroup=None, mounts=None):
    write(root, {"proc/meminfo": "MemTotal:  8388608 kB\nMemFree:  1024 kB\nMemAvailable:  6291456 kB\n"})
    if cgroup:
        write(root, {"proc/self/cgroup": cgroup, "proc/self/mountinfo": mounts})


def v2(folder, limit, used, cache=0, high="max"):
    half = cache * MiB // 2
    stat = f"anon 1\nfile {(cache + 7) * MiB}\ninactive_file {half}\nactive_file {half}\n"
    limits = {"memory.max": limit, "memory.high": high}
    write(folder, {name: "max\n" if size == "max" else f"{size * MiB}\n" for name, size in limits.items()})
    write(folder, {"memory.current": f"{used * MiB}\n", "memory.stat": stat})


def v1(folder, limit, used, cache=0, inherited=V1_UNLIMITED):
    stat = (
        f"cache 1\ninactive_file 1\nhierarchical_memory_limit {min(limit, inherited)}\n"
        f"total_inactive_file {cache * MiB}\ntotal_active_file 0\n"
    )
    files = {"memory.limit_in_bytes": f"{limit}\n", "memory.usage_in_bytes": f"{used * MiB}\n"}
    write(folder, files | {"memory.stat": stat})


def in_mib(root):
    memory = HostMemoryReader(root).read()
    return memory.total // MiB, memory.free // MiB


def test_a_limit_is_named_by_its_machine_and_its_cgroup(tmp_path):
    def limit_id(cgroup, boot_id="one"):
        machine(tmp_path, f"0::/{cgroup}\n", V2_MOUNT.format("/sys/fs/cgroup"))
        write(tmp_path, {"proc/sys/kernel/random/boot_id": f"{boot_id}\n"})
        return HostMemoryReader(tmp_path).limit_id()

    limits = {
        "free1": "max",
        "free2": "max",
        "pod1": 1024,
        "pod2": 1024,
        "pod1/a": "max",
        "pod1/b": 1024,
        "pod1/c": 512,
    }
    for cgroup, limit in limits.items():
        v2(tmp_path / "sys/fs/cgroup" / cgroup, limit, used=1)
    assert limit_id("free1") == limit_id("free2") != limit_id("free1", boot_id="another")
    assert limit_id("pod1/a") == limit_id("pod1/b") == limit_id("pod1")
    assert len({limit_id(cgroup) for cgroup in ("free1", "pod1", "pod2", "pod1/c")}) == 4


def test_without_cgroups_it_is_the_machine(tmp_path):
    machine(tmp_path)
    assert HostMemoryReader(tmp_path).read() == MACHINE


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({"limit": 1024, "used": 900, "cache": 300}, (1024, 424)),
        ({"limit": "max", "used": 900}, (8192, 6144)),
        ({"limit": 99999, "used": 900}, (8192, 6144)),
        ({"limit": 8000, "used": 100}, (8000, 6144)),
        ({"limit": 1024, "high": 512, "used": 600}, (512, 0)),
    ],
    ids=["file cache is free", "no limit", "limit past the machine", "machine is fuller", "throttled"],
)
def test_a_v2_container(tmp_path, own, expected):
    machine(tmp_path, "0::/\n", V2_MOUNT.format("/sys/fs/cgroup"))
    v2(tmp_path / "sys/fs/cgroup", **own)
    assert in_mib(tmp_path) == expected


def test_nested_limits_give_the_smallest_total_and_the_least_free(tmp_path):
    machine(tmp_path, "0::/pod/trainer\n", V2_MOUNT.format(r"/my\040cgroups"))
    v2(tmp_path / "my cgroups/pod", limit=2048, used=2000)
    v2(tmp_path / "my cgroups/pod/trainer", limit=1024, used=100)
    assert in_mib(tmp_path) == (1024, 48)


def test_a_resized_container_is_noticed(tmp_path):
    machine(tmp_path, "0::/\n", V2_MOUNT.format("/sys/fs/cgroup"))
    v2(tmp_path / "sys/fs/cgroup", limit="max", used=100)
    reader = HostMemoryReader(tmp_path)
    assert reader.read() == MACHINE
    v2(tmp_path / "sys/fs/cgroup", limit=512, used=200)
    assert reader.read() == HostMemory(total=512 * MiB, free=312 * MiB)


def test_v1_beside_an_empty_v2_hierarchy(tmp_path):
    mounts = V2_MOUNT.format("/sys/fs/cgroup/unified") + V1_MOUNT.format("/")
    machine(tmp_path, "4:memory:/jobs/a\n2:cpu,cpuacct:/\n0::/\n", mounts)
    v1(tmp_path / "sys/fs/cgroup/memory", V1_UNLIMITED, used=3000)
    v1(tmp_path / "sys/fs/cgroup/memory/jobs", 1024 * MiB, used=800, cache=100)
    v1(tmp_path / "sys/fs/cgroup/memory/jobs/a", V1_UNLIMITED, used=10)
    assert in_mib(tmp_path) == (1024, 324)


@pytest.mark.parametrize(("own", "inherited"), [(512 * MiB, V1_UNLIMITED), (V1_UNLIMITED, 512 * MiB)])
def test_a_v1_container_that_sees_only_its_own_cgroup(tmp_path, own, inherited):
    machine(tmp_path, "4:memory:/docker/abc\n", V1_MOUNT.format("/docker/abc"))
    v1(tmp_path / "sys/fs/cgroup/memory", own, used=112, inherited=inherited)
    assert in_mib(tmp_path) == (512, 400)


def test_a_kernel_that_does_not_say_what_is_available_gives_none(tmp_path):
    write(tmp_path, {"proc/meminfo": "MemTotal:  8388608 kB\n"})
    assert HostMemoryReader(tmp_path).read() is None


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's files")
def test_this_machine():
    memory = read_host_memory()
    assert 0 < memory.free < memory.total <= psutil.virtual_memory().total
