"""Naming a process such that it has the same name in each attempt, and no other process has that name.

The name follows from its parent's, its script, its rank, and how many like it have started before it. Its arguments
do not count, since a shell script may put the time in them.
"""

import contextlib
import os
import re

from guardtrain.resume.attempt.setting import digest

PARENT_VARIABLE = "GUARDTRAIN_PROCESS"
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")
_START_TIME_FIELD = 19  # in /proc/PID/stat, after the program's name

Birth = tuple[int, int]  # a process's start in clock ticks, and its id


def take_name(folder: str) -> str:
    """Name this process among those of the attempt with that folder, and pass the name on to its children."""
    parent = os.environ.get(PARENT_VARIABLE, "")
    script = _script_of(os.getpid())
    birth = _birth_of(os.getpid())
    launch = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    # The siblings come first: one that ends in between has signed the list by then.
    alike = _living_siblings(script)
    alike |= _sign_list(os.path.join(folder, f"{digest(parent, script, launch)[:16]}.processes"), birth)
    older = sum(other < birth for other in alike)
    ranks = [os.environ.get(variable) for variable in _RANK_VARIABLES]
    name = digest(parent, script, ranks, older)[:16]
    os.environ[PARENT_VARIABLE] = name
    return name


def training_flag(folder: str, name: str) -> str:
    """Return the path of the file that exists while the process of that name trains."""
    return os.path.join(folder, f"{name}.training")


def is_started_by_training(folder: str) -> bool:
    return os.path.exists(training_flag(folder, os.environ.get(PARENT_VARIABLE, "")))


def _sign_list(path: str, birth: Birth) -> set[Birth]:
    with open(path, "a+b", buffering=0) as file:
        file.write(b"%d %d\n" % birth)
        file.seek(0)
        rows = map(bytes.split, file.readall().split(b"\n")[:-1])
        return {(int(ticks), int(pid)) for ticks, pid in rows}


def _living_siblings(script: bytes) -> set[Birth]:
    """Find those that run the same script, since an older one may be slower to sign the list."""
    tasks = f"/proc/{os.getppid()}/task"
    pids: list[str] = []
    with contextlib.suppress(OSError):
        for task in os.listdir(tasks):
            with open(f"{tasks}/{task}/children") as file:
                pids += file.read().split()
    siblings = set()
    for pid in map(int, pids):
        with contextlib.suppress(OSError):
            if _script_of(pid) == script:
                siblings.add(_birth_of(pid))
    return siblings


def _script_of(pid: int) -> bytes:
    """Return the first argument that is no option, without its folder and its digits."""
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        arguments = file.read().split(b"\0")[1:]
    script = next((word for word in arguments if not word.startswith(b"-")), b"")
    return re.sub(rb"\d", b"", os.path.basename(script))


def _birth_of(pid: int) -> Birth:
    with open(f"/proc/{pid}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
    return int(fields[_START_TIME_FIELD]), pid
