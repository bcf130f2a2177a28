"""The guard's log in the run of a TensorBoardLogger: apart from the user's file, and still one run with it."""

from pathlib import Path

import pytest
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.custom_scalar.custom_scalars_plugin import CustomScalarsPlugin

from guardtrain import MemoryGuard
from guardtrain.outputs import background_writer
from tests.outputs.support import USED, read_summary, report_json, write_run
from tests.tab.support import view_of
from tests.training import Model, fit, load_run, scalars_of

pytestmark = pytest.mark.usefixtures("as_the_first_fit")


def logger_in(folder):
    return TensorBoardLogger(folder, name="", version=0)


def test_no_loggers_own_run_has_anything_of_the_guards():
    fit(Model(), steps=20, logger=logger_in("bare"), log_every_n_steps=10)
    fit(Model(), MemoryGuard(), steps=20, logger=[logger_in("first"), logger_in("second")], log_every_n_steps=10)
    bare = load_run("bare/version_0")
    for folder, steps in (("first", list(range(20))), ("second", [9, 19])):
        run = load_run(f"{folder}/version_0")
        assert (run.Tags(), scalars_of(run)) == (bare.Tags(), scalars_of(bare))
        assert [point.step for point in load_run(f"{folder}/version_0/guard_log").Scalars(USED)] == steps


def test_a_tensorboard_that_follows_one_file_a_folder_keeps_up_with_both(monkeypatch):
    monkeypatch.setattr(background_writer, "PATIENCE_SECONDS", 600)
    board, seen = EventMultiplexer(tensor_size_guidance={"scalars": 0}), []

    def look(model, output):
        if model.global_step in (5, 10, 15):
            model.logger.experiment.flush()
            guard._session._events.log.flush()
            board.AddRunsFromDirectory("logs").Reload()
            seen.append((len(board.Tensors("version_0", "loss")), len(board.Tensors("version_0/guard_log", USED))))

    fit(Model(look), guard := MemoryGuard(), steps=20, logger=logger_in("logs"), log_every_n_steps=1)
    assert seen == [(5, 5), (10, 10), (15, 15)]


def test_tensorboard_shows_the_users_layout_and_the_guards():
    logger = logger_in("logs")
    logger.experiment.add_custom_scalars({"Mine": {"losses": ["Multiline", ["loss"]]}})
    fit(Model(), MemoryGuard(), steps=5, logger=logger)
    provider = MultiplexerDataProvider(EventMultiplexer().AddRunsFromDirectory("logs").Reload(), "logs")
    layout = CustomScalarsPlugin(TBContext(data_provider=provider)).layout_impl(RequestContext(), "")
    assert '"Mine"' in layout and '"Memory (guardtrain)"' in layout


def test_the_report_and_the_tab_name_the_loggers_run():
    fit(Model(), MemoryGuard(), steps=5, logger=logger_in("logs"))
    (file,) = Path("logs/version_0/guard_log").iterdir()
    for path in ("logs", "logs/version_0", file.parent, file):
        assert report_json(path)["run"] == str(Path("logs/version_0").absolute())
    names = [view_of(path)["cells"]["Run"] for path in ("logs", "logs/version_0", file.parent)]
    assert names == ["version_0", ".", "."]


@pytest.mark.parametrize("beginning", ["logs/version_0/guard_log", "logs/version_0"], ids=["own file", "logger's file"])
@pytest.mark.parametrize("path", ["logs/version_1", "logs/version_1/guard_log"])
def test_a_restart_finds_its_beginning_in_the_version_before(beginning, path):
    write_run(beginning, steps=range(50), ended="stopped")
    write_run("logs/version_1/guard_log", steps=range(50, 100), resumed=True)
    assert [Path(part.folder).name for part in read_summary(path).parts] == ["version_0", "version_1"]
