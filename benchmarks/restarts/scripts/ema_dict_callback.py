"""A hand-written EMA callback keeps a dict of shadow weights, and copies them into the model at the end."""

import lightning.pytorch as L
from common import QUIET, Base, digest, train_loader, val_loader, write


class EMA(L.Callback):
    def __init__(self, decay=0.99):
        self.decay = decay
        self.shadow = {}

    def on_train_batch_end(self, trainer, module, *_):
        for name, p in module.named_parameters():
            self.shadow.setdefault(name, p.detach().clone()).lerp_(p.detach(), 1 - self.decay)

    def on_train_end(self, trainer, module):
        module.load_state_dict(self.shadow)


L.seed_everything(0)
model = Base()
trainer = L.Trainer(max_epochs=4, callbacks=[EMA()], **QUIET)
trainer.fit(model, train_loader(), val_loader())
write(weights=digest(model), step=trainer.global_step)
