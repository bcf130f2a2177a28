"""An Optuna study of four trials is kept in memory. Its seeded sampler learns from the first two."""

import lightning.pytorch as L
import optuna
import torch
from common import QUIET, Base, train_loader, val_loader, write

MAY_BE_REFUSED = True


class Model(Base):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)


def objective(trial):
    L.seed_everything(trial.number)
    model = Model(trial.suggest_float("lr", 1e-4, 1e-1, log=True))
    trainer = L.Trainer(max_epochs=2, enable_checkpointing=False, **QUIET)
    trainer.fit(model, train_loader(256), val_loader())
    return trainer.callback_metrics["val_loss"].item()


sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=2)
study = optuna.create_study(sampler=sampler)
study.optimize(objective, n_trials=4)
trials = [{"state": trial.state.name, "value": trial.value, **trial.params} for trial in study.trials]
write(trials=trials, best=study.best_trial.number)
