"""It validates before the fit for a baseline, and predicts after it."""

import lightning.pytorch as L
import torch
from common import QUIET, Base, digest, train_loader, val_loader, write


class Model(Base):
    def predict_step(self, batch, batch_idx):
        return self.net(batch[0]).argmax(1)


L.seed_everything(0)
model = Model()
trainer = L.Trainer(max_epochs=4, **QUIET)
before = trainer.validate(model, val_loader(), verbose=False)
trainer.fit(model, train_loader(), val_loader())
write(weights=digest(model), before=before, predictions=torch.cat(trainer.predict(model, val_loader())).tolist())
