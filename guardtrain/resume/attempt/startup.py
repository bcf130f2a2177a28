"""What each Python of an attempt does before the script's first line. It imports neither torch nor NumPy."""

import os

from guardtrain.resume.attempt import current, obstacles, process_name
from guardtrain.resume.attempt.entropy import Entropy
from guardtrain.resume.attempt.inputs import Inputs
from guardtrain.resume.attempt.journal import Journal
from guardtrain.resume.attempt.recorder import Recorder
from guardtrain.resume.attempt.script_files import ScriptFiles
from guardtrain.resume.attempt.setting import Setting, read_setting
from guardtrain.resume.attempt.watcher import Watcher


def start() -> None:
    setting = read_setting()
    if setting is None or process_name.is_started_by_training(setting.folder):
        current.take_over(None, None)
        return
    try:
        _install(setting)
    except OSError as error:
        setting.report_fault(obstacles.cannot_keep_track(error))


def _install(setting: Setting) -> None:
    name = process_name.take_name(setting.folder)
    entropy = Entropy(setting.seed, name)
    entropy.install()
    journal = Journal(setting.root)
    os.register_at_fork(after_in_child=journal.forget_locks)
    inputs = Inputs(journal, setting.inputs)
    inputs.watch_stdin()
    recorder = Recorder(journal, setting, name)
    Watcher(journal, recorder, inputs, setting).install()
    current.take_over(ScriptFiles(journal, recorder, setting, name), entropy)
