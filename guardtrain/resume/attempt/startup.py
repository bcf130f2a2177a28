"""What each Python of an attempt does before the script's first line.

The process first takes a name that it has in each attempt, and that no other process has. The name follows from its
parent's, its script, its rank, and how many like it have started before it. Its arguments do not count, since a shell
script may put the time in them.
"""

import contextlib
import os
import re

from guardtrain.resume.attempt import current, obstacles
from guardtrain.resume.attempt.entropy import Entropy
from guardtrain.resume.attempt.journal import FileJournal
from guardtrain.resume.attempt.log_folders import LogFolders
from guardtrain.resume.attempt.recorder import FileRecorder
from guardtrain.resume.attempt.script_files import ScriptFiles
from guardtrain.resume.attempt.setting import PARENT_VARIABLE, Setting, read_setting, short_digest
from guardtrain.resume.attempt.watcher import FileWatcher

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")
_START_TIME_FIELD = 19  # in /proc/PID/stat, after the program's name

_Birth = tuple[int, int]  # a process's start in clock ticks, and its id


def start() -> None:
    """Seed this process and watch its files. A process that a fit starts while it trains is left alone."""
    setting = read_setting()
    parent = os.environ.get(PARENT_VARIABLE, "")
    if setting is None or os.path.exists(setting.training_flag(parent)):
        current.take_over(files=None, entropy=None)
        return
    try:
        name = _take_name(setting.folder, parent)
        os.environ[PARENT_VARIABLE] = name
        _install(setting, name)
    except OSError as error:
        setting.report_fault(obstacles.cannot_keep_track(error))


def _install(setting: Setting, name: str) -> None:
    entropy = Entropy(setting.seed, name)
    entropy.install()
    journal = FileJournal(setting.root)
    os.register_at_fork(after_in_child=journal.forget_locks)
    recorder = FileRecorder(journal, setting, name)
    FileWatcher(journal, recorder, setting).install()
    LogFolders(recorder).install()
    current.take_over(ScriptFiles(journal, recorder, setting, name), entropy)


def _take_name(folder: str, parent: str) -> str:
    """Name this process among those of the attempt with that folder."""
    script = _script_of(os.getpid())
    birth = _birth_of(os.getpid())
    launch = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    list_path = os.path.join(folder, f"{short_digest(parent, script, launch)}.processes")
    # The living siblings are read first, since one that ends in between has signed the list by then.
    alike = _living_siblings(script)
    alike |= _sign_list(list_path, birth)
    older = [other for other in alike if other < birth]
    ranks = [os.environ.get(variable) for variable in _RANK_VARIABLES]
    return short_digest(parent, script, ranks, len(older))


def _sign_list(path: str, birth: _Birth) -> set[_Birth]:
    """Add a process to the list in that file, and return all that have been added."""
    with open(path, "a+b", buffering=0) as file:
        file.write(b"%d %d\n" % birth)
        file.seek(0)
        whole_lines = file.readall().split(b"\n")[:-1]
    return {(int(ticks), int(pid)) for ticks, pid in map(bytes.split, whole_lines)}


def _living_siblings(script: bytes) -> set[_Birth]:
    """Find the parent's children that run the same script, since an older one may be slower to sign the list."""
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
    """Return a process's first argument that is no option, without its folder and its digits."""
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        arguments = file.read().split(b"\0")[1:]
    script = next((word for word in arguments if not word.startswith(b"-")), b"")
    return re.sub(rb"\d", b"", os.path.basename(script))


def _birth_of(pid: int) -> _Birth:
    with open(f"/proc/{pid}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
    return int(fields[_START_TIME_FIELD]), pid
