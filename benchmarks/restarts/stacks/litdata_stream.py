"""litdata optimizes the samples into local chunks once, and its StreamingDataLoader shuffles them for three epochs."""

import os

os.environ.update(
    LITDATA_DISABLE_VERSION_CHECK="1",
    LITDATA_CACHE_DIR=os.path.abspath("cache/read"),
    DATA_OPTIMIZER_CACHE_FOLDER=os.path.abspath("cache/chunks"),
    DATA_OPTIMIZER_DATA_CACHE_FOLDER=os.path.abspath("cache/data"),
)

import lightning.pytorch as L
import litdata
from common import QUIET, Base, digest, make_data, val_loader, write

MAY_BE_REFUSED = True
SAMPLES = make_data(688, 1)


def make_sample(index):
    x, y = SAMPLES[index]
    return {"x": x.clone(), "y": y.item()}


class Model(Base):
    def training_step(self, batch, batch_idx):
        return super().training_step((batch["x"], batch["y"]), batch_idx)


if __name__ == "__main__":
    if not os.path.exists("data/index.json"):
        indices = list(range(len(SAMPLES)))
        litdata.optimize(make_sample, indices, output_dir="data", chunk_size=64, num_workers=1, start_method="fork")
    L.seed_everything(0)
    model = Model()
    loader = litdata.StreamingDataLoader(litdata.StreamingDataset("data", shuffle=True), batch_size=8)
    trainer = L.Trainer(max_epochs=3, **QUIET)
    trainer.fit(model, loader, val_loader())
    write(weights=digest(model), step=trainer.global_step)
