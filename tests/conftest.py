import atexit
import ctypes
import functools
import gc
import multiprocessing
import os
import resource
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from guardtrain.sensing import heap, host
from tests.sensing.simulated_clock import SimulatedClock

M_MMAP_THRESHOLD, IS_MMAPPED, HOLE_BYTES = -3, 2, 256 * 1024

# The guard's own faults are fatal in tests, so that none hides behind a notice.
os.environ["GUARDTRAIN_STRICT"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # torch is not imported yet, and xdist's own process never needs it
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # or inductor spends 15 s on finding out which vector code compiles
TOOLS = {"pytest", "_pytest", "pluggy", "xdist", "execnet", "hypothesis", "moto"}
TESTS = Path(__file__).parent
os.environ["PYTHONPATH"] = os.pathsep.join([str(TESTS.parent), str(TESTS / "children")])

# Left alone, glibc raises this threshold, and one test's freed tensors become a hole that hides the next one's leak.
# Child processes keep the default.
if libc := heap.glibc():
    libc.mallopt(M_MMAP_THRESHOLD, 128 * 1024)

multiprocessing.set_start_method("fork", force=True)  # the default until Python 3.14; tests name any other
atexit.register(gc.freeze)  # or exiting takes seconds
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-long-in", default="", help="folders of tests/, with commas, whose long tests are left out")


def pytest_collection_modifyitems(config, items):
    folders = config.getoption("--no-long-in").split(",")

    def is_left_out(item):
        return item.get_closest_marker("long") and item.path.relative_to(TESTS).parts[0] in folders

    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = [item for item in items if not is_left_out(item)]


def pytest_collection_finish():
    if registry := sys.modules.get("lightning.fabric.utilities.registry"):
        registry.entry_points = functools.cache(registry.entry_points)  # each Trainer would read every package's again
    gc.set_threshold(700, 10, 10)  # Python's own, which children/sitecustomize.py has raised in xdist's workers
    if roots := sys.modules.get("guardtrain.diagnosis.census.roots"):
        roots._UNSEARCHED |= TOOLS  # no job has them, and they would be a third of each wide census
    ours = {name: module for name, module in sys.modules.items() if name.startswith("tests.")}
    definitions = ((name, each) for name, module in ours.items() for each in vars(module).values() if callable(each))
    shared = {each.__module__ for name, each in definitions if getattr(each, "__module__", name) != name}
    for name in ours.keys() - shared:
        if name.rpartition(".")[2].startswith("test_"):
            del sys.modules[name]


def pytest_runtest_setup(item):
    if item.get_closest_marker("traced") and sys.version_info < (3, 11):
        pytest.skip("on Python 3.10 a diagnosis traces no lines, since that would keep the program's values alive")


@pytest.fixture(autouse=True)
def only_its_own_module(request, monkeypatch):
    """The others would be the user's code too, which each census walks and each diagnosis reads."""
    monkeypatch.setitem(sys.modules, request.module.__name__, request.module)


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def own_signal_handlers():
    """A Trainer that never reaches its teardown leaves Lightning's handlers, which would swallow a later signal."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture(autouse=True)
def clock(request, monkeypatch):
    """Neither the time nor what other processes put in /dev/shm reaches the guard, except on real hardware."""
    if request.node.get_closest_marker("gpu") and not os.environ.get("STAND_IN_CARD"):
        return None
    usage = host.shm_usage()
    monkeypatch.setattr(host, "shm_usage", lambda: usage)
    return SimulatedClock(monkeypatch)


@pytest.fixture
def usual_file_limit():
    """Far from their limit, descriptors are read by the clock, which is too seldom for a run of one second."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, 1024), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.fixture
def as_the_first_fit(monkeypatch):
    """Earlier tests are no sweep, and their garbage and compiled code are not this test's."""
    import torch

    from guardtrain.diagnosis import between_fits
    from guardtrain.diagnosis.census import live_tensors
    from tests.resume.support import new_process
    from tests.training import free_native_leaks

    free_native_leaks()
    between_fits._histories.clear()
    new_process()
    torch.compiler.reset()
    gc.collect()
    gc.freeze()  # what is left is mostly imports, which would make each later collection take a third of a second
    most_listed = live_tensors._MOST_LISTED_OBJECTS + sys.getallocatedblocks()  # what is frozen is not listed
    monkeypatch.setattr(live_tensors, "_MOST_LISTED_OBJECTS", most_listed)
    heap.trim()
    fill_large_holes()


def fill_large_holes():
    """Or else it would depend on earlier tests whether a block is mapped, and so shows and goes at once."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    for _ in range((heap.free_space() or 0) // HOLE_BYTES):
        block = libc.malloc(HOLE_BYTES)  # it is never touched, so takes no memory
        if ctypes.c_size_t.from_address(block - 8).value & IS_MMAPPED:
            libc.free(ctypes.c_void_p(block))
            return


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off", "X_DISABLE_MACHINE_INFO": "true"}
    for name, value in (settings | {f"{each}_DIR": str(tmp_path) for each in ("CACHE", "CONFIG", "DATA")}).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb

    yield wandb
    wandb.teardown()


@pytest.fixture
def mlflow_store(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    return f"file:{tmp_path}/store"
