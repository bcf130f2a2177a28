"""A StatefulDataLoader of torchdata shuffles a map-style dataset, with no workers."""

import lightning.pytorch as L
from common import QUIET, Base, digest, make_data, val_loader, write
from torchdata.stateful_dataloader import StatefulDataLoader

MAY_BE_REFUSED = True

L.seed_everything(0)
model = Base()
loader = StatefulDataLoader(make_data(512, 1), batch_size=8, shuffle=True)
trainer = L.Trainer(max_epochs=4, **QUIET)
trainer.fit(model, loader, val_loader())
write(weights=digest(model), step=trainer.global_step)
