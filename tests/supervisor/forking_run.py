"""`guardtrain`, whose command is a script that it forks. A new interpreter would take seconds to import Lightning."""

import multiprocessing
import os
import runpy
import sys
from functools import partial
from types import SimpleNamespace

from guardtrain.autoload import startup
from guardtrain.cli import main
from guardtrain.supervisor import process_tree


class Forked(multiprocessing.get_context("fork").Process):
    def __init__(self, job, command, env, close_fds, preexec_fn):
        super().__init__(target=self.act, args=(job, command[0], env, preexec_fn))
        self.start()

    @staticmethod
    def act(job, script, environment, prepare):
        prepare()
        os.environ.update(environment)
        multiprocessing.process._parent_process = None  # it stands for a new interpreter, and not for a helper
        startup.start()  # as `sitecustomize` would
        sys.argv = [script]
        job(script)

    def poll(self):
        return self.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)

    returncode = property(poll)


def main_that_forks(job, arguments=None):
    """Run the command line, and have each attempt call `job` with the name of the script."""
    process_tree.subprocess = SimpleNamespace(Popen=partial(Forked, job))
    return main(arguments)


if __name__ == "__main__":
    sys.exit(main_that_forks(partial(runpy.run_path, run_name="__main__")))
