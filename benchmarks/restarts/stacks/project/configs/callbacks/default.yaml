model_checkpoint:
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  dirpath: ${output_dir}/checkpoints
  filename: epoch_{epoch:03d}
  auto_insert_metric_name: false
  monitor: val/acc
  mode: max
  save_last: true

early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: val/acc
  mode: max
  patience: 6
