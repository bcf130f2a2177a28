"""The Hydra programs build everything from the config, and train it."""

import logging

import lightning.pytorch as L
from hydra.utils import instantiate

from project.results import test_and_write

log = logging.getLogger(__name__)


def train(config):
    L.seed_everything(config.seed, workers=True)
    datamodule = instantiate(config.data)
    model = instantiate(config.model)
    callbacks = [instantiate(callback) for callback in config.callbacks.values()]
    loggers = [instantiate(logger) for logger in config.logger.values()]
    trainer = instantiate(config.trainer, callbacks=callbacks, logger=loggers)
    log.info("Training in %s", config.output_dir)
    trainer.fit(model, datamodule=datamodule)
    test_and_write(trainer, model, datamodule)
