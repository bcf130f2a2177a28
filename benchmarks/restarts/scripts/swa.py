"""Lightning's StochasticWeightAveraging starts in the second epoch."""

import lightning.pytorch as L
from common import QUIET, Base, digest, train_loader, val_loader, write

L.seed_everything(0)
model = Base()
trainer = L.Trainer(
    max_epochs=4,
    callbacks=[L.callbacks.StochasticWeightAveraging(swa_lrs=1e-2, swa_epoch_start=2, annealing_epochs=2)],
    **QUIET,
)
trainer.fit(model, train_loader(), val_loader())
write(weights=digest(model), step=trainer.global_step)
