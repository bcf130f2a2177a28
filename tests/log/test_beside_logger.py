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
from guardtrain.log.write import background_writer
from tests.log.support import USED
from tests.training import Model, curves, fit, load_log, scalars_of

pytestmark = pytest.mark.usefixtures("as_the_first_fit")


def logger_in(folder):
    return TensorBoardLogger(folder, name="", version=0)


def test_each_loggers_run_has_the_curves_and_its_own_file_has_nothing_of_the_guards():
    fit(Model(), steps=20, logger=logger_in("bare"), log_every_n_steps=10)
    fit(Model(), MemoryGuard(), steps=20, logger=[logger_in("first"), logger_in("second")], log_every_n_steps=10)
    bare = load_log("bare/version_0")
    for folder, steps in (("first", list(range(20))), ("second", [9, 19])):
        (loggers_file,) = Path(folder, "version_0").glob("events*")
        assert (load_log(loggers_file).Tags(), curves(loggers_file)) == (bare.Tags(), scalars_of(bare))
        assert [step for step, _ in curves(f"{folder}/version_0")[USED]] == steps


@pytest.mark.slow
@pytest.mark.parametrize("follows_all_files", [False, True])
def test_a_tensorboard_that_follows_one_file_a_folder_keeps_up_with_the_users(follows_all_files, monkeypatch):
    monkeypatch.setattr(background_writer, "PATIENCE_SECONDS", 600)
    is_active = (lambda time: True) if follows_all_files else None
    board, seen = EventMultiplexer(tensor_size_guidance={"scalars": 0}, event_file_active_filter=is_active), []

    def look(model, output):
        if model.global_step in (5, 10, 15):
            model.logger.experiment.flush()
            guard._session._events.log.flush()
            board.AddRunsFromDirectory("logs").Reload()
            seen.append((len(board.Tensors("version_0", "loss")), len(board.Tensors("version_0", USED))))

    fit(Model(look), guard := MemoryGuard(), steps=20, logger=logger_in("logs"), log_every_n_steps=1)
    assert seen == [(steps, steps if follows_all_files else 5) for steps in (5, 10, 15)]


def test_tensorboard_still_shows_the_users_layout():
    logger = logger_in("logs")
    logger.experiment.add_custom_scalars({"Mine": {"losses": ["Multiline", ["loss"]]}})
    fit(Model(), MemoryGuard(), steps=5, logger=logger)
    provider = MultiplexerDataProvider(EventMultiplexer().AddRunsFromDirectory("logs").Reload(), "logs")
    assert '"Mine"' in CustomScalarsPlugin(TBContext(data_provider=provider)).layout_impl(RequestContext(), "")
