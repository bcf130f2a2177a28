"""The loader has a state_dict and no length, so Lightning reads it one batch ahead."""

import lightning.pytorch as L
from common import QUIET, Base, digest, make_data, write


class Stream:
    def __init__(self):
        self.data = make_data(2048, 1)
        self.at = 0

    def __iter__(self):
        while self.at < len(self.data):
            self.at += 8
            yield self.data[self.at - 8 : self.at]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


L.seed_everything(0)
model = Base()
trainer = L.Trainer(max_epochs=1, **QUIET)
trainer.fit(model, Stream())
write(weights=digest(model), step=trainer.global_step)
