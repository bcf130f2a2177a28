"""A darts model saves its checkpoints, and the best of them is loaded for a forecast."""

from pathlib import Path

import numpy as np
from common import QUIET, digest, leak, write
from darts import TimeSeries
from darts.models import NBEATSModel
from darts.utils.serialization import add_safe_globals
from pytorch_lightning import Callback

MAY_BE_REFUSED = True


class Leak(Callback):
    """darts has the training step, so this leaks just before it."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        leak()


def make_series(length, period):
    noise = np.random.default_rng(0).normal(scale=0.1, size=length)
    wave = np.sin(2 * np.pi * np.arange(length) / period)
    return TimeSeries.from_values((wave + noise).astype(np.float32))


train = make_series(271, period=12)
validation = make_series(79, period=7)  # Its period differs, so that an early epoch is the best.
model = NBEATSModel(
    input_chunk_length=12,
    output_chunk_length=4,
    num_stacks=2,
    num_layers=2,
    layer_widths=16,
    dropout=0.1,
    batch_size=8,
    n_epochs=8,
    random_state=0,
    model_name="forecaster",
    save_checkpoints=True,
    force_reset=True,
    pl_trainer_kwargs={**QUIET, "callbacks": [Leak()]},
)
model.fit(train, val_series=validation)
add_safe_globals([Leak])  # darts has pickled the callbacks with the model.
best = NBEATSModel.load_from_checkpoint("forecaster", best=True)
write(
    weights=digest(model.model),
    best_weights=digest(best.model),
    best=sorted(path.name for path in Path("darts_logs").rglob("best-*")),
    forecast=best.predict(4, series=validation).values().ravel().tolist(),
)
