"""Which limit rules. The cgroups and gVisor's /proc are folders that imitate them."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from guardtrain.cli.doctor import command as doctor
from guardtrain.common.sizes import GIB, MIB
from guardtrain.sensing import process
from tests.sensing.fake_cgroup import mount, write_v1, write_v2
from tests.sensing.test_host import read


@pytest.fixture
def v2(tmp_path, monkeypatch):
    """Gives the job's group, which is below the root."""
    mount(tmp_path, monkeypatch, "0::/job_7\n", [("/", tmp_path / "v2", "cgroup2 cgroup2 rw")])
    monkeypatch.setattr("guardtrain.sensing.limits._machine_room", lambda used: 500 * GIB)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=512 * GIB))
    return tmp_path / "v2/job_7"


@pytest.fixture
def v1(tmp_path, monkeypatch):
    mount(tmp_path, monkeypatch, "4:memory:/a\n", [("/a", tmp_path / "v1", "cgroup cgroup rw,memory")])
    return tmp_path / "v1"


def room(sensor):
    return sensor.limit - sensor.used


def test_the_tightest_v2_limit_may_be_an_ancestors_and_its_page_cache_is_room(tmp_path, monkeypatch):
    top = tmp_path / "cgroup fs"
    mount(tmp_path, monkeypatch, "0::/pod/job\n", [("/", top, "cgroup2 cgroup2 rw")])
    write_v2(top / "pod/job", "max", GIB)
    write_v2(top / "pod", 4 * GIB, 3 * GIB + 512 * MIB, cache=512 * MIB)
    sensor = read()
    assert (sensor.limit - sensor.used, sensor.scope.name, sensor.scope.capacity) == (GIB, "container", 4 * GIB)


def test_v1_is_read_where_v2_has_no_memory_controller(tmp_path, monkeypatch):
    mounts = [
        ("/", tmp_path / "unified", "cgroup2 cgroup2 rw"),
        ("/docker/a", tmp_path / "v1", "cgroup cgroup rw,memory"),
    ]
    mount(tmp_path, monkeypatch, "4:memory:/docker/a/job\n0::/\n", mounts)
    write_v1(tmp_path / "v1/job", 9223372036854771712, GIB)
    write_v1(tmp_path / "v1", 2 * GIB, GIB + 5, cache=5)
    sensor = read()
    assert sensor.limit - sensor.used == GIB


@pytest.mark.parametrize(
    "names", [{"SLURM_MEM_PER_NODE": "8192"}, {"SLURM_MEM_PER_CPU": "2048", "SLURM_CPUS_ON_NODE": "4"}]
)
def test_slurms_limit_is_shared_by_the_nodes_ranks(names, tmp_path, monkeypatch):
    mount(tmp_path, monkeypatch, "", [])
    for name, value in names.items():
        monkeypatch.setenv(name, value)
    sensor = read(local_ranks=2)
    assert sensor.scope.name == "Slurm"
    assert sensor.limit == 8 * GIB - sensor.used


def test_without_other_limits_the_machine_is_the_limit(tmp_path, monkeypatch):
    mount(tmp_path, monkeypatch, "garbage", [])
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")
    sensor = read()
    assert sensor.scope.name == "machine"
    assert sensor.used < sensor.limit <= sensor.scope.capacity


@pytest.mark.parametrize("limit", [64, 66, 96])
def test_a_cgroup_that_enforces_slurms_limit_rules_alone(v2, limit, monkeypatch):
    write_v2(v2, limit * GIB, 17 * GIB)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "65536")
    assert room(read(local_ranks=800)) == (limit - 17) * GIB
    assert "not used, since a cgroup enforces it" in dict(doctor._limits())["Slurm"]


def under_slurmstepd(tmp_path, monkeypatch, scope, job):
    """Gives the folder of slurmstepd's scope, for a job that was given 8 GiB."""
    membership = f"0::/system.slice/{scope}/{job}/step_0/user/task_0\n"
    mount(tmp_path, monkeypatch, membership, [("/", tmp_path / "v2", "cgroup2 cgroup2 rw")])
    monkeypatch.setattr("guardtrain.sensing.limits._machine_room", lambda used: 500 * GIB)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=512 * GIB))
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "8192")
    return tmp_path / "v2/system.slice" / scope


