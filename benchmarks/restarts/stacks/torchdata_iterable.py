"""A StatefulDataLoader of torchdata reads an iterable dataset, which has no length and keeps its own place."""

import lightning.pytorch as L
from common import QUIET, Base, digest, make_data, val_loader, write
from torch.utils.data import IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

MAY_BE_REFUSED = True


class Stream(IterableDataset):
    def __init__(self):
        self.data = make_data(512, 1)
        self.place = 0

    def __iter__(self):
        while self.place < len(self.data):
            self.place += 1
            yield self.data[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


L.seed_everything(0)
model = Base()
trainer = L.Trainer(max_epochs=4, **QUIET)
trainer.fit(model, StatefulDataLoader(Stream(), batch_size=8), val_loader())
write(weights=digest(model), step=trainer.global_step)
