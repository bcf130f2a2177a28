"""What predict returns is twice the room."""

import lightning.pytorch as L
from common import QUIET, Base, make_data, write
from torch.utils.data import DataLoader


class Model(Base):
    def predict_step(self, batch, batch_idx):
        return self.net(batch[0]).repeat(2**15, 1)


L.seed_everything(0)
predictions = L.Trainer(**QUIET).predict(Model(), DataLoader(make_data(2048, 2), batch_size=8))
write(count=len(predictions), total=sum(output.double().mean().item() for output in predictions))
