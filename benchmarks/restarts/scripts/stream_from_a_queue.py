"""An IterableDataset takes its samples off a work queue in SQLite, as it might from Kafka or a rollout server.

The result counts those that were taken and never trained on.
"""

import os
import sqlite3

import lightning.pytorch as L
from common import QUIET, Base, make_data, write
from torch.utils.data import DataLoader, IterableDataset

MAY_BE_REFUSED = True


class Queue(IterableDataset):
    def __iter__(self):
        while row := db.execute("select min(id) from queue").fetchone()[0]:
            db.execute("delete from queue where id = ?", (row,))
            yield (*samples[row - 1], row)


class Model(Base):
    def training_step(self, batch, batch_idx):
        with open("trained_on.txt", "a") as f:
            print(*batch[2].tolist(), file=f)
        return super().training_step(batch, batch_idx)


samples = make_data(2048, 1)
is_new = not os.path.exists("queue.db")
db = sqlite3.connect("queue.db", isolation_level=None)
db.execute("pragma synchronous = off")
if is_new:
    db.execute("create table queue (id integer primary key)")
    db.executemany("insert into queue values (?)", [(i + 1,) for i in range(2048)])
L.seed_everything(0)
L.Trainer(max_epochs=1, **QUIET).fit(Model(), DataLoader(Queue(), batch_size=8))
left = db.execute("select count(*) from queue").fetchone()[0]
write(taken_but_never_trained_on=2048 - left - len(set(open("trained_on.txt").read().split())))
