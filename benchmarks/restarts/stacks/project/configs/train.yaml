defaults:
  - callbacks: default
  - logger: csv_and_tensorboard
  - _self_

seed: 6
output_dir: ${hydra:runtime.output_dir}

data:
  _target_: project.classifier.Data
  batch_size: 8

model:
  _target_: project.classifier.Classifier
  lr: 0.02

trainer:
  _target_: lightning.pytorch.Trainer
  default_root_dir: ${output_dir}
  accelerator: cpu
  max_epochs: 12
  log_every_n_steps: 5
  enable_progress_bar: false
  enable_model_summary: false

hydra:
  job:
    chdir: false
  run:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S}
