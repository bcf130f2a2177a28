csv:
  _target_: lightning.pytorch.loggers.CSVLogger
  save_dir: ${output_dir}
  name: csv

tensorboard:
  _target_: lightning.pytorch.loggers.TensorBoardLogger
  save_dir: ${output_dir}
  name: tensorboard
