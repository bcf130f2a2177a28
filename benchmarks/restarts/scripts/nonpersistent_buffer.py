"""A MoCo-style queue and its pointer are buffers with persistent=False."""

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from common import QUIET, Base, digest, leak, train_loader, val_loader, write


class Model(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.zeros(256, 4), persistent=False)
        self.register_buffer("ptr", torch.zeros((), dtype=torch.long), persistent=False)

    def training_step(self, batch, batch_idx):
        leak()
        logits = self.net(batch[0])
        loss = F.cross_entropy(logits, batch[1]) + 0.1 * (logits @ self.queue.clone().T).logsumexp(1).mean()
        self.queue[self.ptr : self.ptr + 8] = F.normalize(logits.detach())
        self.ptr.copy_((self.ptr + 8) % 256)
        return loss


L.seed_everything(0)
model = Model()
trainer = L.Trainer(max_epochs=4, **QUIET)
trainer.fit(model, train_loader(), val_loader())
write(weights=digest(model), step=trainer.global_step, queue=model.queue.sum().item())
