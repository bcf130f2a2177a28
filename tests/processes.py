"""Running Python in a process of its own."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import psutil

PATIENCE_SECONDS = 600
SERVER = multiprocessing.get_context("forkserver")
LIBRARIES = ["lightning.pytorch", "torch.distributed.run", "torch._functorch.aot_autograd"]
LIBRARIES += ["torch.utils.tensorboard", "tensorboard.compat.tensorflow_stub"]  # a logger would import them
SERVER.set_forkserver_preload([*LIBRARIES, "guardtrain.integrations.lightning.stage"])


def run_python(*arguments, check=True, env=None):
    """In a fresh interpreter."""
    return run_command(sys.executable, *arguments, check=check, env=env)


def run_command(*words, check=True, env=None):
    """Run any program, and end it with its children if it hangs."""
    command, environment = list(map(str, words)), {**os.environ, **(env or {})}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        try:
            output = child.communicate(timeout=PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            _kill(child.pid)
            raise
    return _checked(subprocess.CompletedProcess(command, child.returncode, *output), check)


def run_forked(*arguments, check=True, env=None, in_own_group=False):
    """The same, in a fork of an interpreter that has only imported Lightning and the guard. It saves seconds."""
    command = list(map(str, arguments))
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("stdout", "stderr")]
        environment = {**os.environ, **(env or {})}
        child = SERVER.Process(target=_act_as_python, args=(command, environment, paths, in_own_group))
        child.start()
        child.join(PATIENCE_SECONDS)
        if child.is_alive():
            _kill(child.pid)
            child.join()
        return _checked(subprocess.CompletedProcess(command, child.exitcode, *map(Path.read_text, paths)), check)


def _act_as_python(command, environment, paths, in_own_group):
    if in_own_group:
        os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    for descriptor, path in enumerate(paths, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.argv = command[1:] if command[0] in ("-c", "-m") else command
    try:
        if command[0] == "-c":
            exec(command[1], {"__name__": "__main__"})
        elif command[0] == "-m":
            runpy.run_module(command[1], run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, os.path.dirname(command[0]))
            runpy.run_path(command[0], run_name="__main__")
    except Exception:
        sys.exit(traceback.format_exc().rstrip())


def _kill(pid):
    for process in (*psutil.Process(pid).children(recursive=True), psutil.Process(pid)):
        process.kill()


def _checked(done, check):
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-5000:]
    return done
