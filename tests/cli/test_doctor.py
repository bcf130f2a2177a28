import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from guardtrain.cli import main
from guardtrain.cli.doctor import command as doctor
from guardtrain.cli.doctor import torch_facts
from guardtrain.cli.doctor.known_faults import find_faults
from guardtrain.patching.table import TABLE, Row


@pytest.fixture(autouse=True)
def no_library_path(monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)


def facts(text):
    return dict(re.findall(r"^  (\S.*?)  +(\S.*)$", text, re.M))


def run_doctor(**environment):
    command = [sys.executable, "-m", "guardtrain", "doctor"]
    return subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True, check=False)


def test_slurms_variables_are_shown_if_no_limit_follows_from_them(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "4G")
    assert dict(doctor._limits())["Slurm"].startswith("no limit can be read from SLURM_MEM_PER_NODE='4G'")


@pytest.mark.skipif(sys.platform != "linux", reason="spilling needs Linux")
@pytest.mark.parametrize(("system", "shown"), [("ext4", "{}, 40 GiB to spare"), ("tmpfs", "none: none of the usual")])
def test_the_spill_folder_is_shown_with_its_room_or_why_there_is_none(monkeypatch, tmp_path, system, shown):
    monkeypatch.setenv("SLURM_TMPDIR", str(tmp_path))
    mount = SimpleNamespace(mountpoint="/", fstype=system, device="/dev/sda")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [mount])
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(total=100 * 2**30, free=50 * 2**30))
    assert dict(doctor._limits())["spill folder"].startswith(shown.format(tmp_path))


@pytest.mark.long
def test_the_report_covers_versions_limits_and_compilers(monkeypatch, capsys):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "2")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    found = facts(output)
    assert found["torch"] == metadata.version("torch")
    assert re.match(r"2\.00 MiB, .* from SLURM_MEM_PER_NODE.*\(the tightest\)", found["Slurm"])
    assert found["inductor's C++ compiler"].startswith("none found")
    assert "aot_eager" in found["usable backends"]
    assert ("inductor" in found["usable backends"]) == torch.cuda.is_available()
    assert found["missing private names"] == "none"
    assert found["cudnn.deterministic"] == "False"
    assert {"cpu", "CUDA context", "machine", "/dev/shm", "file descriptors", "malloc"} <= found.keys()
    assert output.endswith("No known fault found.\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("raise ImportError('libshm.so: undefined symbol: _ZN3c10\\x1b')", "undefined symbol: _ZN3c10\\x1b"),
        ("import os; os.kill(os.getpid(), 9)", "crashed with SIGKILL"),
    ],
)
def test_it_works_when_torch_does_not_import_and_names_a_stray_library(tmp_path, source, reason):
    (tmp_path / "site/torch").mkdir(parents=True)
    (tmp_path / "site/torch/__init__.py").write_text(source)
    (tmp_path / "libshm.so").touch()
    path = os.pathsep.join([str(tmp_path / "site"), str(Path(__file__).parents[2])])
    result = run_doctor(PYTHONPATH=path, LD_LIBRARY_PATH=str(tmp_path))
    assert (result.returncode, result.stderr) == (1, "")
    assert reason in result.stdout
    assert f"{tmp_path} is on LD_LIBRARY_PATH and holds libshm.so" in result.stdout
    assert "machine" in facts(result.stdout)


def test_a_broken_cudnn_is_one_line_of_the_report(monkeypatch):
    def mismatch():
        raise RuntimeError("cuDNN version incompatibility")

    monkeypatch.setattr(torch.backends.cudnn, "version", mismatch)
    settings = dict(torch_facts.basics()["Determinism"])
    assert settings["cuDNN"] == "cannot be read: RuntimeError: cuDNN version incompatibility"
    assert "cudnn.benchmark" in settings


def test_missing_private_names_are_one_row(monkeypatch):
    rows = [
        Row("torch.nn:Module", "", (), reads="_moved"),
        Row("torch._moved.within", "", (), reads="_name"),
        Row("torch.nn", "", (), reads="_optional", is_optional=True),
    ]
    monkeypatch.setattr(torch_facts, "TABLE", (*TABLE, *rows))
    assert dict(torch_facts.basics()["Versions"])["missing private names"] == "torch._moved, torch.nn.Module._moved"


def test_torchs_own_libraries_are_not_strays(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{Path(torch.__file__).parent / 'lib'}::/no/such/folder")
    assert find_faults(None) == []


@pytest.mark.parametrize(
    ("name", "version", "fault"),
    [
        ("triton", "2.0.0", "fixed in Triton 2.0.0.post1"),
        ("triton", "2.0.0.dev20221202", "leaks host memory on each kernel launch"),
        ("triton", "2.0.0.post1", None),
        ("triton", "3.2.0", None),
        ("torch", "2.0.1+cu118", "older than guardtrain supports"),
    ],
)
def test_faulty_versions_are_known(tmp_path, monkeypatch, name, version, fault):
    record = tmp_path / f"{name}-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert [fault in each for each in find_faults(None)] == ([True] if fault else [])
