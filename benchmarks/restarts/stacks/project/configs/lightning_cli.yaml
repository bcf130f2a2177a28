# The program adds the loggers, and puts them and the checkpoints in a dated root folder.
seed_everything: 6

data:
  batch_size: 8

model:
  lr: 0.02

trainer:
  accelerator: cpu
  max_epochs: 12
  log_every_n_steps: 5
  enable_progress_bar: false
  enable_model_summary: false
  callbacks:
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args:
        monitor: val/acc
        mode: max
        patience: 6

checkpoint:
  filename: epoch_{epoch:03d}
  auto_insert_metric_name: false
  monitor: val/acc
  mode: max
  save_last: true
