"""A `datasets` stream of local files is shuffled through a buffer, and `set_epoch` gives every epoch its order."""

import json
import os
from pathlib import Path

os.environ.update(HF_HOME="huggingface", HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import datasets
import lightning.pytorch as L
from common import QUIET, Base, digest, make_data, val_loader, write
from torch.utils.data import DataLoader

MAY_BE_REFUSED = True
SHARDS = 4


def prepare(folder):
    """Write the shards, unless they are there already."""
    if folder.exists():
        return
    folder.mkdir()
    rows = [json.dumps({"x": x.tolist(), "y": y.item()}) for x, y in make_data(512, 1)]
    for shard in range(SHARDS):
        (folder / f"{shard}.jsonl").write_text("\n".join(rows[shard::SHARDS]))


class Model(Base):
    def training_step(self, batch, batch_idx):
        return super().training_step((batch["x"], batch["y"]), batch_idx)


class SetEpoch(L.Callback):
    def on_train_epoch_start(self, trainer, module):
        trainer.train_dataloader.dataset.set_epoch(trainer.current_epoch)


prepare(Path("data"))
L.seed_everything(0)
stream = datasets.load_dataset("json", data_files="data/*.jsonl", split="train", streaming=True)
stream = stream.shuffle(seed=0, buffer_size=100).with_format("torch")
model = Model()
trainer = L.Trainer(max_epochs=4, callbacks=[SetEpoch()], **QUIET)
trainer.fit(model, DataLoader(stream, batch_size=8), val_loader())
write(weights=digest(model), step=trainer.global_step)
