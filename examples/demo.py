"""Trains a sequence classifier whose compiled model leaks, and lets the guard stop the leak.

The leak is a real one: the model is compiled with dynamic=False and a raised recompile limit, and a curriculum keeps
lengthening its inputs, so each new length leaves another compiled graph behind.
"""

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy

from guardtrain import MemoryGuard

STEPS, CLASSES = 260, 4


def make_batch(step):
    """Noisy sine waves, to be told apart by their frequency."""
    labels = torch.randint(CLASSES, (16,))
    time = torch.arange(8 * (4 + step // 4)) * 0.25
    waves = torch.sin(time * (1 + labels[:, None]) + 6.3 * torch.rand(16, 1))
    return (waves + 0.5 * torch.randn_like(waves)).view(16, -1, 8), labels


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.ReLU()) for _ in range(3))
        self.encoder = nn.Sequential(nn.Linear(8, 32), *blocks)
        self.head = nn.Linear(32, CLASSES)
        self.accuracy = MulticlassAccuracy(CLASSES)

    def forward(self, waves):
        return self.head(self.encoder(waves).mean(1))

    def training_step(self, batch, batch_idx):
        waves, labels = batch
        logits = self(waves)
        loss = F.cross_entropy(logits, labels)
        self.log_dict({"loss": loss, "accuracy": self.accuracy(logits, labels)}, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def main():
    L.seed_everything(0)
    torch._dynamo.config.cache_size_limit = 256  # the usual way to silence dynamo's warning, and the mistake
    guard = MemoryGuard(compile={"backend": "aot_eager", "dynamic": False}, max_growth="16MiB")
    trainer = L.Trainer(
        devices=1, max_steps=STEPS, callbacks=[guard], default_root_dir="runs", enable_checkpointing=False
    )
    trainer.fit(Classifier(), DataLoader(range(STEPS), batch_size=None, collate_fn=make_batch))

    print(f"\nFinished {trainer.global_step} steps on {guard.rung!r}, with an accuracy of", end=" ")
    print(f"{trainer.callback_metrics['accuracy']:.0%} on the last batch. What the guard did:")
    for event in guard.events:
        print(f"  step {event.step:3}  {event.kind:8}  {event.message.splitlines()[0]}")
    print("\nSee the curves:  .venv/bin/tensorboard --logdir runs")
    print("Read the report: .venv/bin/guardtrain report runs")


if __name__ == "__main__":
    main()
