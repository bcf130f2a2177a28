"""Lightning's ModelPruning takes 20% an epoch."""

import lightning.pytorch as L
from common import QUIET, Base, digest, train_loader, val_loader, write

MAY_BE_REFUSED = True


L.seed_everything(0)
model = Base()
trainer = L.Trainer(
    max_epochs=4,
    callbacks=[L.callbacks.ModelPruning("l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=False)],
    **QUIET,
)
trainer.fit(model, train_loader(), val_loader())
write(weights=digest(model), step=trainer.global_step, zeros=int((model.net[0].weight == 0).sum()))