@pytest.mark.parametrize("scope", ["slurmstepd.scope", "node1_slurmstepd.scope"])
@pytest.mark.parametrize("job", ["job_123", "sEKNKTV3WPV500"])
@pytest.mark.parametrize("limited", ["", "step_0/user"])
def test_the_jobs_own_cgroup_rules_alone_however_slurm_names_it(scope, job, limited, tmp_path, monkeypatch):
    write_v2(under_slurmstepd(tmp_path, monkeypatch, scope, job) / job / limited, 12 * GIB, GIB)
    sensor = read()
    assert (sensor.scope.name, room(sensor), sensor.other_bound) == ("container", 11 * GIB, None)


def test_the_scope_of_all_jobs_is_not_the_jobs_own(tmp_path, monkeypatch):
    write_v2(under_slurmstepd(tmp_path, monkeypatch, "slurmstepd.scope", "sEKNKTV3WPV500"), 12 * GIB, GIB)
    sensor = read()
    assert (sensor.scope.name, sensor.scope.is_enforced) == ("Slurm", False)
    assert sensor.other_bound.limit - sensor.used == 11 * GIB


def test_an_unenforced_limit_that_is_passed_gives_way_to_the_next(v2, monkeypatch):
    write_v2(v2.parent, 12 * GIB, GIB)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1")
    sensor = read()
    assert (sensor.scope.name, room(sensor)) == ("container", 11 * GIB)
    assert (sensor.other_bound.scope.name, sensor.other_bound.limit) == ("Slurm", MIB)


def test_the_far_wider_cgroup_of_a_node_leaves_slurms_limit_in_force(v2, monkeypatch):
    write_v2(v2.parent, 500 * GIB, 17 * GIB)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "65536")
    assert read().scope.name == "Slurm"


@pytest.mark.parametrize("most", ["max", 2 * GIB])
def test_memory_high_is_a_limit(v2, most):
    write_v2(v2.parent, most, 300 * MIB)
    (v2.parent / "memory.high").write_text(f"{GIB}\n")
    assert room(read()) == GIB - 300 * MIB
    marked = [value for name, value in doctor._limits() if name == "container"]
    assert len(marked) == 1 + (most != "max") and marked[-1].endswith("memory.high (the tightest)")


def test_active_file_cache_is_room_since_the_kernel_takes_it_back_before_it_kills(v2):
    write_v2(v2, 4 * GIB, 4 * GIB)
    (v2 / "memory.stat").write_text(f"inactive_file 0\nactive_file {3 * GIB}\n")
    assert room(read()) == 3 * GIB


def test_v1_tells_of_an_ancestor_that_is_not_mounted(v1):
    write_v1(v1, 2**63 - 4096, 100 * MIB)
    (v1 / "memory.stat").write_text(f"hierarchical_memory_limit {GIB}\n")
    assert room(read()) == GIB - 100 * MIB


def test_a_cgroup_with_no_statistics_is_still_a_limit(v1):
    write_v1(v1, GIB, 100 * MIB)
    (v1 / "memory.stat").unlink()
    assert room(read()) == GIB - 100 * MIB


def test_one_that_cannot_be_read_costs_no_other(v2):
    write_v2(v2, GIB, 0)
    write_v2(v2.parent, 2 * GIB, 0)
    (v2 / "memory.current").unlink()
    assert room(read()) == 2 * GIB


def test_under_gvisor_mapped_files_are_told_from_memory_by_smaps(tmp_path, monkeypatch):
    def mapping(path, rss, anonymous):
        sizes = f"Size: 9 kB\nRss: {rss * 1024} kB\nAnonymous: {anonymous * 1024} kB\n"
        return f"1000-2000 rw-p 00000000 00:00 0 {path}\n{sizes}"

    folder = Path(tmp_path, "proc", str(os.getpid()))
    for each in ("fd", "task"):
        (folder / each).mkdir(parents=True)
    (folder.parent / "self").symlink_to(folder)
    (folder / "statm").write_text(f"999999 {1000 * MIB // os.sysconf('SC_PAGE_SIZE')} 0 0 0 0 0\n")
    (folder / "status").write_text("Name: python\nVmSize: 4096000 kB\nVmRSS: 1024000 kB\nVmData: 2048000 kB\n")
    parts = (("", 300, 300), ("/data/a b.npy", 650, 0), ("/dev/shm/torch_1", 50, 0))
    (folder / "smaps").write_text("".join(mapping(*each) for each in parts))
    monkeypatch.setattr(process, "PROC", str(folder.parent))
    sensor = read()
    assert (sensor.rss, sensor.used, sensor.peak_rss) == (1000 * MIB, 350 * MIB, 0)
    assert process.open_process(os.getpid()).mapped() == (4000 * MIB, 2000 * MIB)
