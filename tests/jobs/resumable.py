import torch

from tests.training import Model, make_batch


class Resumable:
    """A stateful loader: a checkpoint keeps its place."""

    def __init__(self, length, offset=0):
        self.length, self.offset, self.position = length, offset, 0

    def __len__(self):
        return self.length

    def __iter__(self):
        self.position %= self.length
        while self.position < self.length:
            self.position += 1
            yield make_batch(self.offset + self.position)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Traced(Model):
    """Notes in `trail` each step and hook that it runs."""

    def __init__(self, trail):
        super().__init__()
        self.trail = trail

    def training_step(self, batch, batch_idx):
        self.trail.append((self.current_epoch, batch_idx, self.trainer.fit_loop.epoch_loop._batches_that_stepped))
        return super().training_step(batch, batch_idx)

    def on_validation_end(self):
        self.trail.append("validated")

    def on_train_epoch_end(self):
        self.trail.append("epoch ended")

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]
